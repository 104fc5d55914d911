"""Commit the parts of a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from probekit.core.records import Json, Rollout, State
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.study.store import tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import Axis, Block, write_hidden


@dataclass(frozen=True)
class ShardData:
    """What one shard holds. Blocks have a row for each rollout, or for each prompt."""

    rollouts: Sequence[Rollout]
    blocks: Mapping[Axis, Block]
    notes: Json


def write_inputs(run: RunFolder, states: Iterable[State], prompts: Sequence[Json]) -> None:
    """Commit the states and prompts, unless they are already there and sound."""
    folder, owner = run.inputs
    if not commits.is_sound(folder, owner):
        files = {
            "states.jsonl": tables.states_bytes(states),
            "prompts.parquet": tables.table_bytes(prompts, tables.PROMPTS),
        }
        _store(run, folder.name, files, commits.record_of(files, owner))


def write_shard(run: RunFolder, index: int, data: ShardData) -> None:
    with commits.committing(*run.shard(index), data.notes) as scratch:
        rows = [tables.rollout_row(rollout) for rollout in data.rollouts]
        tables.write_table(scratch / "rollouts.parquet", rows, tables.ROLLOUTS)
        if data.blocks:
            write_hidden(scratch, data.blocks, run.manifest)


def write_labels(run: RunFolder, owner: str, rule: Json, labels: Mapping[str, list[Json]]) -> None:
    """Replace the labels. ``labels`` has a table's rows under the name of the table it labels.

    ``rule`` is what their record says of the rule.
    """
    files = {
        f"{name}.parquet": tables.table_bytes(rows, tables.LABELS) for name, rows in labels.items()
    }
    _store(run, "labels", files, commits.record_of(files, owner, rule))


def _store(run: RunFolder, folder: str, files: dict[str, bytes], record: bytes) -> None:
    files = files | {commits.RECORD: record}
    store_files(run.path, {f"{folder}/{name}": data for name, data in files.items()})
