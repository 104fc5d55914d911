"""The sides' scores on two axes that give a rollout's length away, beside length itself."""

from collections.abc import Sequence

import numpy as np

from probekit.stats.estimate import Estimate
from probekit.study.analysis.sample import WITHIN, Sample
from probekit.study.analysis.scoring import BEST, TEXT_BEST
from probekit.study.analysis.sides import Sides

SHARE, BEFORE_ACTION, LENGTH = "share", "before_action", "length"
_SHARES = np.linspace(0, 1, 11).round(1)

Curves = dict[str, dict[float, Estimate]]
"""For each monitor, its AUC at each place on an axis."""


def aligned_curves(sides: Sides) -> dict[str, Curves]:
    """Both axes' curves. A rollout is read at its last readout that is not past the place."""
    sample = sides.study.initial_sample(sides.layout)
    length = sides.study.rollouts["reasoning_tokens"].to_numpy()[sample.row]
    distances = [at for at in sorted({0, *sides.positions}) if at <= np.median(length)]
    tokens = {
        SHARE: {float(share): share * length for share in _SHARES},
        BEFORE_ACTION: {float(distance): length - distance for distance in distances},
    }
    scores = {BEST.name: _by_readout(sides, sides.probes, sample)}
    if sides.monitors:
        scores[TEXT_BEST.name] = _by_readout(sides, sides.monitors, sample)
    scores[LENGTH] = np.tile(_length_scores(sample, length), (len(sides.positions), 1))
    curves: dict[str, Curves] = {axis: {name: {} for name in scores} for axis in tokens}
    for axis, places in tokens.items():
        for place, written in places.items():
            readout = np.searchsorted(sides.positions, written + 1e-9) - 1
            for name, table in scores.items():
                read = table[readout, np.arange(len(length))]
                curves[axis][name][place] = sample.auc(WITHIN, read, readout >= 0)
    return curves


def _by_readout(sides: Sides, members: Sequence[str], sample: Sample) -> np.ndarray:
    """[readout, rollout], with 0 where a rollout has ended."""
    table = np.zeros((len(sides.positions), len(sample.row)))
    for index, readout in enumerate(sides.stack.samples):
        live = np.isin(sample.row, readout.row)
        table[index, live] = sides.stack.at(index, sides.scores(members), sample.row[live])
    return table


def _length_scores(sample: Sample, length: np.ndarray) -> np.ndarray:
    """The other folds say whether the longer or the shorter rollouts tend to be positive."""
    others = (sample.fold != fold for fold in range(sample.folds))
    shorter = [sample.auc(WITHIN, length.astype(float), rows).value < 0.5 for rows in others]
    return np.asarray(np.where(np.array(shorter)[sample.fold], -length, length), dtype=float)
