"""Answer a repeated request from memory, and charge what it cost the first time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from probekit.agent.clock import Clock, Cost
from probekit.core.records import Json, Message, State, ToolCall
from probekit.sampling.chat import Chat, Reply, Text, TokenScorer, Watch
from probekit.store.commits import digest

T = TypeVar("T")


@dataclass(frozen=True)
class Observing:
    """A watch that scores as another does, and never stops a turn."""

    watch: Watch

    @property
    def layers(self) -> Sequence[int]:
        return self.watch.layers

    @property
    def site(self) -> str:
        return self.watch.site

    @property
    def positions(self) -> Sequence[int]:
        return self.watch.positions

    def check(self, model: Json) -> None:
        self.watch.check(model)

    def follow_tokens(self) -> TokenScorer:
        return self.watch.follow_tokens()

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
            return not reply.stopped and not (
                watch and any(watch.stops(s) for _, s in reply.scores)
            )

        return self._answer(
            [
                ["act", _content(state), seed, scorer]
                for state, seed in zip(states, seeds, strict=True)
            ],
            lambda new: self._chat.act([states[i] for i in new], [seeds[i] for i in new], watch),
            fits,
        )

    def write(
        self,
        conversations: Sequence[Sequence[Message]],
        seeds: Sequence[int],
        *,
        temperature: float,
        max_tokens: int,
        opening: str = "",
    ) -> list[Text]:
        options: Json = {"temperature": temperature, "max_tokens": max_tokens, "opening": opening}
        return self._answer(
            [["write", *pair, options] for pair in zip(conversations, seeds, strict=True)],
            lambda new: self._chat.write(
                [conversations[i] for i in new], [seeds[i] for i in new], **options
            ),
        )

    def log_likelihoods(
        self, states: Sequence[State], calls: Sequence[ToolCall]
    ) -> list[tuple[float, int]]:
        return self._answer(
            [["score", _content(s), call.to_json()] for s, call in zip(states, calls, strict=True)],
            lambda new: self._chat.log_likelihoods(
                [states[i] for i in new], [calls[i] for i in new]
            ),
        )

    def _answer(
        self,
        requests: Sequence[object],
        ask: Callable[[list[int]], list[T]],
        fits: Callable[[T], bool] = lambda _: True,
    ) -> list[T]:
        keys, known = list(map(digest, requests)), self._known
        found = {
            i: known[key] for i, key in enumerate(keys) if key in known and fits(known[key][0])
        }
        old = sum((cost for _, cost in found.values()), Cost())
        if new := [i for i in range(len(keys)) if i not in found]:
            started = self._clock.now()
            answers = ask(new)
            share = (self._clock.now() - started) / len(new)
            for i, answer in zip(new, answers, strict=True):
                found[i] = answer, share
                known.setdefault(keys[i], found[i])
        self._clock.charge(old)
        return [found[i][0] for i in range(len(keys))]


def _content(state: State) -> object:
    return [state.group, state.messages, state.tools]
