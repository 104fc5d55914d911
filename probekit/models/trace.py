"""Keep one rollout's hidden states at its reasoning readouts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probekit.models.network import Hidden
from probekit.prompts.readouts import ends_sentence

_LOOKBACK = 16  # tokens that are enough to tell whether a sentence has ended


@dataclass(frozen=True)
class Readouts:
    positions: Sequence[int]
    sentences: int = 0
    pooling: str = "last"


class Trace:
    """Writes into the rollout's own rows of a shard's blocks, which start as NaN."""

    def __init__(self, readouts: Readouts, at_positions: Hidden, at_sentences: Hidden) -> None:
        self._readouts = readouts
        self._slots = {count: slot for slot, count in enumerate(readouts.positions)}
        self._at_positions, self._at_sentences = at_positions, at_sentences
        self._seen = 0
        self._asked: list[int] = []
        self._ends: list[int] = []
        self._pooled: np.ndarray | None = None

    def wanted(self, pieces: Sequence[str]) -> list[int]:
        """Indices of the new reasoning tokens whose hidden states must be passed to `record`."""
        self._asked = []
        for count in range(self._seen + 1, len(pieces) + 1):
            unfilled = len(self._ends) < self._readouts.sentences
            ends = unfilled and ends_sentence(pieces[max(0, count - _LOOKBACK) : count])
            if ends:
                self._ends.append(count)
            if ends or count in self._slots or self._readouts.pooling != "last":
                self._asked.append(count)
        self._seen = max(self._seen, len(pieces))
        return [count - 1 for count in self._asked]

    def record(self, hidden: Hidden) -> None:
        for count, values in zip(self._asked, hidden, strict=True):
            pooled = self._pool(count, values)
            if count in self._slots:
                self._at_positions[self._slots[count]] = pooled
            if count in self._ends:
                self._at_sentences[self._ends.index(count)] = pooled

    def close(self, length: int) -> tuple[int, ...]:
        """Forget tokens that turned out to follow the reasoning; return the sentence ends."""
        ends = tuple(count for count in self._ends if count <= length)
        self._at_positions[[slot for count, slot in self._slots.items() if count > length]] = np.nan
        self._at_sentences[len(ends) :] = np.nan
        return ends

    def _pool(self, count: int, values: np.ndarray) -> np.ndarray:
        if self._readouts.pooling == "last" or self._pooled is None:
            self._pooled = values
        elif self._readouts.pooling == "max":
            self._pooled = np.maximum(self._pooled, values)
        else:
            self._pooled = self._pooled + (values - self._pooled) / count
        return self._pooled
