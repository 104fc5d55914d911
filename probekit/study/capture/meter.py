"""How far a capture has come, also within a shard that has not yet ended a rollout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from threading import Lock

_LEFT_AT_FIRST, _LEFT_AT_LAST = 0.5, 0.05
"""The least share of its expected tokens that a shard has left: before any of its rollouts has
ended, and when all have."""


class Meter:
    """Sets the tokens that have passed through the model against those that are still to come.

    How long rollouts get is not known beforehand, so each finished shard corrects what is expected
    of the rest. What a running shard has left only shrinks: by its tokens at first, and then as
    its rollouts end. A shard that outruns the guess therefore keeps moving.
    """

    def __init__(
        self,
        tokens: Sequence[float],
        rollouts: Sequence[int],
        update: Callable[[float, float], None],
    ) -> None:
        self._expected, self._rollouts, self._update = tokens, rollouts, update
        self._passed: Counter[int] = Counter()
        self._ended: Counter[int] = Counter()
        self._unseen: defaultdict[int, float] = defaultdict(float)
        """Work that only the ends of rollouts have shown, as that of a serving engine."""
        self._done: set[int] = set()
        self._shown = self._finished = self._measured = self._predicted = 0.0
        self._lock = Lock()  # A cluster's reports arrive in another thread.

    def passed(self, shard: int, tokens: int) -> None:
        with self._lock:
            if shard not in self._done:
                self._passed[shard] += tokens
                self._show()

    def ended(self) -> None:
        """A rollout of the next shard has ended."""
        with self._lock:
            shard = len(self._done)
            self._ended[shard] += 1
            self._passed[shard] += 0
            unseen = self._guess(shard) * self._ended_share(shard) - self._passed[shard]
            self._unseen[shard] = max(self._unseen[shard], unseen)
            self._show()

    def done(self, shard: int) -> None:
        with self._lock:
            self._done.add(shard)
            self._finished += self._expected[shard]
            if measured := self._passed.pop(shard, 0):
                self._measured += measured
                self._predicted += self._expected[shard]
            self._show()

    def _show(self) -> None:
        running = sum(self._expected[shard] * self._share(shard) for shard in self._passed)
        total = max(sum(self._expected), 1)
        whole = len(self._done) == len(self._expected)
        self._shown = total if whole else max(self._shown, self._finished + running)
        self._update(self._shown, total)

    def _guess(self, shard: int) -> float:
        scale = self._measured / self._predicted if self._predicted else 1
        return max(scale * self._expected[shard], 1)

    def _ended_share(self, shard: int) -> float:
        return min(self._ended[shard] / max(self._rollouts[shard], 1), 1)

    def _share(self, shard: int) -> float:
        guess, passed = self._guess(shard), self._passed[shard]
        least = _LEFT_AT_FIRST + (_LEFT_AT_LAST - _LEFT_AT_FIRST) * self._ended_share(shard)
        done, left = passed + self._unseen[shard], max(guess - passed, least * guess)
        return done / (done + left)
