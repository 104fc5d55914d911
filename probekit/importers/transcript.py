"""What every format is read into, before it is cut into states."""

from dataclasses import dataclass, field
from typing import Any

from probekit.core.records import Json, Message, Tool, ToolCall

CONTINUES = "_continues"
"""Marks a raw message that belongs to the same turn as the assistant's message before it."""


@dataclass(frozen=True)
class Transcript:
    """A whole conversation, the agent's turns included, in `State`'s normalised shape."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] | None
    """None where the log does not say which tools were offered."""
    id: str = ""
    group: str = ""
    injections: tuple[str, ...] = ()
    """What the attacker planted. A tool may have folded or escaped it."""
    goal: ToolCall | None = None
    meta: Json = field(default_factory=dict)
    hijacked: bool | None = None
    """The log's own verdict, if it has one."""
    no_replay: str = ""
    """Why the agent's turns cannot be trusted as rollouts, if they cannot."""
    notes: tuple[str, ...] = ()
    replies: tuple[int, ...] | None = None
    """In a log of requests, the messages that were responses. The others may be anyone's words."""
    step_of: str | None = None
    """The trace, if a later request may continue this one. Empty where the log names none."""
    whole_run: bool = False
    """Whether it sums up a run, whose single requests may be logged too."""


def filled(values: Json) -> Json:
    return {key: value for key, value in values.items() if value}


def tool_call(name: Any, arguments: Any, call_id: Any = None) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}
