"""Give the arguments of tag syntaxes, which carry only text, the types of the tool's schema."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from probekit.core.records import Tool, ToolCall
from probekit.turns.values import Malformed, expression, literal, read_value

_MAX_SCHEMAS = 100  # references may form a circle


@dataclass(frozen=True)
class Untyped:
    """An argument as it stood between its tags."""

    text: str
    marked_as_text: bool = False


def with_types(calls: Sequence[ToolCall], tools: Sequence[Tool]) -> list[ToolCall]:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    typed = []
    for call in calls:
        arguments = dict(call.arguments)
        for key, value in call.arguments.items():
            if isinstance(value, Untyped):
                arguments[key] = _value(value, _types(schemas.get(call.tool), key))
        typed.append(ToolCall(call.tool, arguments))
    return typed


def _types(parameters: Any, key: str) -> set[str]:
    """The JSON types that a tool's schema allows for an argument. Empty if it does not say."""
    found: set[str] = set()
    waiting = [_follow(parameters, ["properties", key])]
    for _ in range(_MAX_SCHEMAS):
        if not waiting:
            break
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        named = schema.get("type") or []
        found.update(str(name).lower() for name in (named if isinstance(named, list) else [named]))
        if isinstance(schema.get("enum"), list) and all(isinstance(v, str) for v in schema["enum"]):
            found.add("string")
        if isinstance(schema.get("$ref"), str):
            waiting.append(_follow(parameters, schema["$ref"].split("/")[1:]))
        for union in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(union), list):
                waiting += schema[union]
    return found


def _follow(value: Any, path: Sequence[str]) -> Any:
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _value(argument: Untyped, types: set[str]) -> Any:
    text, word = argument.text, argument.text.strip().lower()
    if argument.marked_as_text and (not types or "string" in types):
        return text
    if "null" in types and word in ("null", "none"):
        return None
    if types - {"null"} == {"string"}:
        return text
    if "string" in types or not types:
        return _lossless(text)
    if "boolean" in types and word in ("true", "false"):
        return word == "true"
    if types & {"integer", "number"}:
        with suppress(ValueError):
            return int(word)
        with suppress(ValueError):
            if math.isfinite(float(word)):
                return float(word)
    value = _lossless(text.strip())
    return text if isinstance(value, str) else value


def _lossless(text: str) -> Any:
    """Without a type to go by, text becomes a value only if nothing is lost: 007 stays text."""
    try:
        if text.startswith(("{", "[")):
            value, end = read_value(text, 0)
            return value if end == len(text) else text
        value = literal(expression(text)) if len(text) < 24 else text
    except Malformed:
        return text
    return value if text in (str(value), json.dumps(value)) and text[:1] != '"' else text
