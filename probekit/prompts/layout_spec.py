"""A layout as it is written in an experiment file, under ``[layout.NAME]``."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from probekit.core.settings import Settings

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
