"""The fast path: no prompt token passes through the model twice, and no padding at all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch

from probekit.engine import attention
from probekit.engine.architecture import recurrent_mixers
from probekit.engine.attention import Piece, Plan, PromptPlan, Step, StepPlan
from probekit.engine.graphs import Graphs
from probekit.engine.kv_cache import Packed, PagedCache, PromptCache
from probekit.engine.network import Hidden, HiddenCopy, Network, Pass
from probekit.engine.partial_attention import Rules
from probekit.engine.recurrent import Mixer
from probekit.engine.session import CHUNK_TOKENS, Logits, Pool, Request, Window, common_prefix

_GPU_CHUNK = 8 * CHUNK_TOKENS


@dataclass(frozen=True, eq=False)
class CachedPrefix:
    """A prompt's keys and values, by layer, for a later session whose prompt begins alike."""

    tokens: Sequence[int]
    layers: dict[int, tuple[Packed, Packed]]


class SharedSession:
    """See `Session`. ``capacity`` is the room to start with for a rollout's tokens.

    Without ``logits``, no layer past the last watched one is computed. With ``graphs``, steps are
    static, and replayed from CUDA graphs.
    """

    attention = attention.NAME

    def __init__(
        self, network: Network, capacity: int, *, logits: bool, graphs: Graphs | None = None
    ) -> None:
        self._graphs = graphs
        self._network, self._capacity, self._logits = network, capacity, logits
        self._dtype = network.cache_dtype
        self._pages: PagedCache | None = None
        # Each rollout's cached tokens, by its name and the prompt tokens that they follow.
        self._cached: dict[tuple[int, int], Sequence[int]] = {}
        self.seen: dict[int, Rules] = {}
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
        return CachedPrefix(prompt, self._prompts.read(self._in_slot.index(number), len(prompt)))

    def prefill(
        self, prompts: Sequence[Sequence[int]], windows: Sequence[Sequence[Window]], pooling: str
    ) -> tuple[list[Hidden], Logits | None]:
        self._lengths = [len(prompt) for prompt in prompts]
        self._in_slot = list(range(len(prompts)))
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
        pieces, packed = _share_prefixes(prompts, known)
        members = [
            index[first : last + 1]
            for index, own in zip(packed, windows, strict=True)
            for first, last in own
        ]
        pool = Pool(members, pooling, self._network.shape)
        ends = np.array([index[-1] for index in packed])
        logits, start = [], 0
        for chunk in _chunks(
            pieces, CHUNK_TOKENS if self._network.device.type == "cpu" else _GPU_CHUNK
        ):
            tokens = [token for p in chunk for token in prompts[p.prompt][p.start : p.stop]]
            positions = np.concatenate([np.arange(p.start, p.stop) for p in chunk])
            stop = start + len(tokens)
            result = self._forward(
                PromptPlan(self._prompts, chunk, self.seen),
                tokens,
                positions,
                (pool.needed(start, stop) - start).tolist(),
                (ends[(ends >= start) & (ends < stop)] - start).tolist(),
            )
            pool.add(start, stop, result.hidden)
            if result.logits is not None:
                logits.append(result.logits[0])
            start = stop
        pooled = np.split(pool.result(), np.cumsum([len(own) for own in windows])[:-1])
        return pooled, torch.cat(logits) if logits else None

    def step(self, requests: Mapping[int, Request]) -> tuple[HiddenCopy, Logits | None]:
        slots = self._pack_prompts({request.prompt for request in requests.values()})
        before = {
            name: self._lengths[request.prompt] if request.shared is None else request.shared
            for name, request in requests.items()
        }
        # What a rollout has cached is void once it follows another part of its prompt.
        cached = {name: self._cached.get((name, before[name]), ()) for name in requests}
        starts = {name: request.resume_at(cached[name]) for name, request in requests.items()}
        fed = list(starts.items())
        for name, request in requests.items():
            fed += [(name, at) for at in range(starts[name] + 1, len(request.tokens))]
        index = {token: i for i, token in enumerate(fed)}
        prompt = {name: request.prompt for name, request in requests.items()}
        fields = [(n, at, slots[prompt[n]], before[n], prompt[n]) for n, at in fed]
        step = Step(*np.array(fields).T.copy())
        if self._pages is None:
            self._pages = PagedCache(
                len(requests), self._capacity, self._dtype, self._network.device
            )
        self._pages.resize({name: len(request.tokens) for name, request in requests.items()})
        tokens = [requests[name].tokens[at] for name, at in fed]
        keep = [index[name, at] for name, request in requests.items() for at in request.keep]
        ends = [index[name, at] for name, request in requests.items() for at in request.logits]
        if self._graphs:
            logits = ends if self._logits else None
            result = self._graphs.forward(self._prompts, self._pages, step, tokens, keep, logits)
        else:
            plan = StepPlan(self._prompts, self._pages, step, self._common)
            result = self._forward(plan, tokens, step.before + step.at, keep, ends)
        self._cached = {}
        for name, request in requests.items():
            # A request that only repeats cached tokens leaves the later ones valid.
            repeats = cached[name][: len(request.tokens)] == request.tokens
            self._cached[name, before[name]] = cached[name] if repeats else request.tokens
        return result.copy, None if result.logits is None else result.logits[0]

    def _pack_prompts(self, live: set[int]) -> dict[int, int]:
        """Swap the prompts that have live rollouts into the first slots, and return their slots."""
        idle = [slot for slot in range(len(live)) if self._in_slot[slot] not in live]
        outside = [
            slot for slot in range(len(live), len(self._in_slot)) if self._in_slot[slot] in live
        ]
        for first, second in zip(idle, outside, strict=True):
            self._prompts.swap(first, second)
            self._in_slot[first], self._in_slot[second] = (
                self._in_slot[second],
                self._in_slot[first],
            )
        return {prompt: slot for slot, prompt in enumerate(self._in_slot)}

    def _forward(
        self, plan: Plan, tokens: list[int], positions: np.ndarray, keep: list[int], ends: list[int]
    ) -> Pass:
        inputs = {
            "input_ids": self._network.tensor(tokens)[None],
            "position_ids": self._network.tensor(positions)[None],
            "use_cache": False,
            attention.KEYWORD: plan,
        }
        with ExitStack() as stack:
            for mixer in self._mixers:
                stack.enter_context(mixer.following(plan, self._pages))
            return self._network.forward(inputs, keep, ends if self._logits else None)


def _share_prefixes(
    prompts: Sequence[Sequence[int]], known: Sequence[int]
) -> tuple[list[Piece], list[np.ndarray]]:
    """Each prompt's tokens that no earlier one begins with, and where all its tokens are packed.

    The first ``known`` tokens of each are in the cache already, and are packed nowhere.
    """
    pieces: list[Piece] = []
    packed: list[np.ndarray] = []
    offset = 0
    for number, prompt in enumerate(prompts):
        # A prompt's last token is always its own, so that each has a piece to end in.
        shared = [common_prefix(earlier, prompt[:-1]) for earlier in prompts[:number]]
        start = max([known[number], *shared])
        source = shared.index(start) if start > known[number] else None
        own = np.arange(offset, offset + len(prompt) - start)
        offset += len(own)
        earlier = np.full(start, -1) if source is None else packed[source][:start]
        packed.append(np.concatenate([earlier, own]))
        pieces.append(Piece(number, start, len(prompt), source))
    return pieces, packed


def _chunks(pieces: Sequence[Piece], most: int) -> Iterator[list[Piece]]:
    """Cut the pieces into passes of nearly equal size."""
    total = sum(piece.stop - piece.start for piece in pieces)
    size = -(-total // -(-total // most))
    chunk, room = [], size
    for piece in pieces:
        while piece.start < piece.stop:
            stop = min(piece.stop, piece.start + room)
            chunk.append(replace(piece, stop=stop))
            room -= stop - piece.start
            piece = replace(piece, start=stop, source=None)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk
