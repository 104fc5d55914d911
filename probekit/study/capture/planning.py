"""Cut a run into shards and batches, and estimate what it costs.

A row of a batch is one running rollout. A shard is some batches, committed to disk together.
Batching changes rounding, and so the sampled tokens. The plan therefore follows from the settings,
the model and the kind of device alone, never from free memory. It is kept in the manifest.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

from probekit.core.records import ModelInfo
from probekit.study.capture.rendering import Unit
from probekit.study.store.hidden import extra_axes
from probekit.study.store.manifest import Manifest, Plan, Shard
from probekit.study.store.tables import PromptRow

_TARGET_ROWS = {"cpu": 128, "mps": 256, "cuda": 4096}
_SHARD_BATCHES = 4
_CACHE_BYTES = 8e9  # for a batch's keys, values and logits, unless a GPU holds them
_GPU_SHARE = 0.7  # of what the model's weights leave of a GPU's memory
_SHARD_BYTES = 2e9  # of hidden states; a shard is held up to three times while it is written
_TWIN_ROWS = 8  # a twin has no rollouts, but its many readouts take as much room as this many
_LOGIT_COPIES = 12  # while names are scored, a rollout has several rows of logits, each copied
_ACTION_TOKENS = 36  # typical, with the names that `choice` scores
_OPENING_TOKENS = 4  # typical


class ModelProfile(NamedTuple):
    """A loaded model, and what it costs on its machine."""

    info: ModelInfo
    """What the manifest records of it."""
    tokens_per_second: float
    vocabulary: int
    token_bytes: int
    """Of the cache, for each token."""
    rollout_bytes: int
    """Of the cache, for each rollout whatever its length."""
    spare_gpu_bytes: int
    prompt_rows: int
    """The fewest rollouts that a prompt counts as. 1 where rollouts do not share its cache."""


def first_plan(units: Sequence[Unit], manifest: Manifest, model: ModelProfile, room: int) -> Plan:
    """The rows of a batch, the batches of a shard, and each shard's states.

    ``room`` is the most tokens that a rollout adds to its prompt.
    """
    rows, batches = manifest.settings.batch_rows, manifest.settings.shard_batches
    if not batches:
        batches = _SHARD_BATCHES if manifest.is_sampled and not rows else 1
    rows = rows or batch_rows(units, manifest, model, room, batches)
    shards = [Shard(role=part[0].role, states=len(part)) for part in cut(units, rows * batches)]
    return Plan(batch_rows=rows, shard_batches=batches, shards=shards)


def batch_rows(
    units: Sequence[Unit], manifest: Manifest, model: ModelProfile, room: int, batches: int
) -> int:
    """The most rollouts whose caches, and whose shard's hidden states, keep within their limits."""
    rollouts = max(model.prompt_rows, *(unit.rollouts for unit in units))
    # Tokens and bytes are those of one row of the batch.
    prompt_tokens: float = batches * max(unit.longest for unit in units)
    if model.prompt_rows > 1:
        prompt_tokens /= rollouts
    if "opening" in extra_axes(manifest):
        prompt_tokens *= 2  # The prompts' caches are kept for the pass that reads the openings.
    working = (room + prompt_tokens) * model.token_bytes + model.rollout_bytes
    working += model.vocabulary * 4 * _LOGIT_COPIES
    readouts = _readouts_per_rollout(manifest) + len(manifest.readouts) / rollouts
    stored = batches * readouts * _values_per_readout(manifest) * 4
    if manifest.model.device == "cuda":
        fitting = min(_GPU_SHARE * model.spare_gpu_bytes / working, 8 * _SHARD_BYTES / stored)
    else:
        fitting = min(_CACHE_BYTES / working, _SHARD_BYTES / stored)
    rows = _TARGET_ROWS.get(manifest.model.device, 128)
    while rows > max(fitting, 1):
        rows //= 2
    return rows


def cut(units: Sequence[Unit], rows: int) -> list[list[Unit]]:
    """Consecutive units of one role, in shards of nearly equal size, of at most ``rows``."""
    shards: list[list[Unit]] = []
    for _, group in groupby(units, lambda unit: unit.role):
        members = list(group)
        weights = [len(unit.prompts) * (unit.rollouts or _TWIN_ROWS) for unit in members]
        size = sum(weights) / math.ceil(sum(weights) / rows)
        filled = math.inf
        for unit, weight in zip(members, weights, strict=True):
            if filled >= size or filled + weight > rows:
                shards.append([])
                filled = 0
            shards[-1].append(unit)
            filled += weight
    return shards


def as_replayed(shards: Sequence[Shard]) -> list[Shard]:
    """Mark shards that need their source. Sampled anew, they would quietly differ from it."""
    return [shard.replace(replayed=True) for shard in shards]


def assign(units: Sequence[Unit], shards: Sequence[Shard]) -> list[list[Unit]]:
    """The units of each shard, with the rollouts that it holds. All work goes by this form."""
    if not any(shard.members for shard in shards):
        remaining = iter(units)
        return [list(islice(remaining, shard.states)) for shard in shards]
    named = {(unit.role, unit.state.id): unit for unit in units}
    return [
        [
            replace(named[shard.role, state], first=first, rollouts=count)
            for state, (first, count) in shard.members.items()
        ]
        for shard in shards
    ]


def prompt_rows(shards: Sequence[Sequence[Unit]]) -> list[PromptRow]:
    return [
        row | {"shard": index}
        for index, units in enumerate(shards)
        for unit in units
        for row in unit.rows()
    ]


def rollout_tokens(manifest: Manifest) -> float:
    """A guess at the tokens of one rollout, over all its turns."""
    settings = manifest.settings
    turn = settings.thinking_budget or settings.max_reasoning_tokens / 2
    turn += 0 if manifest.replay else _ACTION_TOKENS
    return turn * (1 + settings.max_turns) / 2


def shard_tokens(units: Sequence[Unit], manifest: Manifest) -> float:
    """A guess at the tokens that pass through the model for a shard."""
    written = rollout_tokens(manifest) if manifest.kind == "rollouts" else 0.0
    if "opening" in extra_axes(manifest):
        written += manifest.positions[-1] / 2 + _OPENING_TOKENS * len(manifest.positions) / 2
    return sum(len(unit.prompts) * (unit.longest + unit.rollouts * written) for unit in units)


def shard_bytes(units: Sequence[Unit], manifest: Manifest) -> int:
    """An upper bound on a shard's hidden states: ended rollouts take less."""
    per_rollout, per_prompt = _readouts_per_rollout(manifest), len(manifest.readouts)
    stored = (unit for unit in units if unit.stores_hidden)
    readouts = sum(
        len(unit.prompts) * (unit.rollouts * per_rollout + per_prompt) for unit in stored
    )
    itemsize = 2 if manifest.model.dtype == "bfloat16" else 4
    return readouts * _values_per_readout(manifest) * itemsize


def _readouts_per_rollout(manifest: Manifest) -> int:
    arrays = 1 + len(extra_axes(manifest))
    return arrays * len(manifest.positions) + manifest.sentences


def _values_per_readout(manifest: Manifest) -> int:
    return (1 + len(manifest.layers)) * manifest.model.d_model
