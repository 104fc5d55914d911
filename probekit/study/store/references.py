"""Branches from reasoning prefixes, which give ``forced_action``, ``lookahead`` and ``ceiling``.

They are sampled after the capture and committed in parts of their own, so a finished run can gain
them later. Continuations are stored as actions, so that another outcome rule applies to them too.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.errors import DamagedRunError
from probekit.core.records import Json
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.study.store import tables

FOLDER = "references"
PLANS = "plans.json"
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
Known = dict[str, list[Json]]
"""The rows that each key gave, for one of the rollouts that share its prefix."""


def wanted_in(plan: Json) -> Json:
    """What a plan asks for, without what it records of the work."""
    return {key: value for key, value in plan.items() if key not in ("data", "parts", "cut")}


def by_key(rows: Iterable[Json]) -> Known:
    known: Known = {}
    for row in rows:
        own = known.setdefault(row["key"], []) if row.get("key") else None
        if own is not None and (not own or own[0]["row"] == row["row"]):
            own.append(row)
    return known


def read_known(run: Path, seen: set[str] | None = None) -> Known:
    """All sound branches of any plan. Parts in ``seen`` are passed over, and the others join it."""
    known: Known = {}
    seen = set() if seen is None else seen
    for folder in sorted((run / FOLDER).glob("[!.]*/")):
        with suppress(DamagedRunError):
            if folder.name not in seen:
                commits.check(folder, commits.read_sealed(folder / commits.RECORD)["owner"])
                known |= by_key(pq.read_table(folder / TABLE).to_pylist())
                seen.add(folder.name)
    return known


def read_plans(run: Path, data_digest: str) -> Json:
    """Each reference's latest plan, if it is for this data."""
    marker = run / FOLDER / PLANS
    plans = commits.read_sealed(marker) if marker.exists() else {}
    return {kind: plan for kind, plan in plans.items() if plan["data"] == data_digest}


def write_plans(run: Path, plans: Json) -> None:
    store_files(run, {f"{FOLDER}/{PLANS}": commits.sealed(plans)})


def part(run: Path, plan: dict[str, object], index: int) -> tuple[Path, str]:
    """A part's folder and owner. Each plan has its own folder, so no plan overwrites another."""
    identity = commits.digest(plan)
    return run / FOLDER / f"{identity[:12]}-{index:05d}", f"{identity}/{index}"


def read_branches(run: Path, data_digest: str) -> tuple[pd.DataFrame, str]:
    """The branches of each reference's latest plan for this data, and their checksum."""
    frames, records = [BRANCHES.empty_table().to_pandas()], []
    try:
        for plan in read_plans(run, data_digest).values():
            for index in range(plan["parts"]):
                folder, owner = part(run, plan, index)
                records.append(commits.check(folder, owner)["files"])
                frames.append(tables.read_table(folder / TABLE))
    except DamagedRunError as error:
        raise DamagedRunError(f"{error}. Run the same capture again to recompute it.") from None
    return pd.concat(frames, ignore_index=True).drop(columns="key"), commits.digest(records)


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
