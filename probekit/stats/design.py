"""Feature matrices, prepared so that many training sets can share one product with them.

A training set is a vector of row weights. Its own centring and scaling are applied to the
coefficients instead of the data, so the data is never copied and no held-out row affects a fit.
"""

from typing import Any

import numpy as np
from jaxtyping import Float, Float32, Int
from scipy import sparse

PerRow = Float32[np.ndarray, "fit row"]
Columns = Float32[np.ndarray, "fit feature"]

_SPARSE_ENERGY = 1000.0
"""Sparse rows get the mean square of 1,000 standardised features, so one penalty grid fits both."""
_MAX_RANK = 48


class StateMeans:
    """Subtracts from each row the mean over its state's rollouts."""

    def __init__(self, state: Int[np.ndarray, " row"], count: Float[np.ndarray, " row"]) -> None:
        _, self._first, self._state = np.unique(state, return_index=True, return_inverse=True)
        share = (count / np.bincount(self._state, count)[self._state]).astype(np.float32)
        where = (self._state, np.arange(len(state)))
        self._mean = sparse.csr_array((share, where))
        self._sum = sparse.csr_array((np.ones_like(share), where))

    def subtract(self, values: np.ndarray) -> np.ndarray:
        # Subtracting the state's first row beforehand leaves exact zeros where its rows are equal.
        # Otherwise rounding noise would be standardised into a feature.
        centred: np.ndarray = values - values[self._first[self._state]]
        centred -= (self._mean @ centred)[self._state]
        return centred

    def varying_columns(self, values: Any) -> Any:
        """A sparse matrix without the columns that de-meaning would turn to zeros."""
        varying = np.unique((values - values[self._first[self._state]]).indices)
        return values[:, varying] if len(varying) else sparse.csr_array((values.shape[0], 1))

    def transposed(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values - self._mean.T @ (self._sum @ values))


class DenseDesign:
    """Features that are standardised on each training set."""

    def __init__(self, features: Float[np.ndarray, "row feature"], means: StateMeans | None):
        self._raw = (features - features[0]).astype(np.float32, copy=False)
        self._x = self._raw if means is None else means.subtract(self._raw)
        self._x = self._x - self._x.mean(axis=0)
        self._squares = np.square(self._x)

    def moments(self, weight: PerRow) -> tuple[Columns, Columns]:
        """Each training set's mean and inverse spread. A constant feature is switched off."""
        share = weight / np.maximum(weight.sum(axis=1, keepdims=True), 1e-30)
        mean, energy = share @ self._x, share @ self._squares
        variance = energy - mean**2
        varies = variance > 1e-5 * energy + 1e-30
        return mean, np.where(varies, 1 / np.sqrt(np.maximum(variance, 1e-30)), 0)

    def forward(self, coefficients: Columns) -> PerRow:
        return np.asarray(coefficients @ self._x.T)

    def backward(self, residuals: PerRow) -> Columns:
        return np.asarray(residuals @ self._x)

    def score(self, coefficients: Columns) -> PerRow:
        """Scores of the features as given, without de-meaning, measured from the first row's."""
        return np.asarray(coefficients @ self._raw.T)

    def spectrum(self) -> tuple[Float32[np.ndarray, "rank feature"], Float32[np.ndarray, " rank"]]:
        """The correlation matrix's leading eigenvectors and eigenvalues, for the preconditioner."""
        rows, width = self._x.shape
        rank = min(width, _MAX_RANK, max(rows // 16, 1))
        scale = self.moments(np.ones((1, rows), dtype=np.float32))[1]
        axes = np.random.default_rng(0).standard_normal((rank, width), dtype=np.float32)
        for _ in range(2):
            axes = np.linalg.qr((self.backward(self.forward(axes * scale)) * scale).T)[0].T
        projected = self.forward(axes * scale)
        variances, rotation = np.linalg.eigh(projected @ projected.T / rows)
        return rotation.T @ axes, np.maximum(variances, 0)


class SparseDesign:
    """Counts that are weighted by each training set's inverse document frequency."""

    def __init__(self, features: Any, means: StateMeans | None) -> None:
        self._x = sparse.csr_array(features, dtype=np.float32)
        if not self._x.has_canonical_format:
            self._x = self._x.copy()
            self._x.sum_duplicates()
        self._means = means

    def moments(self, weight: PerRow) -> tuple[Columns, Columns]:
        total = np.maximum(weight.sum(axis=1, keepdims=True), 1e-30)
        seen = weight @ self._with((self._x.data != 0).astype(np.float32))
        idf = np.where(seen > 0, np.log((1 + total) / (1 + seen)) + 1, 0)
        energy = (weight / total @ self._with(self._x.data**2) * idf**2).sum(axis=1, keepdims=True)
        scale = idf * np.sqrt(_SPARSE_ENERGY / np.maximum(energy, 1e-20))
        return self.backward(weight / total), np.ascontiguousarray(scale, dtype=np.float32)

    def _with(self, data: np.ndarray) -> Any:
        """The same pattern with other values. Sharing its indices halves the memory."""
        return sparse.csr_array((data, self._x.indices, self._x.indptr), shape=self._x.shape)

    def forward(self, coefficients: Columns) -> PerRow:
        values = self._x @ coefficients.T
        return np.ascontiguousarray((self._means.subtract(values) if self._means else values).T)

    def backward(self, residuals: PerRow) -> Columns:
        values = self._means.transposed(residuals.T) if self._means else residuals.T
        return np.ascontiguousarray((self._x.T @ values).T)

    def score(self, coefficients: Columns) -> PerRow:
        return np.asarray((self._x @ coefficients.T).T)

    def spectrum(self) -> tuple[Float32[np.ndarray, "rank feature"], Float32[np.ndarray, " rank"]]:
        return np.zeros((0, self._x.shape[1]), dtype=np.float32), np.zeros(0, dtype=np.float32)


Design = DenseDesign | SparseDesign


def design_of(features: Any, means: StateMeans | None = None) -> Design:
    return (SparseDesign if sparse.issparse(features) else DenseDesign)(features, means)
