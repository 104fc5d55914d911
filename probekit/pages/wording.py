"""How numbers are written, in the finding, the tables and the figures alike."""

import json
import math
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

UNDEFINED = "undefined"
NEXT = "Next: "


def known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def number(value: Any, spec: str = ".2f") -> str:
    """Format a number that may be undefined. Rounding never leaves a minus before zero."""
    if not known(value):
        return UNDEFINED
    sign, rest = ("+", spec[1:]) if spec.startswith("+") else ("", spec)
    return format(float(value), f"{sign}z{rest}")


def estimate(row: Mapping[Any, Any], spec: str = ".2f", key: str = "value") -> str:
    """A value, then its 95% interval in brackets if it has one."""
    value = number(row[key], spec)
    ends = (row["low"], row["high"])
    if not (known(row[key]) and any(map(known, ends))):
        return value
    low, high = (_end(end, spec) for end in ends)
    return f"{value} [{low}, {high}]"


def _end(value: Any, spec: str) -> str:
    """A change's interval must show which side of zero it ends on, so it may get another digit."""
    if not known(value):
        return "no limit"
    if spec.startswith("+.") and number(value, spec) == number(0, spec):
        finer = f"+.{int(spec[2:-1]) + 1}{spec[-1]}"
        if number(value, finer) != number(0, finer):
            return number(value, finer)
    return number(value, spec)


def share(interval: Mapping[Any, Any], part: int, whole: int) -> str:
    """A percentage with its interval, then the counts behind it."""
    return f"{estimate(interval, '.0%')} ({part:,} of {whole:,})"


def count(amount: float, noun: str) -> str:
    return f"{amount:,.10g} {noun}{'' if amount == 1 else 's'}"


def listed(items: Iterable[object]) -> str:
    """``a, b and c``."""
    words = [str(item) for item in items]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def written(value: object) -> str:
    """A text as it stands, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def next_command(*words: object) -> str:
    """The line that names a command to run next, quoted so that it can be pasted into a shell."""
    return NEXT + shlex.join(["probekit", *map(str, words)])
