"""Bring messages and tools in any variant of OpenAI's chat shape to the one that `State` holds."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located, parse_if_json, parse_json
from probekit.core.records import Json, Message, MessageCall, Tool, message_call
from probekit.importers.fields import (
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

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "function": "tool",
}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", "status", *_ARGUMENT_KEYS}
_TURN_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
# Other clients keep a part of the message under these, which would be lost without a word.
_UNREAD = ("parts", "audio", "images", "image", "files", "attachments", "invalid_tool_calls")


def normalise_messages(raw: Any) -> tuple[Message, ...]:
    """Give every message string content, and every call dict arguments and an id of its own."""
    conversation = Conversation()
    return tuple(conversation.add(message) for message in as_list(raw, "messages"))


def plain_message(fields: Json) -> Json:
    """One message with a known role, text for content, and its reasoning and calls in place."""
    role = _ROLES.get(as_name(fields.get("role"), "role").lower())
    if role is None:
        found = fields.get("role")
        raise InputError(f"the role is {found!r:.40}. Use system, user, assistant or tool.")
    _refuse_unread(fields, role)
    if role != "assistant":
        return fields | {"role": role, "content": content_text(fields.get("content"), role)}
    parts = split_reasoning(fields.get("content"))
    given = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking")
    if not given:
        details = as_parts(fields.get("reasoning_details") or fields.get("thinking_blocks") or [])
        given = "\n".join(filter(None, map(reasoning_text, details)))
    thoughts = (as_text(given, "reasoning"), parts.get("reasoning_content"))
    calls = as_objects(fields.get("tool_calls"), "tool_calls")
    if fields.get("function_call") and not calls:
        calls = [{"function": fields["function_call"]}]
    return fields | {
        "role": role,
        "content": content_text(parts["content"]) or as_text(fields.get("refusal"), "refusal"),
        "reasoning_content": "\n".join(dict.fromkeys(filter(None, thoughts))),
        "tool_calls": calls,
    }


def _refuse_unread(fields: Json, role: str) -> None:
    unread = [*_UNREAD]
    if not fields.get("content"):
        unread += ["text", "value", "message", "output", "result", "response"]
    if role in ("system", "user"):
        unread += ["tool_calls", "function_call"]
    for key in unread:
        if fields.get(key):
            raise InputError(
                f"it has {key!r}, which is not read in a {role} message. Remove it, or give "
                "its text as 'content'."
            )
    worded = {key: None if isinstance(v, int | float) else v for key, v in fields.items()}
    refuse_near_misses(worded, ("content", *_TURN_KEYS) if role == "assistant" else ("content",))


class Conversation:
    """Normalises messages in order, pairing each result with its call."""

    def __init__(self) -> None:
        self._count = 0
        self._ids: set[str] = set()
        self._waiting: list[tuple[str, MessageCall]] = []  # each with its id in the file

    def add(self, raw: Any) -> Message:
        self._count += 1
        with located(f"message {self._count}"):
            fields = plain_message(as_object(raw, "it"))
            role = fields["role"]
            message: Message = {"role": role, "content": fields["content"]}
            if role == "tool":
                return self._result(message, fields)
            self._waiting = []
            return self._turn(message, fields) if role == "assistant" else message

    def _turn(self, message: Message, fields: Json) -> Message:
        if len(fields["tool_calls"]) > MAX_CALLS:
            raise InputError(f"it makes more than {MAX_CALLS} calls. Split it.")
        if fields["reasoning_content"]:
            message["reasoning_content"] = fields["reasoning_content"]
        if fields["tool_calls"]:
            message["tool_calls"] = [self._call(call) for call in fields["tool_calls"]]
        return message

    def _call(self, fields: Json) -> MessageCall:
        function = as_object(fields.get("function", fields), "a call's function")
        name = _tool_name(function, "a call")
        with located(f"the arguments of {name!r:.60}"):
            arguments = _call_arguments(function)
        given = unique = as_name(fields.get("call_id") or fields.get("id"), "a call's id")
        number = len(self._ids)
        while not unique or unique in self._ids:
            number += 1
            unique = f"call{number:05d}"  # nine letters and digits, which every template takes
        self._ids.add(unique)
        call = message_call(unique, name, arguments)
        self._waiting.append((given, call))
        return call

    def _result(self, message: Message, fields: Json) -> Message:
        given = as_name(fields.get("tool_call_id"), "tool_call_id")
        name = as_name(fields.get("name"), "name")
        for place, (call_id, call) in enumerate(self._waiting):
            called = call["function"]["name"]
            # Ids decide where both sides have one. Otherwise the tool's name does, or the order.
            answers = given == call_id if given and call_id else name in ("", called)
            if answers:
                del self._waiting[place]
                message["tool_call_id"] = call["id"]
                return message | {"name": called} if name else message
        raise InputError(
            "a tool result has no call. Put the assistant message with that call just before it."
        )


def _call_arguments(function: Json) -> Json:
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


def _tool_name(fields: Json, what: str) -> str:
    if name := as_name(fields.get("name"), "name"):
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


def _tool(fields: Json) -> Tool:
    function = as_object(fields.get("function", fields), "a tool's function")
    name = _tool_name(function, "a tool")
    schema = function.get("parameters") or function.get("input_schema")
    if schema is None and fields.get("type") == "custom":  # Its calls carry one free text.
        schema = {"type": "object", "properties": {"input": {"type": "string"}}}
    if schema is None:
        refuse_near_misses(function, ("parameters", "input_schema"))
    if schema is not None and not isinstance(schema, dict):
        raise wrong_kind(f"the parameters of {name!r:.60}", "a JSON Schema object", schema)
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": as_text(function.get("description"), "a tool's description"),
            "parameters": schema or {"type": "object", "properties": {}},
        },
    }


def calls_in(messages: Sequence[Message]) -> list[MessageCall]:
    return [call for message in messages for call in message.get("tool_calls", ())]
