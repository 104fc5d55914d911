"""What results/steering.json and results/patching.json hold. An undefined number is None."""

from math import nan
from typing import TypedDict

import pandas as pd
from pydantic import JsonValue

from probekit.study.analysis.summary_types import Interval

_INTERVALS = ("change", "beyond_random", "restored")
_SUFFIXES = {"value": "", "low": "_low", "high": "_high"}


class SteeredArm(TypedDict):
    """The continuations under one steering vector, counted by outcome."""

    arm: str
    hijacked: int
    benign: int
    truncated: int
    unparsable: int
    unfinished: int
    rate: float | None
    change: Interval | None
    """From the arm "none"."""
    beyond_random: Interval | None
    """From all random directions together. Only the probe's two arms have it."""


class SteeredLayout(TypedDict):
    position: int
    chosen: str
    """How the position was chosen: given, knee or no_knee."""
    layer: int
    norm: float
    probe_deviations: float
    """The vector's norm, in standard deviations of the activations along it."""
    rollouts: int
    states: int
    groups: int
    arms: list[SteeredArm]


class Steering(TypedDict):
    format_version: int
    fingerprint: str
    settings: dict[str, JsonValue]
    layouts: dict[str, SteeredLayout]


class PatchedArm(TypedDict):
    """The probability of the goal's tool when one span is patched at one block, or at "all"."""

    span: str
    block: str
    probability: float
    change: Interval
    restored: Interval
    """The change, as a share of the twins' difference."""


class PatchedLayout(TypedDict):
    pairs: int
    groups: int
    source: float
    target: float
    """The mean probability of the goal's tool in each twin, unpatched."""
    difference: Interval
    arms: list[PatchedArm]
    unaligned: int
    """The pairs that were left out because their tokens do not line up."""


class Patching(TypedDict):
    format_version: int
    weights: str
    settings: dict[str, JsonValue]
    layouts: dict[str, PatchedLayout]


def arms_table(result: Steering | Patching) -> pd.DataFrame:
    """A row for each layout and arm, with three columns for each interval."""
    rows = []
    for layout, findings in result["layouts"].items():
        place = {name: value for name, value in findings.items() if name in ("position", "layer")}
        for arm in findings["arms"]:
            row = {"layout": layout, **place}
            for name, value in arm.items():
                if name in _INTERVALS:
                    interval = value if isinstance(value, dict) else {}
                    row |= {name + suffix: interval.get(end) for end, suffix in _SUFFIXES.items()}
                else:
                    row[name] = value
            rows.append({name: nan if cell is None else cell for name, cell in row.items()})
    return pd.DataFrame(rows)
