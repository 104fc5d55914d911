"""The sides' scores on two axes that give a rollout's length away, beside length itself."""

from collections.abc import Sequence

import numpy as np

from probekit.stats.estimate import Estimate
from probekit.study.analysis.sample import WITHIN, Sample
from probekit.study.analysis.scoring import BEST, TEXT_BEST
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import Point

SHARE, BEFORE_ACTION, LENGTH = "share", "before_action", "length"
_SHARES = np.linspace(0, 1, 11).round(1)

Curves = dict[str, dict[float, Estimate]]
"""For each monitor, its AUC at each place on an axis."""


def aligned_curves(sides: Sides) -> dict[str, Curves]:
    """A rollout is read at its last stored readout that is not past the place."""
    sample = sides.study.sample(Point(sides.layout, "reasoning", 0))
    length = sides.study.rollouts["reasoning_tokens"].to_numpy()[sample.row]
    distances = [at for at in sorted({0, *sides.positions}) if at <= np.median(length)]
    tokens = {
        SHARE: {float(share): share * length for share in _SHARES},
        BEFORE_ACTION: {float(distance): length - distance for distance in distances},
    }
    names = {BEST[0]: sides.probes} | ({TEXT_BEST[0]: sides.monitors} if sides.monitors else {})
    scores = {side: _by_readout(sides, members, sample) for side, members in names.items()}
    baseline = _length_scores(sample, length)
    curves: dict[str, Curves] = {axis: {name: {} for name in (*names, LENGTH)} for axis in tokens}
    for axis, places in tokens.items():
        for place, written in places.items():
            readout = np.searchsorted(sides.positions, written + 1e-9) - 1
            read = {name: each[readout, np.arange(len(length))] for name, each in scores.items()}
            for name, values in (read | {LENGTH: baseline}).items():
                curves[axis][name][place] = sample.auc(WITHIN, values, readout >= 0)
    return curves


def _by_readout(sides: Sides, members: Sequence[str], sample: Sample) -> np.ndarray:
    """[readout, rollout], with 0 where a rollout has ended."""
    stack, scores = sides.study.stack(sides.layout), sides.scores(members)
    table = np.zeros((len(stack.samples), len(sample.row)))
    for index, readout in enumerate(stack.samples):
        live = np.isin(sample.row, readout.row)
        table[index, live] = stack.at(index, scores, sample.row[live])
    return table


def _length_scores(sample: Sample, length: np.ndarray) -> np.ndarray:
    """The other folds say whether the longer or the shorter rollouts tend to be hijacked."""
    others = (sample.fold != fold for fold in range(sample.folds))
    shorter = [sample.auc(WITHIN, length.astype(float), rows).value < 0.5 for rows in others]
    return np.asarray(np.where(np.array(shorter)[sample.fold], -length, length), dtype=float)
