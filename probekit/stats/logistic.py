"""L2 logistic regression for many training sets and penalties at once.

Nested cross-validation needs 60 fits on one matrix. Run together, their matrix-vector products
become one matrix product, which is limited by arithmetic instead of memory. The objective is
scikit-learn's; the method is preconditioned nonlinear conjugate gradients.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
from jaxtyping import Float32

from probekit.stats.design import Columns, Design, PerRow

PerFit = Float32[np.ndarray, "fit 1"]
Parameters = Float32[np.ndarray, "fit feature+1"]

_MAX_STEPS = 1000
_MAX_SEARCHES = 30
_TINY = np.float32(1e-30)


@dataclass
class _Fits:
    """The fits that are still running, a row each. The last parameter is the intercept."""

    index: np.ndarray
    half_weight: PerRow
    excess: PerRow
    """Half the weight minus the positives: the residual at a logit of 0."""
    mean: Columns
    scale: Columns
    penalty: PerFit
    curvature: PerFit
    """The loss's second derivative in the intercept, at the start."""
    goal: PerFit
    parameters: Parameters
    direction: Parameters
    previous: Parameters
    """The last step's gradient."""
    decrement: PerFit
    logits: PerRow
    tanh: PerRow
    """tanh(logits / 2), which gives both derivatives and is much faster than the sigmoid."""

    def keep(self, rows: np.ndarray) -> "_Fits":
        return _Fits(*(getattr(self, field.name)[rows] for field in fields(self)))


def fit_logistic(
    design: Design,
    weight: PerRow,
    positive: PerRow,
    grid: Sequence[float],
    tolerance: float = 1e-3,
    steps: int | None = None,
) -> tuple[Columns, Float32[np.ndarray, " fit"]]:
    """Coefficients and intercepts for `design.forward`, by training set and then by ``grid``.

    A row stands for ``weight`` rollouts, of which ``positive`` have the positive label. ``grid``
    holds inverse penalties. A fit stops when its gradient has shrunk by the factor ``tolerance``,
    or after ``steps``.
    """
    fits = _start(design, weight, positive, grid)
    mean, scale, result = fits.mean, fits.scale, fits.parameters.copy()
    spectrum = design.spectrum()
    for step in range(steps or _MAX_STEPS):
        _update_direction(fits, _gradient(design, fits), *spectrum)
        if step == 0:
            fits.goal = tolerance**2 * fits.decrement + 1e-9
        running = (fits.decrement > fits.goal)[:, 0]
        if running.mean() <= 0.8:  # Dropping fits copies the others, so wait for several.
            result[fits.index] = fits.parameters
            fits = fits.keep(running)
            if not running.any():
                break
        _line_search(design, fits)
    else:
        result[fits.index] = fits.parameters
        if not steps:
            warnings.warn("A logistic fit did not converge. Use smaller values of C.", stacklevel=2)
    coefficients = result[:, :-1] * scale
    return coefficients, result[:, -1] - _dot(coefficients, mean)[:, 0]


def _start(design: Design, weight: PerRow, positive: PerRow, grid: Sequence[float]) -> _Fits:
    total, hits = weight.sum(axis=1, keepdims=True), positive.sum(axis=1, keepdims=True)
    learnable = (hits > 0) & (hits < total)  # With one outcome, every score stays 0.
    weight, positive = np.where(learnable, weight, 0), np.where(learnable, positive, 0)
    base = np.where(learnable, hits / np.maximum(total, _TINY), np.float32(0.5))
    mean, scale = design.moments(weight)
    parameters = np.zeros((len(weight), mean.shape[1] + 1), dtype=np.float32)
    parameters[:, -1:] = np.log(base / (1 - base))
    logits = np.repeat(parameters[:, -1:], weight.shape[1], axis=1)
    zeros, ones = np.zeros_like(parameters), np.ones_like(base)
    sets = _Fits(
        index=np.arange(len(weight)),
        half_weight=weight / 2,
        excess=weight / 2 - positive,
        mean=mean,
        scale=scale,
        penalty=ones,
        curvature=np.maximum(total, 1) * base * (1 - base),
        goal=ones,
        parameters=parameters,
        direction=zeros,
        previous=zeros,
        decrement=ones,
        logits=logits,
        tanh=np.tanh(logits / 2),
    )
    fits = sets.keep(np.repeat(sets.index, len(grid)))
    fits.index = np.arange(len(fits.index))
    fits.penalty = np.tile(1 / np.asarray(grid, dtype=np.float32), len(weight))[:, None]
    return fits


def _dot(first: np.ndarray, second: np.ndarray) -> PerFit:
    return np.asarray(np.vecdot(first, second))[:, None]


def _gradient(design: Design, fits: _Fits) -> Parameters:
    residuals = fits.half_weight * fits.tanh + fits.excess
    total = residuals.sum(axis=1, keepdims=True)
    slopes = design.backward(residuals)
    slopes -= total * fits.mean
    slopes *= fits.scale
    slopes += fits.penalty * fits.parameters[:, :-1]
    return np.concatenate([slopes, total], axis=1)


def _update_direction(
    fits: _Fits, gradient: Parameters, axes: np.ndarray, variances: np.ndarray
) -> None:
    """Take the next Polak-Ribiere direction, under a low-rank guess at the Hessian."""
    floor = variances.min() if len(variances) else np.float32(1)
    bulk = 1 / (fits.curvature * floor + fits.penalty)
    descent = gradient * bulk
    descent[:, -1:] = gradient[:, -1:] / fits.curvature
    if len(variances) > 1:
        gain = 1 / (fits.curvature * variances + fits.penalty) - bulk
        descent[:, :-1] += (gradient[:, :-1] @ axes.T * gain) @ axes
    decrement = _dot(gradient, descent)
    beta = (decrement - _dot(fits.previous, descent)) / np.maximum(fits.decrement, _TINY)
    fits.direction *= np.maximum(beta, 0)
    fits.direction -= descent
    fits.previous, fits.decrement = gradient, decrement
    uphill = _dot(fits.direction, gradient)[:, 0] >= 0
    fits.direction[uphill] = -descent[uphill]


def _line_search(design: Design, fits: _Fits) -> None:
    """Move to the minimum along each direction: Newton's steps, kept inside a bracket."""
    slopes = fits.direction[:, :-1]
    coefficients = slopes * fits.scale
    change = design.forward(coefficients)
    change += fits.direction[:, -1:] - _dot(coefficients, fits.mean)
    weighted_change = fits.half_weight * change
    squared_change = weighted_change * change
    penalty_curvature = fits.penalty * _dot(slopes, slopes)
    max_curvature = squared_change.sum(axis=1, keepdims=True)
    fixed = _dot(fits.excess, change) + fits.penalty * _dot(slopes, fits.parameters[:, :-1])
    first_slope = _dot(fits.direction, fits.previous)
    slope = first_slope
    moving = fits.decrement > fits.goal
    step, low, high = np.zeros_like(slope), np.zeros_like(slope), np.full_like(slope, np.inf)
    start = fits.logits
    for _ in range(_MAX_SEARCHES):
        curve = np.maximum(
            max_curvature - _dot(squared_change, np.square(fits.tanh)), 1e-6 * max_curvature
        )
        newton = step - slope / (curve / 2 + penalty_curvature + _TINY)
        inside = (newton >= low) & (newton < high)
        step = np.where(moving, np.where(inside, newton, (low + high) / 2), step)
        fits.logits = start + step * change
        fits.tanh = np.tanh(fits.logits / 2)
        slope = _dot(weighted_change, fits.tanh) + fixed + step * penalty_curvature
        moving &= np.abs(slope) > 0.2 * np.abs(first_slope)
        if not moving.any():
            break
        low, high = np.where(slope < 0, step, low), np.where(slope < 0, high, step)
    fits.parameters += step * fits.direction


def mean_difference(design: Design, weight: PerRow, positive: PerRow) -> Columns:
    """Each training set's positive mean minus its negative mean, in the features' own units."""
    negative = weight - positive
    hits, misses = positive.sum(axis=1, keepdims=True), negative.sum(axis=1, keepdims=True)
    contrast = (positive * misses - negative * hits) / np.maximum(hits * misses, _TINY)
    return design.backward(contrast)
