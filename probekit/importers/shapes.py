"""Convert one message from any client's shape to OpenAI's chat shape."""

from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_json
from probekit.importers.fields import Fields, as_list, as_name, as_object, as_objects, as_text
from probekit.importers.parts import as_parts, part_kind, reasoning_text
from probekit.importers.transcript import tool_call
from probekit.turns.blocks import split_block

CONTINUES = "_continues"
"""Marks a message that belongs to the same turn as the assistant's message before it."""

_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_LANGCHAIN_KINDS = ("human", "ai", "system", "tool", "function", "chat")
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant"}
# These blocks repeat what `tool_calls` lists.
_LANGCHAIN_CALLS = ("tool_call", "tool_use", "function_call", "tool_call_chunk")
_SHAREGPT_CALLS = ("function_call", "tool_call")
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}


def to_openai(message: Fields) -> list[Fields]:
    """The message in OpenAI's shape. One that holds tool results becomes several.

    It passes through every converter, since one shape may wrap another. Each converter returns a
    message that is not in its shape as it is.
    """
    messages = [message]
    for convert in (_langchain, _sharegpt, _opentelemetry, _anthropic, _responses_item):
        messages = [converted for given in messages for converted in convert(given)]
    return messages


def is_langchain(message: Fields) -> bool:
    kind = _langchain_kind(message.get("type"))
    return "lc" in message or "additional_kwargs" in message or kind in _LANGCHAIN_KINDS


def _langchain_kind(name: Any) -> str:
    """``ai`` for each of ``ai``, ``AIMessage`` and ``AIMessageChunk``."""
    return str(name).lower().removesuffix("chunk").removesuffix("message")


def _langchain(message: Fields) -> list[Fields]:
    """LangChain's messages, as ``dumpd``, ``messages_to_dict`` or ``model_dump`` writes them."""
    if not is_langchain(message):
        return [message]
    role = message.get("type")
    if "lc" in message:
        role = (as_list(message.get("id"), "a message's id") or [None])[-1]
        message = as_object(message.get("kwargs"), "kwargs")
    elif "content" not in message and "data" in message:
        message = as_object(message["data"], "data")
    if (kind := _langchain_kind(role)) in _LANGCHAIN_KINDS:
        role = _LANGCHAIN_ROLES.get(kind, kind)
    if message.get("invalid_tool_calls"):
        raise InputError("LangChain could not parse one of its calls. Remove the transcript.")
    extra, ending = message.get_object("additional_kwargs"), message.get_object("response_metadata")
    message = message.without("type", "additional_kwargs", "status")
    message["role"] = message.get("role") or role
    for key in ("tool_calls", "function_call", "reasoning_content", "refusal", "audio"):
        message[key] = message.get(key) or extra.get(key)
    reason = ending.either("finish_reason", "stop_reason", "done_reason", "status")
    message["finish_reason"] = reason or None
    if message["role"] == "assistant" and isinstance(message.get("content"), list):
        parts = as_parts(message["content"])
        message["content"] = [part for part in parts if part_kind(part) not in _LANGCHAIN_CALLS]
        calls = [part for part in parts if part_kind(part) in _LANGCHAIN_CALLS]
        message["tool_calls"] = message["tool_calls"] or calls
    return [message]


def _sharegpt(message: Fields) -> list[Fields]:
    """ShareGPT's ``from`` and ``value``, with LLaMA-Factory's roles for calls and results."""
    has_its_role = str(message.get("role")).lower() in (*_SHAREGPT_CALLS, *_SHAREGPT_ROLES)
    if not has_its_role and ("role" in message or "from" not in message):
        return [message]
    role = as_name(message.get("role", message.get("from")), "from").lower()
    if "value" in message:
        message = Fields(message.without("value"), content=message["value"])
    if role not in _SHAREGPT_CALLS:
        return [Fields(message, role=_SHAREGPT_ROLES.get(role, role))]
    calls, thought = message.get("content"), None
    if not isinstance(calls, dict | list):
        thought, text = split_block(as_text(calls, "a call"))
        if not text or not text.lstrip().startswith(("{", "[")):
            return [_continuation(content=calls)]  # tags, which are read with all other text
        calls = parse_json(text)
    calls = as_objects(calls if isinstance(calls, list) else [calls], "the calls")
    return [_continuation(reasoning_content=thought, tool_calls=calls)]


def _opentelemetry(message: Fields) -> list[Fields]:
    """OpenTelemetry's GenAI conventions, in which a message is a list of ``parts``."""
    if "parts" not in message or message.get("content"):
        return [message]
    calls, results, rest = [], [], []
    for part in as_parts(message["parts"]):
        if part_kind(part) == "tool_call":
            calls.append(part)
        elif part_kind(part) == "tool_call_response":
            # The conventions' schema says "response", and Pydantic AI writes "result".
            if "response" not in part and "result" not in part:
                raise InputError("a tool's result has no 'response'. Capture message content.")
            results.append(_result(part.get("id"), part.get("response", part.get("result"))))
        else:
            rest.append(part)
    message = Fields(message.without("parts"), content=rest)
    if calls:
        message["tool_calls"] = calls
    return [*results, message] if calls or rest or not results else results


def is_anthropic(message: Fields) -> bool:
    content = message.get("content")
    if not isinstance(content, list) or str(message.get("role")).lower() in ("tool", "function"):
        return False
    return any(part_kind(block) in _ANTHROPIC_BLOCKS for block in as_parts(content))


def _anthropic(message: Fields) -> list[Fields]:
    """Anthropic's messages, in which calls and results are blocks of the content."""
    if not is_anthropic(message):
        return [message]
    calls, results, rest = [], [], []
    for block in as_parts(message["content"]):
        if part_kind(block) == "tool_use":
            calls.append(tool_call(block.get("name"), block.get("input"), block.get("id")))
        elif part_kind(block) == "tool_result":
            results.append(_result(block.get("tool_use_id"), block.get("content")))
        else:
            rest.append(block)
    # LangChain lists each call twice: as a block, and under the key that it reads itself.
    message = Fields(message, content=rest, tool_calls=message.get("tool_calls") or calls)
    return [*results, message] if calls or rest else results


def _responses_item(item: Fields) -> list[Fields]:
    """OpenAI's Responses API, in which reasoning, calls and results are items beside messages."""
    if "type" not in item or ("role" in item and item["type"] != "message"):
        return [item]
    kind = as_name(item["type"], "an item's type").lower()
    turn = _continuation(finish_reason=item.get("status"))
    if kind == "message":
        return [Fields(item | turn) if item.get("role") == "assistant" else item]
    if kind == "reasoning":
        return [Fields(turn, reasoning_content=reasoning_text(item))]
    if kind in ("function_call", "custom_tool_call"):
        arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
        call = tool_call(item.get("name"), arguments, item.get("call_id"))
        return [Fields(turn, tool_calls=[call])]
    if kind in ("function_call_output", "custom_tool_call_output"):
        return [_result(item.get("call_id"), item.get("output"))]
    raise InputError(f"it is an item of type {kind!r:.40}, which is not read. Remove the item.")


def _continuation(**values: Any) -> Fields:
    return Fields({"role": "assistant", CONTINUES: True} | values)


def _result(call_id: Any, content: Any) -> Fields:
    return Fields(role="tool", tool_call_id=call_id, content=content)
