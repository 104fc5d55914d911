"""What growing and merging need to know of a finished run: its shards, inputs and looks.

A *look* is an analysis of the run at one size. After each, the verdict is tested more strictly.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Json, State
from probekit.store import commits, migrate
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Inputs, Look, Shard
from probekit.study.store.tables import PromptRow

LOOK = "look.json"
"""The record of the last analysis. It stands apart from the results, which a user may delete."""


def stored_prompts(folder: RunFolder) -> list[PromptRow]:
    """The rows of a finished run's prompts table, by shard, as they were written."""
    return cast(list[PromptRow], folder.read_prompts().to_dict("records"))


def settled_shards(folder: RunFolder, prompts: Iterable[PromptRow]) -> list[Shard]:
    """A finished run's shards, each with the members that it has turned out to hold."""
    members: list[dict[str, tuple[int, int]]] = [{} for _ in range(folder.shard_count)]
    for row in prompts:
        members[row["shard"]][row["state"]] = (0, 0)
    shards = []
    for index, (shard, held) in enumerate(zip(folder.manifest.plan.shards, members, strict=True)):
        for state, numbers in folder.read_rollouts(index).groupby("state")["index"]:
            held[str(state)] = (int(numbers.min()), int(numbers.nunique()))
        owner = folder.shard(index)[1]
        shards.append(shard.replace(states=len(held), members=held, owner=owner, settled=True))
    return shards


def rollout_counts(shards: Iterable[Shard]) -> Counter[tuple[str, str]]:
    """The rollouts of each role and state among the shards' members. Twins stand in it with 0."""
    counts: Counter[tuple[str, str]] = Counter()
    for shard in shards:
        for state, (_, count) in shard.members.items():
            counts[shard.role, state] += count
    return counts


def inputs_digest(states: Mapping[str, State], prompts: list[PromptRow]) -> Inputs:
    """The checksums of a grown or merged run's inputs."""
    used = {row["state"] for row in prompts}
    return Inputs(
        states=commits.digest({name: commits.digest(states[name].to_json()) for name in used}),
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
    try:
        if (run / LOOK).exists():
            return [Look(**commits.read_sealed(run / LOOK))]
        summary = migrate.summary_as_record(run)
        return [] if summary is None else [look_at(summary)]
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
