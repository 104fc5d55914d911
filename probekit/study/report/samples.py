"""All of a run's rollouts in one table, whichever sample they belong to."""

import pandas as pd

from probekit.study.store.exported import ExportedRun
from probekit.study.store.reader import StoredRun
from probekit.turns.endings import CAUSES

REMOVED = "injection removed"


def every_rollout(run: StoredRun | ExportedRun) -> pd.DataFrame:
    """The rollouts with their `sample` and, for an unknown outcome, its `cause` and `turn`.

    The main sample comes first, so that its rows are those of scores.parquet. The cause is empty
    where the outcome is known, and in arrays and in exports from before release 0.3.0.
    """
    samples = {"main": run.rollouts, "screening": run.screening, REMOVED: run.removed}
    tables = [rows.assign(sample=name) for name, rows in samples.items() if rows is not None]
    table = pd.concat([rows for rows in tables if len(rows)], ignore_index=True)
    why = table.reindex(columns=["unknown_cause", "unknown_turn"])
    causes = [CAUSES.get(cause, "") for cause in why["unknown_cause"]]
    return table.assign(cause=causes, turn=why["unknown_turn"].astype("Int64"))
