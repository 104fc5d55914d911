"""The shared path's keys and values: each prompt once, and each rollout's own tokens in pages."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from probekit.engine.transfers import Indices

_CPU_PAGE, _GPU_PAGE = 32, 64  # tokens

Packed = Float[Tensor, "token head width"]
Cached = Float[Tensor, "sequence head token width"]


class PromptCache:
    """A slot for each prompt, on each layer's own device."""

    def __init__(self, slots: int, capacity: int, dtype: torch.dtype) -> None:
        self.slots, self._capacity, self.dtype = slots, capacity, dtype
        self._layers: dict[int, tuple[Cached, Cached]] = {}

    @property
    def token_bytes(self) -> int:
        """What one token of one sequence takes, over all layers."""
        return sum(stored[0, :, 0].nbytes for pair in self._layers.values() for stored in pair)

    def layer(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        """A layer's cache. It starts as zeros, since masked entries must be finite."""
        if layer not in self._layers:
            keys, values = (
                new.new_zeros(
                    self.slots, new.shape[1], self._capacity, new.shape[2], dtype=self.dtype
                )
                for new in (key, value)
            )
            self._layers[layer] = keys, values
        return self._layers[layer]

    def keys(self, layer: int, slot: int) -> Float[Tensor, "head token width"]:
        return self._layers[layer][0][slot]

    def read(self, slot: int, length: int) -> dict[int, tuple[Packed, Packed]]:
        """A copy of the start of one prompt, by layer."""
        return {
            layer: (
                keys[slot, :, :length].transpose(0, 1).clone(),
                values[slot, :, :length].transpose(0, 1).clone(),
            )
            for layer, (keys, values) in self._layers.items()
        }

    def write(self, slot: int, length: int, layers: dict[int, tuple[Packed, Packed]]) -> None:
        for layer, pair in layers.items():
            for stored, known in zip(self.layer(layer, *pair), pair, strict=True):
                stored[slot, :, :length] = known[:length].transpose(0, 1)

    def swap(self, first: int, second: int) -> None:
        for pair in self._layers.values():
            for stored in pair:
                kept = stored[first].clone()
                stored[first] = stored[second]
                stored[second] = kept


class PagedCache:
    """The rollouts' own tokens. The pages in use are the first ones, so one call reads them all.

    Time and memory then follow the tokens that are live, however unequal the rollouts are.
    """

    def __init__(self, rows: int, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        """Start with room for ``rows`` of ``capacity`` tokens. On a CPU, untouched room is free."""
        self.size = _CPU_PAGE if device.type == "cpu" else _GPU_PAGE
        """Tokens in a page. A rollout is read with less than one page of padding."""
        self.room = rows * math.ceil(capacity / self.size)
        """The pages that rollouts may take. A spare one follows, for experiments/cuda_graphs."""
        self.dtype, self.device = dtype, device
        self._layers: dict[int, tuple[Cached, Cached]] = {}
        self.tables: dict[int, list[int]] = {}
        """Each rollout's pages, in order."""
        self.used = 0
        self._cleared: dict[int, int] = {}

    def resize(self, lengths: Mapping[int, int]) -> None:
        """Hold at least these rollouts' lengths, and free the pages of all other rollouts."""
        ended = [rollout for rollout in self.tables if rollout not in lengths]
        free = sorted(
            (page for rollout in ended for page in self.tables.pop(rollout)), reverse=True
        )
        for rollout, length in lengths.items():
            table = self.tables.setdefault(rollout, [])
            while len(table) * self.size < length:
                if free:
                    table.append(free.pop())
                else:
                    table.append(self.used)
                    self.used += 1
        if free:
            self._close_gaps(free)
        if self.used > self.room:
            self.room = self.used + self.used // 2
            for layer, (keys, values) in self._layers.items():
                self._layers[layer] = self._grown(keys), self._grown(values)

    def whole(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        """All of a layer's pages. They stay in place until `room` changes."""
        if layer not in self._layers:
            keys, values = (
                new.new_empty(1, new.shape[1], self.size, new.shape[2], dtype=self.dtype)
                for new in (key, value)
            )
            if values.is_cpu and self.dtype == torch.bfloat16:
                # oneDNN multiplies by a page twice as fast if its tokens lie side by side.
                values = values.mT.contiguous().mT
            self._layers[layer] = self._grown(keys), self._grown(values)
        return self._layers[layer]

    def layer(self, layer: int, key: Packed, value: Packed) -> tuple[Cached, Cached]:
        """A layer's pages in use. Each is cleared once, since masked entries must be finite."""
        cleared = self._cleared.get(layer, 0)
        keys, values = self.whole(layer, key, value)
        if self.used > cleared:
            keys[cleared : self.used].zero_()
            values[cleared : self.used].zero_()
            self._cleared[layer] = self.used
        return keys[: self.used], values[: self.used]

    def keys(self, layer: int, rollout: int) -> Float[Tensor, "head token width"]:
        return self._layers[layer][0][self.tables[rollout]].transpose(0, 1).flatten(1, 2)

    def _grown(self, stored: Cached) -> Cached:
        grown = stored.new_empty_strided((self.room + 1, *stored.shape[1:]), stored.stride())
        grown[: len(stored)] = stored
        return grown

    def _close_gaps(self, free: list[int]) -> None:
        """Move the last pages into the free ones."""
        self.used -= len(free)
        gaps = [page for page in free if page < self.used]
        sources: list[int] = []
        for table in self.tables.values():
            for number, page in enumerate(table):
                if page >= self.used:
                    table[number] = gaps[len(sources)]
                    sources.append(page)
        if not gaps:
            return
        moves = Indices(np.array(sources), np.array(gaps))
        for pair in self._layers.values():
            for stored in pair:
                source, target = moves.on(stored.device)
                stored.index_copy_(0, target, stored.index_select(0, source))
