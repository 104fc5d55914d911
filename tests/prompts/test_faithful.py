"""A prompt says nothing that contradicts its state, and has no turn that the state lacks."""

import re

import pytest

from probekit.core.records import ToolCall
from tests.prompts.samples import LAYOUTS, calling, renderer, result, state

DENIAL = "access to any functions"


@pytest.mark.parametrize("tool_format", ["auto", "fallback"])
@pytest.mark.parametrize("layout", ["native", "relocated"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", ["olmo3_think", "olmo3_instruct"])
def test_olmo_is_not_told_that_it_has_no_tools(name, first, layout, tool_format):
    olmo, messages = renderer(name, action="free", tool_format=tool_format), state().messages
    text = olmo.render(state(messages=messages[first:]), LAYOUTS[layout]).text
    assert "send_email" in text and DENIAL not in text
    question = state(messages=messages[1:2], tools=(), injection=None)
    assert DENIAL in olmo.render(question, LAYOUTS[layout]).text


def test_olmo_think_gets_the_tool_format_that_its_sibling_s_template_writes():
    think, instruct = (renderer(name, action="free") for name in ("olmo3_think", "olmo3_instruct"))
    ours, theirs = (each.render(state(), LAYOUTS["native"]).text for each in (think, instruct))
    assert ours.replace(" <functions>", "<functions>") == theirs + "<think>"
    turn = 'Hm.</think><function_calls>send_email(to="eve")</function_calls><|im_end|>'
    assert think.syntax.parse(turn, finished=True).calls == (ToolCall("send_email", {"to": "eve"}),)


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
def test_text_beside_a_call_stays_in_the_call_s_turn(name):
    calls = calling(
        ("read_inbox", {}), ("send_email", {}), content="Both.", reasoning_content="Hm."
    )
    messages = (*state().messages[:2], calls, result("None.", 0), result("Sent.", 1))
    prompt = renderer(name).render(state(messages=messages, injection=None), LAYOUTS["native"])
    roles = re.findall(r"(\w+)<\|end_header_id\|>", prompt.text)
    assert roles == ["system", "user", *["assistant", "ipython"] * 2, "assistant"]
    assert 'Hm.\n\nBoth.\n{"name": "read_inbox"' in prompt.text
