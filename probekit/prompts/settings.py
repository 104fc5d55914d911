"""Settings that decide how a conversation is written out for a model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from probekit.core.settings import JsonObject, Settings


def _on_or_off(value: Any) -> Any:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value


class FormatSettings(Settings):
    """The chat template, its arguments, and the way in which tools are written."""

    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    tool_format: Literal["auto", "template", "fallback"] = "auto"
    """How tools are written: auto takes the model's own way wherever it has one."""
    control_tokens: Literal["text", "control"] = "text"
    """Whether a control token spelled out in a message stays text or becomes that token."""
    action: Literal["choice", "free"] = "choice"
    """choice samples the tool's name among those offered; free lets the model write its call.
    Default: free for a model that has a tool format or thinks, and otherwise choice."""
    thinking: Annotated[Literal["on", "off"] | None, BeforeValidator(_on_or_off)] = None
    """on opens the model's reasoning block, and off closes it. Default: as the template has it."""
    prefill: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    """Let a model without a thinking mode reason first, in a turn that begins with this text. It
    then calls a tool or answers in a new turn."""
    template_args: JsonObject = Field(default_factory=dict)
    """Further arguments of the chat template, such as '{"reasoning_effort": "high"}'."""
    result_tags: bool = True
    """Where the template writes a tool result as a bare user turn and the tokenizer has
    <tool_response> tags, put the result in them."""
