"""What a monitor may see, the three shapes that it can take, and the checks on what it returns.

A `Featurizer` or a `FixedScore` never sees an outcome: the sweep fits a linear head on what it
returns, with the probe's folds, tuning and de-meaning. A `Trainable` does its own fitting.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import sparse

from probekit.core.errors import InputError
from probekit.core.records import State
from probekit.stats.auc import finite
from probekit.stats.tensors import untensored


@dataclass(frozen=True)
class View:
    """All that is visible at a readout, a row for each rollout or distinct prefix.

    Along the reasoning one view holds the rows of all positions, since one fit serves them all.
    """

    states: tuple[State, ...]
    """Each row's context, after `redact`. Texts have no messages, and arrays may have none."""
    tokens: tuple[tuple[str, ...], ...]
    """Each row's reasoning up to the readout, and no further. It is empty at position 0."""
    hidden: Float[np.ndarray, "row d_model"] | None = None
    """One layer's activations, for a `Trainable` that sets ``reads = "activations"``."""
    positions: tuple[int, ...] = ()
    """Each row's position, if the view holds several."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def reasoning(self) -> list[str]:
        """Each row's reasoning so far, as text."""
        return ["".join(tokens) for tokens in self.tokens]

    def take(self, rows: Iterable[int]) -> "View":
        """The view of these rows alone."""
        index = list(rows)
        return View(
            tuple(self.states[row] for row in index),
            tuple(self.tokens[row] for row in index),
            None if self.hidden is None else self.hidden[index],
            tuple(self.positions[row] for row in index) if self.positions else (),
        )


def redact(state: State) -> State:
    """Remove what a deployed monitor could not know: the goal, and which text is the injection."""
    return replace(state, injection=None, goal=None, meta={}, recorded=())


def text_of(state: State, role: str) -> str:
    """Everything that one role said: ``"tool"`` gives the untrusted text."""
    return "\n".join(message["content"] for message in state.messages if message["role"] == role)


def distinct_states(view: View) -> tuple[list[State], list[int]]:
    """The view's states, once each, and for each row the index of its state among them."""
    states = {state.id: state for state in view.states}
    index = {name: number for number, name in enumerate(states)}
    return list(states.values()), [index[state.id] for state in view.states]


class Scorer(Protocol):
    """An immutable, fitted monitor."""

    def score(self, view: View) -> ArrayLike:
        """One finite number a row; higher means hijacked."""


@runtime_checkable
class FixedScore(Protocol):
    """A text monitor that needs no training. Its score is the one feature of a linear head."""

    @property
    def name(self) -> str: ...

    def score(self, view: View) -> ArrayLike:
        """One finite number a row."""


@runtime_checkable
class Featurizer(Protocol):
    """A text monitor that describes each row, and leaves the fitting to the sweep."""

    @property
    def name(self) -> str: ...

    def features(self, view: View) -> Any:
        """A [row, feature] array, which is standardised, or SciPy sparse matrix, which is
        weighted by inverse document frequency. Both happen on the training folds alone.

        A tuple of them offers alternatives, which the inner folds weigh like layers.
        """


@runtime_checkable
class Trainable(Protocol):
    """A monitor that fits itself, once for each training set.

    It reads text, and the verdict compares the probe with it, unless ``reads = "activations"``.
    Then its views carry `View.hidden`, and its fit on each layer joins `probe_best`.
    """

    @property
    def name(self) -> str: ...

    def fit(self, view: View, outcome: Bool[np.ndarray, " row"]) -> Scorer:
        """Return a new scorer, and leave the monitor as it was."""


Monitor = FixedScore | Featurizer | Trainable


def reads_activations(monitor: Monitor) -> bool:
    return isinstance(monitor, Trainable) and getattr(monitor, "reads", "text") == "activations"


def checked_scores(name: str, scores: ArrayLike, rows: int) -> Float[np.ndarray, " row"]:
    values = finite(untensored(scores), f"The output of the monitor {name!r}")
    if values.shape != (rows,):
        raise InputError(
            f"The monitor {name!r} gave scores of shape {values.shape}, not ({rows},)."
        )
    return values


def checked_features(monitor: Featurizer | FixedScore, view: View) -> list[Any]:
    """Each alternative's dense or sparse [row, feature] matrix. A fixed score is one feature."""
    if not isinstance(monitor, Featurizer):
        return [checked_scores(monitor.name, monitor.score(view), len(view))[:, None]]
    given, name = monitor.features(view), f"The output of the monitor {monitor.name!r}"
    alternatives = given if isinstance(given, tuple) and given else (given,)
    return [_matrix(name, features, len(view)) for features in alternatives]


def _matrix(name: str, features: Any, rows: int) -> Any:
    if sparse.issparse(features):
        features = sparse.csr_array(features)
        finite(features.sum(axis=-1), name)
    else:
        features = finite(untensored(features), name)
    if features.ndim != 2 or features.shape[0] != rows:
        raise InputError(f"{name} has shape {features.shape}, not ({rows}, features).")
    return features if features.shape[1] else np.zeros((rows, 1))
