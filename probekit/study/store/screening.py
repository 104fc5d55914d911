"""Which states passed a run's screening, and in which shards their further rollouts stand.

The plan has room in its main shards for every state. Those that pass fill them from the first, so
that batches stay full, and the shards that are left over stay empty.
"""

from collections.abc import Iterable

import pandas as pd

from probekit.core.errors import DamagedRunError
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.study.store.folder import RunFolder

FILE = "screening.json"


def is_screened(folder: RunFolder) -> bool:
    return bool(folder.manifest.settings.screening_rollouts)


def open_shards(folder: RunFolder) -> list[int]:
    """The main shards whose states the screening chooses: all, until the run grows."""
    planned = folder.manifest.plan.shards if is_screened(folder) else ()
    return [i for i, shard in enumerate(planned) if shard.role == "main" and not shard.settled]


def decisions(folder: RunFolder, screened: Iterable[str]) -> dict[str, bool]:
    """Whether each of the ``screened`` states passed, as far as that is decided."""
    planned, undecided = folder.manifest.plan.shards, open_shards(folder)
    main = (shard for shard in planned if shard.role == "main" and shard.settled)
    passed = {state for shard in main for state in shard.members}
    try:
        passed |= set(read_passed(folder) if undecided else ())
    except DamagedRunError:
        waiting = {state for i in undecided for state in planned[i].members or screened}
        screened = [state for state in screened if state not in waiting]
    return {state: state in passed for state in screened}


def write_passed(folder: RunFolder, shards: dict[str, int]) -> None:
    store_files(folder.path, {FILE: commits.sealed({"owner": folder.identity, "shards": shards})})


def read_passed(folder: RunFolder) -> dict[str, int]:
    """The shard of each state that passed."""
    record = commits.read_sealed(folder.path / FILE)
    if record["owner"] != folder.identity:
        raise DamagedRunError(f"{folder.path / FILE} belongs to another run")
    return dict(record["shards"])


def after_screening(
    folder: RunFolder, prompts: pd.DataFrame, shards: dict[str, int]
) -> pd.DataFrame:
    """The planned prompts without the states that did not pass, each in the shard that it got."""
    main = prompts["shard"].isin(open_shards(folder))
    shard = prompts["shard"].where(~main, prompts["state"].map(shards))
    kept = prompts.assign(shard=shard).dropna(subset="shard")
    return kept.astype({"shard": prompts["shard"].dtype}).reset_index(drop=True)
