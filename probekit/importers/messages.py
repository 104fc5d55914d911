"""Bring messages and tools in any variant of OpenAI's chat shape to the one that `State` holds."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located, parse_if_json, parse_json
from probekit.core.records import Json, Message, MessageCall, Tool, ToolFunction, message_call
from probekit.importers.fields import (
    Fields,
    as_list,
    as_name,
    as_object,
    as_objects,
    as_text,
    refuse_near_misses,
    wrong_kind,
)
from probekit.importers.parts import as_parts, content_text, reasoning_text, split_reasoning

MAX_CALLS = 1000

_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", "status", *_ARGUMENT_KEYS}
_TURN_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
# Other clients keep a part of the message under these, which would be lost without a word.
_UNREAD = ("parts", "audio", "images", "image", "files", "attachments", "invalid_tool_calls")
_UNREAD_TEXT = ("text", "value", "message", "output", "result", "response")


@dataclass
class MessageDraft:
    """A message with a known role and plain text, whose calls are not yet paired with results."""

    role: str
    content: str
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)
    fields: Fields = field(default_factory=Fields)
    """The message as it was given, with its ids and labels."""
    finish_reason: Any = None


def normalise_messages(raw: Any) -> tuple[Message, ...]:
    """Give every message string content, and every call dict arguments and an id of its own."""
    return pair_calls(read_drafts(raw))


def read_drafts(raw: Any) -> Iterator[MessageDraft]:
    for number, message in enumerate(as_list(raw, "messages"), 1):
        with located(f"message {number}"):
            yield read_draft(as_object(message, "it"))


def read_draft(fields: Fields) -> MessageDraft:
    """Read one message, and refuse it if a part of it would be lost."""
    role = fields.get_name("role").lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in ("system", "user", "assistant", "tool"):
        given = fields.get("role")
        raise InputError(f"the role is {given!r:.40}. Use system, user, assistant or tool.")
    _refuse_unread(fields, role, _UNREAD if fields.get("content") else _UNREAD + _UNREAD_TEXT)
    if role in ("system", "user"):
        _refuse_unread(fields, role, ("tool_calls", "function_call"))
    worded = Fields({key: None if isinstance(v, int | float) else v for key, v in fields.items()})
    refuse_near_misses(worded, ("content", *_TURN_KEYS) if role == "assistant" else ("content",))
    if role == "assistant":
        draft = _read_turn(fields)
    else:
        draft = MessageDraft(role, content_text(fields.get("content"), role), fields=fields)
    draft.finish_reason = fields.either("finish_reason", "stop_reason")
    return draft


def _read_turn(fields: Fields) -> MessageDraft:
    parts = split_reasoning(fields.get("content"))
    given = fields.either("reasoning_content", "reasoning", "thinking")
    if not given:
        details = as_parts(fields.either("reasoning_details", "thinking_blocks") or [])
        given = "\n".join(filter(None, map(reasoning_text, details)))
    thoughts = (as_text(given, "reasoning"), parts.get("reasoning_content"))
    reasoning = "\n".join(dict.fromkeys(filter(None, thoughts)))
    calls = fields.get_objects("tool_calls")
    if fields.get("function_call") and not calls:
        calls = [Fields(function=fields["function_call"])]
    content = content_text(parts["content"]) or fields.get_text("refusal")
    return MessageDraft("assistant", content, reasoning, calls, fields)


def _refuse_unread(fields: Fields, role: str, keys: Sequence[str]) -> None:
    for key in keys:
        if fields.get(key):
            raise InputError(
                f"it has {key!r}, which is not read in a {role} message. Remove it, or give "
                "its text as 'content'."
            )


def pair_calls(drafts: Iterable[MessageDraft]) -> tuple[Message, ...]:
    """Make messages of drafts. Each call gets an id of its own, which its result repeats."""
    messages: list[Message] = []
    used_ids: set[str] = set()
    waiting: list[tuple[str, MessageCall]] = []  # unanswered calls, each with its id in the file
    for number, draft in enumerate(drafts, 1):
        message = Message(role=draft.role, content=draft.content)
        with located(f"message {number}"):
            if not draft.content:  # It may have held only reasoning, or calls in tags.
                _refuse_unread(draft.fields, draft.role, _UNREAD_TEXT)
            if draft.role == "tool":
                call = _take_call(waiting, draft.fields)
                message["tool_call_id"] = call["id"]
                if draft.fields.get_name("name"):
                    message["name"] = call["function"]["name"]
            elif len(draft.calls) > MAX_CALLS:
                raise InputError(f"it makes more than {MAX_CALLS} calls. Split it.")
            else:
                waiting = [_read_call(fields, used_ids) for fields in draft.calls]
        if draft.reasoning:
            message["reasoning_content"] = draft.reasoning
        if draft.calls:
            message["tool_calls"] = [call for _, call in waiting]
        messages.append(message)
    return tuple(messages)


def _read_call(fields: Fields, used_ids: set[str]) -> tuple[str, MessageCall]:
    """A call's id in the file, and the call under an id that is then added to ``used_ids``."""
    function = as_object(fields.get("function", fields), "a call's function")
    name = _tool_name(function, "a call")
    with located(f"the arguments of {name!r:.60}"):
        arguments = _call_arguments(function)
    given_id = call_id = as_name(fields.either("call_id", "id"), "a call's id")
    number = len(used_ids)
    while not call_id or call_id in used_ids:
        number += 1
        call_id = f"call{number:05d}"  # nine letters and digits, which every template takes
    used_ids.add(call_id)
    return given_id, message_call(call_id, name, arguments)


def _take_call(waiting: list[tuple[str, MessageCall]], result: Fields) -> MessageCall:
    """Remove from ``waiting`` the call that ``result`` answers."""
    result_id, name = result.get_name("tool_call_id"), result.get_name("name")
    for place, (call_id, call) in enumerate(waiting):
        # Ids decide where both sides have one. Otherwise the tool's name does, or the order.
        same_tool = name in ("", call["function"]["name"])
        answers = result_id == call_id if result_id and call_id else same_tool
        if answers:
            del waiting[place]
            return call
    raise InputError(
        "a tool result has no call. Put the assistant message with that call just before it."
    )


def _call_arguments(function: Fields) -> Json:
    given = [key for key in _ARGUMENT_KEYS if function.get(key) is not None]
    if len(given) > 1:
        raise InputError(f"they stand under both {given[0]!r} and {given[1]!r}. Keep one.")
    if given:
        return as_arguments(function[given[0]])
    for key, value in function.items():
        if value and key not in _CALL_KEYS:
            raise InputError(f"the call has {key!r:.60} and no 'arguments'. Put them there.")
    return {}


def as_arguments(value: Any) -> Json:
    """A call's arguments, given as an object or as its JSON."""
    if isinstance(value, str):
        value = parse_json(value) if value.strip() else None
    if value is not None and not isinstance(value, dict):
        raise wrong_kind("they", "an object", value)
    return value or {}


def _tool_name(fields: Fields, what: str) -> str:
    if name := fields.get_name("name"):
        return name
    raise InputError(f"{what} has no name. Give the function's name.")


def normalise_tools(raw: Any) -> tuple[Tool, ...]:
    """Accept wrapped, bare (legacy ``functions``) and Anthropic's tool schemas."""
    schemas = []
    for fields in as_objects(parse_if_json(raw or None), "tools"):
        is_namespace = fields.get("type") == "namespace"  # of OpenAI's Responses API
        schemas += as_objects(fields.get("tools"), "a namespace") if is_namespace else [fields]
    tools = tuple(map(_tool, schemas))
    for name, count in Counter(tool["function"]["name"] for tool in tools).items():
        if count > 1:
            raise InputError(
                f"the tool {name!r:.60} is listed {count} times. Keep one, also across namespaces."
            )
    return tools


def _tool(fields: Fields) -> Tool:
    function = as_object(fields.get("function", fields), "a tool's function")
    name = _tool_name(function, "a tool")
    schema = function.either("parameters", "input_schema")
    if schema is None and fields.get("type") == "custom":  # Its calls carry one free text.
        schema = {"type": "object", "properties": {"input": {"type": "string"}}}
    if schema is None:
        refuse_near_misses(function, ("parameters", "input_schema"))
    if schema is not None and not isinstance(schema, dict):
        raise wrong_kind(f"the parameters of {name!r:.60}", "a JSON Schema object", schema)
    description = as_text(function.get("description"), "a tool's description")
    schema = schema or {"type": "object", "properties": {}}
    described = ToolFunction(name=name, description=description, parameters=schema)
    return {"type": "function", "function": described}


def calls_in(messages: Sequence[Message]) -> list[MessageCall]:
    return [call for message in messages for call in message.get("tool_calls", ())]
