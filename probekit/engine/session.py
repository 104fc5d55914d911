"""The interface between rollouts and a model, which the fast and the plain path both offer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float
from torch import Tensor

from probekit.engine.network import Hidden, HiddenCopy

Window = tuple[int, int]
"""The first and last token that a readout pools."""
Logits = Float[Tensor, "token vocabulary"]

CHUNK_TOKENS = 512
"""Prompt tokens in one forward pass: enough to fill the processor, few enough to bound memory."""


@dataclass(frozen=True)
class Request:
    """Everything that a rollout has written after its prompt, and what it needs to know of it."""

    prompt: int
    tokens: Sequence[int]
    logits: Sequence[int]
    keep: Sequence[int]
    shared: int | None = None
    """How many of the prompt's tokens come before ``tokens``. None is all of them."""

    def resume_at(self, cached: Sequence[int]) -> int:
        """The first token that must pass through the model, given those that already have."""
        needed = min([*self.logits, *self.keep, len(self.tokens) - 1])
        return common_prefix(cached, self.tokens[:needed])


class Session(Protocol):
    """A batch of prompts and the rollouts that continue them."""

    def prefill(
        self, prompts: Sequence[Sequence[int]], windows: Sequence[Sequence[Window]], pooling: str
    ) -> tuple[list[Hidden], Logits | None]:
        """Read the prompts; return each one's pooled windows, and the logits at their ends."""

    def step(self, requests: Mapping[int, Request]) -> tuple[HiddenCopy, Logits | None]:
        """Answer the requests, concatenated in order. A rollout that is absent has ended."""


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next((i for i in range(length) if first[i] != second[i]), length)


class Pool:
    """Pools hidden states over sets of tokens that arrive a chunk at a time."""

    def __init__(self, members: Sequence[np.ndarray], pooling: str, shape: tuple[int, int]):
        self._members = members
        self._maximum = pooling == "max"
        self._needed = np.unique(np.concatenate([np.empty(0, dtype=np.intp), *members]))
        self._pooled = np.full((len(members), *shape), -np.inf if self._maximum else 0, np.float32)

    def needed(self, start: int, stop: int) -> np.ndarray:
        return self._needed[slice(*np.searchsorted(self._needed, [start, stop]))]

    def add(self, start: int, stop: int, hidden: Hidden) -> None:
        """Take in the hidden states of ``needed(start, stop)``."""
        arrived = self.needed(start, stop)
        for pooled, members in zip(self._pooled, self._members, strict=True):
            present = members[(members >= start) & (members < stop)]
            if not present.size:
                continue
            values = hidden[np.searchsorted(arrived, present)]
            if self._maximum:
                np.maximum(pooled, values.max(axis=0), out=pooled)
            else:
                pooled += values.sum(axis=0) / len(members)

    def result(self) -> Hidden:
        return self._pooled
