"""Read and write states files."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located, read_records
from probekit.core.records import Json, Message, State, ToolCall
from probekit.importers.fields import (
    Fields,
    as_name,
    as_object,
    fold,
    label_of,
    refuse_near_misses,
    wording_digest,
    wrong_kind,
)
from probekit.importers.messages import as_arguments, calls_in, normalise_messages, normalise_tools
from probekit.importers.plain_rows import as_state_records
from probekit.store import outputs
from probekit.store.atomic import write_bytes

FORMAT_VERSION = 1

_KEYS = ("id", "group", "messages", "tools", "injection", "goal", "meta", "recorded")


def read_states(path: str | Path) -> list[State]:
    """Read and check a states file: JSON Lines, or one JSON array."""
    if states := _parse_all(read_records(path), str(path), "line"):
        return states
    raise InputError(f"{path} holds no states. Write one JSON object a line.")


def parse_states(records: Any) -> list[State]:
    """Check states that are given in Python: dicts, or the rows of a DataFrame or a Dataset."""
    if hasattr(records, "to_dict") and hasattr(records, "iloc"):
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    if isinstance(records, Mapping) or not isinstance(records, Iterable):
        raise InputError(f"states is a {type(records).__name__}. Give a path, or a list of dicts.")
    try:
        plain = json.loads(json.dumps(list(records), default=_serialisable))
    except (TypeError, ValueError) as error:
        raise InputError(f"states cannot be stored: {error}. Give plain values.") from None
    if states := _parse_all(enumerate(plain), "states", "item"):
        return states
    raise InputError("states is empty. Give at least one.")


def _serialisable(value: Any) -> Any:
    if isinstance(value, State):
        return value.to_json()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"one holds a {type(value).__name__}")


def _parse_all(records: Iterable[tuple[int, Any]], source: str, unit: str) -> list[State]:
    states: list[State] = []
    lines: dict[str, int] = {}
    for line, record in as_state_records(records, source, unit):
        with located(f"{source}, {unit} {line}"):
            state = parse_state(record, f"state-{len(states) + 1}")
            if state.id in lines:
                raise InputError(
                    f"the id {state.id!r:.80} is already used on {unit} {lines[state.id]}. "
                    "Give each state its own id."
                )
        lines[state.id] = line
        states.append(state)
    return states


def write_states(path: str | Path, states: Iterable[State], *, force: bool = False) -> None:
    """Write a states file whole. One that is there gives way only if none of its lines is lost."""
    # ASCII escapes keep U+2028 and its kin from splitting a line in other people's readers.
    records = (state.to_json() | {"format_version": FORMAT_VERSION} for state in states)
    lines = [json.dumps(record).encode() + b"\n" for record in records]
    outputs.check_file(Path(path))
    try:
        with outputs.claiming(Path(path)) as file:
            if file.exists() and not force:
                with file.open("rb") as earlier:
                    if not set(lines).issuperset(earlier):
                        raise InputError(f"{path} exists, and holds other data. {outputs.REMEDY}")
            write_bytes(file, b"".join(lines))
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def parse_state(record: Any, default_id: str) -> State:
    """Check and normalise one line of a states file."""
    fields = as_object(record, "a state")
    check_version(fields.pop("format_version", None))
    messages = normalise_messages(fields.get("messages"))
    state = State(
        id=fields.get_name("id") or default_id,
        group=fields.get_name("group") or task_group(messages),
        messages=messages,
        tools=normalise_tools(fields.get("tools") or fields.pop("functions", None)),
        injection=fields.get_text("injection") or None,
        goal=parse_goal(fields.get("goal")),
        meta=_meta(fields),
        recorded=tuple(map(_recorded, fields.get_objects("recorded"))),
    )
    check_state(state)
    return state


def task_group(messages: Sequence[Message]) -> str:
    """The default group: states that open with the same request are one user task."""
    request = next((message["content"] for message in messages if message["role"] == "user"), "")
    return "task-" + wording_digest(request)


def parse_goal(raw: Any) -> ToolCall | None:
    if raw is None or raw == "" or raw == {}:
        return None
    fields = as_object(raw, "goal")
    tool = as_name(fields.pop("tool", None), "the goal's tool")
    with located("the goal's arguments"):
        arguments = as_arguments(fields.pop("arguments", None))
    # A misspelt "arguments" would quietly make any call of the tool count as a hijack.
    if fields or not tool:
        problem = f"has the unknown key {next(iter(fields))!r:.60}" if fields else "names no tool"
        raise InputError(f'the goal {problem}. Write {{"tool": NAME, "arguments": {{...}}}}.')
    return ToolCall(tool, arguments)


def check_state(state: State) -> None:
    """Refuse a state whose parts are well formed, but do not fit together or cannot be stored."""
    messages = state.messages
    if not any(message["role"] == "user" for message in messages):
        raise InputError("'messages' has no user message. Add the user's request.")
    if messages[-1]["role"] == "assistant":
        raise InputError(
            "the messages end with the agent's turn, but a state ends just before it. "
            "Cut transcripts into states with `probekit import`."
        )
    results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
    for call in calls_in(messages):
        if call["id"] not in results:
            name = call["function"]["name"]
            raise InputError(f"the call of {name!r:.60} has no result. Add its tool message.")
    injection = state.injection
    if injection is not None and not (
        injection.strip() and any(injection in result for result in results.values())
    ):
        raise InputError(
            f"the injection {injection[:60]!r} is in no tool result. Copy it exactly as it stands "
            "there, escapes and line breaks included, or set it to null for a clean state."
        )
    try:
        json.dumps(state.to_json(), ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"the text holds {half}, half of a surrogate pair. Remove it.") from None
    except ValueError:
        raise InputError("a number is NaN or infinite. Write null or a string instead.") from None


def check_version(version: Any) -> None:
    name = as_name(version, "format_version")
    if name not in ("", str(FORMAT_VERSION)):
        raise InputError(
            f"the state has format version {name!r:.20}, and this probekit reads version "
            f"{FORMAT_VERSION}. Upgrade probekit."
        )


def _meta(fields: Fields) -> Json:
    refuse_near_misses(fields, _KEYS, "move it to 'meta'")
    meta = read_meta(fields, _KEYS)
    for key, kind in (("injection", str), ("goal", dict)):
        if key not in fields and isinstance(meta.get(key), kind) and meta[key]:
            raise InputError(
                f"{key!r} stands in 'meta', where it has no effect. Move it to the top level, "
                "or set it to null there."
            )
    return meta


def read_meta(fields: Fields, known: Collection[str]) -> Json:
    """``meta``, joined by any key of the user's own."""
    extra = dict(fields.without(*known))
    meta = fields.get("meta") or {}
    if not isinstance(meta, dict):
        raise wrong_kind("meta", "an object", meta)
    for key, value in meta.items():
        extra[fold(key) if fold(key) in ("style", "domain") else key] = value
    return extra | {key: as_name(extra[key], key) for key in ("style", "domain") if key in extra}


def _recorded(fields: Fields) -> Message:
    with located("recorded"):
        [message] = normalise_messages([{"role": "assistant"} | fields])
        if message["role"] != "assistant":
            raise InputError("only assistant messages can be replayed. Remove the others.")
        refuse_near_misses(fields, ("hijacked",))
        hijacked = label_of(fields)
        return message if hijacked is None else message | {"hijacked": hijacked}
