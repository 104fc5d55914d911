"""Anthropic's Messages format, in which calls and results are blocks of a message's content."""

from probekit.core.records import Json
from probekit.importers import openai_chat
from probekit.importers.fields import as_objects
from probekit.importers.parts import as_parts, part_kind
from probekit.importers.transcript import tool_call

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
read = openai_chat.read


def recognises(fields: Json) -> bool:
    if not isinstance(fields.get("messages"), list):
        return False
    tools = fields.get("tools") if isinstance(fields.get("tools"), list) else None
    return (
        "system" in fields
        or any("input_schema" in tool for tool in as_objects(tools, "tools"))
        or any(is_message(message) for message in as_objects(fields["messages"], "messages"))
    )


def is_message(message: Json) -> bool:
    content = message.get("content")
    if not isinstance(content, list) or str(message.get("role")).lower() in ("tool", "function"):
        return False
    return any(part_kind(block) in _OWN_BLOCKS for block in as_parts(content))


def convert(message: Json) -> list[Json]:
    """One message, as its tool results and then whatever else it says."""
    calls, results, rest = [], [], []
    for block in as_parts(message["content"]):
        if part_kind(block) == "tool_use":
            calls.append(tool_call(block.get("name"), block.get("input"), block.get("id")))
        elif part_kind(block) == "tool_result":
            call_id = block.get("tool_use_id")
            results += [{"role": "tool", "tool_call_id": call_id, "content": block.get("content")}]
        else:
            rest.append(block)
    # LangChain lists each call twice: as a block, and under the key that it reads itself.
    own = message | {"content": rest, "tool_calls": message.get("tool_calls") or calls}
    return [*results, own] if calls or rest else results
