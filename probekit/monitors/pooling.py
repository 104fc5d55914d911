"""Pool the reasoning so far. The sweep, the estimators and live probes all pool through here."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

Over = Literal["tokens", "readouts"]
"""What is pooled: every token so far, or only those at which hidden states were stored."""

MAX_SEGMENTS = 6
"""Attention weighs this many stretches of the reasoning, which bounds its time and memory."""
ATTENTION = {"high": (2.0, 0.0), "low": (-2.0, 0.0), "early": (0.0, -4.0), "late": (0.0, 4.0)}
"""What attention can favour, with the sharpness and the tilt that `attend` then takes."""
_FASTEST_RATE = 0.2
_REMEMBERED_SHARE = 0.2


def running_pools(
    mean: np.ndarray, maximum: np.ndarray, values: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the maximum of ``count`` arrays, from those of all but the last, ``values``."""
    return mean + (values - mean) / count, np.maximum(maximum, values)


class History:
    """The mean and maximum so far, and the running means at the ends of the segments."""

    def __init__(self, over: Over) -> None:
        self._over = over
        self._added = 0
        self._before: tuple[int, np.ndarray | float] = (0, 0.0)
        self._ranks: list[int] = []
        self.counts: list[int] = []
        """How many tokens, or readouts, stand behind each of `means`."""
        self.means: list[np.ndarray] = []
        self.maximum = np.empty(0)

    @property
    def mean(self) -> np.ndarray:
        return self.means[-1]

    @property
    def newest(self) -> np.ndarray:
        """The mean of what came since the readout before."""
        before, mean = self._before
        count = self.counts[-1]
        return np.asarray((self.mean * count - mean * before) / (count - before))

    def add(self, position: int, values: np.ndarray) -> None:
        """Take in a readout past position 0 or, over tokens, the running mean that it stored."""
        self._added += 1
        if self.means:
            self._before = self.counts[-1], self.mean
        mean, count = values, position
        if self._over == "readouts":
            count = self._added
            if self.means:
                mean, self.maximum = running_pools(self.mean, self.maximum, values, count)
            else:
                self.maximum = values
        # New lists, so that adding to a shallow copy leaves the original as it was.
        self._ranks = [*self._ranks, self._added]
        self.counts = [*self.counts, count]
        self.means = [*self.means, mean]
        if len(self.means) > MAX_SEGMENTS:
            # Join the two neighbouring segments that hold the fewest readouts between them.
            edges = np.array([0, *self._ranks])
            joint = int(np.argmin(edges[2:] - edges[:-2]))
            del self._ranks[joint], self.counts[joint], self.means[joint]


class MovingAverage:
    """An exponential moving average of the reasoning, whose rate falls as the reasoning grows.

    The rate is 0.2 a token up to 25 tokens. After that it remembers about the last fifth.
    """

    def __init__(self) -> None:
        self._position, self._weight = 0, 0.0
        self._sum: np.ndarray | float = 0.0

    def add(self, position: int, newest: np.ndarray) -> np.ndarray:
        """Take in the mean of the tokens since the last call, and return the average."""
        rate = min(_FASTEST_RATE, 1 / (_REMEMBERED_SHARE * position))
        kept = (1 - rate) ** (position - self._position)
        self._sum = kept * self._sum + (1 - kept) * newest
        self._position, self._weight = position, kept * self._weight + 1 - kept
        return np.asarray(self._sum / self._weight)


def segments(
    running: Float[np.ndarray, "segment *row"], counts: Sequence[int]
) -> Float[np.ndarray, "segment *row"]:
    """From a linear score of each running mean, the same score of each segment's own mean."""
    ends = _along(np.asarray(counts), running)
    return np.asarray(np.diff(running * ends, axis=0, prepend=0) / np.diff(ends, axis=0, prepend=0))


def attend(
    scores: Float[np.ndarray, "segment *row"],
    counts: Sequence[int],
    sharpness: float | np.ndarray,
    tilt: float,
) -> Float[np.ndarray, "*row"]:
    """The attention-weighted mean of the segments' scores. The query is the probe's direction.

    ``sharpness`` favours segments that score high, and ``tilt`` those that come late. With both
    at 0 the result is the score of the plain mean.
    """
    sizes = np.diff(counts, prepend=0)
    middles = (np.asarray(counts) - sizes / 2) / counts[-1]
    logits = _along(np.log(sizes) + tilt * middles, scores) + sharpness * scores
    return np.asarray((softmax(logits, axis=0) * scores).sum(axis=0))


def inverse_spread(scores: Float[np.ndarray, "segment *fit row"], share: np.ndarray) -> np.ndarray:
    """The unit of sharpness: one over the spread of a row's segments, in rows of this share."""
    variance = (scores.var(axis=0) * share).sum(axis=-1, keepdims=True)
    return np.where(variance > 1e-24, 1 / np.sqrt(np.maximum(variance, 1e-24)), 0)


def _along(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (like.ndim - 1))
