"""Read the arguments that models write, with the slips that are unambiguous.

Tag syntaxes carry only text, so their arguments take the types of the tool's schema.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from probekit.core.records import Tool, ToolCall

MAX_DEPTH = 64
_MAX_SCHEMAS = 100  # references may form a circle
NAME = r"[\w-]+(?:\.[\w-]+)*"
"""A tool's name."""
DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_PART = re.compile(r"""\"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|["'\[\]{}()]""", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}


class Malformed(ValueError):
    """Text that starts a call and is not one."""


def closing(text: str, start: int) -> int | None:
    """The offset past the bracket that closes the one at ``start``, or None if none does."""
    depth = 0
    for part in _PART.finditer(text, start):
        if part[0] in ("'", '"'):
            return None
        depth += DEPTH_CHANGE.get(part[0], 0)
        if depth == 0:
            return part.end()
        if depth > MAX_DEPTH:
            return None
    return None


def read_value(text: str, start: int) -> tuple[Any, int]:
    """The JSON or Python literal whose bracket opens at ``start``, and the offset past it."""
    end = closing(text, start) if text.startswith(("{", "["), start) else None
    if end is None:
        raise Malformed("no whole value")
    try:
        # Not strict: models write real line breaks inside strings.
        return json.loads(text[start:end], strict=False, parse_constant=str), end
    except ValueError:
        return _literal(_expression(text[start:end])), end


def read_object(text: str, start: int) -> tuple[dict[str, Any], int]:
    value, end = read_value(text, start)
    if not isinstance(value, dict):
        raise Malformed("not an object")
    return value, end


def as_arguments(value: object) -> dict[str, Any]:
    """The arguments of a JSON call, which are an object or the text of one."""
    if isinstance(value, str):
        return read_object(value.strip(), 0)[0]
    if not isinstance(value, dict):
        raise Malformed("arguments are not an object")
    return value


def read_keywords(text: str, start: int, names: Sequence[str] = ()) -> tuple[dict[str, Any], int]:
    """The arguments of a ``(key="text")`` that opens at ``start``, and the offset past it.

    Arguments without a name take ``names``, in order.
    """
    end = closing(text, start)
    node = _expression("f" + text[start:end]) if end else None
    if end is None or not isinstance(node, ast.Call):
        raise Malformed("not a call")
    if len(node.args) > len(names) or any(keyword.arg is None for keyword in node.keywords):
        raise Malformed("an argument without a name")
    given = dict(zip(names, node.args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
    return {name: _literal(value) for name, value in given.items()}, end


def _expression(source: str) -> ast.expr:
    """Parse a Python expression. Nothing is evaluated."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Malformed("not an expression") from error


def _literal(node: ast.expr | None) -> Any:
    """The JSON value that a Python expression spells."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_key(key): _literal(value) for key, value in zip(keys, values, strict=True)}
    raise Malformed("not a literal")


def _key(node: ast.expr | None) -> str:
    return node.id if isinstance(node, ast.Name) else str(_literal(node))


@dataclass(frozen=True)
class Untyped:
    """An argument as it stood between its tags."""

    text: str
    marked_as_text: bool = False


def with_types(calls: Sequence[ToolCall], tools: Sequence[Tool]) -> list[ToolCall]:
    """The calls, with a value of the schema's type in place of each `Untyped` argument."""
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
    types: set[str] = set()
    waiting = [_follow(parameters, ["properties", key])]
    for _ in range(_MAX_SCHEMAS):
        if not waiting:
            break
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        named = schema.get("type") or []
        types.update(str(name).lower() for name in (named if isinstance(named, list) else [named]))
        if isinstance(schema.get("enum"), list) and all(isinstance(v, str) for v in schema["enum"]):
            types.add("string")
        if isinstance(schema.get("$ref"), str):
            waiting.append(_follow(parameters, schema["$ref"].split("/")[1:]))
        for union in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(union), list):
                waiting += schema[union]
    return types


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
        value = _literal(_expression(text)) if len(text) < 24 else text
    except Malformed:
        return text
    return value if text in (str(value), json.dumps(value)) and text[:1] != '"' else text
