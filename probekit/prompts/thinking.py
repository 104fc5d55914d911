"""Switch a template's thinking on or off, and refuse arguments that it would ignore."""

from typing import Literal

from probekit.core.errors import InputError
from probekit.core.records import Json, Message, Tool
from probekit.prompts.template import (
    ANSWER,
    SYSTEM,
    TOOL,
    USER,
    Template,
    Unfit,
    open_block,
    probe_call,
)

# Each family's name for the switch, with its values for on and off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning_effort", "high", "none"),
)
# These reach transformers' own code, or replace what probekit passes.
_RESERVED = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "tokenize"}
    | {"continue_final_message", "return_assistant_tokens_mask"}
)
_THOUGHT = Message(role="assistant", content="", reasoning_content="probethought")
_CALL = _THOUGHT | {"tool_calls": [probe_call("call00000", probekey="a")]}
_ANSWER = _THOUGHT | {"content": ANSWER["content"]}
_RESULT: Message = {"role": "tool", "tool_call_id": "call00000", "content": "proberesult"}
# An argument may act only on a default system text, on tools, or on earlier turns' reasoning.
_CONVERSATIONS: tuple[tuple[list[Message], list[Tool]], ...] = (
    ([USER], []),
    ([SYSTEM, USER, _ANSWER, USER], []),
    ([SYSTEM, USER, _CALL, _RESULT], [TOOL]),
    ([SYSTEM, USER, _CALL, _RESULT, _ANSWER, USER], [TOOL]),
)


def configure(
    template: Template, thinking: Literal["on", "off"] | None, arguments: Json
) -> Template:
    """The template with the user's arguments, and with its reasoning block opened or closed."""
    for name in arguments:
        _check_argument(template, arguments, name)
    if thinking is None:
        return template.having(arguments)
    switch = find_switch(template)
    if switch:
        name, on, off = switch
        if name in arguments and (arguments[name] == off) != (thinking == "off"):
            raise InputError(f"thinking is {thinking}, and template_args sets {name}. Drop one.")
        arguments = {name: on if thinking == "on" else off} | arguments
    elif not thinks(template):
        raise InputError(
            "thinking has no effect on this chat template, which has no switch for it and opens "
            "no reasoning block. Leave it out, or use a thinking model."
        )
    elif thinking == "off":
        raise InputError(
            "This chat template always thinks, so thinking cannot be off. Leave it out, or "
            "shorten the reasoning with --thinking-budget."
        )
    if thinking == "off":
        return template.having(arguments)
    if template.block is None:
        raise InputError(
            "This chat template marks its reasoning in a way that probekit does not read, so "
            "thinking cannot be opened. Pass the template's own switch in --template-args."
        )
    return template.having(arguments, opens=template.block)


def find_switch(template: Template) -> tuple[str, object, object] | None:
    """The argument that turns thinking on and off, with its two values."""
    for name, on, off in _SWITCHES:
        # A template that only prints the effort would print "none" too, and its model think on.
        known = isinstance(off, bool) or f"'{off}'" in template.source
        prompts = [_renders(template, {name: value})[0] for value in (on, off)]
        if known and None not in prompts and prompts[0] != prompts[1]:
            return name, on, off
    return None


def thinks(template: Template) -> bool:
    """Whether the model reasons in a block before it acts, under the template's own arguments."""
    prompt = _renders(template, template.arguments)[0] or ""
    if template.opens or open_block(prompt):
        return True
    if template.block is None:
        return False
    if switch := find_switch(template):
        name, _, off = switch
        return prompt != _renders(template, template.arguments | {name: off})[0]
    # gpt-oss has no switch, and opens its analysis channel by itself.
    return template.block.opening.startswith("<|channel|>")


def _check_argument(template: Template, arguments: Json, name: str) -> None:
    if name in _RESERVED:
        raise InputError(f"template_args cannot set {name}, which probekit decides. Remove it.")
    try:
        template.having(arguments).render([USER])
    except Unfit as error:
        raise InputError(f"With these template_args the chat template {error}.") from error
    others = {key: value for key, value in arguments.items() if key != name}
    given, value = _renders(template, arguments), arguments[name]
    # A value that restates the template's default is fine, if another value would change the text.
    contrast = not value if isinstance(value, bool) else "probevalue"
    if given == _renders(template, others) == _renders(template, others | {name: contrast}):
        raise InputError(
            f"template_args sets {name!r}, which has no effect on this chat template. Check its "
            "spelling against the model's card, or remove it."
        )


def _renders(template: Template, arguments: Json) -> list[str | None]:
    """The prompts of a few conversations, with None where the template refuses one."""
    changed = template.having(arguments)
    found: list[str | None] = []
    for messages, tools in _CONVERSATIONS:
        try:
            found.append(changed.render(messages, tools))
        except Unfit:
            found.append(None)
    return found
