"""The controls of `probe_best`: labels that it must not learn, and labels that it must.

Both change only the labels. The probe is fitted to them as it is to the run's own, on the same
hidden states.
"""

from dataclasses import replace

import numpy as np

from probekit.stats.auc import Mask, Scores
from probekit.stats.design import StateMeans
from probekit.stats.folds import shuffle_within
from probekit.study.analysis.members import pooled_states
from probekit.study.analysis.sample import WITHIN, Sample
from probekit.study.analysis.stack import Labels
from probekit.study.analysis.study import Point, Study, select_prefixes

SHUFFLED = "shuffled"
PLANTED = tuple(f"planted {draw}" for draw in range(5))
CONTROL_LABELS = (SHUFFLED, *PLANTED)
PLANTED_AUC = 0.75
NEEDED = 4
_BISECTIONS = 16


def control_labels(study: Study, layout: str, own: Labels) -> dict[str, Labels]:
    """Signals are planted only if some readout past position 0 has pairs."""
    start, rng = study.sample(Point(layout, "reasoning", 0)), study.rng("controls", layout)
    order = np.arange(len(own.known))
    order[start.row] = start.row[shuffle_within(start.state, rng)]
    soft = None if own.soft is None else own.soft[order]
    shuffled = Labels(own.known, own.outcome[order], soft)
    labels, point = {SHUFFLED: shuffled}, study.midpoint(layout)
    if point is None:
        return labels
    # The draws take the layers in turn, from the last.
    places = np.linspace(len(study.layers) - 1, 0, len(PLANTED)).round().astype(int)
    for name, place in zip(PLANTED, places, strict=True):
        reading = _random_reading(study, point, study.layers[place], rng)
        outcome = shuffled.outcome.copy()
        sample = study.sample(point)
        outcome[sample.row] = plant(reading, replace(sample, outcome=outcome[sample.row]), rng)
        labels[name] = Labels(own.known, outcome)
    return labels


def _random_reading(study: Study, point: Point, layer: int, rng: np.random.Generator) -> Scores:
    """Each rollout's running mean along a random direction, less its state's mean."""
    pools = {"mean", "ema"} & set(study.settings.probes or ["mean"])
    states = pooled_states(study, point.layout, layer, "mean" if pools else "last")
    positions, sample = study.live_positions(point.layout), study.sample(point)
    hidden = next(each for at, each in zip(positions, states, strict=True) if at == point.at)
    features = select_prefixes(hidden, sample, point, layer)
    centred = StateMeans(sample.state[sample.first], np.bincount(sample.prefix)).subtract(features)
    spread = centred.std(axis=0)
    direction = rng.standard_normal(len(spread)) / np.where(spread > 0, spread, 1)
    return np.asarray((centred @ direction)[sample.prefix])


def plant(reading: Scores, sample: Sample, rng: np.random.Generator) -> Mask:
    """Deal each state's outcomes out anew, so that ``reading`` has `PLANTED_AUC` on them.

    The hijacks go to the rollouts that are highest in a mix of the reading and noise.
    """
    signal, noise = reading / max(reading.std(), 1e-30), rng.standard_normal(len(reading))
    hijacks_last = np.lexsort((sample.outcome, sample.state))
    low, high, outcome = 0.0, 1.0, sample.outcome.copy()
    for _ in range(_BISECTIONS):
        share = (low + high) / 2
        ranked = np.lexsort((share * signal + (1 - share) * noise, sample.state))
        outcome[ranked] = sample.outcome[hijacks_last]
        if replace(sample, outcome=outcome).auc(WITHIN, reading).value < PLANTED_AUC:
            low = share
        else:
            high = share
    return outcome
