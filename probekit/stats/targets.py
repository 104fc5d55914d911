"""Measures for labels with several classes or numeric values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from probekit.stats.auc import Codes, Scores, count_lower, pooled
from probekit.stats.estimate import Estimate, divide, ratio


@dataclass(frozen=True)
class Target:
    """What a probe is to predict, where that is not one of two outcomes."""

    values: np.ndarray
    """Each row's number, or the index of its class."""
    classes: tuple[str, ...] = ()

    def take(self, rows: np.ndarray | slice) -> "Target":
        return replace(self, values=self.values[rows])

    def auc(self, score: np.ndarray, fold: Codes, group: Codes, groups: int) -> Estimate:
        """The classes' mean AUC from scores [row, class], or the numbers' concordance."""
        if self.classes:
            return average(self.class_aucs(score, fold, group, groups))
        return concordance(self.values, score, fold, group, groups)

    def class_aucs(
        self, score: Float[np.ndarray, "row class"], fold: Codes, group: Codes, groups: int
    ) -> list[Estimate]:
        """Each class against all the others."""
        return [
            pooled(self.values == index, column, fold, group, groups)
            for index, column in enumerate(score.T)
        ]


def average(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of those that are defined."""
    known = [part for part in estimates if np.isfinite(part.value)] or estimates
    return Estimate(
        float(np.mean([part.value for part in known])),
        np.mean([part.influence for part in known], axis=0),
        np.sum([part.weight for part in known], axis=0),
        sum(part.pairs for part in known),
    )


def concordance(value: Scores, score: Scores, fold: Codes, group: Codes, groups: int) -> Estimate:
    """The share of pairs with different values that the score puts in order: a mean over folds."""
    # As in `pooled`, leaving out one extra, empty group gives the value itself.
    shape = (int(fold.max(initial=0)) + 1, groups + 1)
    cell = np.ravel_multi_index((fold, group), shape)
    rank = np.unique(value, return_inverse=True)[1]

    def without(across: Scores, inside: Scores) -> Float[np.ndarray, "fold group"]:
        # Each pair is counted at both its rows, so one inside a group would be removed twice.
        lost = np.bincount(cell, across - inside / 2, shape[0] * shape[1]).reshape(shape)
        return np.asarray(np.bincount(fold, across, shape[0])[:, None] / 2 - lost)

    won, pairs = map(without, _pairs_at(rank, score, fold), _pairs_at(rank, score, cell))
    mean = divide(np.nansum(divide(won, pairs), axis=0), (pairs > 0).sum(axis=0))
    weight = np.bincount(group, pairs[fold, -1] > 0, groups)
    return Estimate(float(mean[-1]), mean[-1] - mean[:-1], weight, int(pairs[:, -1].sum()))


def _pairs_at(rank: Codes, score: Scores, stratum: Codes) -> tuple[Scores, Scores]:
    """For each row, its pairs in its stratum that are in order, and all its pairs there.

    Two ranks first differ in exactly one bit. So each bit is one AUC, and no pair is listed.
    """
    won, pairs = np.zeros(len(rank)), np.zeros(len(rank))
    for bit in range(int(rank.max(initial=0)).bit_length()):
        high = (rank >> bit) % 2 == 1
        part = np.unique(stratum * len(rank) + (rank >> (bit + 1)), return_inverse=True)[1]
        below, above = count_lower(score[None], ~high, part), count_lower(-score[None], high, part)
        won += np.where(high, below[0], above[0])
        pairs += np.where(high, np.bincount(part, ~high)[part], np.bincount(part, high)[part])
    return won, pairs


def balanced_accuracy(true: Codes, predicted: Codes, group: Codes, groups: int) -> Estimate:
    """The mean, over the classes that occur, of the share of each that is classified rightly."""
    recalls = []
    for in_class in true == np.unique(true)[:, None]:
        right = np.bincount(group, in_class & (predicted == true), groups)
        recalls.append(ratio(right, np.bincount(group, in_class, groups)))
    return average(recalls)


def r_squared(value: Scores, predicted: Scores, group: Codes, groups: int) -> Estimate:
    """The share of variance explained. Below 0, these rows' own mean would have done better."""
    errors, spread = np.square(value - predicted), np.square(value - value.mean())
    left = ratio(np.bincount(group, errors, groups), np.bincount(group, spread, groups))
    sizes = np.bincount(group, minlength=groups).astype(float)
    return Estimate(1 - left.value, -left.influence, sizes, len(value))


def spearman(value: Scores, score: Scores, fold: Codes, group: Codes, groups: int) -> Estimate:
    """Spearman's rank correlation, as a mean over the folds in which it is defined.

    Leaving a group out moves the ranks of all other rows, so the jackknife is taken to first order.
    """
    correlations, influence, weight = [], np.zeros(groups), np.zeros(groups)
    for number in np.unique(fold):
        rows = fold == number
        if np.ptp(value[rows]) > 0 and np.ptp(score[rows]) > 0:
            correlation, by_row = _rank_correlation(value[rows], score[rows])
            sizes = np.bincount(group[rows], minlength=groups)
            correlations.append(correlation)
            others = np.maximum(rows.sum() - sizes, 1)
            influence += np.bincount(group[rows], by_row, groups) / others
            weight += sizes
    folds = len(correlations) or np.nan
    return Estimate(sum(correlations) / folds, influence / folds, weight, int(weight.sum()))


def _rank_correlation(x: Scores, y: Scores) -> tuple[float, Scores]:
    """The correlation of the mid-ranks, and its influence function at each row."""

    def above(values: Scores, weights: Scores) -> Scores:
        """For each row, the mean of the weights, counted +1/2 above its value and -1/2 below."""
        level = np.unique(values, return_inverse=True)[1]
        totals = np.bincount(level, weights)
        below = np.cumsum(totals) - totals / 2
        return np.asarray((totals.sum() / 2 - below[level]) / len(values))

    # Ranks as shares, around 0. A row enters a product by its own ranks, and by moving the others'.
    u, v = (-above(values, np.ones(len(values))) for values in (x, y))
    covariance = u * v + above(x, v) + above(y, u)
    x_variance, y_variance = u * u + 2 * above(x, u), v * v + 2 * above(y, v)
    xx, yy = np.mean(u * u), np.mean(v * v)
    correlation = float(np.mean(u * v) / np.sqrt(xx * yy))
    spread = (x_variance / xx + y_variance / yy) / 2
    return correlation, np.asarray(covariance / np.sqrt(xx * yy) - correlation * spread)
