"""The verdict's two sides, `probe_best` and `text_best`, combined from their members."""

from collections.abc import Mapping, Sequence

import numpy as np

from probekit.stats.auc import Scores, pair_counts
from probekit.stats.estimate import Estimate
from probekit.stats.verdict import Evidence, Verdict, alpha_after
from probekit.study.analysis.labels import OWN, Labels, eligible
from probekit.study.analysis.members import OPENING, POOLINGS, MemberKey, Members
from probekit.study.analysis.nested import standardised
from probekit.study.analysis.sample import POOLED, WITHIN, Metric
from probekit.study.analysis.scoring import BEST, COMBINED, TEXT_BEST, CellResults, Key, Scored
from probekit.study.analysis.stack import Combination, PrefixScores
from probekit.study.analysis.study import Point, Study


class Sides:
    """One layout's members, and the labels that they were fitted under.

    ``probes`` and ``monitors`` name the members of the two sides. Any list of such names can be
    combined and scored, under any of the labels.
    """

    def __init__(
        self,
        study: Study,
        layout: str,
        members: Members,
        labels: Mapping[str, Labels],
        probes: Sequence[str],
        monitors: Sequence[str],
    ) -> None:
        self.study, self.layout, self.members, self.labels = study, layout, members, labels
        self.probes, self.monitors = probes, monitors
        self.stack = study.stack(layout)
        self.positions = [int(point.at) for point in study.live_points(layout)]
        self._scores: dict[tuple[tuple[str, ...], str], PrefixScores] = {}

    def keys(self, names: Sequence[str], metric: Metric = WITHIN) -> list[MemberKey]:
        return [key for key in self.members if key.name in names and key.metric == metric]

    def combine(
        self, names: Sequence[str], labels: str = OWN, metric: Metric = WITHIN
    ) -> Combination:
        """The weighted sum of all members of these names, in the order of `keys`."""
        index = list(self.labels).index(labels)
        members = [self.members[key].scores[index] for key in self.keys(names, metric)]
        return self.study.stack(self.layout, metric).combine(members, self.labels[labels])

    def scores(self, names: Sequence[str], labels: str = OWN) -> PrefixScores:
        """Each prefix's out-of-fold score from that sum."""
        key = (tuple(names), labels)
        if key not in self._scores:
            self._scores[key] = self.stack.test_scores(self.combine(names, labels).scores)
        return self._scores[key]

    def scores_at(self, names: Sequence[str], point: Point) -> Scores:
        """The same for the rows of a readout's sample."""
        return self._at(point, self.scores(names))

    def _at(self, point: Point, scores: np.ndarray) -> np.ndarray:
        readout = self.positions.index(int(point.at))
        return self.stack.at(readout, scores, self.study.sample(point).row)

    def auc(self, names: Sequence[str], position: int, labels: str = OWN) -> Estimate:
        readout = self.positions.index(position)
        return self.stack.auc(readout, self.scores(names, labels), self.labels[labels])

    def verdict(self, labels: str = OWN) -> Verdict:
        """Set the sides against each other at every position. No text monitor means chance."""
        evidence = [
            Evidence(at, self.auc(self.probes, at, labels), self.auc(self.monitors, at, labels))
            for at in self.positions
        ]
        study, given = self.study, self.labels[labels]
        table = eligible(study.rollouts[given.known], self.layout)
        pairs = pair_counts(given.outcome[table.index], table["state_code"].to_numpy()).sum()
        return Verdict(evidence, pairs, study.settings.margin, alpha_after(len(study.run.looks)))

    def results(self, points: Sequence[Point]) -> dict[Point, CellResults]:
        """The scores of the sides and of each of their parts, at these readouts."""
        results: dict[Point, CellResults] = {point: {} for point in points}

        def add(key: Key, names: Sequence[str]) -> None:
            for point in points:
                results[point][key] = Scored(self.scores_at(names, point))

        add(BEST, self.probes)
        if self.monitors:
            add(TEXT_BEST, self.monitors)
            add(COMBINED, [*self.probes, *self.monitors])
        for name in dict.fromkeys(key.name for key in self.members if key.name != OPENING):
            add(Key(f"probe_{name}" if name in POOLINGS else name, WITHIN), [name])
            if self.keys([name], POOLED):
                nested = self.combine([name], metric=POOLED).scores.astype(np.float64)
                for point in points:
                    scores = standardised(self._at(point, nested), self.study.sample(point))
                    results[point][Key(name, POOLED)] = Scored(scores)
        return results

    def best_members(self) -> dict[int, Estimate]:
        """At each position, the AUC of the layer and pooling that tests best: a shortcut."""
        stack, labels, best = self.stack, self.labels[OWN], {}
        members = [stack.test_scores(self.members[key].scores[0]) for key in self.keys(self.probes)]
        for readout, position in enumerate(self.positions):
            aucs = [stack.auc(readout, scores, labels) for scores in members]
            best[position] = max(aucs, key=lambda auc: np.nan_to_num(auc.value))
        return best
