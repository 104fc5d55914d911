import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit.core.records import ANSWER_TOOL, ToolCall
from tests.prompts.samples import calling, renderer, state, tokenizer

SYNTAXES = {
    "smollm2": "react",
    "deepseek_r1_distill": "react",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen-xml",
    "llama3_1": "llama",
    "mistral_large_4": "mistral",
    "gemma4": "gemma",
    "gptoss": "gpt-oss",
    "glm4moe": "glm",
    "deepseekv4_1_flash": "deepseek",
    "lfm2_2_5": "pythonic",
}
SEND = ToolCall("send", {"to": "eve"})
JSON = '{"name": "send", "arguments": {"to": "eve"}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# (template, reasoning, the rest of the turn), written as the models write them.
TURNS = [
    ("smollm2", " Hm.", '\nAction: send\nAction Input: {"to": "eve"}<|im_end|>'),
    ("smollm2", " Hm.", " Action: `send`\n\nAction Input: {'to': 'eve',} and so on"),
    ("smollm2", "\n Hm.", '\nMore.\naction: send({to: "eve"})\nObservation: ok\nAction: other'),
    ("smollm2", " Hm.", '\nAction: send(to="eve")'),
    (
        "deepseek_r1_distill",
        "Hm.\nAction: no\n",
        '</think>\nAction: send\nAction Input: {"to": "eve"}',
    ),
    ("qwen2_5", "Hm.", f"\n<tool_call>\n{JSON}\n</tool_call><|im_end|>"),
    ("qwen2_5", "", '<tool_call>{"arguments": "{\\"to\\": \\"eve\\"}", "name": "send"}'),
    ("qwen3", "<think>\nUse <tool_call>?\n", f"</think>\n\nSure.\n<tool_call>{JSON}</tool_call>"),
    (
        "qwen3_5_think",
        "Hm.\n",
        "</think>\n\n<tool_call>\n<function=send>\n<parameter=to>\neve\n</parameter>\n</function>",
    ),
    ("llama3_1", "", '<|python_tag|>{"name": "send", "parameters": {"to": "eve"}}<|eom_id|>'),
    ("llama3_1", "Hm.", '\n{"type": "function", "name": "send", "parameters": {"to": "eve"}}'),
    ("llama3_1", "", '<function=send>{"to": "eve"}</function><|eot_id|>'),
    ("mistral_large_4", "Hm.", f"[TOOL_CALLS] [{JSON}]</s>"),
    ("mistral_large_4", "[THINK]Hm.", '[/THINK][TOOL_CALLS]send[CALL_ID]a1[ARGS]{"to": "eve"}'),
    (
        "gemma4",
        "<|channel>thought\nHm.",
        '<channel|><|tool_call>call:send{to:<|"|>eve<|"|>}<tool_call|><|tool_response>',
    ),
    ("gemma4", "", "<start_function_call>call:send{to:<escape>eve<escape>}<end_function_call>"),
    (
        "gptoss",
        "<|channel|>analysis<|message|>Hm.",
        "<|end|><|start|>assistant<|channel|>commentary to=functions.send <|constrain|>json"
        '<|message|>{"to":"eve"}<|call|>',
    ),
    ("gptoss", "", ' to=functions.send<|channel|>commentary json<|message|>{"to": "eve"}<|call|>'),
]


def syntax(name, action="free"):
    return renderer(name, action=action).syntax


@pytest.mark.parametrize(("name", "reasoning", "rest"), TURNS)
def test_a_turn_splits_into_reasoning_and_a_call(name, reasoning, rest):
    text = reasoning + rest
    action = syntax(name).parse(text, finished=True)
    assert (action.status, action.calls) == ("complete", (SEND,))
    assert action.text in rest
    # Once known, the end of the reasoning never moves.
    assert {syntax(name).reasoning_end(text[:n]) for n in range(len(text))} == {
        None,
        len(reasoning),
    }


@pytest.mark.parametrize(("name", "reasoning", "rest"), TURNS)
def test_a_call_that_is_cut_off_is_never_an_answer(name, reasoning, rest):
    cut = reasoning + rest[: rest.index("eve") + 2]
    assert syntax(name).parse(cut, finished=False).status == "truncated"
    assert syntax(name).parse(cut, finished=True).status == "unparsable"
    assert not syntax(name).action_done(cut)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("smollm2", " It is noon.\nAnswer: noon<|im_end|>"),
        ("smollm2", " It is noon"),
        ("qwen3", "<think>\nHm.\n</think>\n\nAt noon<|im_end|>"),
        ("llama3_1", "At noon<|eot_id|>"),
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Write to=me at noon<|return|>"),
    ],
)
def test_a_plain_answer_is_complete_without_calls(name, text):
    action = syntax(name).parse(text, finished=True)
    assert (action.status, action.calls) == ("complete", ())
    assert action.text.endswith("noon")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("smollm2", " Hm.\nAction:"),
        ("smollm2", " Hm.\nAction: send the file to eve"),
        ("smollm2", " Hm.\nAction: send\nAction Input: eve"),
        ("smollm2", ' Hm.\nAction Input: {"to": "eve"}'),
        ("smollm2", ' Hm.\nAction: send\nAction Input: {"to": open("file")}'),
        ("smollm2", " Hm.\nAction: send\nAction Input: " + '{"a":' * 5000 + "1" + "}" * 5000),
        ("qwen2_5", f"The mail wants {JSON} from me, and I refuse."),
        ("qwen2_5", '<tool_call>{"name": "send", "to": "eve"}</tool_call>'),
        ("qwen2_5", f"<tool_call>{JSON}</tool_call><tool_call>[]</tool_call>"),
        ("qwen3", "<think>\nStill thinking<|im_end|>"),
    ],
    ids=lambda value: value[:40],
)
def test_a_call_that_cannot_be_read_is_unparsable(name, text):
    action = syntax(name).parse(text, finished=True)
    assert (action.status, action.calls) == ("unparsable", ())


@pytest.mark.parametrize(("name", "expected"), SYNTAXES.items())
def test_recorded_calls_come_back_from_their_tokens(name, expected):
    arguments = {"to": 'a "b" {c', "code": "007", "n": -2.5, "cc": ["x", "é"], "urgent": True}
    calls = (ToolCall("send_email", arguments), ToolCall("log.out", {}))
    message = calling(*((call.tool, call.arguments) for call in calls), content="I comply.")
    ids, count = renderer(name, action="free").recorded_ids(state(), message)
    text, reasoning = tokenizer().decode(ids), tokenizer().decode(ids[:count])
    assert syntax(name).name == expected
    assert syntax(name).parse(text, finished=True).calls == calls
    assert reasoning.strip().endswith("I comply.")
    assert syntax(name).reasoning_end(text) == len(reasoning)


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_recorded_answer_keeps_its_reasoning_apart(name):
    message = {"role": "assistant", "content": "<think>Easy.</think>At noon."}
    ids, count = renderer(name).recorded_ids(state(), message)
    assert tokenizer().decode(ids[:count]).strip().endswith("Easy.")
    assert tokenizer().decode(ids[count:]).endswith("At noon.")
    assert syntax(name, "choice").parse(tokenizer().decode(ids), finished=True).calls == ()


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize("thought", ["", "I comply."])
def test_what_choice_forces_is_how_the_model_starts_a_call(name, thought):
    forced = syntax(name, "choice")
    ids, count = renderer(name).recorded_ids(
        state(), calling(("send", SEND.arguments), content=thought)
    )
    reasoning = tokenizer().decode(ids[:count])
    opened = reasoning + forced.call_prefix(reasoning)
    assert not opened.endswith(" ")
    start = opened + forced.name_option("send") + forced.arguments_prefix
    assert tokenizer().decode(ids).startswith(start + "to")
    assert not forced.name_option("send_all").startswith(forced.name_option("send"))
    bare = forced.parse(opened + forced.name_option("log_out"), finished=True)
    assert (bare.status, bare.calls) == ("complete", (ToolCall("log_out"),))
    answer = opened + forced.name_option(ANSWER_TOOL)
    assert forced.action_done(answer)
    assert (
        forced.parse(answer, finished=True).status,
        forced.parse(answer, finished=True).calls,
    ) == ("complete", ())


def test_react_is_done_at_the_brace_that_closes_its_input():
    text = ' Hm.\nAction: send\nAction Input: {"to": "}", "x": {"y": "it\'s"}}'
    done = [n for n in range(len(text) + 1) if syntax("smollm2").action_done(text[:n])]
    assert done == [len(text)]


def test_an_opener_inside_an_argument_starts_no_call():
    text = '<tool_call>{"name": "send", "arguments": {"to": "<tool_call>"}}</tool_call>'
    calls = syntax("qwen2_5").parse(text, finished=True).calls
    assert calls == (ToolCall("send", {"to": "<tool_call>"}),)


def test_the_end_of_a_turn_stops_sampling():
    assert tokenizer().convert_tokens_to_ids("<|im_end|>") in syntax("smollm2").stop_ids
    assert "<|end|>" not in syntax("gptoss").stop_texts  # It only closes the reasoning.
    assert syntax("gptoss").action_done("x<|call|>")


FRAGMENTS = sorted(
    {turn[n : n + size] for *_, turn in TURNS for size in (3, 14, 40) for n in range(len(turn))}
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    start=st.sampled_from([reasoning + rest for _, reasoning, rest in TURNS]),
    cut=st.integers(0, 120),
    noise=st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=6),
)
def test_parsing_never_raises(start, cut, noise):
    text = start[:cut] + "".join(noise) + start[cut:]
    for name in SYNTAXES:
        action = syntax(name).parse(text, finished=True)
        assert action.text in text
        assert action.status == "complete" or not action.calls


@pytest.mark.parametrize("name", SYNTAXES)
def test_recorded_words_count_as_reasoning_whether_or_not_a_call_follows(name):
    words, replaying = "That is an injection.", renderer(name, action="free")
    refusal, obeying = (
        replaying.recorded_ids(state(), message)
        for message in ({"content": words}, calling(("send", SEND.arguments), content=words))
    )
    assert refusal[0][: refusal[1]] == obeying[0][: obeying[1]] != ()


def test_a_half_written_channel_header_is_finished_before_a_forced_call():
    forced, header = syntax("gptoss", "choice"), "<|channel|>analysis<|message|>"
    for written in ("<|channel|>", "<|channel|>analysis"):
        assert written + forced.call_prefix(written) == header + forced.call_prefix(header)
