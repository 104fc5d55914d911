"""The sensitivity check's rule, and the chance that a run of another size passes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import bdtrc, ndtr, ndtri

from probekit.stats.estimate import t_quantile

PLANTED_AUC = 0.75
DRAWS, DRAWS_NEEDED = 5, 4
"""The check passes if the probe finds the planted signal in this many of its draws."""


@dataclass(frozen=True)
class Sensitivity:
    """How well a run's probe read the planted signal."""

    auc: float
    """The mean over the draws."""
    se: float
    """Of one draw."""
    groups: int

    @classmethod
    def of(cls, intervals: Sequence[Mapping[str, float]], groups: int) -> "Sensitivity | None":
        """From each draw's AUC and 95% interval. None if the check could not be made."""
        widths = [draw["high"] - draw["low"] for draw in intervals]
        if not widths or not np.min(widths) > 0:
            return None
        se = float(np.mean(widths)) / (2 * t_quantile(0.975, groups))
        return cls(float(np.mean([draw["value"] for draw in intervals])), se, groups)

    def grown(self, data: float, noise: float) -> "Sensitivity":
        """With this many times the data to learn from, and this many times the standard error.

        A fitted direction is the true one plus noise, whose variance falls as 1 / data. So the odds
        of its squared correlation with the true one grow as the data do.
        """
        best = ndtri(PLANTED_AUC)  # On this scale, an AUC is in proportion to that correlation.
        learned = np.clip(ndtri(np.clip(self.auc, 0.5, 1)) / best, 0, 1) ** 2
        learned = data * learned / (data * learned + 1 - learned)
        return replace(self, auc=float(ndtr(best * np.sqrt(learned))), se=self.se * noise)

    def chance(self, groups: int, error: float = 0.0) -> float:
        """Of passing with this many groups, if the mean AUC is truly ``error`` of its SEs more."""
        growth = groups / self.groups
        true = replace(self, auc=self.auc + error * self.se / np.sqrt(DRAWS))
        larger = true.grown(growth, 1 / np.sqrt(growth))
        found = ndtr((larger.auc - 0.5) / larger.se - t_quantile(0.975, groups))
        return float(bdtrc(DRAWS_NEEDED - 1, DRAWS, found))
