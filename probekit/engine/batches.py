"""Run prompts and their rollouts through a model, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic

from probekit.engine.driver import Program, T, drive, steps
from probekit.engine.loading import Model
from probekit.engine.network import Hidden
from probekit.engine.paths import open_session
from probekit.engine.sampler import Sampler
from probekit.engine.session import Logits, Session, Window
from probekit.engine.shared import CachedPrefix, SharedSession

PROMPT_ROWS = 8
"""A prompt's cache takes memory too, so it counts as at least this many rollouts."""
_FEWEST_HALVED = 256  # rollouts; with fewer, reading the weights twice costs more than it hides


@dataclass(frozen=True)
class Job(Generic[T]):
    """A prompt, the readouts in it, and the rollouts that continue it."""

    prompt: Sequence[int]
    windows: Sequence[Window] = ()
    programs: Sequence[Program[T]] = ()
    capacity: int = 0
    """The most tokens that one of the rollouts writes in its first turn."""
    on_read: Callable[[Hidden], None] | None = None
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
    """Each job's pooled windows, and what all the programs return, in order.

    A ``sampler`` of None says that nothing is sampled, so that no logits are computed. The prompts
    of ``queued_batches`` batches are read at once, and their rollouts take rows as rows come free.
    """
    pooled: dict[int, Hidden] = {}
    results: list[T] = []
    for batch in _batches(jobs, batch_rows * queued_batches):
        halves = _halves(batch, batch_rows) if model.path.graphs else [batch]
        capacity = max(job.capacity for _, job in batch)
        logits = sampler is not None
        sessions = [
            open_session(model.network, model.path, capacity, logits=logits) for _ in halves
        ]
        with model.network.running(sessions[0].attention):
            started = []
            for session, half in zip(sessions, halves, strict=True):
                numbers, members = zip(*half, strict=True)
                hidden, prompt_logits = _read_prompts(session, members, pooling)
                pooled = dict(zip(numbers, hidden, strict=True)) | pooled
                programs = [(i, each) for i, job in enumerate(members) for each in job.programs]
                prompts, rows = [job.prompt for job in members], batch_rows // len(halves)
                draw = sampler or Sampler()
                started.append(steps(session, programs, prompt_logits, draw, on_end, rows, prompts))
            results += drive(started)
    return [pooled[number] for number in range(len(jobs))], results


def _read_prompts(
    session: Session, jobs: Sequence[Job[T]], pooling: str
) -> tuple[list[Hidden], Logits | None]:
    if isinstance(session, SharedSession):
        session.cached_prefixes = {i: job.cached for i, job in enumerate(jobs) if job.cached}
    prompts, windows = [job.prompt for job in jobs], [job.windows for job in jobs]
    hidden, logits = session.prefill(prompts, windows, pooling)
    for i, job in enumerate(jobs):
        if job.on_read:
            job.on_read(hidden[i])
        if job.on_cached and isinstance(session, SharedSession):
            job.on_cached(session.cached_prefix(i, job.prompt))
    return hidden, logits


def _halves(batch: list[tuple[int, Job[T]]], rows: int) -> list[list[tuple[int, Job[T]]]]:
    """A large batch takes turns in two halves, so that the host and the GPU work at once."""
    rollouts = sum(len(job.programs) for _, job in batch)
    if len(batch) < 2 or min(rows, rollouts) < _FEWEST_HALVED:
        return [batch]
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def _batches(jobs: Sequence[Job[T]], rows: int) -> Iterator[list[tuple[int, Job[T]]]]:
    """A job with more rollouts than a batch holds is split, and its prompt read again."""
    batch: list[tuple[int, Job[T]]] = []
    room = rows
    for number, job in enumerate(jobs):
        for start in range(0, len(job.programs) or 1, rows):
            part = replace(job, programs=job.programs[start : start + rows])
            weight = max(len(part.programs), PROMPT_ROWS)
            if batch and weight > room:
                yield batch
                batch, room = [], rows
            batch.append((number, part))
            room -= weight
    if batch:
        yield batch
