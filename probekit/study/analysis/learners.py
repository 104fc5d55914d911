"""Ways to fit many training sets on one readout's features, and score every prefix with each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float
from scipy import sparse

from probekit.monitors.protocol import Trainable, View, checked_scores
from probekit.stats.design import Columns, PerRow, design_of
from probekit.stats.logistic import fit_logistic, mean_difference
from probekit.stats.ridge import fit_ridge
from probekit.study.analysis.sample import Sample

SPARSE_STEPS = 15
"""A fit on sparse features stops after this many steps of conjugate gradients.

Only weak penalties need more, and the more rows the more steps, so the time would outgrow the
data. Stopping early acts as a stronger penalty, and the inner folds judge the result as it is.
"""
Sets = Bool[np.ndarray, "set rollout"]
"""The rollouts in each training set."""
Candidates = Float[np.ndarray, "set candidate prefix"]
"""The scores of each training set's model at each penalty."""


@dataclass(frozen=True)
class Linear:
    """Logistic regression over a grid of penalties, or without one the difference of means.

    Its features are a dense or sparse [prefix, feature] matrix.
    """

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
        design = design_of(features, sample.state_means() if self.demean else None)
        labels = sample.outcome if sample.soft is None else sample.soft
        weight, positive = weights_of(sample, sets), weights_of(sample, sets * labels)
        if self.penalties:
            steps = _steps(features)
            coefficients, _ = fit_logistic(design, weight, positive, self.penalties, steps=steps)
        else:
            coefficients = mean_difference(design, weight, positive)
        scores = _by_set(design.score(coefficients), features, sets)
        # Each model's scores are centred on its training mean, so that models can be compared.
        share = weight / np.maximum(weight.sum(axis=1, keepdims=True), 1)
        return coefficients, np.asarray(scores - scores @ share[:, :, None])

    def predict(self, features: Any, sample: Sample, sets: Sets) -> Candidates:
        """Scores on the labels' own scale: a number, or log-odds as if outcomes were balanced."""
        design, weight, steps = design_of(features), weights_of(sample, sets), _steps(features)
        if sample.is_numeric:
            values = sample.labels[sample.first]
            coefficients, bias = fit_ridge(design, weight, values, self.grid, steps=steps)
        else:
            positive = weights_of(sample, sets & sample.outcome)
            coefficients, bias = fit_logistic(design, weight, positive, self.grid, steps=steps)
            hits, misses = (np.maximum(n.sum(axis=1), 1e-9) for n in (positive, weight - positive))
            # A class that a training set lacks must never be the one that is predicted.
            prior = np.where(hits < 1, np.log(1e9), np.log(hits / misses))
            bias = bias - np.repeat(prior, len(self.grid))
        scores = design.forward(coefficients).astype(np.float64) + bias[:, None]
        return _by_set(scores, features, sets)


def _steps(features: Any) -> int | None:
    return SPARSE_STEPS if sparse.issparse(features) else None


def _by_set(scores: Float[np.ndarray, "fit prefix"], features: Any, sets: Sets) -> Candidates:
    if not sparse.issparse(features):
        scores = scores[:, first_equal(features)]
    return rearrange(scores, "(set c) prefix -> set c prefix", set=len(sets)).astype(np.float64)


def weights_of(sample: Sample, sets: np.ndarray) -> PerRow:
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
