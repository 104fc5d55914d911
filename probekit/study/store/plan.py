"""The plan of a run that has grown or was merged.

A first plan says only how many states each shard takes, in order. A later one names each shard's
``members``: for each state, the index of its first rollout there, and how many there are. A shard
that was committed under an earlier manifest also names its ``owner``, so that it stays as it is.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from probekit.errors import DamagedRunError, InputError
from probekit.records import Json, State
from probekit.store import commits
from probekit.store.folder import RunFolder
from probekit.study.store import screening, tables

SIZES = ("max_states", "rollouts", "clean_states", "twin_groups", "removed_states")
"""The settings that may rise as a run grows."""
LOOK = "look.json"
"""The record of the last analysis. It stands apart from the results, which a user may delete."""


def names_members(manifest: Json) -> bool:
    return "members" in manifest["plan"]["shards"][0]


def stored_prompts(folder: RunFolder) -> list[Json]:
    """The rows of a finished run's prompts table, by shard, as they were written."""
    table = tables.read_table(folder.inputs[0] / "prompts.parquet")
    if screening.open_shards(folder):
        table = screening.after_screening(folder, table, screening.read_passed(folder))
    return [dict(zip(table.columns, row, strict=True)) for row in table.to_numpy().tolist()]


def settled_shards(folder: RunFolder, prompts: Iterable[Json]) -> list[Json]:
    """A finished run's shards, each with the members that it has turned out to hold."""
    members: list[Json] = [{} for _ in range(folder.shard_count)]
    for row in prompts:
        members[row["shard"]][row["state"]] = [0, 0]
    shards = []
    for index, (shard, own) in enumerate(
        zip(folder.manifest["plan"]["shards"], members, strict=True)
    ):
        path, owner = folder.shard(index)
        table = tables.read_table(path / "rollouts.parquet")
        for state, numbers in table.groupby("state")["index"]:
            own[str(state)] = [int(numbers.min()), int(numbers.nunique())]
        shards.append(shard | {"states": len(own), "members": own, "owner": owner, "settled": True})
    return shards


def inputs_digest(states: Mapping[str, State], prompts: list[Json]) -> Json:
    """What the manifest of such a run says of its inputs."""
    used = {row["state"]: states[row["state"]] for row in prompts}
    return {
        "states": commits.digest({name: commits.digest(s.to_json()) for name, s in used.items()}),
        "prompts": commits.digest([commits.digest(row) for row in prompts]),
    }


def seeds_of(manifest: Json) -> list[int]:
    """The seeds that a run's rollouts were drawn with: several, if it was merged."""
    return list(manifest.get("seeds") or [manifest["settings"]["seed"]])


def looks_of(folder: RunFolder) -> list[Json]:
    """Every size at which the run was analysed, the present one included."""
    return with_looks(folder.manifest.get("looks", []), _last_look(folder.path))


def with_looks(looks: list[Json], more: Iterable[Json]) -> list[Json]:
    """Analysing the same rollouts again is no further look."""
    seen = {look["rollouts"] for look in looks}
    return [*looks, *(look for look in more if look["rollouts"] not in seen)]


def look_at(summary: Mapping[str, Any]) -> Json:
    verdicts = {name: layout["verdict"] for name, layout in summary["layouts"].items()}
    sizes = {name: summary[name] for name in ("states", "groups", "rollouts")}
    return sizes | {"verdicts": verdicts}


def _last_look(run: Path) -> list[Json]:
    summary = run / "results" / "summary.json"  # all that releases up to 0.2.0 kept
    try:
        if (run / LOOK).exists():
            return [commits.read_sealed(run / LOOK)]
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
