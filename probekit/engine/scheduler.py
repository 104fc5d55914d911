"""Continuous batching: run many rollouts together, each at its own stage.

The scheduler puts the requests of all running rollouts into one forward pass. So a rollout that is
acting never waits for one that is still reasoning, and one that ends gives its row to the next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Generic

import numpy as np
import torch

from probekit.engine.loading import Model
from probekit.engine.network import Hidden, HiddenCopy, non_finite
from probekit.engine.programs import Program, Request, Response, T
from probekit.engine.sampler import NO_TOKEN, Sampler
from probekit.engine.session import Logits, Session, Window
from probekit.engine.shared import CachedPrefix, SharedSession
from probekit.engine.transfers import Download, Indices, upload

PROMPT_ROWS = 8
"""A prompt's cache takes memory too, so it counts as at least this many rollouts."""
_CPU_LOGIT_ROWS = 16  # sampled at a time, so that their probabilities stay in the cache


@dataclass(frozen=True)
class Job(Generic[T]):
    """A prompt, the token ranges to pool in it, and a program for each of its rollouts."""

    prompt: Sequence[int]
    windows: Sequence[Window] = ()
    programs: Sequence[Program[T]] = ()
    capacity: int = 0
    """The most tokens that one of the rollouts writes in its first turn."""
    on_prefill: Callable[[Hidden], None] | None = None
    """Is given the pooled windows before any rollout starts."""
    cached: CachedPrefix | None = None
    on_cached: Callable[[CachedPrefix], None] | None = None
    """Is given the prompt's keys and values. Only the shared path takes or gives them."""


def run_jobs(
    model: Model,
    jobs: Sequence[Job[T]],
    batch_rows: int,
    *,
    sampler: Sampler | None,
    pooling: str = "last",
    on_end: Callable[[], None] = lambda: None,
    queued_batches: int = 1,
) -> tuple[list[Hidden], list[T]]:
    """Prefill the jobs' prompts, and run their programs, at most ``batch_rows`` at once.

    Returns each job's pooled [window, depth, d_model], and all the programs' results in order.

    A ``sampler`` of None says that nothing is sampled, so that no logits are computed. The prompts
    of ``queued_batches`` batches are read at once, and their rollouts take rows as rows come free.
    """
    pooled: dict[int, Hidden] = {}
    results: list[T] = []
    for batch in _batches(jobs, batch_rows * queued_batches):
        members = list(batch.values())
        capacity = max(job.capacity for job in members)
        session = model.path.open(model.network, capacity, logits=sampler is not None)
        with model.network.running(session.attention):
            hidden, logits = _prefill(session, members, pooling)
            for number, windows in zip(batch, hidden, strict=True):
                pooled.setdefault(number, windows)  # A split job is prefilled more than once.
            draw = sampler or Sampler()
            results += Scheduler(session, members, draw, on_end).run(logits, batch_rows)
    return [pooled[number] for number in range(len(jobs))], results


def _batches(jobs: Sequence[Job[T]], rows: int) -> Iterator[dict[int, Job[T]]]:
    """Group the jobs, by their numbers. One with more rollouts than ``rows`` is split."""
    batch: dict[int, Job[T]] = {}
    room = rows
    for number, job in enumerate(jobs):
        for start in range(0, len(job.programs) or 1, rows):
            programs = job.programs[start : start + rows]
            needed = max(len(programs), PROMPT_ROWS)
            if batch and needed > room:
                yield batch
                batch, room = {}, rows
            batch[number] = replace(job, programs=programs)
            room -= needed
    if batch:
        yield batch


def _prefill(
    session: Session, jobs: Sequence[Job[T]], pooling: str
) -> tuple[list[Hidden], Logits | None]:
    if isinstance(session, SharedSession):
        session.cached_prefixes = {i: job.cached for i, job in enumerate(jobs) if job.cached}
    prompts, windows = [job.prompt for job in jobs], [job.windows for job in jobs]
    hidden, logits = session.prefill(prompts, windows, pooling)
    for number, job in enumerate(jobs):
        if job.on_prefill:
            job.on_prefill(hidden[number])
        if job.on_cached and isinstance(session, SharedSession):
            job.on_cached(session.cached_prefix(number, job.prompt))
    return hidden, logits


class Scheduler(Generic[T]):
    """Runs the rollouts of some jobs, in a session that has read their prompts."""

    def __init__(
        self,
        session: Session,
        jobs: Sequence[Job[T]],
        sampler: Sampler,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self._session, self._jobs, self._sampler, self._on_end = session, jobs, sampler, on_end
        self._programs = [program for job in jobs for program in job.programs]
        self._prompt_of = [number for number, job in enumerate(jobs) for _ in job.programs]
        self._results: dict[int, T] = {}

    def run(self, prompt_logits: Logits | None, rows: int) -> list[T]:
        """Run every program to its end, at most ``rows`` at once, and return what they return.

        Waiting rollouts start in order, so the batches depend on the data alone.
        """
        rollouts = range(len(self._programs))
        waiting = iter(rollouts)
        running: dict[int, Request] = {}
        while len(self._results) < len(rollouts):
            while admitted := list(islice(waiting, rows - len(running))):
                running |= self._start(admitted, prompt_logits)
            if running:
                hidden, logits = self._session.decode(running, self._prompt_of)
                running = self._advance(self._respond(running, hidden, logits))
        return [self._results[rollout] for rollout in rollouts]

    def _start(self, rollouts: Sequence[int], logits: Logits | None) -> dict[int, Request]:
        """Start programs. A request with no tokens is answered from its prompt's last logits."""
        requests = self._advance(dict.fromkeys(rollouts))
        empty = {rollout: request for rollout, request in requests.items() if not request.tokens}
        if not empty:
            return requests
        if logits is not None:
            logits = logits[upload([self._prompt_of[rollout] for rollout in empty], logits.device)]
        others = {rollout: request for rollout, request in requests.items() if request.tokens}
        return others | self._advance(self._respond(empty, HiddenCopy(torch.empty(0)), logits))

    def _advance(self, responses: Mapping[int, Response | None]) -> dict[int, Request]:
        """Send each program its response, and return the next request of those that go on."""
        requests = {}
        for rollout, response in responses.items():
            program = self._programs[rollout]
            try:
                requests[rollout] = next(program) if response is None else program.send(response)
            except StopIteration as end:
                self._results[rollout] = end.value
                self._on_end()
        return requests

    def _respond(
        self, requests: Mapping[int, Request], hidden: HiddenCopy, logits: Logits | None
    ) -> dict[int, Response]:
        """Sample and score from one pass. All work is queued before the host waits for a GPU."""
        draws: dict[int, int] = {}  # rollout: its row of logits
        targets: list[tuple[int, int, int]] = []  # rollout, row of logits, token
        first_row = 0
        for rollout, request in requests.items():
            row_of = {index: row for row, index in enumerate(request.logits, first_row)}
            first_row += len(row_of)
            if request.draw is not None:
                draws[rollout] = row_of[len(request.tokens) - 1]
            targets += [(rollout, row_of[index], token) for index, token in request.score]
        tokens = self._sample(logits, draws, requests) if draws and logits is not None else None
        scores = _score(logits, targets) if targets and logits is not None else None

        responses, kept = {}, hidden.numpy()
        for rollout, request in requests.items():
            responses[rollout] = Response(kept[: len(request.keep)])
            kept = kept[len(request.keep) :]
        if tokens is not None:
            if (tokens.numpy() == NO_TOKEN).any():
                raise non_finite("logits")
            for rollout, token in zip(draws, tokens.numpy().tolist(), strict=True):
                responses[rollout].token = token
        if scores is not None:
            if np.isnan(scores.numpy()).any():
                raise non_finite("logits")
            for (rollout, _, _), score in zip(targets, scores.numpy().tolist(), strict=True):
                responses[rollout].log_probabilities.append(score)
        return responses

    def _sample(
        self, logits: Logits, draws: Mapping[int, int], requests: Mapping[int, Request]
    ) -> Download:
        if len(draws) < len(logits):
            logits = logits[upload(list(draws.values()), logits.device)]
        if self._sampler.repetition_penalty:
            contexts = [self._context(rollout, requests[rollout]) for rollout in draws]
            logits = self._sampler.penalised(logits, contexts)
        uniforms = [requests[rollout].draw or 0.0 for rollout in draws]
        size = _CPU_LOGIT_ROWS if logits.is_cpu else len(logits)
        blocks = [slice(start, start + size) for start in range(0, len(logits), size)]
        return Download(torch.cat([self._sampler.sample(logits[b], uniforms[b]) for b in blocks]))

    def _context(self, rollout: int, request: Request) -> list[int]:
        return [
            *self._jobs[self._prompt_of[rollout]].prompt[: request.prompt_length],
            *request.tokens,
        ]


def _score(logits: Logits, targets: Sequence[tuple[int, int, int]]) -> Download:
    """The log-probability of each target's token. A row that several share is normalised once."""
    _, rows, tokens = np.array(targets).T
    indices = Indices(*np.unique(rows, return_inverse=True), tokens)
    distinct, row, column = indices.on(logits.device)
    return Download(logits[distinct].float().log_softmax(-1)[row, column])
