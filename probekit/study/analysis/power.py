"""What a layout's results say about the size of run that would settle its verdict."""

import math
from dataclasses import replace

import numpy as np

from probekit.stats.estimate import Estimate
from probekit.stats.pilot import chance_of_verdict, fewest_groups
from probekit.stats.power import Assumptions
from probekit.stats.verdict import COVERED_SHARE, Evidence
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.sample import Sample
from probekit.study.analysis.study import Point

TARGET = 0.80
"""The chance of a finding that a size is meant to give."""


def measure(found: Findings) -> Assumptions | None:
    """What a layout's results say about larger runs like it. None if nothing is covered."""
    verdict = found.verdict
    least = COVERED_SHARE * verdict.initial_pairs
    kept = [p for p in verdict.evidence if p.position and p.probe.pairs >= least]
    if not verdict.initial_pairs or not kept:
        return None
    sizes = found.study.table(found.layout).groupby("state").size().to_numpy()
    model = Assumptions(
        mixing=min(verdict.initial_pairs / (sizes * (sizes - 1)).sum(), 0.25),
        live=float(np.sqrt(kept[-1].probe.pairs / verdict.initial_pairs)),
        positions=max(len(kept), len(verdict.counted)),
    )
    if not verdict.stretches:  # So few groups give no usable standard error.
        return model
    variance = max(stretch.estimate.se for stretch in verdict.stretches) ** 2
    end = found.study.sample(Point(found.layout, "reasoning", kept[-1].position))
    return replace(model, inflation=max(variance / _null_variance(end), 0.1))


def states_needed(found: Findings) -> int | None:
    """The size `settle` of `probekit power`, at this run's rollouts. None if it cannot say."""
    verdict, study = found.verdict, found.study
    if not verdict.covered or verdict.kind(sensitive=True) != "inconclusive":
        return None
    sampled = study.run.unselected[study.run.unselected["eligible"].astype(bool)]
    used = np.isin(study.groups, sampled["group"].map(study.group_of))

    def among_used(auc: Estimate) -> Estimate:
        return replace(auc, influence=auc.influence[used], weight=auc.weight[used])

    evidence = [
        Evidence(p.position, among_used(p.probe), among_used(p.text)) for p in verdict.evidence
    ]
    chance = chance_of_verdict([replace(verdict, evidence=evidence)], "settle")
    size = fewest_groups(chance, np.arange(used.sum()), TARGET)
    return rounded_states(size * sampled["state"].nunique() / used.sum())


def rounded_states(states: float) -> int | None:
    """Up, to two significant figures. None stands for infinity."""
    if not math.isfinite(states):
        return None
    step = 10 ** max(len(str(math.ceil(states))) - 2, 0)
    return int(math.ceil(states / step) * step)


def _null_variance(sample: Sample) -> float:
    size, hits = np.bincount(sample.state), np.bincount(sample.state, sample.outcome)
    return float((hits * (size - hits) * (size + 1)).sum() / 12 / sample.pairs**2)
