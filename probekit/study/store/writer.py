"""Commit the parts of a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probekit.core.records import Rollout, State
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.study.store import tables
from probekit.study.store.folder import PROMPTS, ROLLOUTS, STATES, RunFolder
from probekit.study.store.hidden import Axis, Block, write_hidden


@dataclass(frozen=True)
class ShardData:
    """What one shard holds. Blocks have a row for each rollout, or for each prompt."""

    rollouts: Sequence[Rollout]
    blocks: Mapping[Axis, Block]
    notes: commits.Notes


def write_inputs(
    run: RunFolder, states: Iterable[State], prompts: Sequence[Mapping[str, Any]]
) -> None:
    """Commit the states and the rows of the prompts, unless they are already there and sound."""
    if not commits.is_sound(*run.inputs):
        files = {
            STATES: "".join(f"{line}\n" for line in tables.state_lines(states)).encode(),
            PROMPTS: tables.table_bytes(prompts, tables.PROMPTS),
        }
        replace_part(*run.inputs, files)


def write_shard(run: RunFolder, index: int, data: ShardData) -> None:
    with commits.committing(*run.shard(index), data.notes) as scratch:
        rows = [tables.rollout_row(rollout) for rollout in data.rollouts]
        tables.write_table(scratch / ROLLOUTS, rows, tables.ROLLOUTS)
        if data.blocks:
            write_hidden(scratch, data.blocks, run.manifest)


def replace_part(
    part: Path, owner: str, files: dict[str, bytes], notes: commits.Notes | None = None
) -> None:
    """Replace the inputs or the labels, together with their commit record."""
    files = files | {commits.RECORD: commits.record_of(files, owner, notes)}
    store_files(part.parent, {f"{part.name}/{name}": data for name, data in files.items()})
