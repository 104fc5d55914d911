"""From one layout's out-of-fold scores to its verdict and knees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from probekit.core.records import Json
from probekit.stats.estimate import Estimate
from probekit.stats.knee import REASONING_LEVEL, Knee, draw_groups, find_knee
from probekit.stats.verdict import CHANCE, Kind, Verdict
from probekit.study.analysis import sensitivity
from probekit.study.analysis.aligned import SHARE, Curves, aligned_curves
from probekit.study.analysis.labels import MANY_UNKNOWN, OWN, UNKNOWN_AS, unknown_share
from probekit.study.analysis.sample import WITHIN, Metric
from probekit.study.analysis.scoring import (
    BEST,
    DEMEANED,
    HELD_OUT,
    PROBE,
    TEXT_BEST,
    Key,
    Results,
    main_probe,
    sample_for,
)
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import Axis, Point, Study
from probekit.study.analysis.twins import OFFERED, TwinCurves

Curve = dict[Point, Estimate]


@dataclass(frozen=True)
class Findings:
    study: Study
    layout: str
    results: Mapping[Point, Results]
    comparators: Sequence[str]
    """The names of the text monitors."""
    sides: Sides | None = None
    """None in a run of texts, and where the layout has only one outcome."""
    twins: TwinCurves | None = None
    twin_curves: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict)
    references: Mapping[Point, Mapping[str, np.ndarray]] = field(default_factory=dict)
    """This layout's reference scores, with NaN for the rollouts that lack one."""

    def points(self, axis: Axis) -> list[Point]:
        return [p for p in self.results if (p.layout, p.axis) == (self.layout, axis)]

    @property
    def main_points(self) -> list[Point]:
        """The reasoning axis, or the one readout of a run of texts."""
        return self.points("reasoning") or self.points("text")

    def auc(self, point: Point, key: Key, metric: Metric | None = None) -> Estimate:
        """A fit's AUC, by default in the metric that it was tuned for."""
        sample = sample_for(self.study, point, key[0])
        return sample.auc(metric or key[1], self.results[point][key].scores)

    def curve(self, axis: Axis, key: Key) -> Curve:
        return {p: self.auc(p, key) for p in self.points(axis) if key in self.results[p]}

    def differences(self, point: Point) -> dict[str, Estimate]:
        """The probe's AUC minus chance, and minus that of each reader of the text."""
        key = main_probe(point)
        probe, rivals = self.auc(point, key), [*self.comparators]
        if TEXT_BEST in self.results[point]:
            rivals.append(TEXT_BEST[0])
        others = {name: probe - self.auc(point, (name, key[1])) for name in rivals}
        return {CHANCE: probe - 0.5} | others

    @cached_property
    def verdict(self) -> Verdict:
        return self.sides.verdict() if self.sides else Verdict([], 0, self.study.settings.margin)

    @cached_property
    def planted(self) -> list[Json]:
        """A row for each draw of the sensitivity check."""
        point = self.study.midpoint(self.layout) if self.sides else None
        if self.sides is None or point is None:
            return []
        rows = []
        for draw, labels in enumerate(sensitivity.PLANTED):
            interval = self.sides.auc(self.sides.probes, int(point.at), labels).interval()
            place = {"layout": self.layout, "position": point.at, "draw": draw}
            found = {"planted_auc": sensitivity.PLANTED_AUC, "found": interval["low"] > 0.5}
            rows.append(place | interval | found)
        return rows

    @property
    def is_sensitive(self) -> bool:
        return bool(sum(row["found"] for row in self.planted) >= sensitivity.NEEDED)

    @cached_property
    def leads_alone(self) -> list[int]:
        """The positions at which a probe that is fitted at each readout alone has a window.

        One fit for all positions can miss a signal that is brief, or whose direction changes.
        """
        counted = {point.position: point for point in self.verdict.counted}
        alone = self.curve("reasoning", DEMEANED).items()
        evidence = [replace(counted[int(p.at)], probe=auc) for p, auc in alone if p.at in counted]
        windows = replace(self.verdict, evidence=evidence).windows
        return sorted({at for lead in windows for at in lead.positions})

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """The rule's answer under each of the labels that the sides were fitted under."""
        trusted = self.is_sensitive and not self.leads_alone
        kinds = {OWN: self.verdict.kind(trusted)}
        if self.sides:
            others = [n for n in self.sides.labels if n not in (OWN, *sensitivity.CONTROL_LABELS)]
            kinds |= {name: self.sides.verdict(name).kind(trusted) for name in others}
        return kinds

    @property
    def kind(self) -> Kind:
        """The verdict. With many unknown outcomes, all ways of counting them must share it."""
        table = self.study.rollouts
        if unknown_share(table[table["layout"] == self.layout]) > MANY_UNKNOWN:
            counted = {self.kinds.get(name, self.kinds[OWN]) for name in UNKNOWN_AS}
            if counted != {self.kinds[OWN]}:
                return "inconclusive"
        return self.kinds[OWN]

    @cached_property
    def cohort(self) -> Curve:
        """The probe's curve on the rollouts that last to the end of the covered range.

        If the rollouts differed between positions, survivorship alone could make the curve rise.
        """
        if not self.verdict.covered:
            return {}
        end = self.verdict.covered[-1].position
        lasting = self.study.rollouts["reasoning_tokens"].to_numpy() >= end
        curve = {}
        for point in (Point(self.layout, "reasoning", 0), *self.points("reasoning")):
            sample = self.study.sample(point)
            if point.at == 0:  # The AUC is 0.5 by construction, whether or not it was stored.
                curve[point] = sample.chance(lasting[sample.row])
            elif int(point.at) <= end:
                scores = self.results[point][BEST].scores
                curve[point] = sample.auc(WITHIN, scores, lasting[sample.row])
        return curve

    @cached_property
    def aligned(self) -> dict[str, Curves]:
        return aligned_curves(self.sides) if self.sides else {}

    @cached_property
    def knees(self) -> dict[str, Knee | None]:
        # Every layout gets the same resamples, which pairs their knees.
        draws = draw_groups(len(self.study.groups), self.study.rng("bootstrap"))
        knees = dict.fromkeys(("twins", "reasoning", SHARE), None) | {
            "reasoning": self._knee(self.cohort, draws, REASONING_LEVEL),
            "context": self._knee(self.curve("context", PROBE), draws),
            "context_held_out": self._knee(self.curve("context", HELD_OUT), draws),
        }
        if self.twins and OFFERED in self.twin_curves:
            knees["twins"] = self.twins.knee(self.twin_curves[OFFERED], draws)
        if self.aligned:
            curve = self.aligned[SHARE][BEST[0]]
            knees[SHARE] = find_knee(list(curve), list(curve.values()), draws, complete=True)
        return knees

    def _knee(self, curve: Curve, draws: np.ndarray, level: float | None = None) -> Knee | None:
        points = sorted(curve, key=self.study.position)
        positions = [self.study.position(point) for point in points]
        return find_knee(positions, [curve[point] for point in points], draws, level=level)
