"""The interface between the scheduler and a model, which the shared and plain paths both offer."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float
from torch import Tensor

from probekit.engine.network import Hidden, HiddenCopy
from probekit.engine.programs import Request

Window = tuple[int, int]
"""The first and last prompt token that a readout pools. It is not the verdict's window."""
Logits = Float[Tensor, "token vocabulary"]

CHUNK_TOKENS = 512
"""Prompt tokens in one forward pass: enough to fill the processor, few enough to bound memory."""


class Session(Protocol):
    """A batch of prompts and the rollouts that continue them, with their KV cache."""

    def prefill(
        self, prompts: Sequence[Sequence[int]], windows: Sequence[Sequence[Window]], pooling: str
    ) -> tuple[list[Hidden], Logits | None]:
        """Read the prompts. Return each one's pooled windows, and the logits at their ends."""

    def decode(
        self, requests: Mapping[int, Request], prompt_of: Sequence[int]
    ) -> tuple[HiddenCopy, Logits | None]:
        """Run one step, and return the wanted rows of all requests, in order.

        Both arguments are indexed by rollout. A rollout that has no request has ended.
        """


class WindowPool:
    """The mean or maximum of each window's hidden states, which arrive a pass at a time."""

    def __init__(self, windows: Sequence[np.ndarray], pooling: str, shape: tuple[int, int]):
        self._windows, self._maximum = windows, pooling == "max"
        self._needed = np.unique(np.concatenate([np.empty(0, dtype=np.intp), *windows]))
        self.pooled = np.full((len(windows), *shape), -np.inf if self._maximum else 0, np.float32)

    def needed(self, start: int, stop: int) -> np.ndarray:
        """The tokens from ``start`` to ``stop`` that lie in some window."""
        return self._needed[slice(*np.searchsorted(self._needed, [start, stop]))]

    def add(self, start: int, stop: int, hidden: Hidden) -> None:
        """Take in the hidden states of ``needed(start, stop)``."""
        arrived = self.needed(start, stop)
        for pooled, tokens in zip(self.pooled, self._windows, strict=True):
            present = tokens[(tokens >= start) & (tokens < stop)]
            if not present.size:
                continue
            values = hidden[np.searchsorted(arrived, present)]
            if self._maximum:
                np.maximum(pooled, values.max(axis=0), out=pooled)
            else:
                pooled += values.sum(axis=0) / len(tokens)
