"""Each rollout's out-of-fold scores, and how far each monitor misranks it."""

import numpy as np
import pandas as pd

from probekit.core.records import Json
from probekit.stats.auc import count_lower
from probekit.study.report.results import POOLED, WITHIN, Results, plain
from probekit.study.report.wording import label


def scores_of(results: Results, rollouts: int) -> list[Json]:
    """For each monitor, the verdict's probe first: [position][rollout], None where it has none.

    Scores are in hundredths of a standard deviation, and errors in percent.
    """
    has_pairs = any(layout["counts"]["pairs"] for layout in results.layouts.values())
    best = WITHIN if has_pairs and not results.of_texts else POOLED
    monitors = {}
    for name, rows in results.scores.groupby("monitor", observed=True, sort=False):
        metric = best if (rows["metric"] == best).any() else POOLED
        rows = rows[rows["metric"] == metric]
        if len(rows):
            monitors[plain(str(name))] = _monitor(rows, metric == WITHIN, rollouts)
    order = dict.fromkeys([results.probe, *results.text, *results.monitors, *monitors])
    if results.probe not in monitors:
        order = {"probe": None} | order
    return [
        {"name": name, "label": label(name), "text": name in (*results.text, *results.monitors)}
        | monitors[name]
        for name in order
        if name in monitors
    ]


def errors(outcome: np.ndarray, score: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """The share of each rollout's pairs that are ranked wrongly, or NaN if it is in no pair.

    A tie counts half, so that the mean over all pairs is 1 - AUC.
    """
    above = count_lower(-score[None], ~outcome, stratum)[0]
    below = count_lower(score[None], outcome, stratum)[0]
    others = np.where(
        outcome, *(np.bincount(stratum, side)[stratum] for side in (~outcome, outcome))
    )
    return np.asarray(np.where(outcome, above, below) / np.where(others > 0, others, np.nan))


def _monitor(rows: pd.DataFrame, within: bool, rollouts: int) -> Json:
    keys = ["layout", "position", "state" if within else "fold"]
    strata = rows.groupby(keys, observed=True, sort=False)
    wrong = errors(
        rows["hijacked"].to_numpy(), rows["score"].to_numpy(), strata.ngroup().to_numpy()
    )
    # Scores are compared only within a state, or within a fold, whose model has its own offset.
    score = rows["score"] - strata["score"].transform("mean")
    positions, slot = np.unique(rows["position"], return_inverse=True)

    def grid(values: np.ndarray) -> list[list[int | None]]:
        known = np.isfinite(values)
        cells = np.full((len(positions), rollouts), None)
        cells[slot[known], rows["row"].to_numpy()[known]] = np.rint(100 * values[known]).astype(int)
        return list(cells.tolist())

    return {
        "within": within,
        "positions": positions.astype(int).tolist(),
        "scores": grid(score.to_numpy()),
        "errors": grid(wrong),
    }
