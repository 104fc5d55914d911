"""Attention over a cache in which each prompt is stored once.

All tokens of a forward pass are packed into one sequence, so the model's other layers see one
large matrix with no padding. Only attention knows which token belongs where. A rollout's token
attends to its prompt and to its own suffix separately, and the two softmaxes are merged exactly.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from probekit.engine.kv_cache import Cached, Packed, PagedCache, PromptCache
from probekit.engine.partial_attention import Index, Merge, Partial, Partition, ScoreRules
from probekit.engine.transfers import Indices

NAME = "probekit_shared"
KEYWORD = "probekit_attention"
_LONG_SEGMENT = 32  # tokens of one rollout in one pass
_SHORTEST_COMMON = 128  # tokens that all prompts must begin with, to be read apart
_PARTITION_COST = 3000  # on a CPU, one more partition costs as much as this many query-key pairs


@dataclass(frozen=True)
class Segment:
    """One sequence's tokens in a pass: a prompt's, or those of a rollout that follows it."""

    rows: list[int]
    start: int
    """How many of the sequence's own tokens come first."""
    prompt: int
    slot: int
    rollout: int | None = None
    before: int = 0


class AttentionPlan(Protocol):
    """Which keys each token of one pass attends to. It is made once, for all the layers."""

    @property
    def segments(self) -> list[Segment]: ...

    def store(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        """Write the new keys and values, and return the cache that holds them."""

    def attend(
        self, layer: int, query: Packed, key: Packed, value: Packed, rules: ScoreRules
    ) -> Packed:
        """Store the new keys and values, and attend."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    rules = ScoreRules(
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("sliding_window"),
        options.get("softcap"),
        options.get("s_aux"),
    )
    packed = (x[0].transpose(0, 1) for x in (query, key, value))
    return options[KEYWORD].attend(module.layer_idx, *packed, rules).to(query.dtype)[None], None


AttentionInterface.register(NAME, _attention)


@dataclass(frozen=True)
class PromptSlice:
    """Tokens ``start:stop`` of a prompt. Earlier ones are copied from ``source``, if any."""

    prompt: int
    start: int
    stop: int
    source: int | None


class PrefillPlan:
    """A pass over slices of consecutive prompts. It notes each layer's rules in ``rules``."""

    def __init__(
        self, cache: PromptCache, slices: Sequence[PromptSlice], rules: dict[int, ScoreRules]
    ) -> None:
        self._cache, self._slices, self._rules = cache, slices, rules
        lengths = [s.stop - s.start for s in slices]
        self._rows = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        self._partitions = [_SlicePartition(s) for s in slices]

    @cached_property
    def segments(self) -> list[Segment]:
        return [
            Segment(list(range(rows.start, rows.stop)), s.start, s.prompt, s.prompt)
            for s, rows in zip(self._slices, self._rows, strict=True)
        ]

    def store(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        cached = self._cache.layer(layer, key, value)
        for stored, new in zip(cached, (key.transpose(0, 1), value.transpose(0, 1)), strict=True):
            for s, rows in zip(self._slices, self._rows, strict=True):
                if s.source is not None:
                    stored[s.prompt, :, : s.start] = stored[s.source, :, : s.start]
                stored[s.prompt, :, s.start : s.stop] = new[:, rows]
        return cached

    def attend(
        self, layer: int, query: Packed, key: Packed, value: Packed, rules: ScoreRules
    ) -> Packed:
        self._rules[layer] = rules
        keys, values = self.store(layer, key, value)
        query = query.to(self._cache.dtype)
        pairs = zip(self._partitions, self._rows, strict=True)
        return torch.cat([part.output(query[rows], keys, values, rules) for part, rows in pairs])


class _SlicePartition(Partition):
    """The tokens of one slice, which attend to their prompt up to themselves."""

    def __init__(self, prompt_slice: PromptSlice) -> None:
        tokens = np.arange(prompt_slice.stop - prompt_slice.start)
        super().__init__(tokens, np.zeros_like(tokens), prompt_slice.start + tokens)
        self._slice, self._merge = prompt_slice, Merge([self])

    def output(self, query: Packed, keys: Cached, values: Cached, rules: ScoreRules) -> Packed:
        seen = np.s_[self._slice.prompt, None, :, : self.span]
        keys, values = keys[seen], values[seen]
        causal = self._slice.start == 0 and (rules.window or self.span) >= self.span
        # On a GPU, torch has no fused kernel for a mask together with shared heads.
        fused = not rules.softcap and rules.sinks is None and (causal or query.is_cpu)
        if not fused:
            return self._merge([self.attend(query, keys, values, rules)], query.shape[1], rules)
        output = scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            keys,
            values,
            None if causal else self.mask(rules.window, 1, keys),
            is_causal=causal,
            scale=rules.scale,
            enable_gqa=True,
        )
        return output[0].transpose(0, 1)


@dataclass(frozen=True)
class DecodeBatch:
    """The tokens of a pass over rollouts: first one of each rollout, then the further ones."""

    rollout: Index
    at: Index
    """The token's place among its rollout's own."""
    slot: Index
    """Its prompt's slot. The slots in use are the first ones."""
    before: Index
    """How many of that prompt's tokens its rollout follows."""
    prompt: Index
    token: Index


class DecodePlan:
    """A pass over rollouts' new tokens.

    The ``common`` tokens that all prompts begin with, such as a list of tools, are read once.
    """

    def __init__(
        self, prompts: PromptCache, pages: PagedCache, batch: DecodeBatch, common: int
    ) -> None:
        self._batch, self._prompts, self._pages = batch, prompts, pages
        tokens, firsts = np.arange(len(batch.at)), len(pages.tables)
        rollouts = batch.rollout[:firsts].tolist()
        tables = _padded([pages.tables[rollout] for rollout in rollouts])
        row_of = {rollout: row for row, rollout in enumerate(rollouts)}
        row = np.array([row_of[rollout] for rollout in batch.rollout.tolist()])
        self._written = Indices(tables[row, batch.at // pages.size], batch.at % pages.size)
        # A partition pads each sequence to the most tokens of any, so a long segment gets its own.
        is_long = (np.bincount(row)[row] > _LONG_SEGMENT) & (tokens >= firsts)
        short = tokens[~is_long]
        long = [tokens[is_long & (row == number)] for number in np.unique(row[is_long])]

        if common < _SHORTEST_COMMON or not batch.slot.any():
            common = 0
        runs = _runs_of_slots(batch, short, common) if pages.device.type == "cpu" else [short]
        self._on_prompts: list[Partition] = [
            _PromptPartition(batch, group, common) for group in (*runs, *long)
        ]
        if common:
            position, last = batch.before + batch.at, np.minimum(batch.before, common) - 1
            self._on_prompts.append(Partition(tokens, np.zeros_like(tokens), position, last))

        self._on_pages = [_paged_partition(tables, batch.at[:firsts], pages.size)]
        for further in (short[firsts:], *long):
            if len(further):
                used = tables[:, : batch.at[further].max() // pages.size + 1]
                self._on_pages.append(_GatheredPartition(used, row, batch.at, further))
        self._merge = Merge([*self._on_prompts, *self._on_pages])

    @cached_property
    def segments(self) -> list[Segment]:
        batch, rows_of = self._batch, defaultdict(list)
        for row, rollout in enumerate(batch.rollout.tolist()):
            rows_of[rollout].append(row)
        fields = np.stack([batch.at, batch.prompt, batch.slot, batch.rollout, batch.before], axis=1)
        return [Segment(rows, *fields[rows[0]].tolist()) for rows in rows_of.values()]

    def store(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        pages = self._pages.layer(layer, key, value)
        page, offset = self._written.on(key.device)
        for stored, new in zip(pages, (key, value), strict=True):
            stored[page, :, offset] = new.to(stored.dtype)
        return pages

    def attend(
        self, layer: int, query: Packed, key: Packed, value: Packed, rules: ScoreRules
    ) -> Packed:
        query = query.to(self._pages.dtype).contiguous()
        pages = self.store(layer, key, value)
        prompts = self._prompts.layer(layer, key, value)
        partials = [part.attend(query, *prompts, rules) for part in self._on_prompts]
        partials += [part.attend(query, *pages, rules) for part in self._on_pages]
        return self._merge(partials, query.shape[1], rules)


class _PromptPartition(Partition):
    """Tokens that attend to their prompts from token ``start`` on, where those lie."""

    def __init__(self, batch: DecodeBatch, tokens: Index, start: int) -> None:
        slot, before = batch.slot[tokens], batch.before[tokens] - start
        self._first, self._start = int(slot.min()), start
        super().__init__(tokens, slot - self._first, before + batch.at[tokens], before - 1)

    def attend(self, query: Packed, keys: Cached, values: Cached, rules: ScoreRules) -> Partial:
        seen = np.s_[self._first :, :, self._start :]
        return super().attend(query, keys[seen], values[seen], rules)


def _runs_of_slots(batch: DecodeBatch, tokens: Index, start: int) -> list[Index]:
    """Split tokens by runs of slots, where one more partition costs less than the padding."""
    slot = batch.slot[tokens]
    widths = np.bincount(slot)
    spans = np.ones_like(widths)
    np.maximum.at(spans, slot, batch.before[tokens] - start)

    def pairs(first: int, stop: int) -> int:
        return int((stop - first) * widths[first:stop].max() * spans[first:stop].max())

    firsts = [0]
    for new in range(1, len(widths)):
        apart = pairs(firsts[-1], new) + pairs(new, new + 1) + _PARTITION_COST
        if apart < pairs(firsts[-1], new + 1):
            firsts.append(new)
    run = np.searchsorted(firsts, slot, side="right") - 1
    return [tokens[run == number] for number in range(len(firsts))]


def _paged_partition(tables: np.ndarray, at: Index, size: int) -> Partition:
    """Each rollout's first token attends to each of its pages, where that lies."""
    row, number = np.nonzero(tables >= 0)
    position = at[row] - number * size
    return Partition(row, tables[row, number], position, np.minimum(position, size - 1))


class _GatheredPartition(Partition):
    """Further tokens attend to a copy of their rollouts' pages, put end to end."""

    def __init__(self, tables: np.ndarray, row: Index, at: Index, tokens: Index) -> None:
        rows, sequence = np.unique(row[tokens], return_inverse=True)
        super().__init__(tokens, sequence, at[tokens])
        self._tables = Indices(tables[rows].clip(min=0))

    def attend(self, query: Packed, keys: Cached, values: Cached, rules: ScoreRules) -> Partial:
        [tables] = self._tables.on(query.device)
        heads = keys.shape[1]
        index = (tables[:, None] * heads + torch.arange(heads, device=keys.device)[:, None]).ravel()
        keys, values = (
            pages.flatten(0, 1).index_select(0, index).view(len(tables), heads, -1, pages.shape[3])
            for pages in (keys, values)
        )
        return super().attend(query, keys, values, rules)


def _padded(tables: Sequence[Sequence[int]]) -> np.ndarray:
    """The rollouts' pages as rows of one array, filled up with -1."""
    padded = np.full((len(tables), max(map(len, tables))), -1)
    for row, table in enumerate(tables):
        padded[row, : len(table)] = table
    return padded
