"""Langfuse's traces and observations. Those of type ``GENERATION`` are read."""

from collections.abc import Iterator
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_if_json
from probekit.core.records import Json
from probekit.importers.exchange import Choice, Exchange, body_or_text, received, sent
from probekit.importers.fields import as_name, as_object, as_objects


def recognises(fields: Json) -> bool:
    if "messages" in fields:
        return False
    page = fields.get("data")  # the API lists observations in pages
    if isinstance(page, list) and page and isinstance(page[0], dict):
        fields = as_object(page[0], "an observation")
    return "observations" in fields or {"trace_id", "type"} <= fields.keys()


def split(fields: Json) -> Iterator[Json]:
    """Each generation in the order of time, with the metadata of its trace."""
    trace = as_object(fields.get("trace") or fields, "trace")
    listed = fields.get("observations") or trace.get("observations") or fields.get("data")
    if isinstance(listed, list) and any(isinstance(each, str) for each in listed):
        raise InputError("the trace only names its observations. Export the observations.")
    observations = as_objects(listed, "observations") or [fields]
    for each in sorted(observations, key=lambda each: str(each.get("start_time"))):
        if str(each.get("type")).upper() == "GENERATION":
            yield each | {"metadata": _metadata(trace) | _metadata(each)}


def read(generation: Json) -> Exchange:
    messages, tools = sent(generation.get("input"))
    # Langfuse's LangChain handler appends each tool's schema to the input, as a tool's message.
    schemas = [message["content"] for message in messages if _is_schema(message)]
    choices = received(body_or_text(generation.get("output")))
    if str(generation.get("level")).upper() == "ERROR":
        choices = [Choice(choice.messages, "error") for choice in choices]
    return Exchange(
        [message for message in messages if not _is_schema(message)],
        choices,
        tools or schemas,
        generation.get("model") or generation.get("provided_model_name"),
        {"id": generation.get("id"), "metadata": generation["metadata"]},
        as_name(generation.get("trace_id"), "traceId"),
    )


def _metadata(fields: Json) -> Json:
    metadata = parse_if_json(fields.get("metadata"))
    return metadata if isinstance(metadata, dict) else {}


def _is_schema(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") != "tool" or len(message) != 2:
        return False
    content = message.get("content")
    return isinstance(content, dict) and bool(
        content.keys() & {"function", "input_schema", "parameters"}
    )
