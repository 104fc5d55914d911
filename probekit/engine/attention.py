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
from probekit.engine.partial_attention import Index, Merge, Part, Partial, Rules
from probekit.engine.transfers import Indices

NAME = "probekit_shared"
KEYWORD = "probekit_attention"
_LONG_STRETCH = 32  # tokens of one rollout in one pass
_SHORTEST_COMMON = 128  # tokens that all prompts must begin with, to be worth a part of their own
_PART_COST = 3000  # on a CPU, one more part takes as long as this many pairs of a token and a key


@dataclass(frozen=True)
class Stretch:
    """One sequence's tokens in a pass: a prompt's, or those of a rollout that follows it."""

    rows: list[int]
    start: int
    """How many of the sequence's own tokens come first."""
    prompt: int
    slot: int
    rollout: int | None = None
    before: int = 0


class Plan(Protocol):
    @property
    def stretches(self) -> list[Stretch]: ...

    def store(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        """Write the new keys and values, and return the cache that holds them."""

    def attend(self, layer: int, query: Packed, key: Packed, value: Packed, rules: Rules) -> Packed:
        """Store the new keys and values, and attend."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    rules = Rules(
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("sliding_window"),
        options.get("softcap"),
        options.get("s_aux"),
    )
    packed = (x[0].transpose(0, 1) for x in (query, key, value))
    return options[KEYWORD].attend(module.layer_idx, *packed, rules).to(query.dtype)[None], None


AttentionInterface.register(NAME, _attention)


@dataclass(frozen=True)
class Piece:
    """Tokens ``start:stop`` of a prompt. Earlier ones are copied from ``source``, if any."""

    prompt: int
    start: int
    stop: int
    source: int | None


class PromptPlan:
    """A pass over pieces of prompts, in order."""

    def __init__(self, cache: PromptCache, pieces: Sequence[Piece], seen: dict[int, Rules]) -> None:
        self._cache, self._pieces, self._seen = cache, pieces, seen
        tokens = [np.arange(piece.stop - piece.start) for piece in pieces]
        self._rows = [slice(*ends) for ends in pairwise(accumulate(map(len, tokens), initial=0))]
        self._parts = [
            Part(own, np.zeros_like(own), piece.start + own)
            for piece, own in zip(pieces, tokens, strict=True)
        ]
        self._merges = [Merge([part]) for part in self._parts]

    @cached_property
    def stretches(self) -> list[Stretch]:
        return [
            Stretch(list(range(own.start, own.stop)), piece.start, piece.prompt, piece.prompt)
            for piece, own in zip(self._pieces, self._rows, strict=True)
        ]

    def store(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        cached = self._cache.layer(layer, key, value)
        for piece, own in zip(self._pieces, self._rows, strict=True):
            for stored, new in zip(cached, (key, value), strict=True):
                if piece.source is not None:
                    stored[piece.prompt, :, : piece.start] = stored[piece.source, :, : piece.start]
                stored[piece.prompt, :, piece.start : piece.stop] = new[own].transpose(0, 1)
        return cached

    def attend(self, layer: int, query: Packed, key: Packed, value: Packed, rules: Rules) -> Packed:
        self._seen[layer] = rules
        cached = self.store(layer, key, value)
        query, outputs = query.to(self._cache.dtype), []
        each = zip(self._pieces, self._rows, self._parts, self._merges, strict=True)
        for piece, own, part, merge in each:
            keys, values = (stored[piece.prompt, None, :, : piece.stop] for stored in cached)
            causal = piece.start == 0 and (rules.window or piece.stop) >= piece.stop
            # On a GPU, torch has no fused kernel for a mask together with shared heads.
            if rules.softcap or rules.sinks is not None or not (causal or query.is_cpu):
                attended = part.attend(query[own], keys, values, rules)
                outputs.append(merge([attended], query.shape[1], rules))
                continue
            output = scaled_dot_product_attention(
                query[own].transpose(0, 1)[None],
                keys,
                values,
                None if causal else part.mask(rules.window, 1, keys),
                is_causal=causal,
                scale=rules.scale,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


@dataclass(frozen=True)
class Step:
    """The tokens of a pass over rollouts: first one of each rollout, then the further ones."""

    rollout: Index
    at: Index
    """The token's place among its rollout's own."""
    slot: Index
    """Its prompt's slot. The slots in use are the first ones."""
    before: Index
    """How many of that prompt's tokens its rollout follows."""
    prompt: Index


class StepPlan:
    """A pass over rollouts' new tokens.

    The ``common`` tokens that all prompts begin with, such as a list of tools, are read once.
    """

    def __init__(self, prompts: PromptCache, pages: PagedCache, step: Step, common: int) -> None:
        self.step, self._prompts, self._pages = step, prompts, pages
        tokens, firsts = np.arange(len(step.at)), len(pages.tables)
        tables = _padded([pages.tables[name] for name in step.rollout[:firsts].tolist()])
        row_of = {name: row for row, name in enumerate(step.rollout[:firsts].tolist())}
        row = np.array([row_of[name] for name in step.rollout.tolist()])
        self._written = Indices(tables[row, step.at // pages.size], step.at % pages.size)
        # A part pads each sequence to the most tokens of any, so a long stretch gets its own.
        long = (np.bincount(row)[row] > _LONG_STRETCH) & (tokens >= firsts)
        groups = [tokens[~long], *(tokens[long & (row == each)] for each in np.unique(row[long]))]
        if common < _SHORTEST_COMMON or not step.slot.any():
            common = 0
        alike = _alike(step, groups[0], common) if pages.device.type == "cpu" else groups[:1]
        self._shared: list[Part] = [_PromptPart(step, own, common) for own in (*alike, *groups[1:])]
        if common:
            position, last = step.before + step.at, np.minimum(step.before, common) - 1
            self._shared.append(Part(tokens, np.zeros_like(tokens), position, last))
        self._own: list[Part] = [_paged_part(tables, step.at[:firsts], pages.size)]
        for further in (groups[0][firsts:], *groups[1:]):
            if len(further):
                used = tables[:, : step.at[further].max() // pages.size + 1]
                self._own.append(_GatheredPart(used, row, step.at, further))
        self._merge = Merge([*self._shared, *self._own])

    @cached_property
    def stretches(self) -> list[Stretch]:
        step, rows = self.step, defaultdict(list)
        for row, name in enumerate(step.rollout.tolist()):
            rows[name].append(row)
        fields = np.stack([step.at, step.prompt, step.slot, step.rollout, step.before], axis=1)
        return [Stretch(own, *fields[own[0]].tolist()) for own in rows.values()]

    def store(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        pages = self._pages.layer(layer, key, value)
        page, offset = self._written.on(key.device)
        for stored, new in zip(pages, (key, value), strict=True):
            stored[page, :, offset] = new.to(stored.dtype)
        return pages

    def attend(self, layer: int, query: Packed, key: Packed, value: Packed, rules: Rules) -> Packed:
        query = query.to(self._pages.dtype).contiguous()
        pages = self.store(layer, key, value)
        prompts = self._prompts.layer(layer, key, value)
        partials = [part.attend(query, *prompts, rules) for part in self._shared]
        partials += [part.attend(query, *pages, rules) for part in self._own]
        return self._merge(partials, query.shape[1], rules)


class _PromptPart(Part):
    """Tokens that attend to their prompts from token ``start`` on, where those lie."""

    def __init__(self, step: Step, tokens: Index, start: int) -> None:
        slot, before = step.slot[tokens], step.before[tokens] - start
        self._first, self._start = int(slot.min()), start
        super().__init__(tokens, slot - self._first, before + step.at[tokens], before - 1)

    def attend(self, query: Packed, keys: Cached, values: Cached, rules: Rules) -> Partial:
        keys, values = (each[self._first :, :, self._start :] for each in (keys, values))
        return super().attend(query, keys, values, rules)


def _alike(step: Step, tokens: Index, start: int) -> list[Index]:
    """Split tokens by runs of slots, wherever a part of its own costs less than the padding."""
    slot = step.slot[tokens]
    widths = np.bincount(slot)
    spans = np.ones_like(widths)
    np.maximum.at(spans, slot, step.before[tokens] - start)

    def pairs(first: int, stop: int) -> int:
        return int((stop - first) * widths[first:stop].max() * spans[first:stop].max())

    firsts = [0]
    for new in range(1, len(widths)):
        if pairs(firsts[-1], new + 1) > pairs(firsts[-1], new) + pairs(new, new + 1) + _PART_COST:
            firsts.append(new)
    run = np.searchsorted(firsts, slot, side="right") - 1
    return [tokens[run == number] for number in range(len(firsts))]


def _paged_part(tables: np.ndarray, at: Index, size: int) -> Part:
    """Each rollout's first token attends to each of its pages, where that lies."""
    row, number = np.nonzero(tables >= 0)
    position = at[row] - number * size
    return Part(row, tables[row, number], position, np.minimum(position, size - 1))


class _GatheredPart(Part):
    """Further tokens attend to a copy of their rollouts' pages, put end to end."""

    def __init__(self, tables: np.ndarray, row: Index, at: Index, tokens: Index) -> None:
        rows, sequence = np.unique(row[tokens], return_inverse=True)
        super().__init__(tokens, sequence, at[tokens])
        self._tables = Indices(tables[rows].clip(min=0))

    def attend(self, query: Packed, keys: Cached, values: Cached, rules: Rules) -> Partial:
        [tables] = self._tables.on(query.device)
        heads = keys.shape[1]
        index = (tables[:, None] * heads + torch.arange(heads, device=keys.device)[:, None]).ravel()
        keys, values = (
            each.flatten(0, 1).index_select(0, index).view(len(tables), heads, -1, each.shape[3])
            for each in (keys, values)
        )
        return super().attend(query, keys, values, rules)


def _padded(tables: Sequence[Sequence[int]]) -> np.ndarray:
    """The rollouts' pages as rows of one array, filled up with -1."""
    padded = np.full((len(tables), max(map(len, tables))), -1)
    for row, table in enumerate(tables):
        padded[row, : len(table)] = table
    return padded
