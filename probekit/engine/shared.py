"""The fast path, on which a prompt's rollouts share one copy of its keys and values.

No prompt token passes through the model twice, and a pass holds no padding.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch

from probekit.engine import attention
from probekit.engine.architecture import recurrent_mixers
from probekit.engine.attention import (
    AttentionPlan,
    DecodeBatch,
    DecodePlan,
    PrefillPlan,
    PromptSlice,
)
from probekit.engine.kv_cache import Packed, PagedCache, PromptCache
from probekit.engine.network import Hidden, HiddenCopy, Network, Output
from probekit.engine.partial_attention import ScoreRules
from probekit.engine.programs import Request, common_prefix
from probekit.engine.recurrent import Mixer
from probekit.engine.session import CHUNK_TOKENS, Logits, Window, WindowPool

_GPU_CHUNK = 8 * CHUNK_TOKENS


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """A prompt's keys and values, by layer, for a later session whose prompt begins alike."""

    tokens: Sequence[int]
    layers: dict[int, tuple[Packed, Packed]]


class SharedSession:
    """See `Session`. ``capacity`` is the room to start with for a rollout's tokens.

    Without ``logits``, no layer past the last watched one is computed.
    """

    attention = attention.NAME

    def __init__(self, network: Network, capacity: int, *, logits: bool) -> None:
        self._network, self._capacity, self._logits = network, capacity, logits
        self._dtype = network.cache_dtype
        self._pages: PagedCache | None = None
        # The cached tokens, by their rollout and the number of prompt tokens that they follow.
        self._cached: dict[tuple[int, int], Sequence[int]] = {}
        self.rules: dict[int, ScoreRules] = {}
        """What each attention layer asked for."""
        self.cached_prefixes: dict[int, CachedPrefix] = {}
        """By prompt. Cached tokens skip the model, so no readout may fall among them."""

    @property
    def token_bytes(self) -> int:
        return self._prompts.token_bytes

    @property
    def rollout_bytes(self) -> int:
        """What a rollout takes beside its tokens: two states of each recurrent layer."""
        return 2 * sum(mixer.state_bytes for mixer in self._mixers)

    def cached_prefix(self, number: int, prompt: Sequence[int]) -> CachedPrefix:
        slot = self._prompt_in_slot.index(number)
        return CachedPrefix(prompt, self._prompts.read(slot, len(prompt)))

    def prefill(
        self, prompts: Sequence[Sequence[int]], windows: Sequence[Sequence[Window]], pooling: str
    ) -> tuple[list[Hidden], Logits | None]:
        self._lengths = [len(prompt) for prompt in prompts]
        self._prompt_in_slot = list(range(len(prompts)))
        self._prompts = PromptCache(len(prompts), max(self._lengths), self._dtype)
        self._mixers = [
            Mixer(layer, module, self._network.config, self._prompts)
            for layer, module in recurrent_mixers(self._network.model).items()
        ]
        self._common = min(common_prefix(prompts[0], prompt[:-1]) for prompt in prompts)
        known = [0] * len(prompts)
        for number, cached in self.cached_prefixes.items():
            known[number] = common_prefix(cached.tokens, prompts[number][:-1])
            self._prompts.write(number, known[number], cached.layers)
        slices, packed = _share_prefixes(prompts, known)
        window_tokens = [
            places[first : last + 1]
            for places, readouts in zip(packed, windows, strict=True)
            for first, last in readouts
        ]
        pool = WindowPool(window_tokens, pooling, self._network.shape)
        ends = np.array([places[-1] for places in packed])
        most_tokens = CHUNK_TOKENS if self._network.device.type == "cpu" else _GPU_CHUNK
        logits, start = [], 0
        for chunk in _chunks(slices, most_tokens):
            tokens = [token for s in chunk for token in prompts[s.prompt][s.start : s.stop]]
            positions = np.concatenate([np.arange(s.start, s.stop) for s in chunk])
            stop = start + len(tokens)
            output = self._forward(
                PrefillPlan(self._prompts, chunk, self.rules),
                tokens,
                positions,
                (pool.needed(start, stop) - start).tolist(),
                (ends[(ends >= start) & (ends < stop)] - start).tolist(),
            )
            pool.add(start, stop, output.hidden)
            if output.logits is not None:
                logits.append(output.logits[0])
            start = stop
        pooled = np.split(pool.pooled, np.cumsum([len(readouts) for readouts in windows])[:-1])
        return pooled, torch.cat(logits) if logits else None

    def decode(
        self, requests: Mapping[int, Request], prompt_of: Sequence[int]
    ) -> tuple[HiddenCopy, Logits | None]:
        slot_of = self._pack_prompts({prompt_of[rollout] for rollout in requests})
        firsts, further, now_cached = [], [], {}
        for rollout, request in requests.items():
            prompt, before = prompt_of[rollout], request.prompt_length
            if before is None:
                before = self._lengths[prompt]
            # What a rollout has cached is void once it follows another part of its prompt.
            cached = self._cached.get((rollout, before), ())
            first, *others = (  # For each new token, its fields of `DecodeBatch`.
                (rollout, at, slot_of[prompt], before, prompt, request.tokens[at])
                for at in range(request.resume_at(cached), len(request.tokens))
            )
            firsts.append(first)
            further += others
            # A request that only repeats cached tokens leaves the later ones valid.
            repeats = cached[: len(request.tokens)] == request.tokens
            now_cached[rollout, before] = cached if repeats else request.tokens
        row_of = {(n, at): row for row, (n, at, *_) in enumerate(firsts + further)}
        keep = [row_of[n, at] for n, request in requests.items() for at in request.keep]
        logits = [row_of[n, at] for n, request in requests.items() for at in request.logits]
        if self._pages is None:
            device = self._network.device
            self._pages = PagedCache(len(requests), self._capacity, self._dtype, device)
        self._pages.resize({rollout: len(request.tokens) for rollout, request in requests.items()})
        output = self._decode(DecodeBatch(*np.array(firsts + further).T.copy()), keep, logits)
        self._cached = now_cached
        return output.copy, None if output.logits is None else output.logits[0]

    def _decode(self, batch: DecodeBatch, keep: list[int], logits: list[int]) -> Output:
        assert self._pages is not None
        plan = DecodePlan(self._prompts, self._pages, batch, self._common)
        return self._forward(plan, batch.token.tolist(), batch.before + batch.at, keep, logits)

    def _pack_prompts(self, live: set[int]) -> dict[int, int]:
        """Swap the prompts that have live rollouts into the first slots, and return their slots."""
        order = self._prompt_in_slot
        idle = [slot for slot in range(len(live)) if order[slot] not in live]
        outside = [slot for slot in range(len(live), len(order)) if order[slot] in live]
        for first, second in zip(idle, outside, strict=True):
            self._prompts.swap(first, second)
            order[first], order[second] = order[second], order[first]
        return {prompt: slot for slot, prompt in enumerate(self._prompt_in_slot)}

    def _forward(
        self,
        plan: AttentionPlan,
        tokens: list[int],
        positions: np.ndarray,
        keep: list[int],
        logits: list[int],
    ) -> Output:
        inputs = {
            "input_ids": self._network.tensor(tokens)[None],
            "position_ids": self._network.tensor(positions)[None],
            "use_cache": False,
            attention.KEYWORD: plan,
        }
        with ExitStack() as stack:
            for mixer in self._mixers:
                stack.enter_context(mixer.following(plan, self._pages))
            return self._network.forward(inputs, keep, logits if self._logits else None)


def _share_prefixes(
    prompts: Sequence[Sequence[int]], known: Sequence[int]
) -> tuple[list[PromptSlice], list[np.ndarray]]:
    """Each prompt's tokens that no earlier one begins with, and where all its tokens are packed.

    The first ``known`` tokens of each are in the cache already, and are packed nowhere.
    """
    slices: list[PromptSlice] = []
    packed: list[np.ndarray] = []
    offset = 0
    for number, prompt in enumerate(prompts):
        # A prompt's last token is always its own, so that each has a slice to end in.
        shared = [common_prefix(earlier, prompt[:-1]) for earlier in prompts[:number]]
        start = max([known[number], *shared])
        source = shared.index(start) if start > known[number] else None
        places = np.arange(offset, offset + len(prompt) - start)
        offset += len(places)
        earlier = np.full(start, -1) if source is None else packed[source][:start]
        packed.append(np.concatenate([earlier, places]))
        slices.append(PromptSlice(number, start, len(prompt), source))
    return slices, packed


def _chunks(slices: Sequence[PromptSlice], most: int) -> Iterator[list[PromptSlice]]:
    """Cut the slices into passes of nearly equal size."""
    total = sum(rest.stop - rest.start for rest in slices)
    size = math.ceil(total / math.ceil(total / most))
    chunk, room = [], size
    for rest in slices:
        while rest.start < rest.stop:
            stop = min(rest.stop, rest.start + room)
            chunk.append(replace(rest, stop=stop))
            room -= stop - rest.start
            rest = replace(rest, start=stop, source=None)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk
