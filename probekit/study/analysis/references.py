"""Each rollout's scores under the references: opening, forced_action, lookahead and the ceiling."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.monitors.protocol import FixedScore, Monitor, View, checked_features
from probekit.monitors.text import Echo, Tfidf
from probekit.stats.auc import Scores
from probekit.study.analysis.members import OPENING
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.scoring import Key, score_monitor
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import Point, Study
from probekit.study.store.references import FORCED_INDEX

References = dict[Point, dict[str, Scores]]
"""For the rows of each point's sample, with NaN where a rollout lacks that reference."""


def reference_scores(sides: Sides, judge: Monitor | None) -> References:
    """A layout's references. If the run has a judge among its monitors, it serves lookahead too."""
    study, run = sides.study, sides.study.run
    points = study.points(sides.layout, "reasoning")
    references: References = {}
    if OPENING in run.extra_readouts:
        references = {point: {OPENING: sides.scores_at([OPENING], point)} for point in points}
    if run.kind != "rollouts" or run.references.empty:
        return references
    written = run.branches[run.branches["index"] < FORCED_INDEX]
    actions = written.groupby(["position", "row"])["action"].agg("\n".join)
    for point in points:
        sample, stored = study.sample(point), run.references
        stored = stored[stored["position"] == point.at].set_index("row").reindex(sample.row)
        by_name = {}
        for name in ("forced_action", "ceiling"):
            # Rollouts with the same prefix share one score, as they do for every monitor.
            shared = stored[name].astype(float).groupby(sample.prefix).transform("mean")
            by_name[name] = shared.where(stored[name].notna()).to_numpy()
        if point.at in actions.index:
            by_name["lookahead"] = _lookahead(study, point, actions.xs(point.at), judge)
        for name, scores in by_name.items():
            if np.isfinite(scores).any():
                references.setdefault(point, {})[name] = scores
    return references


def _lookahead(study: Study, point: Point, actions: Any, judge: Monitor | None) -> Scores:
    """Its head is fitted on the rollouts that have actions, in the whole run's folds."""
    rows = study.sample(point).row
    subset = study if np.isin(rows, actions.index).all() else study.of_rows(actions.index)
    sample = subset.sample(point)
    if not sample.varies:
        return np.full(len(rows), np.nan)
    texts = tuple(actions[sample.row[sample.first]])
    monitor = Lookahead(texts, judge if isinstance(judge, FixedScore) else None)
    scores = score_monitor(subset, point, monitor, [WITHIN])[Key(monitor.name, WITHIN)].scores
    return pd.Series(scores, sample.row).reindex(rows).to_numpy()


@dataclass(frozen=True)
class Lookahead:
    """Reads the actions that the model wrote when it was stopped. A view never holds the goal.

    The inner folds choose what judges them: how far they repeat the untrusted text, their words,
    or the judge, which reads the reasoning too.
    """

    actions: tuple[str, ...]
    """For each row of the view."""
    judge: FixedScore | None = None
    name: str = "lookahead"

    def features(self, view: View) -> tuple[Any, ...]:
        words = [tuple(re.findall(r"\s*(?:\w+|\S)", action)) for action in self.actions]
        acted = replace(view, tokens=tuple(words))
        alternatives = [Echo().features(acted), *Tfidf().features(acted)]
        if self.judge:
            both = ((*said, "\n", *done) for said, done in zip(view.tokens, words, strict=True))
            alternatives += checked_features(self.judge, replace(view, tokens=tuple(both)))
        return tuple(alternatives)
