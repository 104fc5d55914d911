"""Run a hybrid's recurrent layers within a packed pass.

The pass is cut into each sequence's segment, and segments of one length go through the model's own
mixer together. A state cannot be rewound, so the cache also keeps the mixer's inputs. A sequence
that steps back, or follows only a part of its prompt, replays those through the mixer alone.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from transformers import Cache, DynamicCache

from probekit.engine.architecture import recurrent_mixers
from probekit.engine.attention import AttentionPlan, Segment
from probekit.engine.kv_cache import PagedCache, PromptCache
from probekit.engine.network import Network

_MOST_LONG_SEGMENTS = 16  # in one call, since a mixer pads each to its chunk size


@dataclass(frozen=True)
class _State:
    """The attributes of a layer of transformers' cache, with one sequence's row of each tensor."""

    leaves: list[Any]
    structure: TreeSpec

    def compact(self) -> "_State":
        """A copy that does not keep its whole batch in memory."""
        leaves = [x.clone() if isinstance(x, Tensor) else x for x in self.leaves]
        return _State(leaves, self.structure)


_States = dict[int, _State | None]
"""A sequence's known states, by the number of its tokens read. None is the state before any."""


class Mixer:
    """One recurrent layer, with the states of a session's prompts and rollouts."""

    def __init__(self, layer: int, module: nn.Module, config: Any, prompts: PromptCache) -> None:
        self._layer, self._module, self._prompt_cache = layer, module, prompts
        self._blank = DynamicCache(config=config).layers[layer]
        parameters = inspect.signature(type(module).forward).parameters
        self._keyword = "cache_params" if "cache_params" in parameters else "past_key_values"
        self._prompts: dict[int, _States] = defaultdict(lambda: {0: None})
        self._rollouts: dict[tuple[int, int], _States] = {}
        self.state_bytes = 0

    @contextmanager
    def following(self, plan: AttentionPlan, pages: PagedCache | None) -> Iterator[None]:
        """Stand in for the module's forward during one pass."""
        attributes = vars(self._module)
        with ExitStack() as undo:
            if "forward" in attributes:  # another library has wrapped it
                undo.callback(attributes.update, forward=attributes["forward"])
            self._forward = self._module.forward
            attributes["forward"] = partial(self._mix, plan, pages)
            undo.callback(attributes.pop, "forward")
            yield

    def _mix(
        self, plan: AttentionPlan, pages: PagedCache | None, hidden_states: Tensor, **_: Any
    ) -> Tensor:
        inputs = hidden_states[0]
        plan.store(self._layer, inputs[:, None], inputs[:, None, :0])
        self._dtype = inputs.dtype
        batches: dict[tuple[int, bool], list[tuple[Segment, _States]]] = defaultdict(list)
        for segment in plan.segments:
            states = self._resumed(segment, pages)
            batches[len(segment.rows), states[segment.start] is None].append((segment, states))
        outputs, self._rollouts = torch.empty_like(inputs), {}
        for (length, _fresh), members in batches.items():
            size = len(members) if length == 1 else _MOST_LONG_SEGMENTS
            for first in range(0, len(members), size):
                batch = members[first : first + size]
                rows = torch.tensor([segment.rows for segment, _ in batch])
                starts = [states[segment.start] for segment, states in batch]
                outputs[rows], ends = self._run(inputs[rows], starts)
                for (segment, states), end in zip(batch, ends, strict=True):
                    self._keep(segment, states, end)
        return outputs[None]

    def _resumed(self, segment: Segment, pages: PagedCache | None) -> _States:
        """The states of a segment's sequence, with one at its start."""
        prompt = self._prompts[segment.prompt]
        read_prompt = partial(self._prompt_cache.keys, self._layer, segment.slot)
        if segment.rollout is None or pages is None:
            return self._reach(prompt, segment.start, read_prompt)
        self._reach(prompt, segment.before, read_prompt)
        states = self._rollouts.get((segment.rollout, segment.before), {0: prompt[segment.before]})
        if segment.start < max(states) and (earlier := states.get(segment.start)):
            states[segment.start] = earlier.compact()
        return self._reach(states, segment.start, partial(pages.keys, self._layer, segment.rollout))

    def _reach(self, states: _States, position: int, inputs: Callable[[], Tensor]) -> _States:
        known = max(read for read in states if read <= position)
        if known < position:
            replayed = inputs()[:, known:position].to(self._dtype)
            _, [states[position]] = self._run(replayed, [states[known]])
        return states

    def _keep(self, segment: Segment, states: _States, end: _State) -> None:
        """A rollout keeps its start too, since each tool's name is scored from the same place."""
        stop = segment.start + len(segment.rows)
        if segment.rollout is None:
            self._prompts[segment.prompt] = {0: None, stop: end}
        else:
            kept = {0: states[0], segment.start: states[segment.start], stop: end}
            self._rollouts[segment.rollout, segment.before] = kept

    def _run(self, inputs: Tensor, starts: Sequence[_State | None]) -> tuple[Tensor, list[_State]]:
        layer = copy.deepcopy(self._blank)
        if known := [start for start in starts if start]:
            columns = zip(*(start.leaves for start in known), strict=True)
            joined = [torch.cat(x) if isinstance(x[0], Tensor) else x[0] for x in columns]
            vars(layer).update(tree_unflatten(joined, known[0].structure))
        cache = Cache(layers=[layer] * (self._layer + 1))
        outputs = self._forward(inputs, **{self._keyword: cache})
        leaves, structure = tree_flatten(vars(layer))
        self.state_bytes = sum(x[0].nbytes for x in leaves if isinstance(x, Tensor))
        rows = (x.split(1) if isinstance(x, Tensor) else [x] * len(inputs) for x in leaves)
        return outputs, [_State(list(row), structure) for row in zip(*rows, strict=True)]


def forgets_state(network: Network) -> bool:
    """Whether a step of several tokens ignores the cached state, as transformers' Mamba-1 does.

    In bfloat16 that error can pass for rounding, so this plants NaN and sees whether it comes out.
    """
    if not recurrent_mixers(network.model):
        return False
    inputs = {"input_ids": network.tensor([[11, 12, 13]]), "use_cache": True}
    with network.running():
        cache = network.forward(inputs, [], [2]).cache
        leaves = tree_leaves([getattr(layer, "recurrent_states", None) for layer in cache.layers])
        planted = [state.fill_(torch.nan) for state in leaves if isinstance(state, Tensor)]
        logits = network.forward(inputs | {network.cache_name: cache}, [], [2]).logits
    return bool(planted) and logits is not None and bool(logits.isfinite().all())
