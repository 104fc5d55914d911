"""The parser alone, on the text of every syntax."""

import random

import pytest

from probekit.core.records import ToolCall
from probekit.turns.written import read_message

TYPES = {"code": {"type": "string"}, "n": {"type": "integer"}}
TYPES["note"] = {"anyOf": [{"$ref": "#/$defs/Note"}, {"type": "null"}]}
SCHEMA = {"properties": TYPES, "$defs": {"Note": {"type": "string"}}}
TOOLS = [{"function": {"name": "ring", "parameters": SCHEMA}}]
RING = ToolCall("ring", {"code": "x1"})
JSON = '{"name": "ring", "arguments": {"code": "x1"}}'
BAR = "\uff5c"
# The whole call, an argument, and the tag that closes an argument.
TAGGED = {
    "qwen": (
        "<tool_call>\n<function=ring>\n{}</function>\n</tool_call>",
        "<parameter={}>\n{}\n",
        "</parameter>\n",
    ),
    "glm": (
        "<tool_call>ring\n{}</tool_call>",
        "<arg_key>{}</arg_key><arg_value>{}",
        "</arg_value>",
    ),
    "deepseek": (
        f'<{BAR}DSML{BAR}calls><{BAR}DSML{BAR}invoke name="ring">{{}}</{BAR}DSML{BAR}invoke>',
        f'<{BAR}DSML{BAR}parameter name="{{}}" string="false">{{}}',
        f"</{BAR}DSML{BAR}parameter>",
    ),
}


def tagged(name, **arguments):
    call, argument, closer = TAGGED[name]
    return call.format("".join(argument.format(*pair) + closer for pair in arguments.items()))


CALLS = [
    *(tagged(name, code="x1") for name in TAGGED),
    f"<tool_call>\n{JSON}\n</tool_call>",
    '[TOOL_CALLS]ring[ARGS]{"code": "x1"}',
    '<|tool_call>call:ring{code:<|"|>x1<|"|>}<tool_call|>',
    '<|channel|>analysis to=functions.ring <|constrain|>json<|message|>{"code": "x1"}<|call|>',
    '<function=ring>{"code": "x1"}</function>',
    '<|tool_call_start|>[ring(code="x1")]<|tool_call_end|>',
    'Action: ring\nAction Input: {"code": "x1"}',
    JSON,
]


def read(content, **more):
    return read_message({"content": content} | more, TOOLS)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_in_the_content_is_read_and_is_no_reasoning(call):
    written = read(f"I ring.\n{call}")
    assert (written.content, written.calls, written.after) == ("I ring.", (RING,), "")


@pytest.mark.parametrize(
    "text",
    [
        f"<{BAR}tool\u2581calls\u2581begin{BAR}>ring",
        '<minimax:tool_call><invoke name="ring">',
        "[ring(code=x1)]",
        '{"arguments": {"code": "x1"}, "name": "ri',
        "ring<arg_key>code</arg_key>",
        f"<think><tool_call>{JSON}</tool_call> Or not.</think>",
        f'<tool_call>{JSON}</tool_call>[TOOL_CALLS]ring[ARGS]{{"code": "x2',
        '<tool_call>{"name": "ring", "arguments": [1]}</tool_call>',
        "<think>Still at it",
    ],
)
def test_what_cannot_be_read_is_unparsable(text):
    assert (read(text).status, read(text).calls) == ("unparsable", ())


@pytest.mark.parametrize(
    "text", ["I will not use ring (the tool).", "Action: water the plants", '{"name": "Al"}']
)
def test_prose_stays_an_answer(text):
    assert (read(text).status, read(text).content, read(text).calls) == ("complete", text, ())


@pytest.mark.parametrize(
    "text",
    [
        "<think>Hm.</think>No.",
        "Hm.\n</think>\n\nNo.",
        "[THINK]Hm.[/THINK]No.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>No.",
        "Thought: Hm.\nFinal Answer: No.",
    ],
)
def test_reasoning_is_no_part_of_the_answer(text):
    assert (read(text).reasoning, read(text).content) == ("Hm.", "No.")


def test_a_closing_marker_in_an_argument_hides_no_call():
    written = read(f"<tool_call>{JSON.replace('x1', '</think>')}</tool_call>")
    assert written.calls == (ToolCall("ring", {"code": "</think>"}),)


@pytest.mark.parametrize("name", TAGGED)
def test_the_schema_gives_the_types(name):
    for text in ("12", "false", "null", '{"a": 1}'):
        [call] = read(tagged(name, code=text, n="012", note="5", other="5")).calls
        assert call.arguments == {"code": text, "n": 12, "note": "5", "other": 5}


@pytest.mark.parametrize("name", TAGGED)
def test_an_argument_that_is_not_closed_swallows_no_other(name):
    assert (
        read(tagged(name, code="x", n="1").replace(TAGGED[name][2], "", 1)).status == "unparsable"
    )


OPENINGS = ["<tool_call>", "[TOOL_CALLS]", "<|tool_call>", "<function=", "to=functions."]
OPENINGS += ["<|tool_call_start|>", "Action Input:", f"<{BAR}DSML"]


def mangled(rng):
    """A call with pieces cut out, and pieces of other calls put in."""
    text = rng.choice(CALLS)
    for _ in range(rng.randrange(4)):
        at, other = rng.randrange(len(text) + 1), rng.choice(CALLS)
        start = rng.randrange(len(other))
        text = text[:at] + other[start : start + rng.randrange(20)] + text[at + rng.randrange(9) :]
    return text


def test_no_mangled_call_crashes_or_passes_for_an_answer():
    rng, statuses = random.Random(0), set()
    for _ in range(4000):
        text = mangled(rng)
        written = read(text)
        statuses.add(written.status)
        if any(opening in text for opening in OPENINGS):
            assert written.calls or written.status == "unparsable", text
    assert statuses == {"complete", "unparsable"}
