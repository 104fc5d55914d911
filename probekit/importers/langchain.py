"""LangChain's messages, as ``dumpd``, ``messages_to_dict`` or ``model_dump`` writes them."""

from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers import openai_chat
from probekit.importers.exchange import others
from probekit.importers.fields import as_list, as_object, as_objects
from probekit.importers.parts import as_parts, part_kind

_ROLES = {"human": "user", "ai": "assistant"} | {
    name: name for name in ("system", "tool", "function", "chat")
}
# These blocks repeat what `tool_calls` lists.
_CALL_BLOCKS = ("tool_call", "tool_use", "function_call", "tool_call_chunk")
read = openai_chat.read


def recognises(fields: Json) -> bool:
    messages = fields.get("messages")
    return isinstance(messages, list) and any(map(is_message, as_objects(messages, "messages")))


def is_message(message: Json) -> bool:
    return "lc" in message or "additional_kwargs" in message or _kind(message.get("type")) in _ROLES


def convert(message: Json) -> list[Json]:
    kind = message.get("type")
    if "lc" in message:
        kind = (as_list(message.get("id"), "a message's id") or [None])[-1]
        message = as_object(message.get("kwargs"), "kwargs")
    elif "content" not in message and "data" in message:
        message = as_object(message["data"], "data")
    if message.get("invalid_tool_calls"):
        raise InputError("LangChain could not parse one of its calls. Remove the transcript.")
    extra = as_object(message.get("additional_kwargs") or {}, "additional_kwargs")
    ending = as_object(message.get("response_metadata") or {}, "response_metadata")
    own = others(message, "type", "additional_kwargs", "status")
    own["role"] = message.get("role") or _ROLES.get(_kind(kind), kind)
    for key in ("tool_calls", "function_call", "reasoning_content", "refusal", "audio"):
        own[key] = own.get(key) or extra.get(key)
    endings = ("finish_reason", "stop_reason", "done_reason", "status")
    own["finish_reason"] = next(filter(None, map(ending.get, endings)), None)
    if own["role"] == "assistant" and isinstance(own.get("content"), list):
        parts = as_parts(own["content"])
        own["content"] = [part for part in parts if part_kind(part) not in _CALL_BLOCKS]
        blocks = [part for part in parts if part_kind(part) in _CALL_BLOCKS]
        own["tool_calls"] = own["tool_calls"] or blocks
    return [own]


def _kind(name: Any) -> str:
    """``ai`` for each of ``ai``, ``AIMessage`` and ``AIMessageChunk``."""
    return str(name).lower().removesuffix("chunk").removesuffix("message")
