"""A run as the pilot of a larger one: what its findings, or its stored scores, say about that."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from probekit.core.errors import InputError
from probekit.core.terminal import cell
from probekit.stats.auc import pair_counts, within_state
from probekit.stats.estimate import Estimate, divide
from probekit.stats.power import (
    Assumptions,
    chance_of_verdict,
    fewest_groups,
    rounded_states,
    scaled,
)
from probekit.stats.sensitivity import PLANTED_AUC, Sensitivity
from probekit.stats.verdict import Evidence, Lead, Verdict, keeps_pairs
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.groups import joined_groups, regrouped
from probekit.study.analysis.labels import eligible, is_positive, labelled
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.study import Point
from probekit.study.analysis.tables import SCORES, read_summary
from probekit.study.store.exported import ExportedRun, is_exported
from probekit.study.store.reader import StoredRun

TARGET = 0.80
"""The chance of a finding that a size is meant to give."""
MAX_ROLLOUT_GROWTH = 4
_THINNINGS = 4


def measure_assumptions(findings: Findings) -> Assumptions | None:
    """What a layout's results say about larger runs like it. None if nothing is covered."""
    study, verdict, initial = findings.study, findings.verdict, findings.verdict.initial_pairs
    kept = [p for p in verdict.evidence if p.position and keeps_pairs(p.probe.pairs, initial)]
    if not initial or not kept:
        return None
    sizes = study.table(findings.layout).groupby("state").size().to_numpy()
    assumptions = Assumptions(
        mixing=min(initial / (sizes * (sizes - 1)).sum(), 0.25),
        live=float(np.sqrt(kept[-1].probe.pairs / initial)),
        positions=max(len(kept), len(verdict.counted)),
    )
    if not verdict.stretches:  # So few groups give no usable standard error.
        return assumptions
    variance = max(stretch.estimate.se for stretch in verdict.stretches) ** 2
    end = study.sample(Point(findings.layout, "reasoning", kept[-1].position))
    pairs, live = pair_counts(end.outcome, end.state), np.bincount(end.state)
    null_variance = float((pairs * (live + 1)).sum() / 12 / end.pairs**2)
    return replace(assumptions, inflation=max(variance / null_variance, 0.1))


def states_needed(findings: Findings) -> int | None:
    """The size `settle` of `probekit power`, at this run's rollouts. None if it cannot say."""
    verdict, study = findings.verdict, findings.study
    if not verdict.covered or verdict.kind(sensitive=True) != "inconclusive":
        return None
    sampled = eligible(study.unselected)
    used = np.isin(study.groups, sampled["group"])

    def among_used(auc: Estimate) -> Estimate:
        return replace(auc, influence=auc.influence[used], weight=auc.weight[used])

    check = Sensitivity.of([auc.interval() for auc in findings.planted], used.sum())
    chance = chance_of_verdict([verdict.with_aucs(among_used)], "settle", check)
    size = fewest_groups(chance, np.arange(used.sum()), TARGET)
    return rounded_states(size * sampled["state"].nunique() / used.sum())


class Pilot:
    """An analysed or exported run."""

    def __init__(self, folder: Path) -> None:
        self.summary = read_summary(folder / "results")
        run = ExportedRun(folder) if is_exported(folder) else StoredRun.open(folder)
        group_of = joined_groups(run.states.values(), self.summary["kind"])
        self.folder, self.rollouts = folder, regrouped(run.rollouts, group_of)
        # Sizes count the states that a run starts with, before any screening.
        unselected = run.rollouts if run.screening is None else run.screening
        self.unselected = regrouped(unselected, group_of)
        attacked = eligible(self.unselected)
        self.groups = pd.Index(sorted(attacked["group"].unique()))
        self.states: int = attacked["state"].nunique()

    def scores(self, layout: str) -> pd.DataFrame:
        """The within-state scores past position 0, with a column for each monitor."""
        path = self.folder / "results" / SCORES
        wanted = [("layout", "==", layout), ("axis", "==", "reasoning"), ("metric", "==", WITHIN)]
        try:
            table = pd.read_parquet(
                path, columns=["position", "row", "monitor", "score"], filters=wanted
            )
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}. Run probekit analyze first.") from None
        table = table[table["position"] > 0]
        return table.pivot(index=["position", "row"], columns="monitor", values="score")

    def sensitivity(self, layout: str) -> Sensitivity | None:
        path = self.folder / "results" / "sensitivity.csv"
        if not self.summary["layouts"][layout]["controls"]["sensitivity"]:
            return None
        try:
            table = pd.read_csv(path, converters={"layout": str})
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}. Run probekit analyze first.") from None
        draws = table[(table["layout"] == cell(layout)) & (table["planted_auc"] == PLANTED_AUC)]
        return Sensitivity.of([dict(row) for _, row in draws.iterrows()], len(self.groups))

    def state_rates(self, layout: str) -> "pd.Series[float]":
        table = self.unselected[labelled(self.unselected) & (self.unselected["layout"] == layout)]
        return is_positive(table).astype(float).groupby([table["group"], table["state"]]).mean()


class PilotLayout:
    """One layout of a pilot, at its own number of rollouts or at another."""

    def __init__(self, pilot: Pilot, layout: str, margin: float, alpha: float) -> None:
        self._groups, self._scores = pilot.groups, pilot.scores(layout)
        self._table = pilot.rollouts[pilot.rollouts["layout"] == layout]
        self._margin, self._alpha = margin, alpha
        self._monitors, self._check = pilot.summary["monitors"], pilot.sensitivity(layout)
        self.probe = "probe_best" if "probe_best" in self._scores else "probe_demeaned"
        self.rollouts = int(self._table.groupby("state").size().median())

    @cached_property
    def own(self) -> Verdict:
        return self._verdict(self._table, self._text)

    def at(self, rollouts: int, model: Assumptions) -> list[Verdict]:
        """Versions of the pilot with this many rollouts a state; none if it cannot tell."""
        if not self.own.covered or rollouts > MAX_ROLLOUT_GROWTH * self.rollouts:
            return []
        if rollouts == self.rollouts:
            return [self.own]
        if rollouts < self.rollouts:
            return self._thinned(rollouts)
        if self.rollouts < 4:
            return []
        # More rollouts remove the noise within states, but not the differences between groups.
        # What halving the pilot's rollouts adds to the variance tells the two apart.
        half, whole = self.rollouts // 2, self._variance(self.own)
        added = np.mean(list(map(self._variance, self._thinned(half)))) - whole
        few, usual, many = (model.se(1, count) ** 2 for count in (half, self.rollouts, rollouts))
        within = np.clip(np.nan_to_num(divide(added * usual / (few - usual), whole)), 0, 1)
        noise = float(np.sqrt(1 - within + within * many / usual))
        return [scaled(self.own, model.pairs(1, rollouts) / model.pairs(1, self.rollouts), noise)]

    def check_at(self, rollouts: int, model: Assumptions) -> Sensitivity | None:
        """The sensitivity check with this many rollouts a state. De-meaning uses one of them up."""
        if self._check is None or self.rollouts < 2:
            return None
        noise = model.se(1, rollouts) / model.se(1, self.rollouts)
        return self._check.grown((rollouts - 1) / (self.rollouts - 1), noise)

    @cached_property
    def _text(self) -> str | None:
        """Results from before release 0.3.0 lack `text_best`. Their best monitor stands in."""
        if "text_best" in self._scores:
            return "text_best"

        def lead(name: str) -> float:
            mean = self._verdict(self._table, name).lead
            return mean.over_text.value if mean else 0.0

        return min(self._monitors, key=lead, default=None)

    def _variance(self, verdict: Verdict) -> float:
        """The mean squared standard error of the lead, in the pilot's own stretches."""
        points = {point.position: point for point in verdict.evidence if point.probe.pairs}
        parts = [[points[at] for at in s.positions if at in points] for s in self.own.stretches]
        errors = [Lead.over(part).estimate.se for part in parts if part]
        return float(np.mean(np.nan_to_num(errors or [0.0]) ** 2))

    def _thinned(self, rollouts: int) -> list[Verdict]:
        shuffled = (self._table.sample(frac=1, random_state=seed) for seed in range(_THINNINGS))
        return [self._verdict(t.groupby("state").head(rollouts), self._text) for t in shuffled]

    def _verdict(self, table: pd.DataFrame, text: str | None) -> Verdict:
        table = table[labelled(table)]
        outcome, groups = is_positive(table).to_numpy(), len(self._groups)
        state, group = pd.factorize(table["state"])[0], self._groups.get_indexer(table["group"])
        evidence = []
        for position in self._scores.index.unique("position"):
            scores = self._scores.xs(position).reindex(table.index)
            probe = scores[self.probe].to_numpy()
            live = np.isfinite(probe)
            rival = scores[text].to_numpy() if text else np.zeros(len(table))
            aucs = (
                within_state(outcome[live], side[live], state[live], group[live], groups)
                for side in (probe, rival)
            )
            evidence.append(Evidence(int(position), *aucs))
        return Verdict(evidence, pair_counts(outcome, state).sum(), self._margin, self._alpha)
