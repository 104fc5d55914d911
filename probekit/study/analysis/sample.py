"""What the analysis sees at one readout: labels, groups, folds and rows of features."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Int

from probekit.stats import auc
from probekit.stats.auc import Codes, Mask, Scores
from probekit.stats.design import StateMeans
from probekit.stats.estimate import Estimate
from probekit.stats.targets import Target, r_squared, spearman

Metric = Literal["pooled_auc", "within_state_auc"]
POOLED: Metric = "pooled_auc"
WITHIN: Metric = "within_state_auc"
OF_NUMBERS = ("concordance", "r2", "spearman")
"""What is measured of numbers. The first stands where other labels have an AUC."""
_ALL = slice(None)


@dataclass(frozen=True)
class Sample:
    """A row for each rollout that is live at a readout, or for each text.

    Rollouts of one state that have written the same tokens have one *prefix*. They share one row of
    features, and so one score.
    """

    row: Codes
    """Each row's index in the run's table."""
    outcome: Mask
    """Whether each row has the positive label."""
    state: Codes
    group: Codes
    fold: Codes
    prefix: Codes
    """Each row's row of features."""
    hidden_rows: Int[np.ndarray, " prefix"]
    """Where each row of features stands in the layout's hidden states."""
    trainable: Mask
    """The rows that may be fitted on or tuned on. All are scored."""
    groups: int
    folds: int
    soft: Scores | None = None
    """Soft labels to train on. Validation and testing always use `outcome`."""
    target: Target | None = None
    """Labels that are several classes, or numbers. They take the place of `outcome`."""

    @property
    def labels(self) -> np.ndarray:
        return self.outcome if self.target is None else self.target.values

    @property
    def is_numeric(self) -> bool:
        return self.target is not None and not self.target.classes

    @cached_property
    def varies(self) -> bool:
        """Whether there are different labels to tell apart."""
        return len(np.unique(self.labels)) > 1

    @cached_property
    def first(self) -> Int[np.ndarray, " prefix"]:
        """The first row with each prefix."""
        return np.unique(self.prefix, return_index=True)[1]

    @cached_property
    def pairs(self) -> int:
        return int(auc.pair_counts(self.outcome, self.state).sum())

    def can_train(self, rows: Mask) -> bool:
        """Whether these rows have different labels, and folds enough to choose a layer."""
        return len(np.unique(self.labels[rows])) > 1 and len(np.unique(self.fold[rows])) >= 3

    def state_means(self) -> StateMeans:
        """De-means rows of features within their states."""
        return StateMeans(self.state[self.first], np.bincount(self.prefix))

    def stratum(self, metric: Metric) -> Codes:
        """Rows are compared only where they agree in this."""
        return self.state if metric == WITHIN else self.fold

    def auc(self, metric: Metric, score: Scores, rows: Mask | slice = _ALL) -> Estimate:
        """The AUC of one score a row, over ``rows``."""
        stratum, group = self.stratum(metric)[rows], self.group[rows]
        if self.target is not None:
            return self.target.take(rows).auc(score[rows], self.fold[rows], group, self.groups)
        measure = auc.within_state if metric == WITHIN else auc.pooled
        return measure(self.outcome[rows], score[rows], stratum, group, self.groups)

    def chance(self, rows: Mask | slice = _ALL) -> Estimate:
        """The within-state AUC of a constant score: 0.5, with these rows' pairs and groups."""
        return self.auc(WITHIN, np.zeros(len(self.row)), rows)

    def metric_names(self, metric: Metric) -> tuple[str, ...]:
        """What the result tables call each of `measures`."""
        return OF_NUMBERS if self.is_numeric else (metric,)

    def measures(
        self, metric: Metric, score: Scores, rows: Mask | slice = _ALL
    ) -> list[dict[str, float]]:
        """The statistics of `auc`, and for numbers also those of R² and the rank correlation."""
        auc = self.auc(metric, score, rows)
        if not self.is_numeric:
            return [auc.statistics()]
        numbers, groups = (self.labels[rows], score[rows]), (self.group[rows], self.groups)
        # A row's pairs say whether it has data enough to test, which is the same for all three.
        explained = replace(r_squared(*numbers, *groups), pairs=auc.pairs)
        ranked = replace(spearman(*numbers, self.fold[rows], *groups), pairs=auc.pairs)
        return [auc.statistics(), explained.statistics(-np.inf), ranked.statistics(-1)]

    def shuffled(self, order: Codes) -> "Sample":
        target = None if self.target is None else self.target.take(order)
        return replace(self, outcome=self.outcome[order], target=target)


def concatenate(samples: Sequence[Sample], metric: Metric = WITHIN) -> Sample:
    """Several samples as one, for features that are concatenated in the same order.

    Its ``state`` is the metric's stratum, which counts anew in each of the samples.
    """
    starts = np.cumsum([0, *(len(sample.hidden_rows) for sample in samples)])
    strata = [sample.stratum(metric) * len(samples) + i for i, sample in enumerate(samples)]
    return replace(
        samples[0],
        row=np.concatenate([sample.row for sample in samples]),
        outcome=np.concatenate([sample.outcome for sample in samples]),
        state=np.unique(np.concatenate(strata), return_inverse=True)[1],
        group=np.concatenate([sample.group for sample in samples]),
        fold=np.concatenate([sample.fold for sample in samples]),
        prefix=np.concatenate([sample.prefix + starts[i] for i, sample in enumerate(samples)]),
        hidden_rows=np.arange(starts[-1]),
        trainable=np.concatenate([sample.trainable for sample in samples]),
    )


def prefix_codes(
    states: Iterable[str], tokens: Iterable[Sequence[Hashable]], cuts: Iterable[int]
) -> Codes:
    """A code for each rollout's state and its tokens up to its cut, in order of appearance."""
    codes: dict[Hashable, int] = {}
    prefixes = ((state, *row[:cut]) for state, row, cut in zip(states, tokens, cuts, strict=True))
    return np.array([codes.setdefault(prefix, len(codes)) for prefix in prefixes], dtype=np.intp)
