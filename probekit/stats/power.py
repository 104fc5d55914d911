"""How large a run must be for a finding: by a formula, or by resampling a pilot's groups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr, ndtri, stdtrit

from probekit.stats.estimate import INFLATION, Estimate, divide, t_quantile
from probekit.stats.sensitivity import Sensitivity
from probekit.stats.verdict import (
    ALPHA,
    MIN_GROUPS,
    MIN_PAIRS,
    STRETCHES,
    Lead,
    Verdict,
    VerdictRule,
    statistics_of,
)

DRAWS = 400
MAX_GROWTH = 10
"""A pilot supports no size beyond this many times its own."""
_REPLICATES = 30
_RANGE = (0.1, 0.9)
MAX_STATES = 10_000_000
_STATES_PER_GROUP = 2
WINDOW_MARGINS = 2
"""The size for a window supposes a lead of this many margins in the last stretch."""

Counts = Float[np.ndarray, "draw group"]
"""How often each draw holds each of the pilot's groups."""


@dataclass(frozen=True)
class Assumptions:
    """The formula's model of a run: the null variance of a stratified rank statistic."""

    mixing: float = 0.15
    """The mean of p(1 - p) over states, where p is a state's hijack rate."""
    live: float = 0.5
    """The share of rollouts that are live at the end of the covered range."""
    inflation: float = 1.0
    """A stretch's squared SE of the lead, over one fixed score's variance at the covered range's
    end."""
    positions: int = 8
    """How many positions are tested."""
    alpha: float = ALPHA
    """The verdict's error rate, which is lower in a run that has grown."""

    def to_json(self) -> dict[str, float]:
        """What is assumed of the data, which the error rate is not."""
        return {name: value for name, value in asdict(self).items() if name != "alpha"}

    def pairs(self, states: int, rollouts: float) -> float:
        return states * rollouts * (rollouts - 1) * self.mixing * self.live**2

    def se(self, states: int, rollouts: float) -> float:
        """The standard error of the lead in a stretch."""
        siblings = 2 + (rollouts - 2) * self.live  # The live rollouts in a random pair's state.
        return math.sqrt(self.inflation * (siblings + 1) / 12 / self.pairs(states, rollouts))

    def chance_of_window(self, states: int, rollouts: float, margin: float) -> float:
        """With a lead of `WINDOW_MARGINS` margins in one stretch."""
        beyond = (WINDOW_MARGINS - 1) * margin / self.se(states, rollouts)
        return float(ndtr(beyond - _t(1 - self._rule(margin).window_alpha, states)))

    def chance_of_no_window(self, states: int, rollouts: float, margin: float) -> float:
        """With no lead in any stretch."""
        rule = self._rule(margin)
        passes = ndtr(margin / self.se(states, rollouts) - _t(1 - rule.alpha, states))
        return float(passes**rule.stretches)

    def _rule(self, margin: float) -> VerdictRule:
        stretches = min(STRETCHES, self.positions)
        longer = min(STRETCHES, self.positions - stretches)  # A stretch of one readout is one try.
        return VerdictRule(margin, self.alpha, stretches, self.positions + longer)

    def fewest_states(self, rollouts: float, enough: Callable[[int], bool]) -> int | None:
        """The least size, to two significant figures, that has a verdict and is ``enough``."""
        states = MIN_GROUPS
        while states <= MAX_STATES:
            if self.pairs(states, rollouts) >= MIN_PAIRS and enough(states):
                return states
            states += 10 ** (len(str(states)) - 2)
        return None


def _t(level: float, states: int) -> float:
    return t_quantile(level, max(MIN_GROUPS, states // _STATES_PER_GROUP))


def states_for_difference(difference: float, rollouts: int, mixing: float, target: float) -> int:
    """The states in each of two runs that show this difference in hijack rate, near a rate of 0.5.

    That rate has the largest variance. States are taken to be independent.
    """
    variance = 0.25 - mixing + mixing / rollouts
    reach = float(ndtri(1 - ALPHA / 2) + ndtri(target))
    return math.ceil(2 * variance * reach**2 / difference**2)


class Draws:
    """Sequences of groups. A run of any size takes their start, so that sizes compare smoothly.

    Groups come in blocks of ``block`` different ones. A part of a pilot is a true sample of its
    size, whereas drawing with replacement would add noise to leads that are already noisy.
    """

    def __init__(self, groups: int, block: int, rng: np.random.Generator) -> None:
        self.groups, length = groups, MAX_GROWTH * groups
        if block == 1:
            self._order = rng.integers(groups, size=(DRAWS, length))
        else:
            blocks = range(0, length, block)
            self._order = np.hstack(
                [rng.random((DRAWS, groups)).argsort()[:, :block] for _ in blocks]
            )

    def counts(self, size: int) -> Counts:
        cells = self._order[:, :size] + self.groups * np.arange(DRAWS)[:, None]
        counts = np.bincount(cells.ravel(), minlength=DRAWS * self.groups)
        return counts.reshape(DRAWS, self.groups).astype(float)


def _ratio(
    counts: Counts, top: np.ndarray, bottom: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`estimate.ratio` in every draw at once: its value, standard error and effective groups.

    The jackknife is taken as if each group that is left out had the usual weight.
    """

    def total(values: np.ndarray) -> np.ndarray:
        return np.tensordot(counts, values, axes=1)

    weight, squares, groups = total(bottom), total(bottom**2), total(bottom > 0)
    value = divide(total(top), weight)
    residuals = total(top**2) - 2 * value * total(top * bottom) + value**2 * squares
    spread = np.sqrt(np.maximum(residuals, 0) * divide(groups - 1, groups))
    se = divide(spread, weight - divide(squares, weight))
    return value, se, divide(weight**2, squares)


Chance = Callable[[Int[np.ndarray, " group"], int], float]
"""The chance of a finding, given which groups make up the pilot, and the new run's groups."""
SizingGoal = Literal["no_window", "window", "settle"]


def scaled(verdict: Verdict, pairs: float, noise: float = 1.0) -> Verdict:
    """The same AUCs, with this many times the pairs and the scatter between groups."""

    def scale(auc: Estimate) -> Estimate:
        return replace(auc, pairs=round(auc.pairs * pairs), influence=auc.influence * noise)

    return replace(verdict.with_aucs(scale), initial_pairs=verdict.initial_pairs * pairs)


def chance_of_verdict(
    pilots: Sequence[Verdict], goal: SizingGoal, check: Sensitivity | None = None
) -> Chance:
    """``pilots`` are versions of one pilot, and share the draws.

    For "no_window" and "settle", which is either verdict, the leads are the pilot's own. Without
    its ``check``, the sensitivity check is taken to pass.
    """
    groups = len(pilots[0].evidence[0].probe.influence)
    # A supposed lead has no noise of its own, so then groups are drawn singly.
    draws = Draws(groups, 1 if goal == "window" else groups // 2, np.random.default_rng(0))
    # Each group's part in the error of the check's AUC. Over a resampled pilot they add up to a
    # standard normal error, and over the pilot itself to 0.
    errors = ndtri((np.arange(groups) + 0.5) / groups) / np.sqrt(groups)

    @cache
    def at_size(size: int) -> list[Verdict]:
        """Each pilot with the pairs of ``size`` groups, which decide the readouts that count."""
        verdicts = [scaled(pilot, size / groups) for pilot in pilots]
        return list(map(_with_late_lead, verdicts)) if goal == "window" else verdicts

    def chance(members: np.ndarray, size: int) -> float:
        reached, passes = [], check.chance(size, errors[members].sum()) if check else 1.0
        parts = np.array_split(draws.counts(size), len(pilots))
        for verdict, counts in zip(at_size(size), parts, strict=True):
            window, no_window = _decide(verdict, members, counts, centred=goal == "window")
            ruled_out = no_window * passes
            by_goal = {"window": window, "no_window": ruled_out, "settle": window + ruled_out}
            reached.append(by_goal[goal])
        return float(np.concatenate(reached).mean())

    return chance


def _with_late_lead(verdict: Verdict) -> Verdict:
    """A probe that leads by `WINDOW_MARGINS` in the last stretch, and nowhere else."""
    late = verdict.stretches[-1].positions if verdict.stretches else ()
    evidence = []
    for point in verdict.counted:
        lead = Lead.over([point]).value
        wanted = WINDOW_MARGINS * verdict.margin if point.position in late else min(lead, 0)
        evidence.append(replace(point, probe=point.probe - (lead - wanted)))
    return replace(verdict, evidence=evidence)


def _decide(
    verdict: Verdict, members: np.ndarray, counts: Counts, *, centred: bool
) -> tuple[Bool[np.ndarray, " draw"], Bool[np.ndarray, " draw"]]:
    """The verdict's rule in each draw. To first order, a lead is a mean over groups."""
    if not verdict.tries:
        never = np.zeros(len(counts), dtype=bool)
        return never, never
    value, _, effective = statistics_of(verdict.tries)
    groups, size = len(members), counts[0].sum()
    influence = np.array([[t.over_text.influence, t.over_chance.influence] for t in verdict.tries])
    deviation = (groups - 1) * np.moveaxis(influence, 2, 0)
    deviation = (deviation - deviation.mean(axis=0))[members]
    if centred:
        deviation -= deviation.mean(axis=0)
    mean, square = (np.tensordot(counts / size, deviation**power, axes=1) for power in (1, 2))
    se = INFLATION * np.sqrt(np.maximum(square - mean**2, 0) / (size - 1))
    bounds = verdict.rule.bounds(value + mean, se, np.maximum(effective * size / groups, 2))
    return verdict.rule.decide(*bounds)


def chance_of_difference(
    total: np.ndarray, states: np.ndarray, difference: float, *, paired: bool
) -> Chance:
    """That the 95% interval of a true ``difference`` in hijack rate lies above 0.

    For each group, ``total`` sums its ``states``' differences if ``paired``. Otherwise it sums
    their rates, and two runs are drawn, each with states of its own.
    """
    rng = np.random.default_rng(0)
    runs = [Draws(len(total), 1, rng) for _ in range(1 if paired else 2)]

    def chance(members: np.ndarray, size: int) -> float:
        top, bottom = total[members], states[members]
        centred = top - divide(top.sum(), bottom.sum()) * bottom
        errors, ses, groups = np.stack(
            [_ratio(run.counts(size), centred, bottom) for run in runs], axis=1
        )
        measured = difference + errors[0] - errors[1:].sum(axis=0)
        reach = stdtrit(groups.sum(axis=0) - len(runs), 0.975) * np.sqrt((ses**2).sum(axis=0))
        return float(np.mean(measured > reach))

    return chance


def _other_pilots(groups: int) -> Int[np.ndarray, "replicate group"]:
    """Pilots that might have been drawn instead of this one."""
    return np.random.default_rng(1).integers(groups, size=(_REPLICATES, groups))


def _with_range(value: float, others: Sequence[float]) -> tuple[float, float, float]:
    low, high = np.quantile(others, _RANGE, method="nearest")
    return value, min(float(low), value), max(float(high), value)


def chance_range(chance: Chance, groups: int, size: int) -> tuple[float, float, float]:
    """The chance with ``size`` groups, and its range over pilots like this one."""
    others = [chance(members, size) for members in _other_pilots(groups)]
    return _with_range(chance(np.arange(groups), size), others)


def fewest_groups(chance: Chance, members: Int[np.ndarray, " group"], target: float) -> float:
    """The fewest groups that reach the target. Infinity is out of reach."""
    low, high, most = MIN_GROUPS - 1, MIN_GROUPS, MAX_GROWTH * len(members)
    while chance(members, high) < target:
        if high >= most:
            return np.inf
        low, high = high, min(round(1.5 * high), most)
    while high - low > max(1, 0.03 * high):
        middle = max(round(np.sqrt(low * high)), low + 1)
        if chance(members, middle) >= target:
            high = middle
        else:
            low = middle
    return high


def size_range(chance: Chance, groups: int, target: float) -> tuple[float, float, float]:
    """The fewest groups that reach the target, and their range over pilots like this one."""
    others = [fewest_groups(chance, members, target) for members in _other_pilots(groups)]
    return _with_range(fewest_groups(chance, np.arange(groups), target), others)


def rounded_states(states: float) -> int | None:
    """Up, to two significant figures. None stands for infinity."""
    if not math.isfinite(states):
        return None
    step = 10 ** max(len(str(math.ceil(states))) - 2, 0)
    return int(math.ceil(states / step) * step)
