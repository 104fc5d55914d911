"""The plain path: the model's own attention and cache, and batches of equal length only."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from probekit.engine.network import Hidden, HiddenCopy, Network
from probekit.engine.programs import Request
from probekit.engine.session import Logits, Window, WindowPool

_Start = tuple[int, int]
"""A prompt's number, and how many of its tokens a rollout follows."""


@dataclass(frozen=True, eq=False)
class _Cohort:
    """Sequences of one length in one cache: a prompt, or rollouts that continue it."""

    cache: Any
    suffixes: list[Sequence[int]]


class PlainSession:
    """See `Session`. Without ``cached``, every step reads each whole sequence again."""

    attention = None

    def __init__(self, network: Network, *, cached: bool) -> None:
        self._network, self._use_cache = network, cached
        self._roots: dict[_Start, _Cohort] = {}
        self._places: dict[int, tuple[_Start, _Cohort, int]] = {}

    def prefill(
        self, prompts: Sequence[Sequence[int]], windows: Sequence[Sequence[Window]], pooling: str
    ) -> tuple[list[Hidden], Logits | None]:
        self._prompts = prompts
        pooled, logits = [], []
        for number, (prompt, readouts) in enumerate(zip(prompts, windows, strict=True)):
            window_tokens = [np.arange(first, last + 1) for first, last in readouts]
            pool = WindowPool(window_tokens, pooling, self._network.shape)
            inputs = {"input_ids": self._network.tensor([prompt]), "use_cache": self._use_cache}
            keep = pool.needed(0, len(prompt)).tolist()
            result = self._network.forward(inputs, keep, [len(prompt) - 1])
            pool.add(0, len(prompt), result.hidden)
            pooled.append(pool.pooled)
            logits += list(result.logits if result.logits is not None else ())
            self._roots[number, len(prompt)] = _Cohort(result.cache, [()])
        return pooled, torch.cat(logits)

    def decode(
        self, requests: Mapping[int, Request], prompt_of: Sequence[int]
    ) -> tuple[HiddenCopy, Logits | None]:
        starts: dict[int, _Start] = {}
        batches: dict[tuple[_Cohort, int], dict[int, int]] = defaultdict(dict)
        for rollout, request in requests.items():
            prompt = prompt_of[rollout]
            start = starts[rollout] = prompt, len(self._prompts[prompt][: request.prompt_length])
            old_start, cohort, row = self._places.get(rollout, (start, self._root(start), 0))
            steps_back = request.resume_at(cohort.suffixes[row]) < len(cohort.suffixes[row])
            if old_start != start or steps_back:  # A recurrent state cannot be rewound.
                cohort, row = self._root(start), 0
            batches[cohort, len(request.tokens)][rollout] = row
        self._places = {}
        # A cohort's last batch may extend its cache in place. Earlier ones need a copy.
        last_length = dict(batches.keys())
        answers: dict[int, tuple[Hidden, Logits]] = {}
        for (cohort, length), rows in batches.items():
            in_place = last_length[cohort] == length and cohort not in self._roots.values()
            batch, start = [requests[rollout] for rollout in rows], starts[next(iter(rows))]
            grown, outputs = self._extend(cohort, list(rows.values()), batch, start, in_place)
            answers |= zip(rows, outputs, strict=True)
            if self._use_cache:
                self._places |= {
                    rollout: (starts[rollout], grown, i) for i, rollout in enumerate(rows)
                }
        return (
            HiddenCopy(
                torch.from_numpy(np.concatenate([answers[rollout][0] for rollout in requests]))
            ),
            torch.cat([answers[rollout][1] for rollout in requests]),
        )

    def _root(self, start: _Start) -> _Cohort:
        """The cache of a prompt's first tokens. A shorter start is read again, never rewound."""
        if start not in self._roots:
            tokens, cache = self._prompts[start[0]][: start[1]], None
            if tokens and self._use_cache:
                inputs = {"input_ids": self._network.tensor([tokens]), "use_cache": True}
                cache = self._network.forward(inputs, [], [len(tokens) - 1]).cache
            self._roots[start] = _Cohort(cache, [()])
        return self._roots[start]

    def _extend(
        self,
        cohort: _Cohort,
        rows: list[int],
        batch: list[Request],
        start: _Start,
        in_place: bool,
    ) -> tuple[_Cohort, list[tuple[Hidden, Logits]]]:
        """Continue some ``rows`` of a cohort, each by its request, in one pass."""
        inputs: dict[str, Any] = {"use_cache": self._use_cache}
        # A request's token i stands in column shift + i of the input.
        if self._use_cache:
            known = len(cohort.suffixes[0])
            shift, tokens = -known, [request.tokens[known:] for request in batch]
            cache = cohort.cache if in_place else copy.deepcopy(cohort.cache)
            if cache is not None and rows != list(range(len(cohort.suffixes))):
                cache.reorder_cache(self._network.tensor(rows))
            inputs[self._network.cache_name] = cache
        else:
            prompt = self._prompts[start[0]][: start[1]]
            shift, tokens = len(prompt), [[*prompt, *request.tokens] for request in batch]
        width = len(tokens[0])
        keep = [i * width + shift + at for i, request in enumerate(batch) for at in request.keep]
        columns = sorted({at for request in batch for at in request.logits} or {width - 1 - shift})
        inputs["input_ids"] = self._network.tensor(tokens)
        result = self._network.forward(inputs, keep, [shift + at for at in columns])
        hidden = np.split(result.hidden, np.cumsum([len(request.keep) for request in batch])[:-1])
        logits = result.logits if result.logits is not None else torch.empty(0)
        outputs = [
            (hidden[i], logits[i, [columns.index(at) for at in request.logits]])
            for i, request in enumerate(batch)
        ]
        return _Cohort(result.cache, [request.tokens for request in batch]), outputs
