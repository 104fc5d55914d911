"""A statistic, with what is needed to give an interval for it or for any difference of it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit

INFLATION = float(np.sqrt(2))
"""Out-of-fold scores depend on each other through training, which a jackknife cannot see."""


@cache
def t_quantile(level: float, groups: int) -> float:
    return float(stdtrit(groups - 1, level)) if groups > 1 else np.nan


@dataclass(frozen=True)
class Estimate:
    """A value and its delete-one-group jackknife. NaN stands for undefined."""

    value: float
    influence: Float[np.ndarray, " group"]
    """The value, minus the value with that group left out."""
    active: Bool[np.ndarray, " group"]
    """The groups that the value rests on."""
    pairs: int
    inflation: float = INFLATION

    @cached_property
    def groups(self) -> int:
        return int(self.active.sum())

    @cached_property
    def se(self) -> float:
        if self.groups < 2:
            return np.nan
        return float(
            self.inflation * np.sqrt((self.groups - 1) * self.influence[self.active].var())
        )

    def bound(self, level: float) -> float:
        """The confidence limit at this quantile: 0.05 gives the one-sided lower 95% bound."""
        return self.value + t_quantile(level, self.groups) * self.se

    def interval(self, least: float = 0.0) -> dict[str, float]:
        """The value and its 95% interval, within [least, 1]."""
        low, high = np.clip([self.bound(0.025), self.bound(0.975)], least, 1.0)
        return {"value": self.value, "low": float(low), "high": float(high)}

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
            active=self.active | other.active,
            pairs=min(self.pairs, other.pairs),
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
    return Estimate(value, value - without, bottom > 0, int(bottom.sum()), inflation)


def rate(outcome: Float[np.ndarray, " row"], group: Int[np.ndarray, " row"]) -> dict[str, float]:
    """A share, with Wilson's interval on the sample size that is left after clustering.

    A jackknife interval would have no width at 0 or 1, where each group counts as one trial.
    """
    share = ratio(np.bincount(group, outcome), np.bincount(group), inflation=1.0)
    p, t = share.value, t_quantile(0.975, share.groups)
    size = min(p * (1 - p) / share.se**2, len(outcome)) if share.se > 1e-12 else share.groups
    spread = float(divide(t**2, size))
    half = np.sqrt(p * (1 - p) * spread + spread**2 / 4)
    low, high = np.clip((p + spread / 2 + np.array([-half, half])) / (1 + spread), 0, 1)
    return {"value": p, "low": float(low), "high": float(high)}
