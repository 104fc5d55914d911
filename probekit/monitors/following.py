"""Score a saved probe along the reasoning, at a run's readouts or at every token."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, NotRequired, Protocol, TypedDict

import numpy as np
from jaxtyping import Float

from probekit.core.errors import InputError
from probekit.monitors.pooling import History, MovingAverage, Over, attend, running_pools, segments
from probekit.monitors.probes import linear_scores

BEST = "best"
"""The verdict's probe, which has a direction for each pooling and layer."""
Read = Callable[[str | None, int], np.ndarray]
"""From a `stored_array` and a layer to those activations, [..., d_model]."""


class Reads(TypedDict):
    """How a probe pools the reasoning so far."""

    probe: str
    """last, mean, max, attention, opening, or `BEST`."""
    over: Over
    positions: list[int]
    """The readouts that it was fitted along."""
    poolings: NotRequired[list[str]]
    layers: NotRequired[list[int]]
    """With ``poolings``, the first two axes of the weights of `BEST`."""
    favour: NotRequired[str]
    sharpness: NotRequired[float]
    tilt: NotRequired[float]
    """For attention: a key of `ATTENTION`, and the arguments of `attend`."""


class Fitted(Protocol):
    """What scoring needs of a saved probe."""

    @property
    def weights(self) -> np.ndarray: ...

    @property
    def bias(self) -> float | list[float]: ...

    @property
    def layers(self) -> list[int]: ...

    @property
    def capture(self) -> Mapping[str, Any]: ...

    @property
    def reads(self) -> Reads | None: ...


def stored_array(pooling: str, over: str) -> str | None:
    """The extra readout that a pooling is computed from, or None for the readout itself."""
    if pooling == "opening":
        return pooling
    if pooling == "last" or over == "readouts":
        return None
    return "max" if pooling == "max" else "mean"


def project(hidden: np.ndarray, weights: Float[np.ndarray, "*class d_model"]) -> np.ndarray:
    """Scores without the bias. Those of several classes stand along a last axis."""
    if hidden.shape[-1:] != weights.shape[-1:]:
        raise InputError(
            f"hidden has shape {hidden.shape}, but this probe reads {weights.shape[-1]} dimensions."
        )
    if weights.ndim == 2:
        return np.stack([linear_scores(hidden, direction) for direction in weights], axis=-1)
    return linear_scores(hidden, weights)


class Follower:
    """Scores rollouts position by position, and remembers what a pooled probe needs.

    A fit pools from one readout to the next. So a token that is no readout of the fit is scored as
    if it were the next one, and is then forgotten: it changes no score at a later readout.
    """

    def __init__(self, probe: Fitted) -> None:
        self._probe = probe
        self._reads = reads = probe.reads or Reads(probe="last", over="tokens", positions=[])
        self._directions: dict[str, np.ndarray] = {reads["probe"]: probe.weights[None]}
        if reads["probe"] == BEST:
            self._directions = dict(zip(reads["poolings"], probe.weights, strict=True))
        self._memory = {
            pooling: (History(reads["over"]), MovingAverage()) for pooling in self._directions
        }
        self._running: dict[str, np.ndarray] = {}

    def at(self, position: int, read: Read) -> np.ndarray:
        """The scores at a position. The fit's earlier readouts must have been given before."""
        pooled = sum(self._pooled(pooling, position, read) for pooling in self._directions)
        return np.asarray(pooled + np.asarray(self._probe.bias))

    def token(self, hidden: Float[np.ndarray, "*row layer d_model"], position: int) -> np.ndarray:
        """The scores at a token, from its own hidden states. Give every token from 0 or 1 on."""
        running = self._running
        running["last"] = hidden
        if position <= 1:  # Pooling starts with the reasoning's first token.
            running["mean"] = running["max"] = hidden.copy()
        else:
            pools = running_pools(running["mean"], running["max"], hidden, position)
            running["mean"], running["max"] = pools
        readout, layers = self._probe.capture.get("pooling", "last"), self._probe.layers
        return self.at(
            position, lambda array, layer: running[array or readout][..., layers.index(layer), :]
        )

    def _pooled(self, pooling: str, position: int, read: Read) -> np.ndarray:
        """One pooling's share of the scores, summed over its layers."""
        reads, directions = self._reads, self._directions[pooling]
        array, layers = stored_array(pooling, reads["over"]), self._probe.layers
        history, moving = self._memory[pooling]
        if position not in reads["positions"]:
            history, moving = copy(history), copy(moving)
        if pooling == "max" and array is None and position:
            history.add(position, np.array(read(array, layers[0])))
            return project(history.maximum, directions[0])
        by_layer = zip(layers, directions, strict=True)
        scores = np.asarray(sum(project(read(array, at), weights) for at, weights in by_layer))
        if position == 0 or pooling in ("last", "opening", "max"):
            return scores
        # A linear score of a mean is the mean of the scores, so only those need be kept.
        history.add(position, scores)
        if pooling == "mean":
            return history.mean
        if pooling == "ema":
            return moving.add(position, history.newest)
        parts = segments(np.stack(history.means), history.counts)
        return attend(parts, history.counts, reads["sharpness"], reads["tilt"])
