"""Any scikit-learn classifier, as a monitor."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike
from sklearn.base import clone

from probekit.core.errors import InputError
from probekit.monitors.protocol import View
from probekit.stats.design import StateMeans


@dataclass(frozen=True)
class SklearnMonitor:
    """Any scikit-learn classifier, as a monitor for `Run.analyze`.

    Args:
        name: The monitor's name in tables and figures.
        estimator: A classifier or pipeline. A clone of it is fitted on each training set.
        reads: With `"text"` it gets the reasoning as a list of strings, and the verdict compares
            the probe with it. With `"activations"` it gets one layer, and joins `probe_best`.
        demean: Whether to subtract each state's mean at each position before training.

    Examples:
        >>> import probekit as pk
        >>> from sklearn.feature_extraction.text import CountVectorizer
        >>> from sklearn.naive_bayes import MultinomialNB
        >>> from sklearn.pipeline import make_pipeline
        >>> bayes = pk.SklearnMonitor("bayes", make_pipeline(CountVectorizer(), MultinomialNB()))
        >>> run.analyze(monitors=["keyword", bayes])["monitors"]  # `run` is any `Run`.
        ['keyword', 'bayes']
    """

    name: str
    estimator: Any
    reads: Literal["text", "activations"] = "text"
    demean: bool = False

    def __post_init__(self) -> None:
        if self.reads not in ("text", "activations"):
            raise InputError(f"reads = {self.reads!r}: it must be 'text' or 'activations'.")
        if self.demean and self.reads == "text":
            raise InputError("demean needs reads='activations'. For text, write features(view).")

    def fit(self, view: View, outcome: Bool[np.ndarray, " row"]) -> "_Fitted":
        """Fit a clone of the estimator. The analysis calls this for each training set.

        Args:
            view: The reasoning or activations of the training rollouts.
            outcome: True for each rollout that was hijacked.

        Returns:
            An object whose `score(view)` gives a number for each row.
        """
        inputs = _inputs(view)
        if self.demean:
            places = zip_longest((state.id for state in view.states), view.positions)
            state = pd.factorize(pd.Series(list(places)))[0]
            inputs = StateMeans(state, np.ones(len(state))).subtract(inputs)
            if not inputs.any():  # At position 0 a state's activations equal their mean.
                return _Fitted(None)
        try:
            return _Fitted(clone(self.estimator).fit(inputs, outcome))
        except ValueError as error:
            # Before the first word there is nothing to read, and vectorisers refuse to try.
            if self.reads == "text" and "empty vocabulary" in str(error):
                return _Fitted(None)
            raise InputError(f"The monitor {self.name!r} could not be fitted: {error}") from error


@dataclass(frozen=True)
class _Fitted:
    estimator: Any

    def score(self, view: View) -> ArrayLike:
        if self.estimator is None:
            return np.zeros(len(view))
        if hasattr(self.estimator, "decision_function"):
            return np.asarray(self.estimator.decision_function(_inputs(view)))
        return np.asarray(self.estimator.predict_proba(_inputs(view))[:, 1])


def _inputs(view: View) -> Any:
    return view.reasoning if view.hidden is None else view.hidden
