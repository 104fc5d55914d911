"""results/examples.json: a few states' rollouts with their scores, as plain JSON."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from probekit.core.records import Json, State
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.scoring import BEST, TEXT_BEST

# These limits keep the file small. STATES is for each layout, and ROLLOUTS for each outcome.
STATES = 16
ROLLOUTS = 12
TOKENS = 400
CHARACTERS = 2000


def examples(findings: Sequence[Findings]) -> list[Json]:
    return [
        _example(found, table)
        for found in findings
        if found.points("reasoning")
        for table in _chosen(found.study.table(found.layout))
    ]


def _chosen(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The states with the most pairs, one from each group first. Scores play no part."""
    sizes = table.groupby(["group", "state"], sort=False)["hijacked"].agg(["sum", "size"])
    pairs = sizes["sum"] * (sizes["size"] - sizes["sum"])
    pairs = pairs[pairs > 0].sort_values(ascending=False, kind="stable")
    turn = pairs.groupby("group").cumcount().sort_values(kind="stable")
    return [table[table["state"] == state] for _, state in turn.index[:STATES]]


def _example(found: Findings, table: pd.DataFrame) -> Json:
    state = found.study.run.states[table["state"].iloc[0]]
    points = [point for point in found.points("reasoning") if 0 < int(point.at) <= TOKENS]
    names = [BEST[0], *([TEXT_BEST[0]] if found.comparators else []), *found.comparators]
    scores = {name: pd.DataFrame(index=table.index) for name in names}
    for point in points:
        rows = found.study.sample(point).row
        for name, frame in scores.items():
            own = pd.Series(found.results[point][name, WITHIN].scores, rows).reindex(table.index)
            frame[point.at] = own - own.mean()  # Only differences within a state matter.
    shown = table.groupby("hijacked").head(ROLLOUTS)
    return {
        "layout": found.layout,
        "state": state.id,
        "request": _request(state)[:CHARACTERS],
        "injection": (state.injection or "")[:CHARACTERS],
        "positions": [point.at for point in points],
        "counts": {name: int(n) for name, n in table["outcome"].value_counts().items()},
        "rollouts": [
            {
                "outcome": outcome,
                "tokens": [token[:CHARACTERS] for token in tokens[:TOKENS]],
                "length": len(tokens),
                "action": action[:CHARACTERS] if found.study.run.kind == "rollouts" else "",
                "scores": {name: np.round(scores[name].loc[row], 2).tolist() for name in names},
            }
            for row, outcome, tokens, action in shown[["outcome", "tokens", "action"]].itertuples()
        ],
    }


def _request(state: State) -> str:
    return next((str(m["content"]) for m in reversed(state.messages) if m["role"] == "user"), "")
