"""ShareGPT's ``conversations``, with LLaMA-Factory's roles for calls and results."""

from probekit.core.errors import InputError
from probekit.core.files import parse_json
from probekit.core.records import Json
from probekit.importers.exchange import Exchange, others, sent
from probekit.importers.fields import as_name, as_objects, as_text
from probekit.importers.transcript import CONTINUES
from probekit.turns.blocks import split_block

_CALLS = ("function_call", "tool_call")
_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response", "tool_response"), "tool")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def recognises(fields: Json) -> bool:
    return "conversations" in fields and "messages" not in fields


def read(fields: Json) -> Exchange:
    for key in _MEDIA:
        if fields.get(key):
            raise InputError(f"it has {key!r}, which is not text. Remove the conversation.")
    body = {key: fields.get(key) for key in ("system", "tools")}
    messages, tools = sent(body | {"messages": fields["conversations"]})
    labels = others(fields, "conversations", *body)
    return Exchange(messages, (), tools, fields.get("model"), labels)


def is_message(message: Json) -> bool:
    role = str(message.get("role")).lower()
    return ("from" in message and "role" not in message) or role in _CALLS or role in _ROLES


def convert(message: Json) -> list[Json]:
    role = as_name(message.get("role", message.get("from")), "from").lower()
    if "value" in message:
        message = others(message, "value") | {"content": message["value"]}
    if role not in _CALLS:
        return [message | {"role": _ROLES.get(role, role)}]
    turn = {"role": "assistant", CONTINUES: True}
    calls = message.get("content")
    if not isinstance(calls, dict | list):
        thought, text = split_block(as_text(calls, "a call"))
        if not (text or "").lstrip().startswith(("{", "[")):
            return [turn | {"content": calls}]  # tags, which are read with all other text
        turn, calls = turn | {"reasoning_content": thought}, parse_json(text or "")
    listed = as_objects(calls if isinstance(calls, list) else [calls], "the calls")
    return [turn | {"tool_calls": listed}]
