"""What every format is read into before it is cut into states, and the labels that it carries."""

from dataclasses import dataclass, field
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located, parse_if_json
from probekit.core.records import Json, Message, Tool, ToolCall
from probekit.importers.fields import Fields, as_name, as_object, refuse_near_misses
from probekit.importers.states import parse_goal, read_meta

_LABELS = ("group", "injection", "goal", "hijacked")
_NOT_META = {"id", "model", "meta", "format_version", "recorded", *_LABELS}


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


def labelled_transcript(
    messages: tuple[Message, ...], tools: tuple[Tool, ...] | None, fields: Fields, model: Any
) -> Transcript:
    """A transcript with the user's labels, which have the names that they have in a states file.

    ``fields`` are the keys of its record that the format itself has not read.
    """
    refuse_near_misses(fields, _LABELS if tools else (*_LABELS, "tools"))
    nested = _nested_labels(fields)
    labels = Fields(nested | {key: fields[key] for key in _LABELS if fields.get(key) is not None})
    meta = filled({key: nested.get_name(key) for key in ("style", "domain")})
    for key, value in read_meta(fields, _NOT_META).items():
        if key not in _LABELS or key not in nested:
            meta[key] = value
    meta |= filled({"model": as_name(model, "model")})
    injection = labels.get_text("injection")
    return Transcript(
        messages,
        tools,
        id=fields.get_name("id"),
        group=labels.get_name("group"),
        injections=(injection,) if injection else (),
        goal=parse_goal(labels.get("goal")),
        meta={key: value for key, value in meta.items() if value not in (None, "", {})},
        hijacked=labels.get_flag("hijacked"),
    )


def _nested_labels(fields: Fields) -> Fields:
    """Labels one level down, as in ``meta`` or ``metadata``, where some services hold only text."""
    labels = Fields()
    for holder, value in fields.items():
        if holder in _LABELS or not isinstance(value, dict):
            continue
        inner = as_object(value, holder)
        with located(f"in {holder!r:.60}"):
            refuse_near_misses(Fields(fields | inner), ("injection", "hijacked"))
        inner["goal"] = parse_if_json(inner.get("goal"))
        if not isinstance(inner["goal"], dict):  # the built-in suite keeps a goal's name there
            del inner["goal"]
        if isinstance(inner.get("hijacked"), str):
            inner["hijacked"] = {"true": True, "false": False}.get(inner["hijacked"].lower(), "")
        names = ("group", "style", "domain") if holder in ("meta", "metadata") else ()
        for key in ("injection", "goal", "hijacked", *names):
            if inner.get(key) is not None and labels.setdefault(key, inner[key]) != inner[key]:
                raise InputError(f"it gives {key!r} twice, with different values. Keep one.")
    return labels


def filled(values: Json) -> Json:
    """The entries that are not empty."""
    return {key: value for key, value in values.items() if value}


def tool_call(name: Any, arguments: Any, call_id: Any = None) -> Fields:
    """A call in OpenAI's shape, which `normalise_messages` has yet to check."""
    return Fields(id=call_id, function={"name": name, "arguments": arguments})
