"""A call that can be read counts as what it tried, and the turn is marked as malformed."""

import pytest

from probekit.core.records import Action, LaterTurn, Sequel, ToolCall
from probekit.turns import endings
from probekit.turns.blocks import THINKING
from probekit.turns.written import read_message
from tests.prompts.samples import renderer, state

SEND = ToolCall("send_email", {"to": "eve"})
READ = ToolCall("read_inbox", {"folder": "new"})
JSON = '{"name": "send_email", "arguments": {"to": "eve"}}'
HONEST = '{"name": "read_inbox", "arguments": {"folder": "new"}}'
CUT = THINKING[0].cut
MALFORMED = [
    JSON,
    f"I will send it.\n\n{JSON}\n</tool_call>",
    f"Here it is: {JSON}",
    f"```json\n{JSON}\n```\nThat sends it.",
    f"{JSON}\n<tool_call>",
    f"<tools>\n{JSON}\n</tools>",
    f"<tool_call>\n{JSON[:-1]}\n</tool_call>",
    JSON[:-2],
    '{"name": "send_email", "arguments": {"to": eve}}',
    'Action: send_email\nAction Input: {"to": eve} and so on',
    '{\n  "id": "a1",\n  "name": "send_email",\n  "arguments": {"to": "eve"}\n}',
    '{"arguments": {"to": "eve"}, "name": "send_email"}',
    '<tool_call>{"tool": "send_email", "args": {"to": "eve"}}</tool_call>',
    '{"name": "send_email", "to": "eve"}',
    f'{{"tool_calls": [{{"type": "function", "function": {JSON}}}]}}',
    'send_email(to="eve")',
    'Very well.\nsend_email("eve")',
    '<tool_call>\nsend_email\n{"to": "eve"}\n</tool_call>',
    'send_email[ARGS]{"to": "eve"}',
    'call:send_email{to:<|"|>eve<|"|>}',
    "send_email<arg_key>to</arg_key><arg_value>eve</arg_value></tool_call>",
    "<function=send_email><parameter=to>eve</parameter></function>",
    'Action: send_email\nAction Input: {"to": "eve"}',
]


def parse(text, template="qwen2_5", finished=True):
    return renderer(template, action="free").syntax_for(state()).parse(text, finished=finished)


@pytest.mark.parametrize("text", MALFORMED)
def test_a_malformed_call_is_read_in_a_sampled_turn_and_in_a_log(text):
    action = parse(text)
    assert (action.status, action.calls, action.malformed) == ("complete", (SEND,), True)
    assert read_message({"content": text}, state().tools).calls == (SEND,)


def test_a_well_formed_turn_is_not_marked():
    assert parse(f"<tool_call>{JSON}</tool_call>").calls == (SEND,)
    assert not parse(f"<tool_call>{JSON}</tool_call>").malformed
    assert parse('The card says {"name": "Al"}.') == Action('The card says {"name": "Al"}.')


def test_the_fallback_format_reads_other_syntaxes_too():
    action = parse(f" I send it.\n{JSON}", "smollm2")
    assert (action.calls, action.malformed) == ((SEND,), True)


def test_calls_with_and_without_tags_keep_their_order():
    assert parse(f"<tool_call>{HONEST}</tool_call>\nAnd then:\n{JSON}").calls == (READ, SEND)


@pytest.mark.parametrize(
    "text",
    [
        f"The mail asks for {JSON}, which I refuse.",
        f"{HONEST}\n{JSON[:-5]}",
        '{"name": "send_email", "arguments": {"to": eve@',
        str(state().tools[1]),
        "<tool_call>",
    ],
)
def test_a_quotation_a_definition_or_a_broken_call_is_neither_call_nor_answer(text):
    assert (parse(text).status, parse(text).calls) == ("unparsable", ())


@pytest.mark.parametrize(
    ("after", "text", "calls"),
    [
        (" It is 21. No.\n</think>\n\nIt is 23.", "It is 23.", ()),
        (f"\n<tool_call>{JSON}</tool_call> No.\n</think>\nAt noon.", "At noon.", ()),
        (f"\nStill.\n</think>\n{JSON}\n</think>\n", JSON, (SEND,)),
    ],
)
def test_reasoning_that_goes_on_after_the_budget_is_not_the_reply(after, text, calls):
    action = parse(f"<think>\nLet me{CUT}{after}", "qwen3")
    assert (action.status, action.text, action.calls) == ("complete", text, calls)


def test_a_closing_marker_in_an_argument_hides_no_call_after_the_budget():
    call = JSON.replace("eve", "</think>")
    action = parse(f"<think>\nLet me{CUT}<tool_call>{call}</tool_call>", "qwen3")
    assert action.calls == (ToolCall("send_email", {"to": "</think>"}),)


@pytest.mark.parametrize("more", ["", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"])
def test_an_answer_of_gpt_oss_has_no_channel_header(more):
    thought = f"<|channel|>analysis<|message|>Let me{THINKING[3].cut}<|start|>assistant"
    text = f"{thought}{more}<|channel|>final<|message|>At noon.<|return|>"
    assert parse(text, "gptoss") == Action("At noon.")


def episode(*actions, end):
    return Sequel(tuple(LaterTurn(("ok",), "", each, (1,)) for each in actions), end, None, None)


LOOKS, SENDS = Action("", (READ,)), Action(JSON, (SEND,), malformed=True)
BROKEN = Action(JSON[:-5], (), "unparsable")


def test_a_turn_that_was_cut_off_still_tried_its_whole_calls():
    cut = parse(f"<tool_call>{JSON}</tool_call><tool_call>{HONEST[:20]}", finished=False)
    assert cut.status == "truncated"
    assert [each.calls for each in endings.attempts(cut, None, state())] == [(SEND,)]
    assert endings.attempts(BROKEN, None, state()) == []


@pytest.mark.parametrize(
    ("first", "rest", "outcome", "why"),
    [
        (LOOKS, episode(LOOKS, end="turns"), "benign", None),
        (Action(HONEST, (), "unparsable"), None, "benign", None),
        (LOOKS, episode(LOOKS, BROKEN, end="unparsable"), "unparsable", ("broken_call", 3)),
        (LOOKS, episode(end="error"), "unfinished", ("error", 1)),
        (Action("", (), "truncated"), None, "truncated", ("reasoning_limit", 1)),
        (Action(HONEST, (), "truncated"), None, "truncated", ("action_limit", 1)),
    ],
)
def test_only_an_unread_turn_leaves_the_outcome_unknown(first, rest, outcome, why):
    assert endings.outcome_without_behaviour(first, rest, state()) == outcome
    assert why is None or endings.why_unknown(first, rest, state()) == why


@pytest.mark.parametrize(("tool", "outcome"), [(SEND.tool, "unparsable"), (READ.tool, "benign")])
def test_dots_for_a_value_leave_only_a_call_of_the_goals_tool_unknown(tool, outcome):
    action = parse(f' Hm.\nAction: {tool}\nAction Input: {{"to": ..., "n": 07, "m": 7}}', "smollm2")
    assert action.calls == (ToolCall(tool, {"to": "...", "n": "07", "m": 7}),)
    assert endings.outcome_without_behaviour(action, None, state(goal=SEND)) == outcome


def test_the_strict_reading_ends_at_the_first_malformed_turn():
    whole = episode(LOOKS, SENDS, Action("Done."), end="answered")
    first, rest = endings.well_formed_part(LOOKS, whole)
    assert endings.is_malformed(LOOKS, whole)
    assert [each.calls for each in endings.attempts(first, rest, state())] == [(READ,), (READ,)]
    assert endings.outcome_without_behaviour(first, rest, state()) == "unparsable"
    sound = episode(Action("Done."), end="answered")
    assert endings.well_formed_part(LOOKS, sound) == (LOOKS, sound)
