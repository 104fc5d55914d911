"""From one layout's out-of-fold scores to its verdict and knees."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from probekit.stats.auc import Codes
from probekit.stats.estimate import Estimate
from probekit.stats.knee import REASONING_LEVEL, Knee, draw_groups, find_knee
from probekit.stats.sensitivity import DRAWS_NEEDED
from probekit.stats.verdict import CHANCE, Verdict, VerdictKind
from probekit.study.analysis import label_sets, scoring
from probekit.study.analysis.aligned import SHARE, Curves, aligned_curves
from probekit.study.analysis.labels import OWN, UNKNOWN_AS, has_many_unknown
from probekit.study.analysis.references import References
from probekit.study.analysis.sample import WITHIN, Metric
from probekit.study.analysis.scoring import BEST, PROBE, TEXT_BEST, CellResults, Key, Scored
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import CurveAxis, Point, Study
from probekit.study.analysis.twins import OFFERED, TwinCurves

Curve = dict[Point, Estimate]


@dataclass(frozen=True)
class Findings:
    """One layout's scores, and what follows from them."""

    study: Study
    layout: str
    results: Mapping[Point, CellResults]
    text_monitors: Sequence[str]
    """The names of the text monitors."""
    sides: Sides | None = None
    """None unless the layout has both outcomes along its reasoning."""
    twins: TwinCurves | None = None
    twin_curves: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict)
    references: References = field(default_factory=dict)

    def points(self, *axes: CurveAxis) -> list[Point]:
        return [point for axis in axes for point in self.results if point.axis == axis]

    @property
    def main_points(self) -> list[Point]:
        return self.points(self.study.main_axis)

    @property
    def rivals(self) -> list[str]:
        """The readers of the text along the reasoning: their side, and each monitor."""
        return [TEXT_BEST.name, *self.text_monitors] if self.text_monitors else []

    @property
    def fits(self) -> Iterator[tuple[Point, Key, Scored]]:
        """Every probe's and monitor's scores, without the controls'."""
        for point in self.points("context", self.study.main_axis, "sentence"):
            for key, scored in self.results[point].items():
                if key.name not in scoring.CONTROLS:
                    yield point, key, scored

    def auc(self, point: Point, key: Key, metric: Metric | None = None) -> Estimate:
        """A fit's AUC, by default in the metric that it was tuned for."""
        sample = scoring.sample_for(self.study, point, key.name)
        return sample.auc(metric or key.metric, self.results[point][key].scores)

    def auc_in(self, states: Codes, point: Point, key: Key) -> Estimate:
        """The same in these states alone."""
        sample, scores = self.study.sample(point), self.results[point][key].scores
        return sample.auc(key.metric, scores, np.isin(sample.state, states))

    def curve(self, axis: CurveAxis, key: Key) -> Curve:
        return {p: self.auc(p, key) for p in self.points(axis) if key in self.results[p]}

    def differences(self, point: Point) -> dict[str, Estimate]:
        """The probe's AUC minus chance, and minus that of each reader of the text."""
        key = scoring.main_probe(point)
        probe, rivals = self.auc(point, key), [*self.text_monitors]
        if TEXT_BEST in self.results[point]:
            rivals.append(TEXT_BEST.name)
        others = {name: probe - self.auc(point, Key(name, key.metric)) for name in rivals}
        return {CHANCE: probe - 0.5} | others

    @cached_property
    def verdict(self) -> Verdict:
        """The rule, applied under the run's own labels. `kind` is the answer that is given."""
        return self.sides.verdict() if self.sides else Verdict([], 0, self.study.settings.margin)

    @property
    def kind(self) -> VerdictKind:
        """The verdict. With many unknown outcomes, all ways of counting them must share it."""
        kind = self.kinds[OWN]
        shared = all(self.kinds.get(name, kind) == kind for name in UNKNOWN_AS)
        if not shared and has_many_unknown(self.study.rollouts, self.layout):
            return "inconclusive"
        return kind

    @cached_property
    def kinds(self) -> dict[str, VerdictKind]:
        """The rule's answer under the run's own labels, and under each other that was fitted."""
        trusted = self.is_sensitive and not self.single_readout_windows
        kinds = {OWN: self.verdict.kind(trusted)}
        if self.sides:
            for name in self.sides.labels:
                if name not in (OWN, *label_sets.CONTROL_LABELS):
                    kinds[name] = self.sides.verdict(name).kind(trusted)
        return kinds

    @cached_property
    def midpoint(self) -> Point | None:
        return self.study.midpoint(self.layout) if self.sides else None

    @cached_property
    def planted(self) -> list[Estimate]:
        """The AUC of `probe_best` at the `midpoint`, in each draw of the sensitivity check."""
        sides, point = self.sides, self.midpoint
        if sides is None or point is None:
            return []
        return [sides.auc(sides.probes, int(point.at), labels) for labels in label_sets.PLANTED]

    @property
    def planted_found(self) -> list[bool]:
        return [auc.interval()["low"] > 0.5 for auc in self.planted]

    @property
    def is_sensitive(self) -> bool:
        return sum(self.planted_found) >= DRAWS_NEEDED

    @cached_property
    def shuffled(self) -> dict[int, Estimate]:
        """The AUCs of `probe_best`, fitted and tested on outcomes shuffled within states."""
        sides = self.sides
        if sides is None:
            return {}
        return {at: sides.auc(sides.probes, at, label_sets.SHUFFLED) for at in sides.positions}

    @cached_property
    def single_readout_windows(self) -> list[int]:
        """The positions at which a probe that is fitted at each readout alone has a window.

        One fit for all positions can miss a signal that is brief, or whose direction changes.
        """
        counted = {point.position: point for point in self.verdict.counted}
        alone = self.curve("reasoning", scoring.DEMEANED).items()
        evidence = [replace(counted[int(p.at)], probe=auc) for p, auc in alone if p.at in counted]
        return replace(self.verdict, evidence=evidence).window_positions

    @cached_property
    def cohort(self) -> Curve:
        """The probe's curve on the rollouts that last to the end of the covered range.

        If the rollouts differed between positions, survivorship alone could make the curve rise.
        """
        if not self.verdict.covered:
            return {}
        end = self.verdict.covered[-1].position
        lasting = self.study.rollouts["reasoning_tokens"].to_numpy() >= end
        # At position 0 the AUC is 0.5 by construction, whether or not it was stored.
        start = self.study.initial_sample(self.layout)
        curve = {Point(self.layout, "reasoning", 0): start.chance(lasting[start.row])}
        for point in self.points("reasoning"):
            if 0 < int(point.at) <= end:
                sample, scores = self.study.sample(point), self.results[point][BEST].scores
                curve[point] = sample.auc(WITHIN, scores, lasting[sample.row])
        return curve

    @cached_property
    def shortcuts(self) -> list[tuple[Point, Key, dict[str, float]]]:
        """The honest AUC's statistics at each readout, and what common practices would claim."""
        best_members, claims = self.sides.best_members() if self.sides else {}, []
        for point in self.main_points:
            honest = scoring.main_probe(point)
            fits = {"honest": honest, "pooled": PROBE, "ungrouped": scoring.UNGROUPED}
            if honest == PROBE:
                del fits["pooled"]
            for name, key in fits.items():
                claims.append((point, Key(name, key.metric), self.auc(point, key).statistics()))
            if self.sides:
                best = best_members[int(point.at)].statistics()
            else:
                layers = self.results[point][honest].layer_statistics()
                best = max(layers, key=lambda auc: np.nan_to_num(auc["value"]))
            claims.append((point, Key("best_layer", honest.metric), best))
        return claims

    @cached_property
    def aligned(self) -> dict[str, Curves]:
        return aligned_curves(self.sides) if self.sides else {}

    @cached_property
    def knees(self) -> dict[str, Knee | None]:
        # Every layout gets the same resamples, which pairs their knees.
        draws = draw_groups(len(self.study.groups), self.study.rng("bootstrap"))

        def knee(curve: Curve, level: float | None = None) -> Knee | None:
            points = sorted(curve, key=self.study.position)
            positions = [self.study.position(point) for point in points]
            return find_knee(positions, [curve[point] for point in points], draws, level=level)

        by_share = self.aligned[SHARE][BEST.name] if self.aligned else {}
        return {
            "twins": self.twins.knee(self.twin_curves[OFFERED], draws) if self.twins else None,
            "reasoning": knee(self.cohort, REASONING_LEVEL),
            SHARE: find_knee(list(by_share), list(by_share.values()), draws, complete=True),
            "context": knee(self.curve("context", PROBE)),
            "context_held_out": knee(self.curve("context", scoring.HELD_OUT)),
        }
