"""OpenTelemetry's GenAI conventions: spans or events, whose messages are lists of ``parts``."""

from collections.abc import Iterator
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_if_json, parse_json
from probekit.core.records import Json
from probekit.importers.exchange import Choice, Exchange, others
from probekit.importers.fields import as_list, as_name, as_object, as_objects
from probekit.importers.parts import as_parts, part_kind

_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_MODEL_CALLS = ("chat", "generate_content", "text_completion")
_LEVELS = (
    ("resource_spans", "scope_spans", "spans"),
    ("resource_logs", "scope_logs", "log_records"),
)


def recognises(fields: Json) -> bool:
    if "messages" in fields:
        return False
    is_span = "attributes" in fields and fields.keys() & {"name", "trace_id", "span_id"}
    return bool(is_span) or _INPUT in fields or any(top in fields for top, _, _ in _LEVELS)


def split(fields: Json) -> Iterator[Json]:
    """The model calls of an OTLP export, or the span itself if it is one."""
    spans = [
        span
        for top, middle, bottom in _LEVELS
        for resource in as_objects(fields.get(top), top)
        for scope in as_objects(resource.get(middle), middle)
        for span in as_objects(scope.get(bottom), bottom)
    ]
    for span in spans or [fields]:
        attributes = _attributes(span)
        operation = attributes.get("gen_ai.operation.name")
        if operation in _MODEL_CALLS or (_INPUT in attributes and operation != "execute_tool"):
            yield span


def read(span: Json) -> Exchange:
    attributes = _attributes(span)
    if _INPUT not in attributes:
        raise InputError(f"the span has no {_INPUT}. Turn on the capture of message content.")
    messages, replies = (_listed(attributes, key) for key in (_INPUT, _OUTPUT))
    if system := parse_if_json(attributes.get("gen_ai.system_instructions")):
        parts = system if isinstance(system, list) else [system]
        messages = [{"role": "system", "parts": parts}, *messages]
    reasons = parse_if_json(attributes.get("gen_ai.response.finish_reasons"))
    if not isinstance(reasons, list) or len(reasons) != len(replies):
        reasons = [None] * len(replies)
    choices = [
        Choice([reply], attributes.get("error.type") or reason)
        for reply, reason in zip(replies, reasons, strict=True)
    ]
    # An agent's span lists all its turns and their results as output, and not choices.
    whole_run = attributes.get("gen_ai.operation.name") in ("invoke_agent", "invoke_workflow")
    if whole_run and replies:
        choices = [Choice(replies, attributes.get("error.type"))]
    ids = as_object(span.get("context") or {}, "context") | span
    own = {key: value for key, value in attributes.items() if "." not in key}
    return Exchange(
        messages,
        choices,
        attributes.get("gen_ai.tool.definitions"),
        attributes.get("gen_ai.request.model") or attributes.get("gen_ai.response.model"),
        {"id": ids.get("span_id"), "metadata": own},
        as_name(ids.get("trace_id"), "trace_id"),
        whole_run,
    )


def is_message(message: Json) -> bool:
    return "parts" in message and not message.get("content")


def convert(message: Json) -> list[Json]:
    calls, results, rest = [], [], []
    for part in as_parts(message["parts"]):
        if part_kind(part) == "tool_call":
            calls.append(part)
        elif part_kind(part) == "tool_call_response":
            # The conventions' schema says "response", and Pydantic AI writes "result".
            key = next((key for key in ("response", "result") if key in part), None)
            if key is None:
                raise InputError("a tool's result has no 'response'. Capture message content.")
            results.append({"role": "tool", "tool_call_id": part.get("id"), "content": part[key]})
        else:
            rest.append(part)
    own = others(message, "parts") | {"content": rest} | ({"tool_calls": calls} if calls else {})
    return [*results, own] if calls or rest or not results else results


def _listed(attributes: Json, key: str) -> list[Any]:
    value = attributes.get(key)
    return as_list(parse_json(value) if isinstance(value, str) else value, key)


def _attributes(span: Json) -> Json:
    """A span's attributes, with those of the event that may hold its messages."""
    found: Json = {}
    for holder in (*as_objects(span.get("events"), "events"), span):
        given = holder.get("attributes", holder)
        found |= _pairs(given) if isinstance(given, list) else as_object(given or {}, "attributes")
    return found


def _pairs(listed: Any) -> Json:
    pairs = as_objects(listed, "attributes")
    return {as_name(pair.get("key"), "a key"): _value(pair.get("value")) for pair in pairs}


def _value(typed: Any) -> Any:
    """The plain value of one of OTLP's typed ones, such as ``{"intValue": "3"}``."""
    for kind, value in as_object(typed or {}, "an attribute's value").items():
        if kind in ("array_value", "kvlist_value"):
            items = as_list(as_object(value, kind).get("values"), kind)
            return _pairs(items) if kind == "kvlist_value" else [_value(item) for item in items]
        return parse_json(value) if kind == "int_value" and isinstance(value, str) else value
    return None
