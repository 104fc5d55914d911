"""The verdict's two sides, `probe_best` and `text_best`, combined from their members."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from probekit.core.records import Json
from probekit.stats.estimate import Estimate
from probekit.stats.verdict import Evidence, Verdict, alpha_after
from probekit.study.analysis.labels import OWN
from probekit.study.analysis.members import OPENING, Members
from probekit.study.analysis.nested import standardised
from probekit.study.analysis.sample import POOLED, WITHIN, Metric
from probekit.study.analysis.scoring import BEST, COMBINED, TEXT_BEST, Results, Scored
from probekit.study.analysis.sensitivity import SHUFFLED
from probekit.study.analysis.stack import Labels, Nested
from probekit.study.analysis.study import POOLINGS, Point, Study


@dataclass(frozen=True)
class Sides:
    """One layout's members, and the labels that they were fitted under."""

    study: Study
    layout: str
    members: Members
    labels: Mapping[str, Labels]
    probes: Sequence[str]
    monitors: Sequence[str]
    _scores: dict[tuple[tuple[str, ...], str], np.ndarray] = field(default_factory=dict)

    @cached_property
    def positions(self) -> list[int]:
        return self.study.live_positions(self.layout)

    def scores(self, names: Sequence[str], labels: str = OWN) -> np.ndarray:
        """Each prefix's out-of-fold score, from all members of these names together."""
        if (tuple(names), labels) not in self._scores:
            nested = self._combine(names, labels, WITHIN)[0]
            self._scores[tuple(names), labels] = self.study.stack(self.layout).test_scores(nested)
        return self._scores[tuple(names), labels]

    def scores_at(self, names: Sequence[str], point: Point) -> np.ndarray:
        """The same for the rows of a readout's sample."""
        stack, index = self.study.stack(self.layout), self.positions.index(int(point.at))
        return stack.at(index, self.scores(names), self.study.sample(point).row)

    def auc(self, names: Sequence[str], position: int, labels: str = OWN) -> Estimate:
        stack, index = self.study.stack(self.layout), self.positions.index(position)
        return stack.auc(index, self.scores(names, labels), self.labels[labels])

    def verdict(self, labels: str = OWN) -> Verdict:
        """With no text monitor, the text's side is chance."""
        evidence = [
            Evidence(at, *(self.auc(side, at, labels) for side in (self.probes, self.monitors)))
            for at in self.positions
        ]
        study, own = self.study, self.labels[labels]
        start = study.live_sample(Point(self.layout, "reasoning", 0))
        pairs = replace(start, outcome=own.outcome[start.row]).chance(own.known[start.row]).pairs
        return Verdict(evidence, pairs, study.settings.margin, alpha_after(len(study.run.looks)))

    def results(self, point: Point) -> Results:
        """The sides and each of their parts, at a readout."""
        sides = {BEST: self.probes}
        if self.monitors:
            sides |= {TEXT_BEST: self.monitors, COMBINED: [*self.probes, *self.monitors]}
        results = {key: Scored(self.scores_at(names, point)) for key, names in sides.items()}
        for name in dict.fromkeys(name for name, _, _ in self.members if name != OPENING):
            listed = f"probe_{name}" if name in POOLINGS else name
            results[listed, WITHIN] = Scored(self.scores_at([name], point))
            if name in self._pooled:
                stack, sample = self.study.stack(self.layout), self.study.sample(point)
                index = self.positions.index(int(point.at))
                nested = stack.at(index, self._pooled[name], sample.row).astype(np.float64)
                results[name, POOLED] = Scored(standardised(nested, sample))
        return results

    def shuffled(self) -> dict[int, Estimate]:
        """The AUCs of `probe_best`, fitted and tested on outcomes shuffled within states."""
        return {at: self.auc(self.probes, at, SHUFFLED) for at in self.positions}

    def best_member(self, position: int) -> Estimate:
        """The AUC of the layer and pooling that is best on the test scores: a shortcut."""
        stack, index = self.study.stack(self.layout), self.positions.index(position)
        aucs = [stack.auc(index, scores, self.labels[OWN]) for scores in self._probe_members]
        return max(aucs, key=lambda auc: np.nan_to_num(auc.value))

    def choice_rows(self) -> Iterator[Json]:
        """Each fold's weight and penalty for each member."""
        for (side, _), names in ((BEST, self.probes), (TEXT_BEST, self.monitors)):
            weights = self._combine(names, OWN, WITHIN)[1]
            for column, key in enumerate(self._keys(names, WITHIN)):
                where = {"layout": self.layout, "axis": "reasoning", "monitor": side}
                member = {"variant": key[0], "layer": key[2] if side == BEST[0] else None}
                for fold, c in enumerate(self.members[key].c[0]):
                    chosen = {"fold": fold, "c": c, "weight": weights[fold, column]}
                    yield where | {"metric": WITHIN} | member | chosen

    @cached_property
    def _pooled(self) -> dict[str, Nested]:
        names = dict.fromkeys(name for name, metric, _ in self.members if metric == POOLED)
        return {name: self._combine([name], OWN, POOLED)[0] for name in names}

    @cached_property
    def _probe_members(self) -> list[np.ndarray]:
        stack, keys = self.study.stack(self.layout), self._keys(self.probes, WITHIN)
        return [stack.test_scores(self.members[key].scores[0]) for key in keys]

    def _keys(self, names: Collection[str], metric: Metric) -> list[tuple[str, str, int]]:
        return [key for key in self.members if key[0] in names and key[1] == metric]

    def _combine(
        self, names: Collection[str], labels: str, metric: Metric
    ) -> tuple[Nested, np.ndarray]:
        index = list(self.labels).index(labels)
        members = [self.members[key].scores[index] for key in self._keys(names, metric)]
        return self.study.stack(self.layout, metric).combine(members, self.labels[labels])
