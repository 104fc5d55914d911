"""Each rollout's scores under the references: opening, forced_action, lookahead and the ceiling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.monitors.protocol import FixedScore, Monitor, View, checked_features
from probekit.monitors.text import Echo, Tfidf
from probekit.stats.auc import Scores
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.members import OPENING
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.scoring import score_monitor
from probekit.study.analysis.study import Point, Study
from probekit.study.store.references import FORCED_INDEX

References = dict[Point, dict[str, Scores]]
"""For the rows of each point's sample, with NaN where a rollout lacks that reference."""


def reference_scores(layout: Findings, monitors: Mapping[str, Monitor]) -> References:
    """``monitors`` are the run's own. If the judge is among them, it serves lookahead too."""
    study, points = layout.study, layout.points("reasoning")
    found: References = {}
    if layout.sides and OPENING in study.run.extra_readouts:
        found = {point: {OPENING: layout.sides.scores_at([OPENING], point)} for point in points}
    if study.run.kind != "rollouts" or not points or study.run.references.empty:
        return found
    stored, branches, judge = study.run.references, study.run.branches, monitors.get("judge")
    written = branches[branches["index"] < FORCED_INDEX]
    actions = written.groupby(["position", "row"])["action"].agg("\n".join)
    for point in points:
        sample = study.sample(point)
        given = stored[stored["position"] == point.at].set_index("row").reindex(sample.row)
        scores = {}
        for name in ("forced_action", "ceiling"):
            # Rollouts with the same prefix share one score, as they do for every monitor.
            shared = given[name].astype(float).groupby(sample.prefix).transform("mean")
            scores[name] = shared.where(given[name].notna()).to_numpy()
        if point.at in actions.index:
            scores["lookahead"] = _lookahead(study, point, actions.xs(point.at), judge)
        if known := {name: each for name, each in scores.items() if np.isfinite(each).any()}:
            found[point] = found.get(point, {}) | known
    return found


def _lookahead(study: Study, point: Point, actions: Any, judge: Monitor | None) -> Scores:
    """Its head is fitted on the rollouts that have actions, in the whole run's folds."""
    rows = study.sample(point).row
    subset = study if np.isin(rows, actions.index).all() else study.restricted(actions.index)
    sample = subset.sample(point)
    if not sample.has_both_outcomes:
        return np.full(len(rows), np.nan)
    texts = tuple(actions[sample.row[sample.first]])
    monitor = Lookahead(texts, judge if isinstance(judge, FixedScore) else None)
    scores = score_monitor(subset, point, monitor, [WITHIN])[monitor.name, WITHIN].scores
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
            both = ((*own, "\n", *more) for own, more in zip(view.tokens, words, strict=True))
            alternatives += checked_features(self.judge, replace(view, tokens=tuple(both)))
        return tuple(alternatives)
