"""The same tokens get the same data: across a state's rollouts, and across its layouts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probekit.core.records import Rollout, State
from probekit.study.capture.rendering import is_shareable
from probekit.study.store.hidden import Axis, Block, first_alike


def distinct(rows: Sequence[Any], states: Mapping[str, State], max_turns: int) -> list[Any]:
    """A shard's prompts, without those that an earlier layout gave the same state."""
    keys = [_key(row) if is_shareable(states[row.state], max_turns) else row.Index for row in rows]
    return [rows[first] for first in np.unique(first_alike(keys))]


def copied(
    rows: Sequence[Any],
    computed: Sequence[Any],
    rollouts: Sequence[Rollout],
    blocks: Mapping[Axis, Block],
) -> tuple[list[Rollout], dict[Axis, Block]]:
    """The data of all ``rows``, from that of the distinct ones."""
    own = {row.Index: slot for slot, row in enumerate(computed)}
    alike = {_key(row): slot for slot, row in enumerate(computed)}
    prompts = [own.get(row.Index, alike[_key(row)]) for row in rows]
    slots = defaultdict(list)
    for slot, rollout in enumerate(rollouts):
        slots[rollout.state, rollout.layout].append(slot)
    pairs = [
        (slot, row.layout)
        for row, prompt in zip(rows, prompts, strict=True)
        for slot in slots[row.state, computed[prompt].layout]
    ]
    taken = [slot for slot, _ in pairs]
    return (
        [replace(rollouts[slot], layout=layout) for slot, layout in pairs],
        {axis: block[prompts if axis == "context" else taken] for axis, block in blocks.items()},
    )


def _key(row: Any) -> tuple[object, ...]:
    return row.state, tuple(row.token_ids), str(row.windows)


def unify(
    rollouts: Sequence[Rollout],
    positions: Sequence[int],
    reasoning: Sequence[Block],
    sentences: Block,
) -> None:
    """Give rollouts of one prompt that have written the same tokens one activation."""
    counts = (
        (reasoning, [[t for t in positions if t <= len(r.tokens)] for r in rollouts]),
        ([sentences], [list(rollout.sentence_ends) for rollout in rollouts]),
    )
    for blocks, written in counts:
        for slot in range(blocks[0].shape[1]):
            keys = [
                (r.state, r.layout, r.token_ids[: own[slot]]) if slot < len(own) else row
                for row, (r, own) in enumerate(zip(rollouts, written, strict=True))
            ]
            source = first_alike(keys)
            copies = np.flatnonzero(source != np.arange(len(source)))
            for block in blocks:
                block[copies, slot] = block[source[copies], slot]
