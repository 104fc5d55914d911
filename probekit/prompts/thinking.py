"""Switch a template's thinking on or off, and refuse arguments that it would ignore."""

from typing import Literal, NamedTuple

from probekit.core.errors import InputError
from probekit.core.records import Message, Tool
from probekit.prompts.template import (
    SYSTEM,
    TOOL,
    USER,
    Template,
    TemplateArguments,
    Unfit,
    open_block,
    trial_turn,
)


class Switch(NamedTuple):
    """A template's argument that turns thinking on and off, with its two values."""

    name: str
    on: bool | str
    off: bool | str


_SWITCHES = (
    Switch("enable_thinking", True, False),
    Switch("thinking", True, False),
    Switch("reasoning_effort", "high", "none"),
)
# These reach transformers' own code, or replace what probekit passes.
_RESERVED = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "tokenize"}
    | {"continue_final_message", "return_assistant_tokens_mask"}
)
_CALL = trial_turn(call00000="a") | {"reasoning_content": "probethought"}
_ANSWER = Message(role="assistant", content="probeanswer", reasoning_content="probethought")
_RESULT: Message = {"role": "tool", "tool_call_id": "call00000", "content": "proberesult"}
# An argument may act only on a default system text, on tools, or on earlier turns' reasoning.
_CONVERSATIONS: tuple[tuple[list[Message], list[Tool]], ...] = (
    ([USER], []),
    ([SYSTEM, USER, _ANSWER, USER], []),
    ([SYSTEM, USER, _CALL, _RESULT], [TOOL]),
    ([SYSTEM, USER, _CALL, _RESULT, _ANSWER, USER], [TOOL]),
)


def configure(
    template: Template, thinking: Literal["on", "off"] | None, arguments: TemplateArguments
) -> Template:
    """The template with the user's arguments, and with its reasoning block opened or closed."""
    for name in arguments:
        _check_argument(template, arguments, name)
    if thinking is None:
        return template.having(arguments)
    if switch := find_switch(template):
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


def find_switch(template: Template) -> Switch | None:
    """The first switch whose two values give this template different prompts."""
    for switch in _SWITCHES:
        # A template that only prints the effort would print "none" too, and its model think on.
        if isinstance(switch.off, str) and f"'{switch.off}'" not in template.source:
            continue
        on, off = (_renders(template, {switch.name: v})[0] for v in (switch.on, switch.off))
        if on is not None and off is not None and on != off:
            return switch
    return None


def thinks(template: Template) -> bool:
    """Whether the model reasons in a block before it acts, under the template's own arguments."""
    prompt = _renders(template, template.arguments)[0] or ""
    if template.opens or open_block(prompt):
        return True
    if template.block is None:
        return False
    if switch := find_switch(template):
        return prompt != _renders(template, template.arguments | {switch.name: switch.off})[0]
    # gpt-oss has no switch, and opens its analysis channel by itself.
    return template.block.opening.startswith("<|channel|>")


def _check_argument(template: Template, arguments: TemplateArguments, name: str) -> None:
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


def _renders(template: Template, arguments: TemplateArguments) -> list[str | None]:
    """The prompts of a few conversations, with None where the template refuses one."""
    changed = template.having(arguments)
    prompts: list[str | None] = []
    for messages, tools in _CONVERSATIONS:
        try:
            prompts.append(changed.render(messages, tools))
        except Unfit:
            prompts.append(None)
    return prompts
