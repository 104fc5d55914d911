"""A step whose shapes depend on its size alone, so that a GPU can replay it from a recording.

All that differs between two steps of one size lies in one array of integers.
"""

from dataclasses import dataclass, fields
from itertools import chain

import numpy as np
from torch import Tensor

from probekit.engine.attention import DecodeBatch
from probekit.engine.kv_cache import PagedCache

_FOLLOWERS = 16  # tokens that attend to their prompt together
_SMALLEST = 8


@dataclass(frozen=True)
class Size:
    tokens: int
    logits: int
    """Rows of logits. With none, the pass ends at the last watched layer."""
    slots: int
    pages: int

    @classmethod
    def holding(cls, tokens: int, logits: int | None, slots: int, pages: int) -> "Size":
        """Tokens are rounded up to one of four sizes between two powers of two."""
        stride = max(_SMALLEST, power_of_two(tokens) // 8)
        tokens += -tokens % stride
        return cls(tokens, 0 if logits is None else min(tokens, power_of_two(logits)), slots, pages)

    @property
    def blocks(self) -> int:
        """The most blocks of followers: each slot may leave one partly empty."""
        return min(self.tokens, self.tokens // _FOLLOWERS + self.slots)

    @property
    def lengths(self) -> list[int]:
        """Of each field of `StepIndices`."""
        return [*[self.tokens] * 7, self.logits, self.blocks * _FOLLOWERS, self.pages + 1]


def power_of_two(count: int) -> int:
    return max(_SMALLEST, 1 << (count - 1).bit_length())


@dataclass(frozen=True)
class StepIndices:
    """Views of the array that `packed` makes. The first seven have an entry for each token."""

    token: Tensor
    position: Tensor
    at: Tensor
    """The token's place among its rollout's own."""
    slot: Tensor
    table_start: Tensor
    """Where its rollout's pages begin in ``tables``."""
    page: Tensor
    offset: Tensor
    """Where in ``page`` its key and value go."""
    logits: Tensor
    """The tokens whose logits are computed."""
    followers: Tensor
    """(block, member): tokens that follow one prompt, filled up with -1."""
    tables: Tensor

    @classmethod
    def of(cls, array: Tensor, size: Size) -> "StepIndices":
        names = (field.name for field in fields(cls))
        views = dict(zip(names, array.split(size.lengths), strict=True))
        return cls(**views | {"followers": views["followers"].view(-1, _FOLLOWERS)})


def packed(size: Size, batch: DecodeBatch, logits: list[int], pages: PagedCache) -> np.ndarray:
    """The start of the array behind `StepIndices`. What follows it is never read.

    A token that only fills the size follows no prompt, and writes to the cache's spare page.
    """
    tables = np.fromiter(chain([pages.room], *pages.tables.values()), np.int64)
    starts = np.cumsum([1, *map(len, pages.tables.values())])
    start_of = dict(zip(pages.tables, starts.tolist(), strict=False))
    table_start = [start_of[name] for name in batch.rollout.tolist()]
    columns = np.zeros((5, size.tokens), np.int64)
    position = batch.before + batch.at
    columns[:, : len(position)] = batch.token, position, batch.at, batch.slot, table_start
    _, _, at, slot, start = columns
    page, offset = tables[start + at // pages.size], at % pages.size
    wanted = np.zeros(size.logits, np.int64)
    wanted[: len(logits)] = logits
    followers = _followers(slot, size.blocks)
    return np.concatenate([columns.ravel(), page, offset, wanted, followers, tables])


def _followers(slot: np.ndarray, blocks: int) -> np.ndarray:
    """The tokens in the order of their slots, where each slot begins a new block."""
    counts = np.bincount(slot)
    padding = -counts % _FOLLOWERS
    order = np.argsort(slot, kind="stable")
    followers = np.full(blocks * _FOLLOWERS, -1)
    followers[np.arange(len(slot)) + (np.cumsum(padding) - padding)[slot[order]]] = order
    return followers
