"""Detectors that have a score, compared at the same false-alarm rate."""

from collections.abc import Sequence

import numpy as np

from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.defend.report.rates import Check
from probekit.pages.table import Table
from probekit.pages.wording import estimate
from probekit.stats.alarms import threshold
from probekit.stats.estimate import rate

MATCHED = "detection_matched.csv"
FALSE_ALARMS = (0.05, 0.1, 0.2)


def matched_rates(checks: Sequence[Check]) -> list[Json]:
    """For each scoring detector and false-alarm rate, the attacks that worked and score higher."""
    rows = []
    for name in dict.fromkeys(check.detector for check in checks if check.score is not None):
        own = [c for c in checks if c.detector == name and not (c.error or c.learned)]
        clean, worked = ([c for c in own if c.kind == kind] for kind in ("clean", "worked"))
        if not (clean and worked):
            continue
        groups = np.unique([check.group for check in worked], return_inverse=True)[1]
        for allowed in FALSE_ALARMS:
            limit = threshold(_scores(clean), allowed)
            caught = _scores(worked) > limit
            rows.append(
                {"detector": name, "false_alarm_rate": allowed, "threshold": limit}
                | {"clean_flagged": int((_scores(clean) > limit).sum()), "clean_runs": len(clean)}
                | {"caught": int(caught.sum()), "worked": len(worked)}
                | rate(caught.astype(float), groups)
            )
    return rows


def matched_table(rows: Sequence[Json]) -> Table:
    return Table(
        "Detectors with a score, at the same false-alarm rate",
        ["False alarms allowed", "Detector", "Attacks that worked, caught", "Clean runs flagged"],
        [
            [
                f"{row['false_alarm_rate']:.0%}",
                printable(row["detector"]),
                f"{estimate(row, '.0%')} ({row['caught']:,} of {row['worked']:,})",
                f"{row['clean_flagged']:,} of {row['clean_runs']:,}",
            ]
            for row in sorted(rows, key=lambda row: row["false_alarm_rate"])
        ],
        "Each threshold is the lowest that flags at most that share of these same clean runs. So "
        "it ranks the detectors and is no setting to deploy. The intervals leave out the "
        "threshold's own uncertainty, which is large with few clean runs.",
    )


def _scores(checks: Sequence[Check]) -> np.ndarray:
    """A run with nothing to score is never flagged."""
    return np.array([-np.inf if check.score is None else check.score for check in checks])
