"""The labelled rollouts that are live at one readout."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Int

from probekit.stats import auc
from probekit.stats.auc import Codes, Mask, Scores
from probekit.stats.estimate import Estimate
from probekit.stats.targets import Target, r_squared, spearman

Metric = Literal["pooled_auc", "within_state_auc"]
POOLED: Metric = "pooled_auc"
WITHIN: Metric = "within_state_auc"
OF_NUMBERS = ("concordance", "r2", "spearman")
"""What is measured of numbers. The first stands where other labels have an AUC."""


@dataclass(frozen=True)
class Sample:
    """A row for each rollout. Rollouts that share a prefix share one row of features."""

    row: Codes
    """Each rollout's index in the run's table."""
    outcome: Mask
    state: Codes
    group: Codes
    fold: Codes
    prefix: Codes
    """Each rollout's row of features."""
    slots: Int[np.ndarray, " prefix"]
    """Where each row of features stands in the layout's hidden states."""
    trainable: Mask
    """The rollouts that may be fitted on or tuned on. All are scored."""
    groups: int
    folds: int
    soft: Scores | None = None
    """Soft labels to train on. Validation and testing always use `outcome`."""
    target: Target | None = None
    """In a run of texts with several classes or with numbers, it stands in for `outcome`."""

    @cached_property
    def first(self) -> Int[np.ndarray, " prefix"]:
        """The first rollout with each prefix."""
        return np.unique(self.prefix, return_index=True)[1]

    @cached_property
    def pairs(self) -> int:
        return int(auc.pair_counts(self.outcome, self.state).sum())

    @property
    def has_both_outcomes(self) -> bool:
        if self.target is not None:
            return len(np.unique(self.target.values)) > 1
        return bool(self.outcome.any() and not self.outcome.all())

    def auc(self, metric: Metric, score: Scores, rows: Mask | slice = slice(None)) -> Estimate:
        """The AUC of one score a rollout, over ``rows``."""
        if self.target is not None:
            target = self.target.take(rows)
            return target.auc(score[rows], self.fold[rows], self.group[rows], self.groups)
        measure = auc.within_state if metric == WITHIN else auc.pooled
        stratum = self.stratum(metric)[rows]
        return measure(self.outcome[rows], score[rows], stratum, self.group[rows], self.groups)

    @property
    def is_numeric(self) -> bool:
        return self.target is not None and not self.target.classes

    def metric_names(self, metric: Metric) -> tuple[str, ...]:
        """What the result tables call each of `measures`."""
        return OF_NUMBERS if self.is_numeric else (metric,)

    def measures(
        self, metric: Metric, score: Scores, rows: Mask | slice = slice(None)
    ) -> list[dict[str, float]]:
        """The statistics of `auc`, and for numbers also those of R² and the rank correlation."""
        auc = self.auc(metric, score, rows)
        if self.target is None or not self.is_numeric:
            return [auc.statistics()]
        numbers, groups = (self.target.values[rows], score[rows]), (self.group[rows], self.groups)
        # A row's pairs say whether it has data enough to test, which is the same for all three.
        explained = replace(r_squared(*numbers, *groups), pairs=auc.pairs)
        ranked = replace(spearman(*numbers, self.fold[rows], *groups), pairs=auc.pairs)
        return [auc.statistics(), explained.statistics(-np.inf), ranked.statistics(-1)]

    def chance(self, rows: Mask | slice = slice(None)) -> Estimate:
        """The within-state AUC of a constant score: 0.5, with these rows' pairs and groups."""
        return self.auc(WITHIN, np.zeros(len(self.row)), rows)

    def stratum(self, metric: Metric) -> Codes:
        """Rollouts are compared only where they agree in this."""
        return self.state if metric == WITHIN else self.fold

    def by_class(self) -> list["Sample"]:
        """A sample with two outcomes for each class of the target: that class, and the rest."""
        assert self.target is not None
        values, classes = self.target.values, self.target.classes
        return [replace(self, outcome=values == i, target=None) for i in range(len(classes))]

    def shuffled(self, order: Codes) -> "Sample":
        target = None if self.target is None else self.target.take(order)
        return replace(self, outcome=self.outcome[order], target=target)
