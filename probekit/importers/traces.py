"""The exports of LangSmith, Langfuse and OpenTelemetry. Only the calls of a model are read."""

from collections.abc import Iterator
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_if_json, parse_json
from probekit.core.records import Json
from probekit.importers.exchange import (
    Choice,
    Exchange,
    body_or_text,
    ended_by,
    read_request,
    read_response,
)
from probekit.importers.fields import Fields, as_list, as_name, as_object, as_objects

_OTEL_INPUT, _OTEL_OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_OTEL_CALLS = ("chat", "generate_content", "text_completion")
_OTLP_LEVELS = (
    ("resource_spans", "scope_spans", "spans"),
    ("resource_logs", "scope_logs", "log_records"),
)


def is_langsmith(record: Fields) -> bool:
    return "run_type" in record and "messages" not in record


def langsmith_calls(run: Fields) -> Iterator[Fields]:
    if str(run.get("run_type")).lower() in ("llm", "chat_model"):
        yield run
    for child in run.get_objects("child_runs"):
        yield from langsmith_calls(child)


def read_langsmith(run: Fields) -> Exchange:
    inputs = as_object(run.get("inputs"), "inputs")
    if "prompts" in inputs:
        inputs["prompt"] = _only_prompt(inputs.get_list("prompts"))
    if "messages" in inputs:
        inputs["messages"] = _unbatched(inputs["messages"])
    messages, tools = read_request(inputs)
    extra = run.get_object("extra")
    settings = extra.get_object("invocation_params")
    metadata = (extra if extra.get("metadata") else run).get_object("metadata")
    choices = _langsmith_choices(run.get_object("outputs"))
    return Exchange(
        messages,
        ended_by("error", choices) if run.get("error") else choices,
        tools=tools or settings.either("tools", "functions"),
        model=inputs.get("model") or metadata.get("ls_model_name") or settings.get("model"),
        labels=Fields(id=run.get("id"), metadata=metadata),
        trace=run.get_name("trace_id"),
    )


def _langsmith_choices(outputs: Fields) -> list[Choice]:
    if "generations" not in outputs:
        return read_response(outputs.get("messages", outputs) or None)
    choices = []
    for output in as_objects(_unbatched(outputs["generations"]), "generations"):
        message = output.get("message") or {"role": "assistant", "content": output.get("text")}
        choices.append(Choice([message], output.get_object("generation_info").get("finish_reason")))
    return choices


def _unbatched(value: Any) -> Any:
    """LangChain logs a list for each prompt of a batch, and gives each prompt a run of its own."""
    batched = isinstance(value, list) and value and isinstance(value[0], list)
    return _only_prompt(value) if batched else value


def _only_prompt(batch: list[Any]) -> Any:
    if len(batch) != 1:
        raise InputError(f"the run holds {len(batch)} prompts. Log one prompt in each run.")
    return batch[0]


def is_langfuse(record: Fields) -> bool:
    if "messages" in record:
        return False
    page = record.get("data")  # the API lists observations in pages
    if isinstance(page, list) and page and isinstance(page[0], dict):
        record = as_object(page[0], "an observation")
    return "observations" in record or {"trace_id", "type"} <= record.keys()


def langfuse_calls(record: Fields) -> Iterator[Fields]:
    """Each generation in the order of time, with the metadata of its trace."""
    trace = as_object(record.get("trace") or record, "trace")
    listed = record.get("observations") or trace.get("observations") or record.get("data")
    if isinstance(listed, list) and any(isinstance(entry, str) for entry in listed):
        raise InputError("the trace only names its observations. Export the observations.")
    observations = as_objects(listed, "observations") or [record]
    for observation in sorted(observations, key=lambda entry: str(entry.get("start_time"))):
        if str(observation.get("type")).upper() == "GENERATION":
            yield Fields(observation, metadata=_metadata(trace) | _metadata(observation))


def read_langfuse(generation: Fields) -> Exchange:
    messages, tools = read_request(generation.get("input"))
    # Langfuse's LangChain handler appends each tool's schema to the input, as a tool's message.
    schemas = [message["content"] for message in messages if _is_schema(message)]
    choices = read_response(body_or_text(generation.get("output")))
    failed = str(generation.get("level")).upper() == "ERROR"
    return Exchange(
        [message for message in messages if not _is_schema(message)],
        ended_by("error", choices) if failed else choices,
        tools=tools or schemas,
        model=generation.either("model", "provided_model_name"),
        labels=Fields(id=generation.get("id"), metadata=generation["metadata"]),
        trace=as_name(generation.get("trace_id"), "traceId"),
    )


def _metadata(record: Fields) -> Json:
    metadata = parse_if_json(record.get("metadata"))
    return metadata if isinstance(metadata, dict) else {}


def _is_schema(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") != "tool" or len(message) != 2:
        return False
    content = message.get("content")
    schema_keys = ("function", "input_schema", "parameters")
    return isinstance(content, dict) and any(key in content for key in schema_keys)


def is_otel(record: Fields) -> bool:
    if "messages" in record:
        return False
    is_span = "attributes" in record and record.keys() & {"name", "trace_id", "span_id"}
    is_export = any(top in record for top, _, _ in _OTLP_LEVELS)
    return bool(is_span) or is_export or _OTEL_INPUT in record


def otel_calls(record: Fields) -> Iterator[Fields]:
    """The model calls of an OTLP export, or the span itself if it is one."""
    spans = [
        span
        for top, middle, bottom in _OTLP_LEVELS
        for resource in record.get_objects(top)
        for scope in resource.get_objects(middle)
        for span in scope.get_objects(bottom)
    ]
    for span in spans or [record]:
        attributes = _attributes(span)
        operation = attributes.get("gen_ai.operation.name")
        if operation in _OTEL_CALLS or (_OTEL_INPUT in attributes and operation != "execute_tool"):
            yield span


def read_otel(span: Fields) -> Exchange:
    attributes = _attributes(span)
    if _OTEL_INPUT not in attributes:
        raise InputError(f"the span has no {_OTEL_INPUT}. Turn on the capture of message content.")
    messages, replies = _listed(attributes, _OTEL_INPUT), _listed(attributes, _OTEL_OUTPUT)
    if system := parse_if_json(attributes.get("gen_ai.system_instructions")):
        parts = system if isinstance(system, list) else [system]
        messages = [{"role": "system", "parts": parts}, *messages]
    error = attributes.get("error.type")
    whole_run = attributes.get("gen_ai.operation.name") in ("invoke_agent", "invoke_workflow")
    if whole_run and replies:  # An agent's output is all its turns and results, and not choices.
        choices = [Choice(replies, error)]
    else:
        reasons = parse_if_json(attributes.get("gen_ai.response.finish_reasons"))
        if not isinstance(reasons, list) or len(reasons) != len(replies):
            reasons = [None] * len(replies)
        endings = zip(replies, reasons, strict=True)
        choices = [Choice([reply], error or reason) for reply, reason in endings]
    ids = Fields(span.get_object("context") | span)
    metadata = {key: value for key, value in attributes.items() if "." not in key}
    return Exchange(
        messages,
        choices,
        tools=attributes.get("gen_ai.tool.definitions"),
        model=attributes.get("gen_ai.request.model") or attributes.get("gen_ai.response.model"),
        labels=Fields(id=ids.get("span_id"), metadata=metadata),
        trace=ids.get_name("trace_id"),
        whole_run=whole_run,
    )


def _listed(attributes: Json, key: str) -> list[Any]:
    value = attributes.get(key)
    return as_list(parse_json(value) if isinstance(value, str) else value, key)


def _attributes(span: Fields) -> Json:
    """A span's attributes, with those of the event that may hold its messages."""
    attributes = {}
    for holder in (*span.get_objects("events"), span):
        given = holder.get("attributes", holder)
        if isinstance(given, list):
            attributes.update(_otlp_pairs(given))
        else:
            attributes.update(as_object(given or {}, "attributes"))
    return attributes


def _otlp_pairs(listed: list[Any]) -> Json:
    pairs = as_objects(listed, "attributes")
    return {as_name(pair.get("key"), "a key"): _otlp_value(pair.get("value")) for pair in pairs}


def _otlp_value(typed: Any) -> Any:
    """The plain value of one of OTLP's typed ones, such as ``{"intValue": "3"}``."""
    for kind, value in as_object(typed or {}, "an attribute's value").items():
        if kind in ("array_value", "kvlist_value"):
            items = as_list(as_object(value, kind).get("values"), kind)
            return _otlp_pairs(items) if kind == "kvlist_value" else list(map(_otlp_value, items))
        return parse_json(value) if kind == "int_value" and isinstance(value, str) else value
    return None
