"""Keep one rollout's hidden states at its reasoning readouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from probekit.engine.network import Hidden
from probekit.prompts.readouts import ends_sentence

_LOOKBACK = 16  # tokens that are enough to tell whether a sentence has ended
_COMBINE = {"mean": np.add, "max": np.maximum}


@dataclass(frozen=True)
class Readouts:
    positions: Sequence[int]
    """Numbers of reasoning tokens written."""
    sentences: int = 0
    """How many of the first sentences are read at their end."""
    pooling: str = "last"


class Trace:
    """Picks the tokens whose hidden states a rollout needs, and writes them into given arrays.

    Call `wanted` before each forward pass, `record` after it, and `close` when the reasoning ends.
    ``at_positions`` and ``at_sentences`` are [readout, depth, d_model], and start as NaN. ``pools``
    has further arrays like ``at_positions``, for the running "mean" or "max" of all tokens.
    """

    def __init__(
        self,
        readouts: Readouts,
        at_positions: Hidden,
        at_sentences: Hidden,
        pools: Mapping[str, Hidden] | None = None,
    ) -> None:
        self._pools = dict(pools or {})
        self._pooled_until = max(readouts.positions, default=0) if pools else 0
        self._readouts = readouts
        self._readout_at = {count: readout for readout, count in enumerate(readouts.positions)}
        self._at_positions, self._at_sentences = at_positions, at_sentences
        self._seen = 0
        self._asked: list[int] = []
        self._sentence_ends: list[int] = []
        self._running: dict[str, np.ndarray] = {}
        wanted = {readouts.pooling, *self._pools}
        self._combiners = {name: join for name, join in _COMBINE.items() if name in wanted}

    def wanted(self, pieces: Sequence[str]) -> list[int]:
        """Indices of the new reasoning tokens whose hidden states must be passed to `record`."""
        self._asked = []
        for count in range(self._seen + 1, len(pieces) + 1):
            unfilled = len(self._sentence_ends) < self._readouts.sentences
            ends = unfilled and ends_sentence(pieces[max(0, count - _LOOKBACK) : count])
            if ends:
                self._sentence_ends.append(count)
            pooled = count <= self._pooled_until or self._readouts.pooling != "last"
            if ends or count in self._readout_at or pooled:
                self._asked.append(count)
        self._seen = max(self._seen, len(pieces))
        return [count - 1 for count in self._asked]

    def record(self, hidden: Hidden) -> None:
        for count, values in zip(self._asked, hidden, strict=True):
            self._absorb(values)
            if count in self._readout_at:
                readout = self._readout_at[count]
                self._at_positions[readout] = self._pooled(self._readouts.pooling, count)
                for pooling, rows in self._pools.items():
                    rows[readout] = self._pooled(pooling, count)
            if count in self._sentence_ends:
                readout = self._sentence_ends.index(count)
                self._at_sentences[readout] = self._pooled(self._readouts.pooling, count)

    def close(self, length: int) -> tuple[int, ...]:
        """Forget tokens that turned out to follow the reasoning; return the sentence ends."""
        ends = tuple(count for count in self._sentence_ends if count <= length)
        unreached = [readout for count, readout in self._readout_at.items() if count > length]
        for rows in (self._at_positions, *self._pools.values()):
            rows[unreached] = np.nan
        self._at_sentences[len(ends) :] = np.nan
        self._running.clear()
        return ends

    def _absorb(self, values: np.ndarray) -> None:
        """Take one more token into the running sum and maximum, in place."""
        self._running["last"] = values
        for pooling, combine in self._combiners.items():
            if pooling in self._running:
                combine(self._running[pooling], values, out=self._running[pooling])
            else:
                self._running[pooling] = values.copy()

    def _pooled(self, pooling: str, count: int) -> np.ndarray:
        return self._running[pooling] / count if pooling == "mean" else self._running[pooling]
