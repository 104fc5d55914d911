"""Run many rollouts in one batch, each at its own stage.

A rollout is a generator that asks the model one question at a time. The driver puts all open
questions into one forward pass, so a rollout that is already acting never waits for one that is
still reasoning, and one that has ended gives its row to the next.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch

from probekit.core.errors import InputError
from probekit.engine.network import Hidden, HiddenCopy, non_finite
from probekit.engine.sampler import NO_TOKEN, Sampler
from probekit.engine.session import Logits, Request, Session, common_prefix
from probekit.engine.transfers import Download, Indices, upload

T = TypeVar("T")
_LEAD_STRIDE = 256  # tokens of one rollout in a pass, which bounds the pass's memory
_CPU_LOGIT_ROWS = 16  # sampled at a time, so that their probabilities stay in the cache


@dataclass(frozen=True)
class Query:
    """A question about ``tokens``, which follow the prompt. Indices count from its end."""

    tokens: Sequence[int]
    draw: float | None = None
    """A uniform random number with which to sample the next token."""
    read: Sequence[tuple[int, int]] = ()
    """(index, token): the log-probability of that token after the one at that index."""
    keep: Sequence[int] = ()
    """Indices whose hidden states are wanted."""
    shared: int | None = None
    """If given, ``tokens`` follow only this many of the prompt's first tokens."""

    @property
    def logits(self) -> list[int]:
        drawn = [] if self.draw is None else [len(self.tokens) - 1]
        return sorted({*drawn, *(index for index, _ in self.read)}) if self.read else drawn


@dataclass
class Answer:
    hidden: Hidden
    token: int = -1
    log_probabilities: list[float] = field(default_factory=list)


Program = Generator[Query, Answer, T]


def in_context(program: Program[T], prompt: Sequence[int], context: Sequence[int]) -> Program[T]:
    """Run a program that expects ``context`` as its prompt, in a session that has ``prompt``.

    This is how an episode's later turn reuses the prompt and whatever its rollout has cached.
    """
    shared = common_prefix(list(prompt), list(context[:-1]))
    lead = list(context[shared:])
    for stop in range(_LEAD_STRIDE, len(lead), _LEAD_STRIDE):
        yield Query(lead[:stop], shared=shared)
    try:
        query = next(program)
        while True:
            answer = yield replace(
                query,
                tokens=[*lead, *query.tokens],
                read=[(len(lead) + index, token) for index, token in query.read],
                keep=[len(lead) + index for index in query.keep],
                shared=shared,
            )
            query = program.send(answer)
    except StopIteration as end:
        result: T = end.value
        return result


def drive(batches: Sequence[Generator[None, None, list[T]]]) -> list[T]:
    """Run the `steps` of some batches in turn, and return all their results in order.

    While the host works on one batch, the device works on another.
    """
    results: dict[int, list[T]] = {}
    while len(results) < len(batches):
        for number, batch in enumerate(batches):
            try:
                next(batch)
            except StopIteration as end:
                results.setdefault(number, end.value)
    return [result for number in range(len(batches)) for result in results[number]]


def steps(
    session: Session,
    programs: Sequence[tuple[int, Program[T]]],
    prompt_logits: Logits | None,
    sampler: Sampler,
    on_end: Callable[[], None],
    rows: int | None = None,
    prompts: Sequence[Sequence[int]] = (),
) -> Generator[None, None, list[T]]:
    """Run (prompt number, program) pairs to their ends, at most ``rows`` at once.

    When one ends, the next in order takes its place, so the batches depend on the data alone.
    It yields whenever it would wait for the device. A repetition penalty needs the ``prompts``.
    """
    results: dict[int, T] = {}
    waiting = iter(range(len(programs)))
    rows = rows or len(programs)

    def advance(answers: Mapping[int, Answer | None]) -> dict[int, Query]:
        queries = {}
        for name, answer in answers.items():
            try:
                program = programs[name][1]
                queries[name] = next(program) if answer is None else program.send(answer)
            except StopIteration as end:
                results[name] = end.value
                on_end()
        return queries

    def context(name: int, query: Query) -> list[int]:
        return [*prompts[programs[name][0]][: query.shared], *query.tokens]

    def start(names: Sequence[int]) -> dict[int, Query]:
        """A question with no tokens is about the prompt's end, whose logits are known."""
        queries = advance(dict.fromkeys(names))
        opening = {name: query for name, query in queries.items() if not query.tokens}
        if not opening:
            return queries
        logits = prompt_logits
        if logits is not None:
            logits = logits[upload([programs[name][0] for name in opening], logits.device)]
        later = {name: query for name, query in queries.items() if query.tokens}
        collect = _answer(opening, HiddenCopy(torch.empty(0)), logits, sampler, context)
        return later | advance(collect())

    queries: dict[int, Query] = {}
    while len(results) < len(programs):
        while names := list(islice(waiting, rows - len(queries))):
            queries |= start(names)
        requests = {
            name: Request(programs[name][0], query.tokens, query.logits, query.keep, query.shared)
            for name, query in queries.items()
        }
        if requests:
            collect = _answer(queries, *session.step(requests), sampler, context)
            yield
            queries = advance(collect())
    return [results[name] for name in range(len(programs))]


def _answer(
    queries: Mapping[int, Query],
    hidden: HiddenCopy,
    logits: Logits | None,
    sampler: Sampler,
    context: Callable[[int, Query], list[int]],
) -> Callable[[], dict[int, Answer]]:
    """Queue all the work on the device, and return the function that waits for the answers."""
    draws, reads = [], []
    offset = 0
    for name, query in queries.items():
        rows = {index: offset + i for i, index in enumerate(query.logits)}
        offset += len(rows)
        if query.draw is not None:
            draws.append((name, rows[len(query.tokens) - 1], query.draw))
        reads += [(name, rows[index], token) for index, token in query.read]
    tokens = values = None
    if draws and logits is not None:
        names, chosen, uniforms = zip(*draws, strict=True)
        selected = logits if len(chosen) == len(logits) else logits[upload(chosen, logits.device)]
        if sampler.repetition_penalty:
            selected = sampler.penalised(selected, [context(name, queries[name]) for name in names])
        size = _CPU_LOGIT_ROWS if logits.is_cpu else len(chosen)
        blocks = (slice(start, start + size) for start in range(0, len(chosen), size))
        tokens = Download(torch.cat([sampler.sample(selected[b], uniforms[b]) for b in blocks]))
    if reads and logits is not None:
        _, chosen, wanted = zip(*reads, strict=True)
        indices = *np.unique(chosen, return_inverse=True), np.array(wanted)
        distinct, back, columns = Indices(*indices).on(logits.device)
        values = Download(logits[distinct].float().log_softmax(-1)[back, columns])

    def collect() -> dict[int, Answer]:
        kept, start, answers = hidden.numpy(), 0, {}
        for name, query in queries.items():
            answers[name] = Answer(kept[start : start + len(query.keep)])
            start += len(query.keep)
        if tokens is not None:
            if (tokens.numpy() == NO_TOKEN).any():
                raise InputError(non_finite("logits"))
            for (name, _, _), token in zip(draws, tokens.numpy().tolist(), strict=True):
                answers[name].token = token
        if values is not None:
            if np.isnan(values.numpy()).any():
                raise InputError(non_finite("logits"))
            for (name, _, _), value in zip(reads, values.numpy().tolist(), strict=True):
                answers[name].log_probabilities.append(value)
        return answers

    return collect
