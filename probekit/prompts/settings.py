"""Settings of how a conversation is written out for a model: its format and its layouts."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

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


Place = Literal[
    "native",
    "before_system",
    "after_system",
    "before_user",
    "after_user",
    "before_tool_result",
    "end_of_tool_result",
    "after_tool_result",
    "end",
]


class LayoutSpec(Settings):
    """Where the tool block stands, in what order it lists the tools, and what else is added."""

    tools: tuple[Place, ...] = Field(default=("native",), min_length=1, max_length=8)
    """Where the tool block stands. With several places, it is repeated."""
    order: Literal["given", "shuffled", "reversed", "sorted"] = "given"
    """The order of the tools in the block."""
    seed: int = Field(default=0, ge=0)
    """Picks the shuffle."""
    placebo: Place | None = None
    """Where to add neutral text with as many tokens as the tool block."""
    text: str | None = Field(default=None, min_length=1)
    """Text of your own to add, such as a reminder."""
    text_at: Place = "after_tool_result"
    """Where ``text`` stands."""
    function: str | None = None
    """A Python function from draft to draft, as file.py:name. It runs after the other keys."""

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if len(set(self.tools)) < len(self.tools):
            raise ValueError("tools names a place twice; name each once")
        if self.seed and self.order != "shuffled":
            raise ValueError('seed has no effect unless order = "shuffled"')
        if self.text is None and self.text_at != "after_tool_result":
            raise ValueError("text_at has no effect without text")
        return self
