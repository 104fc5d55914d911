"""A checksum of what a function computes, which shows that two runs had one outcome rule.

Its source does not show that: two closures have one source, and may look for different words.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from probekit.store.commits import digest

_PLAIN = (str, bytes, int, float, complex, type(None), type(...))


class _UnknownError(Exception):
    """The function reads an object whose state cannot be compared."""


def meaning_of(function: object) -> str | None:
    """It covers the code, and the values and functions of its own module that the code reads.

    What it imports counts by name. None says that it reads an object of any other kind.
    """
    module = getattr(getattr(function, "func", function), "__module__", None)
    try:
        return digest(_describe(function, module, []))
    except (_UnknownError, RecursionError):
        return None


def _describe(value: Any, module: str | None, seen: list[FunctionType]) -> Any:
    describe = partial(_describe, module=module, seen=seen)
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(describe, value)]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(digest(describe(item)) for item in value)]
    if isinstance(value, dict):
        return ["dict", *map(describe, value.items())]
    if isinstance(value, re.Pattern):
        return describe(("pattern", value.pattern, value.flags))
    if isinstance(value, partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, CodeType):
        return describe((value.co_code, value.co_consts, value.co_names))
    if inspect.ismodule(value):
        return value.__name__
    if isinstance(value, FunctionType) and (value.__module__ == module or value.__closure__):
        if value in seen:  # It calls itself.
            return seen.index(value)
        seen.append(value)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        scope = value.__globals__
        read = {name: scope[name] for name in _names(value.__code__) if name in scope}
        return describe((value.__code__, value.__defaults__, value.__kwdefaults__, cells, read))
    if isinstance(value, FunctionType | type) and value.__module__ != module:
        return f"{value.__module__}.{value.__qualname__}"
    raise _UnknownError


def _names(code: CodeType) -> Iterator[str]:
    """The global names that the code reads, with those of the functions defined in it."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
