"""One fit for all positions: a layout's readouts, stacked into one sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Float32
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from probekit.stats.auc import Codes, Mask, Scores
from probekit.stats.design import SparseDesign, StateMeans
from probekit.stats.estimate import Estimate
from probekit.stats.ridge import fit_ridge, ridge_by_fold
from probekit.study.analysis.learners import SPARSE_STEPS, Custom, first_equal
from probekit.study.analysis.nested import held_out_folds, set_without, training_sets
from probekit.study.analysis.sample import WITHIN, Metric, Sample

_TOLERANCE = 0.02  # of conjugate gradients: scores only rank, so they need few digits
_SHARING = 0.5
"""A penalty on the weights, which spreads them over members that say the same."""

Nested = Float32[np.ndarray, "fold prefix"]
"""For each outer fold, its own prefixes' test scores and the others' validation scores."""


@dataclass(frozen=True)
class Labels:
    """One way to label the rows of a run's table."""

    known: Mask
    outcome: Mask
    soft: Scores | None = None
    """Labels to train on, in place of ``outcome``."""


@dataclass(frozen=True)
class Member:
    """One set of features, fitted under each of several labels."""

    scores: Float32[np.ndarray, "labels fold prefix"]
    c: Float[np.ndarray, "labels fold"]
    """The inverse penalty that each fold's inner folds chose."""


@dataclass(frozen=True)
class LinearMember:
    """A member under one set of labels, with each outer fold's model."""

    scores: Nested
    weights: Float[np.ndarray, "fold feature"]
    bias: Float[np.ndarray, " fold"]


@dataclass(frozen=True)
class Stack:
    """``samples`` has one sample for each readout, which also holds rollouts of unknown outcome.

    Features and labels are de-meaned wherever ``metric`` compares rollouts: in each state at each
    readout, or for pooled AUC in each fold. An unknown outcome stands at that mean, so the design
    is the same under all labels, and further labels cost next to nothing.
    """

    samples: Sequence[Sample]
    c_grid: Sequence[float]
    metric: Metric = WITHIN

    @cached_property
    def starts(self) -> Codes:
        """Each readout's first prefix, and the number of all."""
        return np.cumsum([0, *(len(sample.slots) for sample in self.samples)])

    @cached_property
    def whole(self) -> Sample:
        """A row for each rollout and readout. Its ``state`` is the stratum to de-mean in."""

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(sample, name) for sample in self.samples])

        count, parts = len(self.samples), list(enumerate(self.samples))
        strata = [sample.stratum(self.metric) * count + index for index, sample in parts]
        return replace(
            self.samples[0],
            row=joined("row"),
            outcome=joined("outcome"),
            group=joined("group"),
            fold=joined("fold"),
            trainable=joined("trainable"),
            state=np.unique(np.concatenate(strata), return_inverse=True)[1],
            prefix=np.concatenate([sample.prefix + self.starts[index] for index, sample in parts]),
            slots=np.arange(self.starts[-1]),
        )

    def fit(self, features: Any, labels: Sequence[Labels]) -> Member:
        """Ridge regression on a dense or sparse [prefix, feature] matrix."""
        targets = np.stack([self._target(each) for each in labels])
        if sparse.issparse(features):
            return self._choose_penalty(self._sparse_scores(features, targets), targets)
        return self._choose_penalty(self._dense_fit(features, targets)[0], targets)

    def fit_linear(self, features: np.ndarray, labels: Labels) -> LinearMember:
        """Like `fit`, for a dense matrix, and keeping what is needed to score other rows."""
        targets = self._target(labels)[None]
        candidates, coefficients = self._dense_fit(features, targets)
        member = self._choose_penalty(candidates, targets)
        penalties = [list(self.c_grid).index(c) for c in member.c[0]]
        outer = np.diagonal(set_without(self.whole.folds))
        weights = coefficients[outer, 0, penalties].astype(np.float64)
        return LinearMember(member.scores[0], weights, -weights @ features[0])

    def _choose_penalty(
        self, candidates: Float32[np.ndarray, "set labels alpha prefix"], targets: np.ndarray
    ) -> Member:
        scores, chosen = [], []
        for index, target in enumerate(targets):
            nested = self._by_fold(candidates[:, index])
            choice = self._correlations(nested, target).argmax(axis=1)
            scores.append(nested[np.arange(len(choice)), choice])
            chosen.append(np.asarray(self.c_grid)[choice])
        return Member(np.stack(scores), np.stack(chosen))

    def fit_custom(self, learner: Custom, features: Any, labels: Sequence[Labels]) -> Member:
        """A monitor that fits itself is given the rollouts whose outcome is known."""
        scores = []
        for each in labels:
            rows = self.whole.row
            sample = replace(self.whole, outcome=each.outcome[rows], trainable=each.known[rows])
            scores.append(self._by_fold(learner(features, sample, training_sets(sample)))[:, 0])
        untuned = np.full((len(labels), self.whole.folds), np.nan)
        return Member(np.stack(scores).astype(np.float32), untuned)

    def combine(
        self, members: Sequence[Nested], labels: Labels
    ) -> tuple[Nested, Float[np.ndarray, "fold member"]]:
        """The members' sum, with non-negative weights from each fold's validation scores.

        The weights apply to scores of equal spread, and sum to 1 unless no member is of use.
        """
        combined, _, shares = self._mix(members, labels)
        return combined, shares

    def combine_linear(
        self, members: Sequence[LinearMember], labels: Labels
    ) -> tuple[
        Float[np.ndarray, "fold member feature"],
        Float[np.ndarray, " fold"],
        Float[np.ndarray, "fold member"],
        Float[np.ndarray, " prefix"],
    ]:
        """Each fold's weights and bias, `combine`'s shares, and the `test_scores` that result."""
        combined, factors, shares = self._mix([member.scores for member in members], labels)
        centre, unit = self._scales(combined).T
        weights = np.stack([member.weights for member in members], axis=1) * factors[:, :, None]
        bias = np.vecdot(np.stack([member.bias for member in members], axis=1), factors)
        scores = self.test_scores(combined)
        return weights / unit[:, None, None], (bias - centre) / unit, shares, scores

    def _mix(
        self, members: Sequence[Nested], labels: Labels
    ) -> tuple[Nested, Float[np.ndarray, "fold member"], Float[np.ndarray, "fold member"]]:
        """The sum, the factor on each member's own scores in it, and the members' shares."""
        target, root = self._target(labels), np.sqrt(self._count)
        combined = np.zeros((self.whole.folds, len(target)), dtype=np.float32)
        weights, factors = np.zeros((2, self.whole.folds, len(members)))
        for fold, validation in enumerate(self._validation if members else ()):
            scores = np.stack([member[fold] for member in members], axis=1)
            centred = (self._means.subtract(scores) * root[:, None])[validation].astype(np.float64)
            spread = np.maximum(np.linalg.norm(centred, axis=0), 1e-30)
            centred /= spread
            factor = np.linalg.cholesky(centred.T @ centred + _SHARING * np.eye(len(members)))
            moments = solve_triangular(factor, (target * root)[validation] @ centred, lower=True)
            weights[fold] = nnls(factor.T, moments)[0]
            factors[fold] = weights[fold] / spread
            # A matrix product could round equal rows differently, and so break a tie.
            for member, weight in zip(members, factors[fold], strict=True):
                combined[fold] += np.float32(weight) * member[fold]
        return combined, factors, weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)

    def test_scores(self, nested: Nested) -> Float[np.ndarray, " prefix"]:
        """Each prefix's score by the fold that has not seen it, on one scale for all readouts.

        The unit is the standard deviation of that fold's de-meaned validation scores.
        """
        centre, unit = self._scales(nested)[self._fold].T
        return np.asarray((nested[self._fold, np.arange(len(self._fold))] - centre) / unit)

    def _scales(self, nested: Nested) -> Float[np.ndarray, "fold 2"]:
        """The mean of each fold's validation scores, and their de-meaned standard deviation."""
        scales = np.tile([0.0, 1.0], (len(nested), 1))
        for fold, own in enumerate(nested.astype(np.float64)):
            weight = self._count * self._validation[fold]
            if weight.any():
                spread = np.sqrt(np.average(self._means.subtract(own) ** 2, weights=weight))
                scales[fold] = np.average(own, weights=weight), spread if spread > 0 else 1
        return scales

    def at(self, index: int, scores: np.ndarray, rows: Codes) -> np.ndarray:
        """From [..., prefix], the scores of these rows of the run's table at one readout."""
        sample = self.samples[index]
        return scores[..., self.starts[index] + sample.prefix[np.searchsorted(sample.row, rows)]]

    def auc(self, index: int, scores: Float[np.ndarray, " prefix"], labels: Labels) -> Estimate:
        sample = self.samples[index]
        labelled = replace(sample, outcome=labels.outcome[sample.row])
        own = self.at(index, scores, sample.row)
        return labelled.auc(self.metric, own, labels.known[sample.row])

    @cached_property
    def _alphas(self) -> list[float]:
        # A rollout stands in the stack once for each readout, and should still count only once.
        repeats = len(self.whole.row) / len(np.unique(self.whole.row))
        return [repeats / c for c in self.c_grid]

    @cached_property
    def _count(self) -> Float32[np.ndarray, " prefix"]:
        return np.bincount(self.whole.prefix).astype(np.float32)

    @cached_property
    def _fold(self) -> Codes:
        return self.whole.fold.take(self.whole.first)

    @cached_property
    def _validation(self) -> np.ndarray:
        """For each outer fold, which prefixes belong to the other folds."""
        return np.asarray(self._fold != np.arange(self.whole.folds)[:, None])

    @cached_property
    def _means(self) -> StateMeans:
        return StateMeans(self.whole.state[self.whole.first], self._count)

    def _target(self, labels: Labels) -> Float32[np.ndarray, " prefix"]:
        """The mean de-meaned label of the rollouts that share each prefix."""
        rows, stratum = self.whole.row, self.whole.state
        known = labels.known[rows]
        values = np.where(known, (labels.outcome if labels.soft is None else labels.soft)[rows], 0)
        mean = np.bincount(stratum, values) / np.maximum(np.bincount(stratum, known), 1)
        centred = np.where(known, values - mean[stratum], 0)
        return np.asarray(np.bincount(self.whole.prefix, centred) / self._count, dtype=np.float32)

    def _dense_fit(
        self, features: np.ndarray, targets: np.ndarray
    ) -> tuple[
        Float32[np.ndarray, "set labels alpha prefix"],
        Float32[np.ndarray, "set labels alpha feature"],
    ]:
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
            own = features[rows]
            flat = coefficients[sets].reshape(-1, own.shape[1]) @ own.T
            tied = flat[:, first_equal(own)].reshape(sets.sum(), *scores.shape[1:3], len(rows))
            for index, values in zip(np.flatnonzero(sets), tied, strict=True):
                scores[index][..., rows] = values
        return scores, coefficients

    def _sparse_scores(
        self, features: Any, targets: np.ndarray
    ) -> Float32[np.ndarray, "set labels alpha prefix"]:
        design = SparseDesign(self._means.varying_columns(features), self._means)
        weight = ~held_out_folds(self.whole.folds)[:, self._fold] * self._count
        grid, scores = [1 / alpha for alpha in self._alphas], []
        for target in targets:
            coefficients, _ = fit_ridge(design, weight, target, grid, _TOLERANCE, SPARSE_STEPS)
            flat = design.score(coefficients.astype(np.float32))
            scores.append(flat.reshape(len(weight), len(grid), -1))
        return np.stack(scores, axis=1)

    def _by_fold(
        self, candidates: Float[np.ndarray, "set candidate prefix"]
    ) -> Float[np.ndarray, "fold candidate prefix"]:
        sets = set_without(self.whole.folds)[:, self._fold]
        return np.take_along_axis(candidates, sets[:, None], axis=0)

    def _correlations(
        self, nested: Float[np.ndarray, "fold candidate prefix"], target: np.ndarray
    ) -> Float[np.ndarray, "fold candidate"]:
        """Of de-meaned validation scores with the labels, up to a factor for each fold."""
        flat = np.ascontiguousarray(nested.reshape(-1, len(target)).T)
        centred = self._means.subtract(flat).T.reshape(nested.shape)
        weight = (self._validation * self._count)[:, :, None]
        norm = np.sqrt(np.maximum(np.square(centred) @ weight, 1e-30))
        return np.asarray((centred @ (weight * target[:, None]) / norm)[:, :, 0])
