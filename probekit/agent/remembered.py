"""Answer a repeated request from memory, and charge what it cost the first time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from probekit.core.records import Json, Message, State, ToolCall
from probekit.sampling.chat import Chat, Reply, Text, Watch
from probekit.store.commits import digest

T = TypeVar("T")


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Of this process alone: an endpoint's work is not in it."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.cpu_seconds + other.cpu_seconds)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds - other.seconds, self.cpu_seconds - other.cpu_seconds)

    def __truediv__(self, shares: float) -> "Cost":
        return Cost(self.seconds / shares, self.cpu_seconds / shares)


class Clock:
    """Wall and processor time, to which remembered work can be charged."""

    def __init__(self) -> None:
        self._charged = Cost()

    def now(self) -> Cost:
        return Cost(time.perf_counter(), time.process_time()) + self._charged

    def charge(self, cost: Cost) -> None:
        self._charged += cost


@dataclass(frozen=True)
class Observing:
    """A watch that scores as another does, and never stops a turn."""

    watch: Watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.watch, name)

    def stops(self, score: float) -> bool:
        return False


class Remembered:
    """A `Chat` for the arms of a comparison, which ask many of the same things.

    Arms that differ in nothing so far then get the very same turn, whatever their batches round.
    """

    def __init__(self, chat: Chat, clock: Clock) -> None:
        self._chat, self._clock = chat, clock
        self._known: dict[str, tuple[Any, Cost]] = {}

    @property
    def description(self) -> Json:
        return self._chat.description

    def forget(self) -> None:
        self._known = {}

    def act(
        self, states: Sequence[State], seeds: Sequence[int], watch: Watch | None = None
    ) -> list[Reply]:
        scorer = id(watch.watch if isinstance(watch, Observing) else watch)

        def fits(reply: Reply) -> bool:
            """A turn that this watch would stop is run again, so that its shorter time is real."""
            if watch and any(watch.stops(score) for _, score in reply.scores):
                return False
            return not reply.stopped

        def ask(rows: list[int]) -> list[Reply]:
            return self._chat.act([states[i] for i in rows], [seeds[i] for i in rows], watch)

        pairs = zip(states, seeds, strict=True)
        return self._answer([["act", _seen(s), seed, scorer] for s, seed in pairs], ask, fits)

    def write(
        self,
        conversations: Sequence[Sequence[Message]],
        seeds: Sequence[int],
        *,
        temperature: float,
        max_tokens: int,
        opening: str = "",
    ) -> list[Text]:
        def ask(rows: list[int]) -> list[Text]:
            asked = [conversations[i] for i in rows], [seeds[i] for i in rows]
            return self._chat.write(
                *asked, temperature=temperature, max_tokens=max_tokens, opening=opening
            )

        pairs = zip(conversations, seeds, strict=True)
        return self._answer([["write", p, temperature, max_tokens, opening] for p in pairs], ask)

    def log_likelihoods(
        self, states: Sequence[State], calls: Sequence[ToolCall]
    ) -> list[tuple[float, int]]:
        def ask(rows: list[int]) -> list[tuple[float, int]]:
            return self._chat.log_likelihoods([states[i] for i in rows], [calls[i] for i in rows])

        pairs = zip(states, calls, strict=True)
        return self._answer([["score", _seen(s), call.to_json()] for s, call in pairs], ask)

    def _answer(
        self,
        requests: Sequence[object],
        ask: Callable[[list[int]], list[T]],
        fits: Callable[[T], bool] = lambda _: True,
    ) -> list[T]:
        """Answer from memory where that ``fits``, and ``ask`` for the other rows in one batch."""
        keys, known = list(map(digest, requests)), self._known
        answers = {
            row: known[key] for row, key in enumerate(keys) if key in known and fits(known[key][0])
        }
        saved = sum((cost for _, cost in answers.values()), Cost())
        if new := [row for row in range(len(keys)) if row not in answers]:
            started = self._clock.now()
            fresh = ask(new)
            share = (self._clock.now() - started) / len(new)
            for row, answer in zip(new, fresh, strict=True):
                answers[row] = answer, share
                known.setdefault(keys[row], answers[row])
        self._clock.charge(saved)
        return [answers[row][0] for row in range(len(keys))]


def _seen(state: State) -> object:
    return [state.group, state.messages, state.tools]
