"""The knee: where a curve has made half its rise from chance, or reaches a given level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import isotonic_regression

from probekit.stats.estimate import Estimate
from probekit.stats.verdict import ALPHA, MIN_PAIRS, beats_chance

DRAWS = 1000
REASONING_LEVEL = 0.65
"""The AUC that marks the knee along the reasoning, whose curve reaches no plateau to halve."""
_SHARES = np.array([0.25, 0.5, 0.75])
_SHARP = 0.4

CurveShape = Literal["sharp", "gradual"]
Bound = Literal["at_or_after", "at_or_before"]
Points = Float[np.ndarray, " point"]


@dataclass(frozen=True)
class Knee:
    position: float
    low: float
    high: float
    """Infinite if the curve may reach its level only past the last readout."""
    plateau: float
    shape: CurveShape
    bound: Bound | None
    brackets: Float[np.ndarray, "draw 2"]
    """For each resample, the readouts on either side of its knee."""

    def jittered(self, shifts: Float[np.ndarray, " draw"]) -> "Knee":
        """The same knee, on an axis whose origin moves this far in each resample."""
        brackets = self.brackets + shifts[:, None]
        low, high = _outer(*brackets.T)
        return replace(self, low=min(low, self.low), high=max(high, self.high), brackets=brackets)


def draw_groups(groups: int, rng: np.random.Generator) -> Int[np.ndarray, "draw group"]:
    """How often each group is drawn in each bootstrap resample."""
    return rng.multinomial(groups, np.full(groups, 1 / groups), size=DRAWS)


def find_knee(
    positions: Sequence[float],
    curve: Sequence[Estimate],
    draws: Int[np.ndarray, "draw group"],
    *,
    level: float | None = None,
    complete: bool = False,
    fewest_pairs: int = MIN_PAIRS,
) -> Knee | None:
    """The knee of a curve whose positions are in order, or None if it never beats chance.

    It is where the curve reaches ``level``, or without one where it has made half its rise. On a
    ``complete`` axis nothing follows the last position, so a curve cannot go on rising there.
    """
    # A point that is 0.5 by construction is no try.
    if not beats_chance([p for p in curve if p.se > 0 or p.value != 0.5], fewest_pairs):
        return None
    usable = [index for index, point in enumerate(curve) if np.isfinite(point.se)]
    axis, curve = np.asarray(positions, dtype=float)[usable], [curve[index] for index in usable]
    values = np.array([point.value for point in curve])
    resampled = np.stack([point.resampled(draws) for point in curve], axis=1)
    early, middles, late = np.array([_crossings(axis, row) for row in resampled]).T
    plateau, end = _plateau(values)
    if level is None:
        position, brackets = float(_crossings(axis, values)[1]), _brackets(axis, middles)
    else:
        position = _reaching(axis, values, level)
        brackets = _brackets(axis, np.array([_reaching(axis, row, level) for row in resampled]))
    if not np.isfinite(position):
        return None
    low, high = _outer(brackets[:, 0], brackets[:, 1])
    rising = not complete and end == len(curve) and _still_rising(curve)
    width = np.quantile(np.nan_to_num(late - early, nan=np.ptp(axis)), 0.975)
    bound: Bound | None = "at_or_before" if position == axis[0] else None
    if rising and level is None:
        bound, high = "at_or_after", float(axis[-1])
    shape: CurveShape = "sharp" if width < _SHARP * np.ptp(axis) and not rising else "gradual"
    return Knee(position, min(low, position), max(high, position), plateau, shape, bound, brackets)


def knee_shift(first: Knee, second: Knee) -> dict[str, float]:
    """How much later the second knee is. Both must come from the same resampled groups."""
    shift = second.position - first.position
    low, high = _outer(*(second.brackets - first.brackets[:, ::-1]).T)
    # A knee that is only bounded may lie anywhere beyond the readouts.
    if first.bound == "at_or_after" or second.bound == "at_or_before" or np.isinf(low):
        low = np.nan
    if second.bound == "at_or_after" or first.bound == "at_or_before" or np.isinf(high):
        high = np.nan
    return {"value": shift, "low": min(low, shift), "high": max(high, shift)}


def _reaching(axis: Points, values: Points, level: float) -> float:
    """Where the monotone fit first reaches the level, or infinity if it never does."""
    fit = isotonic_regression(values).x
    if fit[-1] < level:
        return np.inf
    return float(np.interp(level, fit, axis))


def _plateau(values: Points) -> tuple[float, int]:
    """The largest 3-point mean, and the index past its last point."""
    width = 3 if len(values) >= 3 else 1
    means = np.convolve(values, np.full(width, 1 / width), mode="valid")
    return float(means.max()), int(means.argmax()) + width


def _crossings(axis: Points, values: Points) -> Float[np.ndarray, "3"]:
    """Where the monotone fit first makes a quarter, half and three quarters of its rise."""
    plateau, end = _plateau(values)
    if plateau <= 0.5 + 1e-9:
        return np.full(3, np.nan)
    fit = isotonic_regression(values[:end]).x
    # The fit has flat stretches, but a level almost never equals one, so interp can invert it.
    return np.asarray(np.interp(0.5 + _SHARES * (plateau - 0.5), fit, axis[:end]))


def _brackets(axis: Points, knees: np.ndarray) -> Float[np.ndarray, "draw 2"]:
    """The readouts on either side of each knee.

    A resample that never rises gets the whole axis, and one whose knee lies past it has no limit.
    """
    below = np.searchsorted(axis, np.nan_to_num(knees, nan=axis[0]), side="right") - 1
    above = np.searchsorted(axis, np.nan_to_num(knees, nan=axis[-1]), side="left")
    return np.stack([axis[below], np.append(axis, np.inf)[above]], axis=1)


def _outer(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(lows, 0.025, method="lower"), np.quantile(highs, 0.975, method="higher")
    return float(low), float(high)


def _still_rising(curve: Sequence[Estimate]) -> bool:
    """Whether the last three points rise significantly, over a quarter of it in the last step."""
    if len(curve) < 2:
        return False
    rise = curve[-1] - curve[max(len(curve) - 3, 0)]
    return rise.bound(ALPHA) > 0 and curve[-1].value - curve[-2].value > rise.value / 4
