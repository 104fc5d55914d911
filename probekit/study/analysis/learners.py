"""Ways to fit many training sets on one readout's features, and score every prefix with each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float
from scipy import sparse

from probekit.monitors.protocol import Trainable, View, checked_scores
from probekit.stats.design import Columns, DenseDesign, Rows, SparseDesign, StateMeans
from probekit.stats.logistic import fit_logistic, mean_difference
from probekit.stats.ridge import fit_ridge
from probekit.study.analysis.sample import Sample

SPARSE_STEPS = 15
"""A fit on sparse features stops after this many steps of conjugate gradients.

Only weak penalties need more, and the more rows the more steps, so the time would outgrow the
data. Stopping early acts as a stronger penalty, and the inner folds judge the result as it is.
"""
Sets = Bool[np.ndarray, "set rollout"]
Candidates = Float[np.ndarray, "set candidate prefix"]


@dataclass(frozen=True)
class Linear:
    """Logistic regression over a grid of penalties, or without one the difference of means."""

    demean: bool
    penalties: Sequence[float] | None = None

    @property
    def grid(self) -> Sequence[float]:
        """The inverse penalty of each candidate; NaN where there is nothing to tune."""
        return self.penalties or (np.nan,)

    def __call__(self, features: Any, sample: Sample, sets: Sets) -> Candidates:
        return self.fit(features, sample, sets)[1]

    def fit(self, features: Any, sample: Sample, sets: Sets) -> tuple[Columns, Candidates]:
        """The coefficients, by training set and then by candidate, and their scores."""
        count = np.bincount(sample.prefix)
        means = StateMeans(sample.state[sample.first], count) if self.demean else None
        design = (SparseDesign if sparse.issparse(features) else DenseDesign)(features, means)
        labels = sample.outcome if sample.soft is None else sample.soft
        weight, positive = weights_of(sample, sets), weights_of(sample, sets * labels)
        if self.penalties:
            coefficients, _ = fit_logistic(
                design, weight, positive, self.penalties, steps=_steps(features)
            )
        else:
            coefficients = mean_difference(design, weight, positive)
        scores = design.score(coefficients)
        if not sparse.issparse(features):
            scores = scores[:, first_equal(features)]
        # Each model's scores are centred on its training mean, so that models can be compared.
        scores = rearrange(scores, "(set c) prefix -> set c prefix", set=len(sets))
        scores = scores.astype(np.float64)
        share = weight / np.maximum(weight.sum(axis=1, keepdims=True), 1)
        return coefficients, np.asarray(scores - scores @ share[:, :, None])

    def predict(self, features: Any, sample: Sample, sets: Sets) -> Candidates:
        """Scores on the labels' own scale: a number, or log-odds as if outcomes were balanced."""
        design = (SparseDesign if sparse.issparse(features) else DenseDesign)(features, None)
        weight, steps = weights_of(sample, sets), _steps(features)
        if sample.target is None:
            positive = weights_of(sample, sets & sample.outcome)
            coefficients, intercepts = fit_logistic(
                design, weight, positive, self.grid, steps=steps
            )
            hits, misses = (np.maximum(n.sum(axis=1), 1e-9) for n in (positive, weight - positive))
            # A class that a training set lacks must never be the one that is predicted.
            prior = np.where(hits < 1, np.log(1e9), np.log(hits / misses))
            intercepts = intercepts - np.repeat(prior, len(self.grid))
        else:
            values = sample.target.values[sample.first]
            coefficients, intercepts = fit_ridge(design, weight, values, self.grid, steps=steps)
        scores = design.forward(coefficients).astype(np.float64) + intercepts[:, None]
        if not sparse.issparse(features):
            scores = scores[:, first_equal(features)]
        return np.asarray(rearrange(scores, "(set c) prefix -> set c prefix", set=len(sets)))


def _steps(features: Any) -> int | None:
    return SPARSE_STEPS if sparse.issparse(features) else None


def weights_of(sample: Sample, sets: np.ndarray) -> Rows:
    """For each training set, the sum over the rollouts that share each prefix."""
    return np.array([np.bincount(sample.prefix, rows) for rows in sets], dtype=np.float32)


def first_equal(features: Float[np.ndarray, "row feature"]) -> np.ndarray:
    """Each row's first identical row. BLAS can round equal rows differently and break a tie."""
    rows = np.ascontiguousarray(features)
    keys = rows.view(np.dtype((np.void, rows.strides[0]))).ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


@dataclass(frozen=True)
class Custom:
    """A monitor that fits itself. Its features are one layer's activations, or None."""

    monitor: Trainable
    view: View
    grid: Sequence[float] = (np.nan,)

    def __call__(self, features: Any, sample: Sample, sets: Sets) -> Candidates:
        view = replace(self.view, hidden=features)
        scores = np.zeros((len(sets), 1, len(view)))
        for index, rows in enumerate(sets):
            outcome = sample.outcome[rows]
            held = np.unique(sample.prefix[~rows])
            if outcome.any() and not outcome.all() and len(held):
                scorer = self.monitor.fit(view.take(sample.prefix[rows]), outcome)
                given = scorer.score(view.take(held))
                scores[index, 0, held] = checked_scores(self.monitor.name, given, len(held))
        return scores


Learner = Linear | Custom
