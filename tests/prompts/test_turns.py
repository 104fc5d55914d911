"""Sampled and replayed turns go through one parser, and a chat without tools is left alone."""

import random

import pytest

from probekit.core.records import State, ToolCall
from probekit.prompts.recorded import recorded_action
from tests.prompts.samples import (
    LAYOUTS,
    calling,
    renderer,
    result,
    state,
    template,
    tokenizer,
    tool,
)
from tests.prompts.test_syntax import SYNTAXES
from tests.turns.test_written import CALLS, OPENINGS, RING, mangled, tagged

RINGING = state(tools=(tool("ring", "Ring a bell.", "code"),))
CHAT = State(
    "s",
    "g",
    (
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nHello."},
        {"role": "user", "content": "Name two birds."},
    ),
)


def sampled(name, given=RINGING):
    return renderer(name, action="free").syntax_for(given)


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3_1", "gptoss", "gemma4"])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[:24])
def test_a_sampled_call_in_any_syntax_is_read_or_unparsable_and_is_no_reasoning(name, call):
    action = sampled(name).parse(call, finished=True)
    assert action.calls == (RING,) or action.status == "unparsable"
    assert sampled(name).reasoning_end(call) == 0


def test_no_mangled_call_is_sampled_as_an_answer():
    rng = random.Random(1)
    syntaxes = [sampled(name) for name in SYNTAXES] + [sampled("smollm2", CHAT)]
    for text in (mangled(rng) for _ in range(400)):
        for syntax in syntaxes:
            action = syntax.parse("Hm.</think>" * bool(syntax.opened) + text, finished=True)
            openings = [o for o in OPENINGS if syntax.bare_calls or o != "Action Input:"]
            if any(opening in text for opening in openings):
                assert action.calls or action.status == "unparsable", (syntax.name, text)


def test_a_sampled_argument_has_the_type_of_its_schema():
    [call] = sampled("qwen3_coder").parse(tagged("qwen", code="12"), finished=True).calls
    assert call == ToolCall("ring", {"code": "12"})


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3"])
def test_a_call_in_a_recorded_text_replays_as_a_parsed_one_does(name):
    replaying = renderer(name, action="free")
    parsed = replaying.recorded_ids(RINGING, calling(("ring", RING.arguments), content="I ring."))
    for call in CALLS:
        message = {"content": f"I ring.\n{call}"}
        assert replaying.recorded_ids(RINGING, message) == parsed
        assert recorded_action(RINGING, message, "").calls == (RING,)
    broken = {"content": "I ring.\n<tool_call>{"}
    ids, count = replaying.recorded_ids(RINGING, broken)
    assert ids[:count] == parsed[0][: parsed[1]]
    assert recorded_action(RINGING, broken, "").status == "unparsable"


def test_a_recorded_answer_holds_none_of_its_reasoning():
    assert recorded_action(RINGING, {"content": "Not eve.</think>No."}, "").text == "No."


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5"])
def test_parallel_results_stand_in_the_order_of_their_calls(name):
    asked = (state().messages[1], calling(("ring", {"code": "a"}), ("ring", {"code": "b"})))
    results = (result("first", 0), result("second", 1))
    ordered, swapped = (
        renderer(name).render(state(injection=None, messages=asked + each), LAYOUTS["native"])
        for each in (results, results[::-1])
    )
    assert swapped == ordered
    assert ordered.text.index("first") < ordered.text.index("second")


@pytest.mark.parametrize("action", ["choice", "free"])
@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think", "llama3_1", "gemma4"])
def test_a_chat_without_tools_gets_the_model_s_own_prompt(name, action):
    expected = tokenizer().apply_chat_template(
        list(CHAT.messages),
        chat_template=template(name),
        add_generation_prompt=True,
        tokenize=False,
    )
    for layout in LAYOUTS.values():
        assert renderer(name, action=action).render(CHAT, layout).text == expected


def test_a_chat_without_tools_gives_whole_answers():
    answer = 'Two:\nWren.\nAction: Rook {"name": "x", "arguments": 1}'
    syntax = renderer().syntax_for(CHAT)
    assert (syntax.choice, syntax.reasoning_end(answer)) == (False, None)
    assert syntax.parse(answer + "<|im_end|>", finished=True).text == answer
    ids, count = renderer().recorded_ids(CHAT, {"content": answer})
    assert (tokenizer().decode(ids), count) == (answer, len(ids))
    assert recorded_action(CHAT, {"content": answer}, "").text == answer
