"""OpenAI's Responses API, in which reasoning, calls and results are items beside the messages."""

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers.exchange import Exchange, others, received, sent
from probekit.importers.fields import as_name
from probekit.importers.parts import reasoning_text
from probekit.importers.transcript import CONTINUES, tool_call

_READ = ("input", "instructions", "tools", "output", "response", "status")


def recognises(fields: Json) -> bool:
    if "input" not in fields or "messages" in fields:
        return fields.get("object") == "response" and "messages" not in fields
    return isinstance(fields["input"], list) or "model" in fields or "response" in fields


def read(fields: Json) -> Exchange:
    if "input" not in fields:
        raise InputError("it is a response without its request. Log 'input' beside 'output'.")
    messages, tools = sent(fields)
    response = fields.get("response")
    if fields.get("output") is not None:
        response = {"output": fields["output"], "status": fields.get("status")}
    return Exchange(
        messages, received(response), tools, fields.get("model"), others(fields, *_READ)
    )


def is_message(item: Json) -> bool:
    return "type" in item and ("role" not in item or item["type"] == "message")


def convert(item: Json) -> list[Json]:
    kind = as_name(item["type"], "an item's type").lower()
    turn = {"role": "assistant", "finish_reason": item.get("status"), CONTINUES: True}
    if kind == "message":
        return [item | (turn if item.get("role") == "assistant" else {})]
    if kind == "reasoning":
        return [turn | {"reasoning_content": reasoning_text(item)}]
    if kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments") if "input" not in item else {"input": item["input"]}
        return [
            turn | {"tool_calls": [tool_call(item.get("name"), arguments, item.get("call_id"))]}
        ]
    if kind in ("function_call_output", "custom_tool_call_output"):
        return [
            {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        ]
    raise InputError(f"it is an item of type {kind!r:.40}, which is not read. Remove the item.")
