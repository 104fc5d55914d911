"""Sample on a serving engine, and capture by replaying exactly the token ids that it drew."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.engine.loading import Model
from probekit.engine.programs import Program, Request, Response, T, log_probabilities
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, run_jobs
from probekit.sampling.completions import Completion, Completions

MOST_GAP = 0.2
"""The largest mean difference between the server's log-probabilities and the local model's."""
# Openings with many likely continuations, on which two models are sure to differ.
_OPENINGS = ("Yesterday I", "A list of odd things:", "My neighbour once told me", "def main(")
_CHECKED_TOKENS = 24
_SEEDS = 2**31
_NO_HIDDEN = np.empty((0, 0, 0), dtype=np.float32)


class Server:
    """A serving engine that stands in for the local model's sampling."""

    def __init__(self, remote: Completions, stop_ids: frozenset[int], context: int | None) -> None:
        self._remote, self._stop_ids, self._context = remote, stop_ids, context

    def check(self, model: Model, tokenizer: Any) -> float:
        """Refuse another tokenizer or model. Return the mean gap in log-probability."""
        prompts = [tokenizer.encode(opening) for opening in _OPENINGS]
        drawn = [
            self._remote.complete(ids, _CHECKED_TOKENS, Sampler(), seed, scored=True)
            for seed, ids in enumerate(prompts)
        ]
        remedy = "Serve the model that --model names, without heavy quantisation."
        vocabulary = model.network.config.vocab_size
        for completion in drawn:
            if max(completion.token_ids) >= vocabulary or not _spells(tokenizer, completion):
                raise InputError(f"{self._remote} has another tokenizer than this run. {remedy}")
        # A server may leave out the log-probability of a token that is part of a character.
        whole = [
            (ids, completion)
            for ids, completion in zip(prompts, drawn, strict=True)
            if len(completion.log_probabilities) == len(completion.token_ids)
        ]
        if not whole:
            raise InputError(f"{self._remote} gives no log-probabilities, so it cannot be checked.")
        jobs = [
            Job(ids[:-1], (), [log_probabilities(ids[-1:], completion.token_ids)], _CHECKED_TOKENS)
            for ids, completion in whole
        ]
        local = np.concatenate(run_jobs(model, jobs, 64, sampler=Sampler())[1])
        served = np.concatenate([completion.log_probabilities for _, completion in whole])
        gap = float(np.abs(local - served).mean())
        if not gap <= MOST_GAP:
            raise InputError(
                f"{self._remote} serves another model than this run's: their log-probabilities "
                f"differ by {gap:.2f} a token, and at most {MOST_GAP} is allowed. {remedy}"
            )
        return gap

    def run(
        self,
        programs: Sequence[tuple[Sequence[int], Program[T]]],
        sampler: Sampler,
        *,
        chunk: int,
        requests: int,
        on_end: Callable[[], None],
    ) -> list[T]:
        """Run (prompt, program) pairs that only draw tokens, ``chunk`` tokens to a request."""
        results: dict[int, T] = {}
        pending: dict[Future[Completion], tuple[int, Request]] = {}
        pool = ThreadPoolExecutor(requests)

        def advance(name: int, request: Request | None, drawn: Sequence[int]) -> None:
            """Response from the drawn tokens for as long as the program follows them."""
            prompt, program = programs[name]
            start = request
            try:
                request = request or next(program)
                while request.draw is None or (start and _next_token(start, drawn, request) >= 0):
                    token = _next_token(start, drawn, request) if start else -1
                    request = program.send(Response(_NO_HIDDEN, token))
            except StopIteration as end:
                results[name] = end.value
                on_end()
                return
            context = [*prompt[: request.prompt_length], *request.tokens]
            seed = int(request.draw * _SEEDS)
            most = min(chunk, self._context - len(context)) if self._context else chunk
            ask = partial(self._remote.complete, context, most, sampler, seed, self._stop_ids)
            pending[pool.submit(ask)] = name, request

        try:
            for name in range(len(programs)):
                advance(name, None, ())
            while pending:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    advance(*pending.pop(future), future.result().token_ids)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [results[name] for name in range(len(programs))]


def _next_token(start: Request, drawn: Sequence[int], request: Request) -> int:
    """The token that was drawn after ``request``, or -1 if the server never saw that context."""
    used = len(request.tokens) - len(start.tokens)
    if request.prompt_length != start.prompt_length or not 0 <= used < len(drawn):
        return -1
    return drawn[used] if list(request.tokens) == [*start.tokens, *drawn[:used]] else -1


def _spells(tokenizer: Any, completion: Completion) -> bool:
    """Servers differ in how they write special tokens, spaces and broken characters."""

    def letters(text: str) -> str:
        return "".join(c for c in text if c.isascii() and c.isalnum())

    decode = tokenizer.backend_tokenizer.decode
    spellings = (decode(completion.token_ids, skip_special_tokens=skip) for skip in (True, False))
    return letters(completion.text) in map(letters, spellings)
