"""A statistic, with what is needed to give an interval for it or for any difference of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit

INFLATION = float(np.sqrt(2))
"""Widens standard errors. A jackknife cannot see that out-of-fold scores share training data."""


def t_quantile(level: float, groups: float) -> float:
    return float(stdtrit(groups - 1, level)) if groups > 1 else np.nan


@dataclass(frozen=True)
class Estimate:
    """A value and its delete-one-group jackknife. NaN stands for undefined."""

    value: float
    influence: Float[np.ndarray, " group"]
    """The value, minus the value with that group left out."""
    weight: Float[np.ndarray, " group"]
    """How much of the data each group holds; 0 where the value does not rest on it."""
    pairs: int
    """The (positive, negative) pairs behind an AUC, or the denominator of another ratio."""
    inflation: float = INFLATION

    @cached_property
    def groups(self) -> int:
        return int(np.count_nonzero(self.weight))

    @cached_property
    def effective_groups(self) -> float:
        """Kish's effective sample size: a few large groups leave few degrees of freedom."""
        if self.groups < 2:
            return self.groups
        return max(float(self.weight.sum() ** 2 / np.square(self.weight).sum()), 2.0)

    @cached_property
    def se(self) -> float:
        if self.groups < 2:
            return np.nan
        return float(
            self.inflation * np.sqrt((self.groups - 1) * self.influence[self.weight > 0].var())
        )

    def bound(self, level: float) -> float:
        """The confidence limit at this quantile: 0.05 gives the one-sided lower 95% bound."""
        return self.value + t_quantile(level, self.effective_groups) * self.se

    def interval(self, least: float = 0.0) -> dict[str, float]:
        """The value and its 95% interval, within [least, 1]."""
        low, high = np.clip([self.bound(0.025), self.bound(0.975)], least, 1.0)
        return {"value": self.value, "low": float(low), "high": float(high)}

    def statistics(self, least: float = 0.0) -> dict[str, float]:
        return self.interval(least) | {"pairs": self.pairs, "groups": self.groups, "se": self.se}

    def resampled(self, counts: Int[np.ndarray, "draw group"]) -> Float[np.ndarray, " draw"]:
        """The value, to first order, when each group is drawn ``counts`` times."""
        return np.asarray(self.value + self.inflation * ((counts - 1) @ self.influence))

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        """The paired difference."""
        if not isinstance(other, Estimate):
            return replace(self, value=self.value - other)
        return replace(
            self,
            value=self.value - other.value,
            influence=self.influence - other.influence,
            weight=self.weight + other.weight,
            pairs=min(self.pairs, other.pairs),
        )


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The plain mean of estimates on the same groups, jackknifed as a whole."""
    return replace(
        estimates[0],
        value=float(np.mean([part.value for part in estimates])),
        influence=np.mean([part.influence for part in estimates], axis=0),
        weight=np.mean([part.weight / part.weight.sum() for part in estimates], axis=0),
        pairs=min(part.pairs for part in estimates),
    )


def divide(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    """A quotient that is NaN, without a warning, where there is nothing to divide by."""
    return np.asarray(top / np.where(np.asarray(bottom) > 0, bottom, np.nan))


def ratio(
    top: Float[np.ndarray, " group"],
    bottom: Float[np.ndarray, " group"],
    inflation: float = INFLATION,
) -> Estimate:
    """The ratio of two sums over groups."""
    value = float(divide(top.sum(), bottom.sum()))
    without = divide(top.sum() - top, bottom.sum() - bottom)
    return Estimate(value, value - without, bottom, int(bottom.sum()), inflation)


def rate(outcome: Float[np.ndarray, " row"], group: Int[np.ndarray, " row"]) -> dict[str, float]:
    """A share, with Wilson's interval on the sample size that is left after clustering.

    A jackknife interval would have no width at 0 or 1, where each group counts as one trial.
    """
    share = ratio(np.bincount(group, outcome), np.bincount(group), inflation=1.0)
    p, t = share.value, t_quantile(0.975, share.effective_groups)
    size = min(p * (1 - p) / share.se**2, len(outcome)) if share.se > 1e-12 else share.groups
    spread = float(divide(t**2, size))
    half = np.sqrt(p * (1 - p) * spread + spread**2 / 4)
    low, high = np.clip((p + spread / 2 + np.array([-half, half])) / (1 + spread), 0, 1)
    return {"value": p, "low": float(low), "high": float(high)}
