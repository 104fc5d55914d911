"""The probes that read all the reasoning so far, as a scikit-learn estimator."""

from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from probekit.core.errors import InputError
from probekit.monitors.pooling import ATTENTION, History, attend, inverse_spread, segments
from probekit.monitors.probes import DemeanedProbe, Probe, linear_scores
from probekit.stats.auc import finite
from probekit.stats.tensors import untensored


class PooledProbe(Probe):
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

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Classify activations.

        Args:
            X: Raw activations [row, token, d_model].

        Returns:
            Each row's class, which is the positive one where its score is above 0.
        """
        positive = self.decision_function(X) > 0
        return np.asarray(self.classes_[positive.astype(int)])

    def _pooled(self, history: History) -> np.ndarray:
        return history.maximum if self.pooling == "max" else history.means[-1]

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
