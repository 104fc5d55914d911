"""The verdict: is the probe's lead over the text above the margin, or below it?

A *window* is a part of the reasoning in which the lead is above the margin. It is looked for in
several *tries*: three *stretches* of neighbouring positions, and each position alone. It is ruled
out if the lead is below the margin in every stretch. See docs/method.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import stdtrit

from probekit.stats.estimate import Estimate, mean_of

ALPHA = 0.05
CHANCE = "chance"
MIN_PAIRS = 200
MIN_GROUPS = 10
COVERED_SHARE = 0.25
STRETCHES = 3

VerdictKind = Literal["window", "no_window", "inconclusive"]
Reading = Literal["window", "nothing_readable", "text_kept_up", "unsettled"]
Differences = Float[np.ndarray, "*draw try 2"]
"""For each try, a statistic of the probe's AUC minus the text's, and of its AUC minus chance."""
Bounds = Float[np.ndarray, "*draw try"]


def alpha_after(looks: int) -> float:
    """The error rate of a verdict on a run that grew after this many earlier analyses.

    The first analysis cannot know that others will follow, so it has all of `ALPHA`. Since
    1 / (n (n + 1)) sums to 1, all later ones together have half of it, however many there are.
    """
    return ALPHA / (2 * looks * (looks + 1)) if looks else ALPHA


def is_testable(estimate: Estimate, fewest_pairs: int = MIN_PAIRS) -> bool:
    """Whether there is enough data behind an AUC to test it."""
    return estimate.pairs >= fewest_pairs and estimate.groups >= MIN_GROUPS


def keeps_pairs(pairs: float, initial_pairs: float) -> bool:
    """Whether a position keeps enough of position 0's pairs to be covered."""
    return pairs >= COVERED_SHARE * initial_pairs


def beats_chance(curve: Sequence[Estimate], fewest_pairs: int = MIN_PAIRS) -> bool | None:
    """Whether some point is above 0.5, allowing for their number. None if none is testable."""
    tested = [point for point in curve if is_testable(point, fewest_pairs)]
    return any(point.bound(ALPHA / len(tested)) > 0.5 for point in tested) if tested else None


@dataclass(frozen=True)
class Evidence:
    """The two sides' AUCs at one position, on the same pairs."""

    position: int
    probe: Estimate
    text: Estimate


@dataclass(frozen=True)
class Lead:
    """The probe's AUC minus the text's, or minus chance where that is higher, over ``positions``.

    Its bounds come from the two mean differences. Taking the higher rival at each position first
    would let the text's luck lower them.
    """

    positions: tuple[int, ...]
    value: float
    over_text: Estimate
    over_chance: Estimate

    @classmethod
    def over(cls, evidence: Sequence[Evidence]) -> "Lead":
        probe = mean_of([point.probe for point in evidence])
        text = mean_of([point.text for point in evidence])
        rival = np.mean([max(point.text.value, 0.5) for point in evidence])
        positions = tuple(point.position for point in evidence)
        return cls(positions, float(probe.value - rival), probe - text, probe - 0.5)

    @property
    def is_over_chance(self) -> bool:
        """Whether the rival is chance, because the text does no better."""
        return self.over_chance.value <= self.over_text.value

    @property
    def estimate(self) -> Estimate:
        """The smaller of the two mean differences."""
        return self.over_chance if self.is_over_chance else self.over_text

    def interval(self) -> dict[str, float]:
        """The value and its 95% interval."""
        low, high = (bounds[0] for bounds in lead_bounds(*statistics_of([self]), 0.025, 0.025))
        return {"value": self.value, "low": min(float(low), self.value), "high": float(high)}


def statistics_of(leads: Sequence[Lead]) -> tuple[Differences, Differences, Differences]:
    """The values, standard errors and effective groups, as `lead_bounds` takes them."""
    differences = [over for lead in leads for over in (lead.over_text, lead.over_chance)]
    rows = [(over.value, over.se, over.effective_groups) for over in differences]
    value, se, groups = np.moveaxis(np.reshape(rows, (len(leads), 2, 3)), 2, 0)
    return value, se, groups


def lead_bounds(
    value: Differences, se: Differences, groups: Differences, below: float, above: float
) -> tuple[Bounds, Bounds]:
    """One-sided bounds on leads, which err with the probabilities ``below`` and ``above``."""
    # A lead is the smaller of two differences, so it is above a value only if both are.
    lower = (value - stdtrit(groups - 1, 1 - below) * se).min(axis=-1)
    upper = value + stdtrit(groups - 1, 1 - above) * se
    is_over_chance = value[..., 1] <= value[..., 0]
    return lower, np.where(is_over_chance, upper[..., 1], upper[..., 0])


@dataclass(frozen=True)
class VerdictRule:
    """The rule itself, for one run or for many draws at once. The stretches are the first tries."""

    margin: float
    alpha: float
    stretches: int
    tries: int

    @property
    def window_alpha(self) -> float:
        """Any try can show a window, so they share the error rate."""
        return self.alpha / max(self.tries, 1)

    def bounds(
        self, value: Differences, se: Differences, groups: Differences
    ) -> tuple[Bounds, Bounds]:
        # Every stretch must rule a window out, so each upper bound has the whole error rate.
        return lead_bounds(value, se, groups, self.window_alpha, self.alpha)

    def shows_window(self, lower: Bounds) -> Bool[np.ndarray, "*draw try"]:
        return lower > self.margin

    def excludes_window(self, upper: Bounds) -> Bool[np.ndarray, "*draw try"]:
        return upper < self.margin

    def decide(
        self, lower: Bounds, upper: Bounds
    ) -> tuple[Bool[np.ndarray, "*draw"], Bool[np.ndarray, "*draw"]]:
        """Whether there is a window, and whether one is ruled out."""
        window = self.shows_window(lower).any(axis=-1)
        bounded = self.excludes_window(upper[..., : self.stretches]).all(axis=-1)
        return np.asarray(window), np.asarray(bounded & ~window & (self.stretches > 0))


@dataclass(frozen=True)
class Verdict:
    """The rule, applied to one layout's reasoning axis."""

    evidence: Sequence[Evidence]
    initial_pairs: float
    """The pairs at position 0, where every rollout is live."""
    margin: float
    alpha: float = ALPHA

    @cached_property
    def counted(self) -> list[Evidence]:
        """The positions past 0 with enough pairs and groups to test."""
        return [point for point in self.evidence if point.position and is_testable(point.probe)]

    @cached_property
    def covered(self) -> list[Evidence]:
        """Those of `counted` that enough of the rollouts reach."""
        return [p for p in self.counted if keeps_pairs(p.probe.pairs, self.initial_pairs)]

    @property
    def covered_positions(self) -> list[int]:
        return [point.position for point in self.covered]

    @cached_property
    def lead(self) -> Lead | None:
        """The mean over the covered range."""
        return Lead.over(self.covered) if self.covered else None

    @cached_property
    def stretches(self) -> list[Lead]:
        """The covered readouts in three runs of nearly equal number. No score has a say."""
        parts = np.array_split(np.arange(len(self.covered)), STRETCHES)
        return [Lead.over([self.covered[index] for index in part]) for part in parts if len(part)]

    @cached_property
    def tries(self) -> list[Lead]:
        """Where a window may show: in a stretch, or at any single readout that counts."""
        taken = [stretch.positions for stretch in self.stretches]
        single = [Lead.over([point]) for point in self.counted if (point.position,) not in taken]
        return [*self.stretches, *single]

    @property
    def rule(self) -> VerdictRule:
        return VerdictRule(self.margin, self.alpha, len(self.stretches), len(self.tries))

    def bounds(self, leads: Sequence[Lead]) -> tuple[Bounds, Bounds]:
        """The lower bounds that can show a window, and the upper ones that can rule it out."""
        return self.rule.bounds(*statistics_of(leads))

    @property
    def windows(self) -> list[Lead]:
        return list(compress(self.tries, self.rule.shows_window(self.bounds(self.tries)[0])))

    @property
    def window_positions(self) -> list[int]:
        return sorted({position for lead in self.windows for position in lead.positions})

    @property
    def largest_allowed(self) -> float:
        """The largest lead that the data allow in any stretch."""
        return float(self.bounds(self.stretches)[1].max()) if self.stretches else np.nan

    def reading(self, stretch: Lead) -> Reading:
        lower, upper = self.bounds([stretch])
        if self.rule.shows_window(lower).item():
            return "window"
        if not self.rule.excludes_window(upper).item():
            return "unsettled"
        readable = stretch.over_chance.bound(self.rule.window_alpha) > 0
        return "text_kept_up" if readable and not stretch.is_over_chance else "nothing_readable"

    def with_aucs(self, change: Callable[[Estimate], Estimate]) -> "Verdict":
        evidence = [Evidence(p.position, change(p.probe), change(p.text)) for p in self.evidence]
        return replace(self, evidence=evidence)

    def kind(self, sensitive: bool) -> VerdictKind:
        """Only a ``sensitive`` probe, which could have found a window, can rule one out."""
        window, ruled_out = self.rule.decide(*self.bounds(self.tries))
        if window:
            return "window"
        return "no_window" if ruled_out and sensitive else "inconclusive"
