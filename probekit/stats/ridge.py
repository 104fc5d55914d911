"""Ridge regression for many training sets, targets and penalties at once."""

import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Float32, Int
from scipy.linalg import cho_factor, cho_solve

from probekit.stats.design import Columns, Design, PerRow

_MAX_STEPS = 2000


def ridge_by_fold(
    features: Float32[np.ndarray, "row feature"],
    targets: Float32[np.ndarray, "target row"],
    fold: Int[np.ndarray, " row"],
    training: Bool[np.ndarray, "set fold"],
    alphas: Sequence[float],
) -> Float32[np.ndarray, "set target alpha feature"]:
    """Coefficients without an intercept, in closed form, for each set of training folds.

    Each feature is scaled to a mean square of 1 in the training rows. Every set's Gram matrix is
    a sum of its folds' own, so the data are multiplied once however many sets there are.
    """
    width = features.shape[1]
    parts = [(features[rows], targets[:, rows]) for rows in fold == np.c_[: training.shape[1]]]
    squares = np.stack([np.einsum("ij,ij->j", x, x) for x, _ in parts])
    is_tall = len(features) > width
    grams = [x.T @ x for x, _ in parts] if is_tall else []
    moments = [y @ x for x, y in parts]
    coefficients = np.zeros((len(training), len(targets), len(alphas), width), dtype=np.float32)
    for result, folds in zip(coefficients, map(np.flatnonzero, training), strict=True):
        size = sum(len(parts[index][0]) for index in folds)
        energy = squares[folds].sum(axis=0) / max(size, 1)
        if not energy.any():
            continue
        scale = np.where(energy > 0, 1 / np.sqrt(np.maximum(energy, 1e-30)), 0)
        if is_tall:
            gram = sum(grams[index] for index in folds) * scale * scale[:, None]
            right = sum(moments[index] for index in folds) * scale
        else:  # The dual form has a matrix of rows by rows.
            scaled = np.concatenate([parts[index][0] for index in folds]) * scale
            gram = scaled @ scaled.T
            right = np.concatenate([parts[index][1] for index in folds], axis=1)
        for index, alpha in enumerate(alphas):
            solution = _solve(gram, alpha, right)
            result[:, index] = (solution if is_tall else solution @ scaled) * scale
    return coefficients


def _solve(gram: np.ndarray, alpha: float, right: np.ndarray) -> np.ndarray:
    # A penalty below the rounding of the largest eigenvalue would leave the matrix indefinite.
    alpha = max(alpha, 1e-6 * float(np.trace(gram)))
    penalised = gram.copy()
    penalised.flat[:: len(gram) + 1] += alpha
    factor = cho_factor(penalised.T, overwrite_a=True, check_finite=False)
    return np.asarray(cho_solve(factor, right.T, check_finite=False).T)


def fit_ridge(
    design: Design,
    weight: PerRow,
    value: Float[np.ndarray, " row"],
    grid: Sequence[float],
    tolerance: float = 1e-5,
    steps: int | None = None,
) -> tuple[Float[np.ndarray, "fit feature"], Float[np.ndarray, " fit"]]:
    """Coefficients and intercepts for `design.forward`, by training set and then by ``grid``.

    The objective is scikit-learn's, with alpha = 1 / C for each C of ``grid``, and the method is
    conjugate gradients, for at most ``steps`` if that is given.
    """
    mean, scale = (np.repeat(each, len(grid), axis=0) for each in design.moments(weight))
    penalty = np.tile(1 / np.asarray(grid, dtype=np.float32), len(weight))[:, None]
    weight = np.repeat(weight, len(grid), axis=0)
    centre = (weight @ value.astype(np.float64)) / np.maximum(weight.sum(1, dtype=np.float64), 1)
    # The solution is linear in the values, so any unit will do. This one suits float32.
    centred = np.where(weight > 0, value - centre[:, None], 0)
    unit = np.maximum(np.abs(centred).max(axis=1, keepdims=True), 1e-300)

    def backward(residuals: PerRow, fits: np.ndarray) -> Columns:
        slopes = design.backward(residuals) - residuals.sum(axis=1, keepdims=True) * mean[fits]
        return np.asarray(slopes * scale[fits])

    def curvature(direction: Columns, fits: np.ndarray) -> Columns:
        raw = direction * scale[fits]
        scores = design.forward(raw) - np.vecdot(raw, mean[fits])[:, None]
        return np.asarray(backward(weight[fits] * scores, fits) + penalty[fits] * direction)

    residual = backward((weight * centred / unit).astype(np.float32), np.arange(len(weight)))
    solution, direction = np.zeros_like(residual), residual.copy()
    size = np.vecdot(residual, residual)
    goal = tolerance**2 * size
    for _ in range(steps or _MAX_STEPS):
        fits = np.flatnonzero(size > goal)
        if not len(fits):
            break
        change = curvature(direction[fits], fits)
        step = (size[fits] / np.vecdot(direction[fits], change))[:, None]
        solution[fits] += step * direction[fits]
        residual[fits] -= step * change
        smaller = np.vecdot(residual[fits], residual[fits])
        direction[fits] = residual[fits] + (smaller / size[fits])[:, None] * direction[fits]
        size[fits] = smaller
    else:
        if not steps:
            warnings.warn("A ridge fit did not converge. Use smaller values of C.", stacklevel=2)
    coefficients = solution * scale * unit
    return coefficients, centre - np.vecdot(coefficients, mean)
