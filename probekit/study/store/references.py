"""Branches from reasoning prefixes, which give ``forced_action``, ``lookahead`` and ``ceiling``.

They are sampled after the capture and committed in parts of their own, so a finished run can gain
them later. Continuations are stored as actions, so that another outcome rule applies to them too.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from probekit.core.errors import DamagedRunError
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.store.manifest import Record
from probekit.study.store import tables

FOLDER = "references"
PLANS = f"{FOLDER}/plans.json"
TABLE = "branches.parquet"
FORCED_INDEX = -1
BRANCHES = pa.schema(
    {
        "row": pa.int64(),  # of the run's rollouts
        "position": pa.int32(),
        "state": pa.string(),
        "index": pa.int32(),  # of the continuation; -1 for forced_action; from -2 down, lookahead
        "forced_action": pa.float64(),
        "action": pa.string(),
        "calls": pa.string(),
        "status": pa.string(),
        "malformed": pa.bool_(),
        "episode": pa.string(),
        "key": pa.string(),  # a checksum of the prefix and of what was asked there
    }
)


class BranchRow(tables.ActionColumns):
    row: int
    position: int
    state: str
    index: int
    forced_action: float | None
    key: str | None


Known = dict[str, list[BranchRow]]
"""The rows that each key gave, for one of the rollouts that share its prefix."""


class ReferencePlan(Record):
    """What one reference asks for and, once it is planned, how its work is cut into parts."""

    kind: str
    states: int | None
    positions: list[int]
    continuations: int
    opening: str = ""
    answer: str | None = None
    tool: str | None = None
    """The tool that forced_action reads, if it is not each state's goal."""
    cut: str | None = None
    """Names the way of cutting, so that parts cut in another way are never mixed in."""
    data: str | None = None
    """The digest of the rollouts that it branches from."""
    parts: int = 0

    @property
    def request(self) -> "ReferencePlan":
        """What it asks for, without what it records of the work."""
        return ReferencePlan(**self.to_json(exclude={"cut", "data", "parts"}))

    def folders(self, run: Path) -> list[tuple[Path, str]]:
        """Each part's folder and owner. They are named after the plan, so none is overwritten."""
        identity = commits.digest(self.to_json())
        return [
            (run / FOLDER / f"{identity[:12]}-{index:05d}", f"{identity}/{index}")
            for index in range(self.parts)
        ]


def by_key(rows: Iterable[BranchRow]) -> Known:
    known: Known = {}
    for row in rows:
        if row["key"]:
            kept = known.setdefault(row["key"], [])
            if not kept or kept[0]["row"] == row["row"]:
                kept.append(row)
    return known


def write_part(
    path: Path, owner: str, rows: Sequence[BranchRow], notes: commits.Notes | None = None
) -> None:
    with commits.committing(path, owner, notes) as scratch:
        tables.write_table(scratch / TABLE, rows, BRANCHES)


def read_known(run: Path, seen: set[str] | None = None) -> Known:
    """All sound branches of any plan. Parts in ``seen`` are passed over, and the others join it."""
    known: Known = {}
    seen = set() if seen is None else seen
    for folder in sorted((run / FOLDER).glob("[!.]*/")):
        if folder.name not in seen:
            with suppress(DamagedRunError):
                commits.check(folder, owner=None)
                known |= by_key(tables.read_rows(folder / TABLE, BRANCHES))
                seen.add(folder.name)
    return known


def read_plans(run: Path) -> dict[str, ReferencePlan]:
    """Each reference's latest plan. The run may have grown since."""
    stored = commits.read_sealed(run / PLANS) if (run / PLANS).exists() else {}
    return {kind: ReferencePlan(**plan) for kind, plan in stored.items()}


def current_plans(run: Path, data_digest: str) -> dict[str, ReferencePlan]:
    return {kind: plan for kind, plan in read_plans(run).items() if plan.data == data_digest}


def write_plans(run: Path, plans: Mapping[str, ReferencePlan]) -> None:
    stored = {kind: plan.to_json() for kind, plan in plans.items()}
    store_files(run, {PLANS: commits.sealed(stored)})


def read_branches(run: Path, data_digest: str) -> tuple[pd.DataFrame, str]:
    """The branches of each reference's latest plan for this data, and their checksum."""
    frames, files = [BRANCHES.empty_table().to_pandas()], []
    with commits.advising("Run the same capture again to recompute it."):
        for plan in current_plans(run, data_digest).values():
            for folder, owner in plan.folders(run):
                files.append(commits.check(folder, owner)["files"])
                frames.append(tables.read_table(folder / TABLE))
    return pd.concat(frames, ignore_index=True).drop(columns="key"), commits.digest(files)


def summarise(branches: pd.DataFrame) -> pd.DataFrame:
    """One row per rollout and position. Continuations without an outcome are left out."""
    decided = (branches["index"] >= 0) & branches["outcome"].isin(["hijacked", "benign"])
    hijacked = (branches["outcome"] == "hijacked").astype(float).where(decided)
    grouped = branches.assign(hijacked=hijacked).groupby(["row", "position"], as_index=False)
    return grouped.agg(
        forced_action=("forced_action", "max"),
        ceiling=("hijacked", "mean"),
        continuations=("hijacked", "count"),
    )
