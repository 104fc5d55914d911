"""Anthropic's Messages format, in which calls and results are blocks of a message's content."""

from typing import Any

from probekit.importers import openai_chat
from probekit.importers.fields import as_objects
from probekit.importers.messages import part_kind
from probekit.importers.transcript import Transcript, as_parts, split_reasoning, tool_call
from probekit.records import Json

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def recognises(fields: Json) -> bool:
    if "messages" not in fields:
        return False
    messages = as_objects(fields["messages"], "messages")
    return (
        "system" in fields
        or any("input_schema" in tool for tool in as_objects(fields.get("tools"), "tools"))
        or any(part_kind(b) in _OWN_BLOCKS for m in messages for b in _blocks(m.get("content")))
    )


def read(fields: Json) -> Transcript:
    messages = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    for message in as_objects(fields["messages"], "messages"):
        messages += _convert(message)
    return openai_chat.read(fields | {"messages": messages})


def _blocks(content: Any) -> list[Json]:
    return as_parts(content) if isinstance(content, list) else []


def _convert(message: Json) -> list[Json]:
    """One message, as its tool results and then whatever else it says."""
    if not (blocks := _blocks(message.get("content"))):
        return [message]
    calls, results, rest = [], [], []
    for block in blocks:
        if part_kind(block) == "tool_use":
            calls.append(tool_call(block.get("name"), block.get("input"), block.get("id")))
        elif part_kind(block) == "tool_result":
            call_id = block.get("tool_use_id")
            results += [{"role": "tool", "tool_call_id": call_id, "content": block.get("content")}]
        else:
            rest.append(block)
    own = message | split_reasoning(rest) | ({"tool_calls": calls} if calls else {})
    return [*results, own] if calls or rest else results
