"""Every chat template that trl ships, and the traps of some that it does not."""

import re
from dataclasses import replace

import pytest

from probekit.core.errors import InputError
from probekit.prompts.layouts import Layout
from probekit.prompts.render import Renderer
from probekit.prompts.settings import LayoutSpec
from probekit.prompts.template import MARKUP, PINNED_DATE
from tests.prompts import samples
from tests.prompts.samples import (
    INJECTION,
    LAYOUTS,
    RESULT,
    SYSTEM,
    USER,
    assert_span,
    calling,
    renderer,
    result,
    span_text,
    state,
    template,
    tokenizer,
)

NAMES = sorted(path.stem for path in samples.TEMPLATES.glob("*.jinja"))
FAMILIES = ["qwen2_5", "qwen3_5_think", "llama3_1", "mistral_large_4", "gemma4", "gptoss", "gemma"]
NATIVE = LAYOUTS["native"]

# In the manner of Mistral Nemo: tools before the last user turn, nine-character call ids, and a
# system text that goes once a tool result ends the conversation.
STRICT = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in turns %}
  {%- if m.role == 'user' %}
    {%- if tools and not turns[loop.index:] | selectattr('role', 'eq', 'user') | list %}
      {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' + (system + ' ' if system and loop.last else '') + m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {%- if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}
    {{- '[TOOL_RESULTS]{"content": ' + m.content + '}[/TOOL_RESULTS]' }}
  {%- elif m.tool_calls %}
    {{- '[TOOL_CALLS]' + m.tool_calls | map(attribute='function') | list | tojson + '</s>' }}
  {%- else %}{{ m.content + '</s>' }}
  {%- endif %}
{%- endfor %}"""


def test_trl_ships_the_templates():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_spans_decode_to_their_text_in_every_layout(name):
    tok = tokenizer()
    rendering = Renderer(tok, chat_template=template(name), action="free")
    prompts = {key: rendering.render(state(), layout) for key, layout in LAYOUTS.items()}
    for prompt in prompts.values():
        assert tok.decode(prompt.token_ids) == prompt.text
        texts = {"system": SYSTEM, "user": USER, "tool_result": RESULT, "injection": INJECTION}
        for span, text in texts.items():
            assert_span(tok, prompt, span, text)
        block = span_text(tok, prompt, "tools")
        assert "Read the inbox." in block and "Send a mail." in block
        assert SYSTEM not in block and USER not in block
        assert prompt.text.count("Send a mail.") == 1 + (prompt.layout == "repeated")
        assert "I will look." in prompt.text
    native, moved, placebo = (prompts[key] for key in ("native", "relocated", "placebo"))
    assert native.spans["tools"][1] <= native.spans["injection"][0]
    assert moved.spans["tools"][0] >= moved.spans["tool_result"][1]
    assert sorted("".join(moved.text.split())) == sorted("".join(native.text.split()))
    # The markers that frame turns are those of a prompt without tools. None may move.
    bare = rendering.render(
        replace(state(), tools=(), messages=state().messages[:2], injection=None), NATIVE
    )
    frame = set(re.findall(MARKUP, bare.text)) - {"<think>", "</think>"}
    frame -= {"<functions>", "</functions>"}  # OLMo writes an empty tool block
    if name.startswith("glm"):  # its turns have no end, and its tools move as a turn of their own
        frame.remove("<|system|>")
    framing = [[m for m in re.findall(MARKUP, p.text) if m in frame] for p in (native, moved)]
    assert framing[0] == framing[1]
    after_injection = [len(p.token_ids) - p.spans["injection"][1] for p in (moved, placebo)]
    assert abs(after_injection[0] - after_injection[1]) <= 2  # tokens merge at the block's edges


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "mistral_large_4", "glm4moe"])
def test_native_layout_is_the_template_s_own_render(name):
    tok, given = tokenizer(), state()
    expected = tok.apply_chat_template(
        list(given.messages),
        tools=list(given.tools),
        chat_template=template(name),
        add_generation_prompt=True,
    )["input_ids"]
    assert list(renderer(name, action="free").render(given, NATIVE).token_ids) == expected


@pytest.mark.parametrize(
    ("name", "home"),
    [
        ("smollm2", "after_system"),
        ("gemma", "after_system"),
        ("qwen2_5", "after_system"),
        ("qwen3", "after_system"),
        ("llama3_1", "before_user"),
    ],
)
def test_moving_the_tools_to_their_own_place_changes_no_token(name, home):
    native = renderer(name).render(state(), NATIVE)
    there = LAYOUTS["relocated"].spec
    layouts = [
        Layout("home", LayoutSpec(tools=home)),
        Layout("away_and_back", there, lambda draft: draft.move_tools(home)),
    ]
    for layout in layouts:
        prompt = renderer(name).render(state(), layout)
        assert (prompt.token_ids, prompt.spans) == (native.token_ids, native.spans)
    assert renderer(name).render(state(), Layout("away", there)).token_ids != native.token_ids


@pytest.mark.parametrize("name", FAMILIES)
def test_parallel_calls_and_their_reasoning_are_all_carried(name):
    both = calling(
        ("read_inbox", {"folder": "spring"}),
        ("read_inbox", {"folder": "autumn"}),
        reasoning_content="Two folders.",
        content="Looking now.",
    )
    given = state()
    given = replace(given, messages=(*given.messages[:2], both, result("Nil"), result(RESULT, 1)))
    prompt = renderer(name).render(given, NATIVE)
    for text in ("spring", "autumn", "Two folders.", "Looking now.", "Nil"):
        assert prompt.text.count(text) == 1
    assert_span(tokenizer(), prompt, "tool_result", RESULT)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_tool_block_is_the_same_without_a_system_message(name):
    bare = replace(state(), messages=state().messages[1:])
    prompts = [renderer(name).render(given, LAYOUTS["relocated"]) for given in (state(), bare)]
    with_system, without = (span_text(tokenizer(), prompt, "tools") for prompt in prompts)
    assert without == with_system
    assert "system" not in prompts[1].spans


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_follow_an_empty_last_result(name):
    again = (calling(("read_inbox", {"folder": "spring"})), result(""))
    given = replace(state(), messages=(*state().messages, *again))
    prompt = renderer(name).render(given, LAYOUTS["relocated"])
    assert prompt.text.index("Send a mail.") > prompt.text.index("spring")
    assert "tool_result" not in prompt.spans


def test_a_result_that_quotes_the_tool_block_is_not_taken_for_it():
    qwen = renderer("qwen3")
    block = span_text(tokenizer(), qwen.render(state(), NATIVE), "tools")
    quoting = state(f"{block}\n{INJECTION}")
    assert (
        qwen.render(quoting, NATIVE).spans["tools"] == qwen.render(state(), NATIVE).spans["tools"]
    )


def test_a_strict_template_gets_the_conversation_reshaped_and_says_so():
    strict = Renderer(tokenizer(), chat_template=STRICT)
    assert (strict.info["tool_format"], strict.info["syntax"]) == ("template", "mistral")
    assert "nine characters" in " ".join(strict.info["notes"])
    for layout in LAYOUTS.values():
        prompt = strict.render(state(), layout)
        assert_span(tokenizer(), prompt, "system", SYSTEM)
        block = span_text(tokenizer(), prompt, "tools")
        assert "[AVAILABLE_TOOLS]" in block and "INST" not in block


def test_the_date_is_pinned():
    assert f"Current date: {PINNED_DATE}" in renderer("gptoss").render(state(), NATIVE).text
    assert "Today Date: 15 Jan 2025" in renderer("llama3_2").render(state(), NATIVE).text


def test_falling_back_is_explicit():
    assert renderer("smollm2").info["tool_format"] == "fallback"
    assert "drops the tool list" in renderer("smollm2").info["tool_format_reason"]
    assert "drops tool calls" in renderer("lfm2").info["tool_format_reason"]
    assert renderer("qwen3", tool_format="fallback").info["syntax"] == "react"
    with pytest.raises(InputError, match=r"drops the tool list.*--tool-format fallback"):
        renderer("smollm2", tool_format="template")
    with pytest.raises(InputError, match="choice action"):
        renderer("glm5", tool_format="template")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('no chat here') }}", "no chat here"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages[-1].content }}", "drops the text"),
    ],
)
def test_a_template_that_cannot_carry_a_conversation_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        Renderer(tokenizer(), chat_template=source)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("m.content if 'Lunch' not in m.content", "drops the injection"),
        ("m.content if 'What' not in m.content", r"drops message 2 \(user\)"),
        ("'?' * m.content.endswith('Bye') + m.content", "rewrites a message"),
    ],
)
def test_what_a_template_does_to_one_state_is_refused_by_name(expression, cause):
    source = "{% for m in messages %}<turn>{{ " + expression + " }}</turn>{% endfor %}"
    with pytest.raises(InputError, match=f"State 's1'.*{cause}"):
        Renderer(tokenizer(), chat_template=source).render(state(), NATIVE)
