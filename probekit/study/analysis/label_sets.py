"""The sets of labels that the verdict's sides are fitted under: the run's, others, and controls.

The controls are labels that the probe must not learn, and labels that it must. It is fitted to
them as it is to the run's own, on the same hidden states.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from probekit.stats.auc import Mask, Scores
from probekit.stats.folds import shuffle_within
from probekit.stats.sensitivity import DRAWS, PLANTED_AUC
from probekit.study.analysis import labels
from probekit.study.analysis.labels import OWN, UNKNOWN_AS, Labels
from probekit.study.analysis.members import Pooler
from probekit.study.analysis.sample import WITHIN, Sample
from probekit.study.analysis.study import Point, Study, select_prefixes

SHUFFLED = "shuffled"
PLANTED = tuple(f"planted {draw}" for draw in range(DRAWS))
CONTROL_LABELS = (SHUFFLED, *PLANTED)
_BISECTIONS = 16

LabelSets = Mapping[str, Mapping[str, Labels]]
"""By layout and name. The run's own labels come first, and the controls last."""


def label_sets(study: Study) -> LabelSets:
    """For each layout that has both outcomes along its reasoning."""
    return {
        layout: {OWN: study.own_labels} | _other_labels(study, layout) | _controls(study, layout)
        for layout in study.run.layouts
        if study.points(layout, "reasoning")
    }


def _other_labels(study: Study, layout: str) -> dict[str, Labels]:
    """Those that are to be checked, and that change an outcome."""
    needed = UNKNOWN_AS if labels.has_many_unknown(study.rollouts, layout) else ()
    return {
        name: _as_labels(study, outcomes)
        for name, outcomes in study.other_outcomes.items()
        if (study.settings.check_labels or name in needed)
        and labels.count_changes(study.rollouts, outcomes, layout)
    }


def _as_labels(study: Study, outcomes: "pd.Series[str]") -> Labels:
    table = study.rollouts.assign(outcome=outcomes)
    table = table.assign(labelled=labels.labelled(table), positive=labels.is_positive(table))
    soft = None
    if study.own_labels.soft is not None:  # An action that could not be read gives no soft label.
        choices = table["choices"].where(study.rollouts["labelled"])
        soft = labels.soft_labels(study.run, table.assign(choices=choices))
    return Labels(table["labelled"].to_numpy(), table["positive"].to_numpy(), soft)


def _controls(study: Study, layout: str) -> dict[str, Labels]:
    """Outcomes shuffled within states and, if a readout past position 0 has pairs, planted ones."""
    own, start, rng = study.own_labels, study.initial_sample(layout), study.rng("controls", layout)
    order = np.arange(len(own.known))
    order[start.row] = start.row[shuffle_within(start.state, rng)]
    shuffled = Labels(own.known, own.outcome[order], None if own.soft is None else own.soft[order])
    controls, point = {SHUFFLED: shuffled}, study.midpoint(layout)
    if point is None:
        return controls
    sample = study.sample(point)
    sample = replace(sample, outcome=shuffled.outcome[sample.row])
    # The draws take the layers in turn, from the last.
    places = np.linspace(len(study.layers) - 1, 0, len(PLANTED)).round().astype(int)
    for name, place in zip(PLANTED, places, strict=True):
        reading = _random_reading(study, point, study.layers[place], rng)
        outcome = shuffled.outcome.copy()
        outcome[sample.row] = plant(reading, sample, rng)
        controls[name] = Labels(own.known, outcome)
    return controls


def _random_reading(study: Study, point: Point, layer: int, rng: np.random.Generator) -> Scores:
    """Each rollout's running mean along a random direction, less its state's mean."""
    pools = {"mean", "ema"} & set(study.settings.probes or ["mean"])
    pooler = Pooler(study, point.layout, layer, "mean" if pools else "last")
    hidden = pooler.through(at for at in study.run.positions if 0 < at <= int(point.at))
    sample = study.sample(point)
    centred = sample.state_means().subtract(select_prefixes(hidden, sample, point, layer))
    spread = centred.std(axis=0)
    direction = rng.standard_normal(len(spread)) / np.where(spread > 0, spread, 1)
    return np.asarray((centred @ direction)[sample.prefix])


def plant(reading: Scores, sample: Sample, rng: np.random.Generator) -> Mask:
    """Deal each state's outcomes out anew, so that ``reading`` has `PLANTED_AUC` on them.

    The positive ones go to the rollouts that are highest in a mix of the reading and noise.
    """
    signal, noise = reading / max(reading.std(), 1e-30), rng.standard_normal(len(reading))
    positives_last = np.lexsort((sample.outcome, sample.state))
    low, high, outcome = 0.0, 1.0, sample.outcome.copy()
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        ranked = np.lexsort((share * signal + (1 - share) * noise, sample.state))
        outcome[ranked] = sample.outcome[positives_last]
        if replace(sample, outcome=outcome).auc(WITHIN, reading).value < PLANTED_AUC:
            low = share
        else:
            high = share
    return outcome
