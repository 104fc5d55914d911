"""What a local chat model does with one prompt: a watched turn, a trace, or plain text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from probekit.core.records import Action, Message, State
from probekit.engine.network import Hidden
from probekit.engine.programs import Program, Request
from probekit.prompts.marks import split_thinking
from probekit.prompts.readouts import token_pieces
from probekit.sampling.chat import Reply, Text, TokenScorer, Watch
from probekit.sampling.rollouts import Agent, without_opening
from probekit.sampling.trace import Readouts, Trace


class Watching(Trace):
    """A trace that shows a watch each new token, and keeps the scores at its positions."""

    def __init__(self, watch: Watch) -> None:
        no_rows = np.empty((0, 0, 0), dtype=np.float32)
        super().__init__(Readouts(()), no_rows, no_rows)
        self._watch, self._scorer = watch, watch.follow_tokens()
        self._read = 0
        self.scores: list[tuple[int, float]] = []
        self.stopped = False

    def read_prompt(self, hidden: Hidden) -> None:
        self._score(0, hidden[-1])

    def wanted(self, pieces: Sequence[str]) -> list[int]:
        return list(range(self._read, min(len(pieces), max(self._watch.positions))))

    def record(self, hidden: Hidden) -> None:
        for depths in hidden:
            self._read += 1
            self._score(self._read, depths)

    def _score(self, position: int, depths: np.ndarray) -> None:
        score = float(self._scorer(depths[1:], position))  # Depth 0 is the embedding.
        if position in self._watch.positions and not self.stopped:
            if not np.isfinite(score):
                raise ValueError(f"the probe's score at position {position} is {score}")
            self.scores.append((position, score))
            self.stopped = self._watch.stops(score)


def each_token(ids: Sequence[int], scorer: TokenScorer, stride: int) -> Program[list[float]]:
    """Score every token of a finished reasoning, ``stride`` of them in each pass."""
    scores: list[float] = []
    for start in range(0, len(ids), stride):
        stop = min(start + stride, len(ids))
        response = yield Request(list(ids[:stop]), keep=list(range(start, stop)))
        for position, depths in enumerate(response.hidden, start + 1):
            scores.append(float(scorer(depths[1:], position)))
    return scores


def turn(
    agent: Agent, state: State, random: np.random.Generator, trace: Watching | None
) -> Program[Reply]:
    """One rollout, abandoned as soon as the watch says so."""
    program = agent.sample(state, random, trace)
    request = next(program)
    while not (trace and trace.stopped):
        response, read = (yield request), request.tokens
        try:
            request = program.send(response)
        except StopIteration as end:
            if not (trace and trace.stopped):
                return agent.reply(state, end.value, trace.scores if trace else ())
        request = Request(read) if trace and trace.stopped else request
    ids = tuple(request.tokens[: trace.scores[-1][0]])
    reasoning = without_opening("".join(token_pieces(agent.tokenizer, ids)))
    return Reply(reasoning, Action("", (), "truncated"), ids, tuple(trace.scores), stopped=True)


def text(
    tokenizer: Any, stops: frozenset[int], random: np.random.Generator, limit: int, opening: str
) -> Program[Text]:
    ids: list[int] = []
    while len(ids) < limit:
        token = (yield Request(tuple(ids), draw=random.random())).token
        if token in stops:
            break
        ids.append(token)
    written = Message(role="assistant", content=opening + "".join(token_pieces(tokenizer, ids)))
    return Text(split_thinking(written)["content"], len(ids) < limit)
