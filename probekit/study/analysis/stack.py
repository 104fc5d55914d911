"""One fit for all positions: a layout's readouts are stacked into one sample.

`Stack.fit` fits one member of a side, `Stack.combine` adds members up, and `Stack.test_scores`
takes each prefix's score from the fold that has not seen it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from probekit.stats.auc import Codes
from probekit.stats.design import SparseDesign
from probekit.stats.estimate import Estimate
from probekit.stats.ridge import fit_ridge, ridge_by_fold
from probekit.study.analysis.labels import Labels
from probekit.study.analysis.learners import SPARSE_STEPS, Custom, first_equal
from probekit.study.analysis.nested import held_out_folds, set_without, training_sets
from probekit.study.analysis.sample import WITHIN, Metric, Sample, concatenate

_TOLERANCE = 0.02  # of conjugate gradients: scores only rank, so they need few digits
_SHARING = 0.5
"""A penalty on the weights, which spreads them over members that say the same."""

Nested = Float32[np.ndarray, "fold prefix"]
"""For each outer fold, its own prefixes' test scores and the others' validation scores."""
RidgeScores = Float32[np.ndarray, "set labels alpha prefix"]
PrefixScores = Float[np.ndarray, " prefix"]


@dataclass(frozen=True)
class Member:
    """One set of features, fitted under each of several labels."""

    scores: Float32[np.ndarray, "labels fold prefix"]
    c: Float[np.ndarray, "labels fold"]
    """The inverse penalty that each fold's inner folds chose."""


class LinearMember(NamedTuple):
    """A member under one set of labels, with each outer fold's model."""

    scores: Nested
    weights: Float[np.ndarray, "fold feature"]
    bias: Float[np.ndarray, " fold"]


class Combination(NamedTuple):
    """A weighted sum of members."""

    scores: Nested
    shares: Float[np.ndarray, "fold member"]
    """The weights on scores of equal spread. They sum to 1, unless no member is of use."""
    factors: Float[np.ndarray, "fold member"]
    """The weights on the members' scores as they are."""


@dataclass
class Stack:
    """``samples`` has one sample for each readout, which also holds rollouts of unknown outcome.

    Features and labels are de-meaned wherever ``metric`` compares rollouts: in each state at each
    readout, or for pooled AUC in each fold. An unknown outcome stands at that mean, so the design
    is the same under all labels, and further labels cost next to nothing.
    """

    samples: Sequence[Sample]
    c_grid: Sequence[float]
    metric: Metric = WITHIN

    def __post_init__(self) -> None:
        self.whole = whole = concatenate(self.samples, self.metric)
        """A row for each rollout and readout. Its ``state`` is the stratum to de-mean in."""
        self._starts = np.cumsum([0, *(len(sample.hidden_rows) for sample in self.samples)])
        self._means = whole.state_means()
        # For each prefix: its rollouts, its fold, and whether it validates each outer fold.
        self._count = np.bincount(whole.prefix).astype(np.float32)
        self._fold = whole.fold[whole.first]
        self._validation = self._fold != np.arange(whole.folds)[:, None]
        # A rollout stands in the stack once for each readout, and should still count only once.
        repeats = len(whole.row) / len(np.unique(whole.row))
        self._alphas = [repeats / c for c in self.c_grid]

    def fit(self, features: Any, labels: Sequence[Labels]) -> Member:
        """Ridge regression on a dense or sparse [prefix, feature] matrix, in nested folds."""
        targets = np.stack(list(map(self._target, labels)))
        if sparse.issparse(features):
            return self._choose_penalty(self._fit_sparse(features, targets), targets)
        return self._choose_penalty(self._fit_dense(features, targets)[0], targets)

    def fit_linear(self, features: np.ndarray, labels: Labels) -> LinearMember:
        """Like `fit`, for a dense matrix, and keeping what is needed to score other rows."""
        targets = self._target(labels)[None]
        candidates, coefficients = self._fit_dense(features, targets)
        member = self._choose_penalty(candidates, targets)
        penalties = [list(self.c_grid).index(c) for c in member.c[0]]
        outer = np.diagonal(set_without(self.whole.folds))
        weights = coefficients[outer, 0, penalties].astype(np.float64)
        return LinearMember(member.scores[0], weights, -weights @ features[0])

    def fit_custom(self, learner: Custom, features: Any, labels: Sequence[Labels]) -> Member:
        """A monitor that fits itself is given the rollouts whose outcome is known."""
        scores, rows = [], self.whole.row
        for given in labels:
            sample = replace(self.whole, outcome=given.outcome[rows], trainable=given.known[rows])
            scores.append(self._by_fold(learner(features, sample, training_sets(sample)))[:, 0])
        untuned = np.full((len(labels), self.whole.folds), np.nan)
        return Member(np.stack(scores).astype(np.float32), untuned)

    def combine(self, members: Sequence[Nested], labels: Labels) -> Combination:
        """Add members up, by non-negative least squares on each fold's validation scores."""
        target, root = self._target(labels), np.sqrt(self._count)
        combined = np.zeros((self.whole.folds, len(target)), dtype=np.float32)
        weights, factors = np.zeros((2, self.whole.folds, len(members)))
        if not members:
            return Combination(combined, weights, factors)
        for fold, validation in enumerate(self._validation):
            scores = np.stack([member[fold] for member in members], axis=1)
            centred = (self._means.subtract(scores) * root[:, None])[validation].astype(np.float64)
            spread = np.maximum(np.linalg.norm(centred, axis=0), 1e-30)
            centred /= spread
            lower = np.linalg.cholesky(centred.T @ centred + _SHARING * np.eye(len(members)))
            moments = solve_triangular(lower, (target * root)[validation] @ centred, lower=True)
            weights[fold] = nnls(lower.T, moments)[0]
            factors[fold] = weights[fold] / spread
            # A matrix product could round equal rows differently, and so break a tie.
            for member, factor in zip(members, factors[fold], strict=True):
                combined[fold] += np.float32(factor) * member[fold]
        shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
        return Combination(combined, shares, factors)

    def test_scores(self, nested: Nested) -> PrefixScores:
        """Each prefix's score by the fold that has not seen it, on one scale for all readouts."""
        centre, unit = self.scales(nested)[self._fold].T
        return np.asarray((nested[self._fold, np.arange(len(self._fold))] - centre) / unit)

    def scales(self, nested: Nested) -> Float[np.ndarray, "fold 2"]:
        """The mean of each fold's validation scores, and their de-meaned standard deviation."""
        scales = np.tile([0.0, 1.0], (len(nested), 1))
        for fold, scores in enumerate(nested.astype(np.float64)):
            weight = self._count * self._validation[fold]
            if weight.any():
                spread = np.sqrt(np.average(self._means.subtract(scores) ** 2, weights=weight))
                scales[fold] = np.average(scores, weights=weight), spread if spread > 0 else 1
        return scales

    def at(self, readout: int, scores: np.ndarray, rows: Codes) -> np.ndarray:
        """From [..., prefix], the scores of these rows of the run's table at the n-th readout."""
        sample = self.samples[readout]
        return scores[..., self._starts[readout] + sample.prefix[np.searchsorted(sample.row, rows)]]

    def auc(self, readout: int, scores: PrefixScores, labels: Labels) -> Estimate:
        rows = self.samples[readout].row
        sample = replace(self.samples[readout], outcome=labels.outcome[rows])
        return sample.auc(self.metric, self.at(readout, scores, rows), labels.known[rows])

    def _target(self, labels: Labels) -> Float32[np.ndarray, " prefix"]:
        """The mean de-meaned label of the rollouts that share each prefix."""
        rows, stratum = self.whole.row, self.whole.state
        known = labels.known[rows]
        values = np.where(known, (labels.outcome if labels.soft is None else labels.soft)[rows], 0)
        mean = np.bincount(stratum, values) / np.maximum(np.bincount(stratum, known), 1)
        centred = np.where(known, values - mean[stratum], 0)
        return np.asarray(np.bincount(self.whole.prefix, centred) / self._count, dtype=np.float32)

    def _fit_dense(
        self, features: np.ndarray, targets: np.ndarray
    ) -> tuple[RidgeScores, Float32[np.ndarray, "set labels alpha feature"]]:
        """The scores, and their coefficients on the features less the first row."""
        features = (features - features[0]).astype(np.float32, copy=False)
        root, design = np.sqrt(self._count), self._means.subtract(features)
        design *= root[:, None]
        held_out = held_out_folds(self.whole.folds)
        coefficients = ridge_by_fold(design, targets * root, self._fold, ~held_out, self._alphas)
        # A model scores only the folds that it was not trained on.
        scores = np.zeros((*coefficients.shape[:3], len(features)), dtype=np.float32)
        for fold, sets in enumerate(held_out.T):
            rows = np.flatnonzero(self._fold == fold)
            unseen = features[rows]
            flat = coefficients[sets].reshape(-1, unseen.shape[1]) @ unseen.T
            tied = flat[:, first_equal(unseen)].reshape(sets.sum(), *scores.shape[1:3], len(rows))
            for index, values in zip(np.flatnonzero(sets), tied, strict=True):
                scores[index][..., rows] = values
        return scores, coefficients

    def _fit_sparse(self, features: Any, targets: np.ndarray) -> RidgeScores:
        design = SparseDesign(self._means.varying_columns(features), self._means)
        weight = ~held_out_folds(self.whole.folds)[:, self._fold] * self._count
        grid, scores = [1 / alpha for alpha in self._alphas], []
        for target in targets:
            coefficients, _ = fit_ridge(design, weight, target, grid, _TOLERANCE, SPARSE_STEPS)
            flat = design.score(coefficients.astype(np.float32))
            scores.append(flat.reshape(len(weight), len(grid), -1))
        return np.stack(scores, axis=1)

    def _choose_penalty(self, candidates: RidgeScores, targets: np.ndarray) -> Member:
        """Each fold takes the penalty whose validation scores correlate best with the labels."""
        scores, chosen = [], []
        for index, target in enumerate(targets):
            nested = self._by_fold(candidates[:, index])
            choice = self._correlations(nested, target).argmax(axis=1)
            scores.append(nested[np.arange(len(choice)), choice])
            chosen.append(np.asarray(self.c_grid)[choice])
        return Member(np.stack(scores), np.stack(chosen))

    def _by_fold(self, candidates: np.ndarray) -> np.ndarray:
        """From [set, candidate, prefix] to `Nested` scores, [fold, candidate, prefix]."""
        sets = set_without(self.whole.folds)[:, self._fold]
        return np.take_along_axis(candidates, sets[:, None], axis=0)

    def _correlations(self, nested: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Of de-meaned validation scores, [fold, candidate], up to a factor for each fold."""
        flat = np.ascontiguousarray(nested.reshape(-1, len(target)).T)
        centred = self._means.subtract(flat).T.reshape(nested.shape)
        weight = (self._validation * self._count)[:, :, None]
        norm = np.sqrt(np.maximum(np.square(centred) @ weight, 1e-30))
        return np.asarray((centred @ (weight * target[:, None]) / norm)[:, :, 0])
