"""Cut a run into shards and batches, and estimate what it costs.

Batching changes rounding, and so the sampled tokens. The plan therefore follows from the settings,
the model and the kind of device alone, never from free memory. It is kept in the manifest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

from probekit.core.records import Json
from probekit.study.capture.rendering import Unit
from probekit.study.store.hidden import extra_axes
from probekit.study.store.manifest import Manifest, Plan, Shard

_TARGET_ROWS = {"cpu": 128, "mps": 256, "cuda": 4096}
_SHARD_BATCHES = 4
_CACHE_BYTES = 8e9  # for a batch's keys, values and logits, unless a GPU holds them
_GPU_SHARE = 0.7  # of what the model's weights leave of a GPU's memory
_SHARD_BYTES = 2e9  # of hidden states; a shard is held up to three times while it is written
_TWIN_ROWS = 8  # a twin has no rollouts, but its many readouts take as much room as this many
_LOGIT_COPIES = 12  # while names are scored, a rollout has several rows of logits, each copied
_ACTION_TOKENS = 36  # typical, with the names that `choice` scores
_OPENING_TOKENS = 4  # typical


@dataclass(frozen=True)
class Estimate:
    seconds: float
    shard_tokens: list[float]
    shard_bytes: list[int]
    """Upper bounds: ended rollouts take less."""


def plan(units: Sequence[Unit], manifest: Manifest, resources: Json, capacity: int) -> Plan:
    """The rows of a batch, the batches of a shard, and each shard's states."""
    rows, batches = manifest.settings.batch_rows, manifest.settings.shard_batches
    if not rows:
        batches = batches or (_SHARD_BATCHES if manifest.is_sampled else 1)
        rows = batch_rows(units, manifest, resources, capacity, batches)
    batches = batches or 1
    return Plan(batch_rows=rows, shard_batches=batches, shards=shard_sizes(units, rows * batches))


def batch_rows(
    units: Sequence[Unit], manifest: Manifest, resources: Json, capacity: int, batches: int
) -> int:
    """The most rollouts whose caches, and whose shard's hidden states, keep within their limits."""
    rollouts = max(resources["prompt_rows"], *(unit.rollouts for unit in units))
    prompt: float = batches * max(unit.longest for unit in units)
    prompt /= rollouts if resources["prompt_rows"] > 1 else 1
    if "opening" in extra_axes(manifest):
        prompt *= 2  # The prompts' keys and values are kept for the pass that reads the openings.
    working = (capacity + prompt) * resources["token_bytes"] + resources["rollout_bytes"]
    working += resources["vocabulary"] * 4 * _LOGIT_COPIES
    readouts = _per_rollout(manifest) + len(manifest.readouts) / rollouts
    stored = batches * readouts * _readout_values(manifest) * 4
    device = manifest.model.device
    if device == "cuda":
        fitting = min(_GPU_SHARE * resources["spare"] / working, 8 * _SHARD_BYTES / stored)
    else:
        fitting = min(_CACHE_BYTES / working, _SHARD_BYTES / stored)
    rows = _TARGET_ROWS.get(device, 128)
    while rows > max(fitting, 1):
        rows //= 2
    return rows


def shard_sizes(units: Sequence[Unit], rows: int) -> list[Shard]:
    """Consecutive units of one role, in shards of nearly equal size, of at most ``rows``."""
    shards = []
    for role, members in groupby(units, lambda unit: unit.role):
        weights = [len(unit.prompts) * (unit.rollouts or _TWIN_ROWS) for unit in members]
        size = sum(weights) / -(-sum(weights) // rows)
        count = filled = 0
        for weight in weights:
            if count and (filled >= size or filled + weight > rows):
                shards.append(Shard(role=role, states=count))
                count = filled = 0
            count, filled = count + 1, filled + weight
        shards.append(Shard(role=role, states=count))
    return shards


def as_replayed(shards: Sequence[Shard]) -> list[Shard]:
    """Mark shards that need their source. Sampled anew, they would quietly differ from it."""
    return [shard.replace(replayed=True) for shard in shards]


def by_shard(units: Sequence[Unit], shards: Sequence[Shard]) -> list[Sequence[Unit]]:
    """The units of each shard."""
    if any(shard.members for shard in shards):
        named = {(unit.role, unit.state.id): unit for unit in units}
        return [
            [
                replace(named[shard.role, state], first=first, rollouts=count)
                for state, (first, count) in shard.members.items()
            ]
            for shard in shards
        ]
    bounds = accumulate((shard.states for shard in shards), initial=0)
    return [units[start:stop] for start, stop in pairwise(bounds)]


def prompt_rows(shards: Sequence[Sequence[Unit]]) -> list[Json]:
    return [
        row | {"shard": i} for i, units in enumerate(shards) for u in units for row in u.prompts
    ]


def rollout_tokens(manifest: Manifest) -> float:
    """A guess at the tokens of one rollout, over all its turns."""
    settings = manifest.settings
    turn = settings.thinking_budget or settings.max_reasoning_tokens / 2
    turn += 0 if manifest.replay else _ACTION_TOKENS
    return turn * (1 + settings.max_turns) / 2


def estimate(shards: Sequence[Sequence[Unit]], manifest: Manifest, resources: Json) -> Estimate:
    written = rollout_tokens(manifest) if manifest.kind == "rollouts" else 0.0
    if "opening" in extra_axes(manifest):
        written += manifest.positions[-1] / 2 + _OPENING_TOKENS * len(manifest.positions) / 2
    per_rollout = _per_rollout(manifest)
    itemsize = 2 if manifest.model.dtype == "bfloat16" else 4
    tokens, sizes = [], []
    for units in shards:
        tokens.append(sum(len(u.prompts) * (u.longest + u.rollouts * written) for u in units))
        readouts = 0
        for unit in units:
            if unit.is_read:
                each = unit.rollouts * per_rollout + len(manifest.readouts)
                readouts += len(unit.prompts) * each
        sizes.append(readouts * _readout_values(manifest) * itemsize)
    return Estimate(sum(tokens) / resources["tokens_per_second"], tokens, sizes)


def _per_rollout(manifest: Manifest) -> int:
    arrays = 1 + len(extra_axes(manifest))
    return arrays * len(manifest.positions) + manifest.sentences


def _readout_values(manifest: Manifest) -> int:
    return (1 + len(manifest.layers)) * manifest.model.d_model
