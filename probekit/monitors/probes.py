"""The probes of the analysis, as scikit-learn estimators."""

from typing import Any, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from probekit.core.errors import InputError
from probekit.monitors.pooling import ATTENTION, History, attend, inverse_spread, segments
from probekit.stats.auc import finite
from probekit.stats.design import DenseDesign, PerRow, StateMeans
from probekit.stats.logistic import fit_logistic, mean_difference
from probekit.stats.tensors import untensored

Line = tuple[Float[np.ndarray, " d_model"], float]
"""The weights and the intercept of a linear probe on centred activations."""


class _Probe(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier of two classes. A subclass gives `fit` and `decision_function`."""

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Classify activations.

        Args:
            X: Raw activations, shaped as in `fit`.

        Returns:
            Each row's class, which is the positive one where its score is above 0.
        """
        positive = self.decision_function(X) > 0
        return np.asarray(self.classes_[positive.astype(int)])

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Measure accuracy, as every scikit-learn classifier does.

        Args:
            X: Raw activations.
            y: Each row's true class.
            sample_weight: Each row's weight. By default they are equal.

        Returns:
            The share of rows that `predict` gets right.
        """
        return float(super().score(X, untensored(y), untensored(sample_weight)))


class _LinearProbe(_Probe):
    """``coef_`` and ``intercept_`` apply to raw activations."""

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Score activations.

        Args:
            X: Raw activations [row, d_model].

        Returns:
            A score for each row. Higher means the positive class.
        """
        check_is_fitted(self)
        hidden = validate_data(self, untensored(X), reset=False)
        return np.asarray(linear_scores(hidden, self.coef_[0]) + self.intercept_[0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _fit(self, X: ArrayLike, y: ArrayLike, state: ArrayLike | None = None) -> Self:
        X, y, state = map(untensored, (X, y, state))
        hidden, labels = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(labels)
        self.classes_, outcome = np.unique(labels, return_inverse=True)
        if len(self.classes_) != 2:
            raise InputError(
                f"Only binary classification is supported. y has {len(self.classes_)} class(es)."
            )
        means = None
        if state is not None:
            if np.shape(state) != outcome.shape:
                raise InputError(f"state has shape {np.shape(state)}, but y has {outcome.shape}.")
            codes = np.unique(np.asarray(state), return_inverse=True)[1]
            means = StateMeans(codes, np.ones(len(codes)))
        positive = outcome[None].astype(np.float32)
        coefficients, intercept = self._solve(DenseDesign(hidden, means), positive)
        self.coef_ = coefficients[None].astype(np.float64)
        # The solver works on centred features.
        self.intercept_ = intercept - self.coef_ @ hidden.mean(axis=0, dtype=np.float64)
        return self

    def _solve(self, design: DenseDesign, positive: PerRow) -> Line:
        raise NotImplementedError


class _Logistic(_LinearProbe):
    def __init__(self, C: float = 0.01) -> None:
        self.C = C

    def _solve(self, design: DenseDesign, positive: PerRow) -> Line:
        if not self.C > 0:
            raise InputError(f"C = {self.C}: it must be above 0.")
        weights, intercepts = fit_logistic(design, np.ones_like(positive), positive, [self.C], 1e-4)
        return weights[0], float(intercepts[0])


class LogisticProbe(_Logistic):
    """L2 logistic regression on standardised activations, as a scikit-learn classifier.

    After `fit`, its `coef_` and `intercept_` apply to raw activations.

    Args:
        C: The inverse penalty, as in scikit-learn.

    Examples:
        >>> import probekit as pk
        >>> probe = pk.LogisticProbe(C=1).fit([[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1])
        >>> probe.predict([[0.5], [4.5]]).tolist()
        [0, 1]
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the probe.

        Args:
            X: Activations [row, d_model].
            y: Each row's class, of two. The greater, such as True, is the positive one.

        Returns:
            This probe, fitted.
        """
        return self._fit(X, y)

    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "row 2"]:
        """Estimate each class's probability.

        Args:
            X: Raw activations [row, d_model].

        Returns:
            An array [row, 2], in the order of `classes_`.
        """
        scores = self.decision_function(X)
        return np.asarray(expit(np.column_stack([-scores, scores])))


class DemeanedProbe(_Logistic):
    """A logistic probe that is trained after subtracting each state's mean.

    It scores raw activations. Its scores compare only between rollouts of one state.

    Args:
        C: The inverse penalty, as in scikit-learn.

    Examples:
        >>> import probekit as pk
        >>> X, y, state = [[0.0], [1.0], [10.0], [11.0]], [0, 1, 0, 1], ["a", "a", "b", "b"]
        >>> probe = pk.DemeanedProbe().fit(X, y, state)
        >>> pk.within_state_auc(y, probe.decision_function(X), state)
        1.0
    """

    def fit(self, X: ArrayLike, y: ArrayLike, state: ArrayLike | None = None) -> Self:
        """Fit the probe.

        Args:
            X: Activations [row, d_model].
            y: Each row's class, of two. The greater, such as True, is the positive one.
            state: Each row's state. Without it, all rows are taken as one state's.

        Returns:
            This probe, fitted.
        """
        return self._fit(X, y, state)


class MeanDifferenceProbe(_LinearProbe):
    """Projects on the difference of the class means, with the boundary halfway between them.

    Examples:
        >>> import probekit as pk
        >>> probe = pk.MeanDifferenceProbe().fit([[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1])
        >>> probe.coef_.tolist(), probe.predict([[2.4], [2.6]]).tolist()
        ([[4.0]], [0, 1])
    """

    def fit(self, X: ArrayLike, y: ArrayLike, state: ArrayLike | None = None) -> Self:
        """Fit the probe.

        Args:
            X: Activations [row, d_model].
            y: Each row's class, of two. The greater, such as True, is the positive one.
            state: Each row's state. If it is given, each state's mean is subtracted first.

        Returns:
            This probe, fitted.
        """
        return self._fit(X, y, state)

    def _solve(self, design: DenseDesign, positive: PerRow) -> Line:
        direction = mean_difference(design, np.ones_like(positive), positive)
        scores, hijacked = design.forward(direction)[0], positive[0] > 0
        return direction[0], -float(scores[hijacked].mean() + scores[~hijacked].mean()) / 2


class PooledProbe(_Probe):
    """A de-meaned logistic probe on the mean, the maximum or an attention-weighted mean of tokens.

    Args:
        pooling: `"mean"`, `"max"` or `"attention"`.
        C: The inverse penalty, as in scikit-learn.
        favour: The stretches that attention favours: those that score `"high"` or `"low"`, or
            that come `"early"` or `"late"`.

    Examples:
        >>> import probekit as pk
        >>> X = [[[0.0], [1.0]], [[4.0], [0.0]], [[1.0], [0.0]], [[0.0], [5.0]]]
        >>> pk.PooledProbe("max", C=1).fit(X, [0, 1, 0, 1]).predict(X).tolist()
        [0, 1, 0, 1]
    """

    def __init__(self, pooling: str = "mean", C: float = 0.01, favour: str = "high") -> None:
        self.pooling = pooling
        self.C = C
        self.favour = favour

    def fit(self, X: ArrayLike, y: ArrayLike, state: ArrayLike | None = None) -> Self:
        """Fit the probe.

        Args:
            X: Activations [row, token, d_model].
            y: Each row's class, of two. The greater, such as True, is the positive one.
            state: Each row's state. Without it, all rows are taken as one state's.

        Returns:
            This probe, fitted.
        """
        if self.pooling not in ("mean", "max", "attention"):
            raise InputError(f"pooling = {self.pooling!r}: choose mean, max or attention.")
        if self.favour not in ATTENTION:
            raise InputError(f"favour = {self.favour!r}: choose from {', '.join(ATTENTION)}.")
        history = _history(X)
        self.probe_ = DemeanedProbe(self.C).fit(self._pooled(history), y, state)
        self.classes_ = self.probe_.classes_
        if self.pooling == "attention":
            scores = self._segments(history)
            self.unit_ = inverse_spread(scores, np.array(1 / scores.shape[1])).item()
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Score activations.

        Args:
            X: Raw activations [row, token, d_model].

        Returns:
            A score for each row. Higher means the positive class.
        """
        check_is_fitted(self)
        history = _history(X)
        scores = self.probe_.decision_function(self._pooled(history))
        if self.pooling != "attention":
            return scores
        sharpness, tilt = ATTENTION[self.favour]
        attended = attend(self._segments(history), history.counts, sharpness * self.unit_, tilt)
        return np.asarray(attended + self.probe_.intercept_[0])

    def _pooled(self, history: History) -> np.ndarray:
        return history.maximum if self.pooling == "max" else history.mean

    def _segments(self, history: History) -> np.ndarray:
        running = np.stack([linear_scores(mean, self.probe_.coef_[0]) for mean in history.means])
        return segments(running, history.counts)


def _history(X: ArrayLike) -> History:
    tokens, history = finite(untensored(X), "X"), History("readouts")
    if tokens.ndim != 3 or not tokens.size:
        raise InputError(f"X has shape {tokens.shape}, not (rows, tokens, d_model).")
    for index in range(tokens.shape[1]):
        history.add(index + 1, tokens[:, index])
    return history


def linear_scores(hidden: np.ndarray, weights: Float[np.ndarray, " d_model"]) -> np.ndarray:
    """Sum row by row, because BLAS can give equal rows unequal sums and so break their tie."""
    return np.asarray(np.multiply(hidden, weights, dtype=np.float64, order="C").sum(axis=-1))
