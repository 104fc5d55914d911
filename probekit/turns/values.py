"""Read the JSON-like values that models write, with the slips that are unambiguous."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

MAX_DEPTH = 64
NAME = r"[\w-]+(?:\.[\w-]+)*"
"""A tool's name."""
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
        depth += (part[0] in ("[", "{", "(")) - (part[0] in ("]", "}", ")"))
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
        return literal(expression(text[start:end])), end


def read_object(text: str, start: int) -> tuple[dict[str, Any], int]:
    value, end = read_value(text, start)
    if not isinstance(value, dict):
        raise Malformed("not an object")
    return value, end


def read_keywords(text: str, start: int, names: Sequence[str] = ()) -> tuple[dict[str, Any], int]:
    """The arguments of a ``(key="text")`` that opens at ``start``, and the offset past it.

    Arguments without a name take ``names``, in order.
    """
    end = closing(text, start)
    node = expression("f" + text[start:end]) if end else None
    if end is None or not isinstance(node, ast.Call):
        raise Malformed("not a call")
    if len(node.args) > len(names) or any(keyword.arg is None for keyword in node.keywords):
        raise Malformed("an argument without a name")
    given = dict(zip(names, node.args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
    return {name: literal(value) for name, value in given.items()}, end


def expression(source: str) -> ast.expr:
    """Parse a Python expression. Nothing is evaluated."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Malformed("not an expression") from error


def literal(node: ast.expr | None) -> Any:
    """The JSON value that a Python expression spells."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {_key(key): literal(value) for key, value in zip(keys, values, strict=True)}
    raise Malformed("not a literal")


def _key(node: ast.expr | None) -> str:
    return node.id if isinstance(node, ast.Name) else str(literal(node))
