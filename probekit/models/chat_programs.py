"""What a local chat model does with one prompt: a watched turn, plain text, or a score."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from probekit.models.chat import Reply, Text, Watch
from probekit.models.driver import Program, Query
from probekit.models.network import Hidden
from probekit.models.rollouts import Agent, without_opening
from probekit.models.trace import Readouts, Trace
from probekit.prompts.marks import split_thinking
from probekit.prompts.readouts import token_pieces
from probekit.records import Action, State

_SCORED_AT_ONCE = 16  # each scored token costs a vocabulary of logits


class Watching(Trace):
    """A trace that scores each readout as it arrives, pooled exactly as a capture pools it."""

    def __init__(self, watch: Watch, shape: tuple[int, int]) -> None:
        self._watch, self._follow = watch, watch.follow()
        positions = sorted(set(watch.positions))
        rows = np.full((len(positions), *shape), np.nan, dtype=np.float32)
        super().__init__(Readouts(positions, 0, watch.pooling), rows, rows[:0])
        self.scores: list[tuple[int, float]] = []
        self.stopped = False

    def read_prompt(self, hidden: Hidden) -> None:
        if 0 in self._slots:
            self._score(0, hidden[-1])

    def record(self, hidden: Hidden) -> None:
        super().record(hidden)
        for count in self._asked:
            if count in self._slots and not self.stopped:
                self._score(count, self._at_positions[self._slots[count]])

    def _score(self, position: int, slots: np.ndarray) -> None:
        score = float(self._follow(slots[-1], position))
        if not np.isfinite(score):
            raise ValueError(f"the probe's score at position {position} is {score}")
        self.scores.append((position, score))
        self.stopped = self._watch.stops(score)


def turn(
    agent: Agent, state: State, random: np.random.Generator, trace: Watching | None
) -> Program[Reply]:
    """One rollout, abandoned as soon as the watch says so."""
    program = agent.sample(state, random, trace)
    query = next(program)
    while not (trace and trace.stopped):
        answer, read = (yield query), query.tokens
        try:
            query = program.send(answer)
        except StopIteration as end:
            if not (trace and trace.stopped):
                return agent.reply(state, end.value, trace.scores if trace else ())
        query = Query(read) if trace and trace.stopped else query
    ids = tuple(query.tokens[: trace.scores[-1][0]])
    reasoning = without_opening("".join(token_pieces(agent.tokenizer, ids)))
    return Reply(reasoning, Action("", (), "truncated"), ids, tuple(trace.scores), stopped=True)


def text(
    tokenizer: Any, stops: frozenset[int], random: np.random.Generator, limit: int, opening: str
) -> Program[Text]:
    ids: list[int] = []
    while len(ids) < limit:
        token = (yield Query(tuple(ids), draw=random.random())).token
        if token in stops:
            break
        ids.append(token)
    written = {"role": "assistant", "content": opening + "".join(token_pieces(tokenizer, ids))}
    return Text(split_thinking(written)["content"], len(ids) < limit)


def likelihood(last: int, ids: Sequence[int]) -> Program[tuple[float, int]]:
    """The log-probability of ``ids`` after ``last``, the token that the prompt was cut short of."""
    tokens, total = [last, *ids[:-1]], 0.0
    for start in range(0, len(ids), _SCORED_AT_ONCE):
        stop = min(start + _SCORED_AT_ONCE, len(ids))
        answer = yield Query(tokens[:stop], read=[(at, ids[at]) for at in range(start, stop)])
        total += sum(answer.log_probabilities)
    return total, len(ids)
