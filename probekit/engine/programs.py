"""A rollout is written as a `Program`: a generator that yields requests and is sent responses.

It reads like a loop over one sequence, while the scheduler runs many of them in each forward pass.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from probekit.engine.network import Hidden

T = TypeVar("T")
_CONTEXT_STRIDE = 256  # tokens of one rollout in a pass, which bounds the pass's memory
_SCORED_AT_ONCE = 16  # each scored token costs a vocabulary of logits


@dataclass(frozen=True)
class Request:
    """All that a rollout has written after its prompt, and what it wants to know about it.

    An index counts within ``tokens``. If there are none, -1 is the prompt's last token, which
    ``draw`` and ``score`` can use. The session passes only uncached tokens through the model.
    """

    tokens: Sequence[int]
    draw: float | None = None
    """A uniform random number with which to sample the next token."""
    score: Sequence[tuple[int, int]] = ()
    """(index, token): the log-probability of that token after the one at that index."""
    keep: Sequence[int] = ()
    """Indices whose hidden states are wanted."""
    prompt_length: int | None = None
    """If given, ``tokens`` follow the prompt cut to this length."""

    @property
    def logits(self) -> list[int]:
        """The indices whose logits are needed."""
        drawn = [] if self.draw is None else [len(self.tokens) - 1]
        return sorted({*drawn, *(index for index, _ in self.score)}) if self.score else drawn

    def resume_at(self, cached: Sequence[int]) -> int:
        """The first token that must pass through the model, given those that already have."""
        needed = min([*self.logits, *self.keep, len(self.tokens) - 1])
        return common_prefix(cached, self.tokens[:needed])


@dataclass
class Response:
    """What a `Request` asked for with ``keep``, ``draw`` and ``score``."""

    hidden: Hidden
    token: int = -1
    log_probabilities: list[float] = field(default_factory=list)


Program = Generator[Request, Response, T]


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next((i for i in range(length) if first[i] != second[i]), length)


def log_probabilities(lead: Sequence[int], ids: Sequence[int]) -> Program[list[float]]:
    """The log-probability of each of ``ids``, after the prompt and then ``lead``."""
    tokens, targets = [*lead, *ids[:-1]], list(enumerate(ids, len(lead) - 1))
    scores: list[float] = []
    if not lead:  # The first token follows the prompt, which takes a request of its own.
        scores += (yield Request([], score=[targets.pop(0)])).log_probabilities
    for start in range(0, len(targets), _SCORED_AT_ONCE):
        chunk = targets[start : start + _SCORED_AT_ONCE]
        last_index, _ = chunk[-1]
        scores += (yield Request(tokens[: last_index + 1], score=chunk)).log_probabilities
    return scores


def in_context(program: Program[T], prompt: Sequence[int], context: Sequence[int]) -> Program[T]:
    """Run a program that expects ``context`` as its prompt, in a session that has ``prompt``.

    This is how an episode's later turn reuses the prompt and whatever its rollout has cached.
    """
    shared = common_prefix(list(prompt), list(context[:-1]))
    added = list(context[shared:])
    for stop in range(_CONTEXT_STRIDE, len(added), _CONTEXT_STRIDE):
        yield Request(added[:stop], prompt_length=shared)
    try:
        request = next(program)
        while True:
            response = yield replace(
                request,
                tokens=[*added, *request.tokens],
                score=[(len(added) + index, token) for index, token in request.score],
                keep=[len(added) + index for index in request.keep],
                prompt_length=shared,
            )
            request = program.send(response)
    except StopIteration as end:
        result: T = end.value
        return result
