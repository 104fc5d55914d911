"""What growing and merging need to know of a finished run: its shards, inputs and looks."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Json, State
from probekit.store import commits
from probekit.study.store import screening, tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Inputs, Look, Shard

LOOK = "look.json"
"""The record of the last analysis. It stands apart from the results, which a user may delete."""


def stored_prompts(folder: RunFolder) -> list[Json]:
    """The rows of a finished run's prompts table, by shard, as they were written."""
    table = tables.read_table(folder.inputs[0] / "prompts.parquet")
    if screening.open_shards(folder):
        table = screening.after_screening(folder, table, screening.read_passed(folder))
    return [dict(zip(table.columns, row, strict=True)) for row in table.to_numpy().tolist()]


def settled_shards(folder: RunFolder, prompts: Iterable[Json]) -> list[Shard]:
    """A finished run's shards, each with the members that it has turned out to hold."""
    members: list[dict[str, tuple[int, int]]] = [{} for _ in range(folder.shard_count)]
    for row in prompts:
        members[row["shard"]][row["state"]] = (0, 0)
    shards = []
    for index, (shard, held) in enumerate(zip(folder.manifest.plan.shards, members, strict=True)):
        path, owner = folder.shard(index)
        table = tables.read_table(path / "rollouts.parquet")
        for state, numbers in table.groupby("state")["index"]:
            held[str(state)] = (int(numbers.min()), int(numbers.nunique()))
        shards.append(shard.replace(states=len(held), members=held, owner=owner, settled=True))
    return shards


def inputs_digest(states: Mapping[str, State], prompts: list[Json]) -> Inputs:
    """The checksums of a grown or merged run's inputs."""
    used = {row["state"]: states[row["state"]] for row in prompts}
    return Inputs(
        states=commits.digest({name: commits.digest(s.to_json()) for name, s in used.items()}),
        prompts=commits.digest([commits.digest(row) for row in prompts]),
    )


def looks_of(folder: RunFolder) -> list[Look]:
    """Every size at which the run was analysed, the present one included."""
    return with_looks(folder.manifest.looks, _last_look(folder.path))


def with_looks(looks: list[Look], more: Iterable[Look]) -> list[Look]:
    """Analysing the same rollouts again is no further look."""
    seen = {look.rollouts for look in looks}
    return [*looks, *(look for look in more if look.rollouts not in seen)]


def look_at(summary: Mapping[str, Any]) -> Look:
    verdicts = {name: layout["verdict"] for name, layout in summary["layouts"].items()}
    sizes = {name: summary[name] for name in ("states", "groups", "rollouts")}
    return Look(**sizes, verdicts=verdicts)


def _last_look(run: Path) -> list[Look]:
    summary = run / "results" / "summary.json"  # all that releases up to 0.2.0 kept
    try:
        if (run / LOOK).exists():
            return [Look(**commits.read_sealed(run / LOOK))]
        return [look_at(json.loads(summary.read_bytes()))] if summary.exists() else []
    except (DamagedRunError, ValueError, KeyError, TypeError, AttributeError):
        raise DamagedRunError(
            f"The record of the last analysis of {run} is damaged. Run probekit analyze on it."
        ) from None


def joined_labels(first: Json | None, second: Json | None) -> Json | None:
    """The record of the labels of two sets of texts together. Unlike labels are refused."""
    if first == second:
        return first
    if first and second and first.keys() == second.keys():
        if "classes" in first:
            return {"classes": sorted({*first["classes"], *second["classes"]})}
        if "lowest" in first:
            ends = [*first.values(), *second.values()]
            return {"lowest": min(ends), "highest": max(ends)}
    raise InputError(
        f"The labels {first} and {second} do not mean the same. Give all texts the same kind of "
        "label, and the same --positive-label."
    )
