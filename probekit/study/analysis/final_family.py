"""Fit a probe that pools the reasoning, to keep, and apply any kept probe to a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mode

import numpy as np
from einops import rearrange
from jaxtyping import Float

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.monitors.directions import pattern_of
from probekit.monitors.following import BEST, Follower
from probekit.monitors.pooling import ATTENTION, History, attend, inverse_spread, segments
from probekit.monitors.probes import linear_scores
from probekit.monitors.saved import SavedProbe
from probekit.study.analysis import nested
from probekit.study.analysis.learners import Linear, first_equal, weights_of
from probekit.study.analysis.nested import Fit, choose_layer
from probekit.study.analysis.sample import WITHIN, Sample
from probekit.study.analysis.scoring import logistic
from probekit.study.analysis.study import Point, Study, select_prefixes
from probekit.study.store.capture import Layer
from probekit.study.store.reader import StoredRun

PASSIVE_PROBES = ("last", "mean", "max", "attention")
"""These only watch. The probe "opening" takes a pass of the model off the path that it writes."""


@dataclass(frozen=True)
class Readout:
    """One layer at one position, with a row for each rollout of the layout."""

    study: Study
    layout: str
    layer: Layer
    position: int
    history: History

    def hidden(self, probe: str) -> np.ndarray:
        """What a probe's direction is fitted on."""
        if probe in ("mean", "attention"):
            return self.history.means[-1]
        if probe == "max" and self.study.pooled_over == "readouts":
            return self.history.maximum
        run, place = self.study.run, (self.layout, self.layer, self.position)
        return run.hidden(*place) if probe == "last" else run.extra_hidden(probe, *place)


def walk(study: Study, layout: str, layer: Layer, positions: Sequence[int]) -> Iterator[Readout]:
    """The positions past 0 in turn, so that pooling reads each once. Use each before the next."""
    run, history = study.run, History(study.pooled_over)
    for position in filter(None, positions):
        if study.pooled_over == "tokens":
            history.add(position, run.extra_hidden("mean", layout, layer, position))
        else:
            history.add(position, run.hidden(layout, layer, position))
        yield Readout(study, layout, layer, position, history)


def check_member(probe: str, possible: Sequence[str]) -> None:
    if probe not in possible:
        raise InputError(f"probe = {probe!r}: here, choose from {', '.join(possible)}.")


def fit_member(study: Study, point: Point, probe: str) -> tuple[Json, Json]:
    """A saved probe's own fields, and its training record."""
    opening = ["opening"] if "opening" in study.run.extra_readouts else []
    check_member(probe, [*PASSIVE_PROBES, *opening, BEST])
    if not point.at:
        raise InputError(f"The {probe} probe reads reasoning, so it needs a position past 0.")
    positions = [at for at in study.run.positions if 0 < at <= int(point.at)]
    sample = study.training_sample(point)

    def readout(layer: int) -> Readout:
        return list(walk(study, point.layout, layer, positions))[-1]

    fits, favours = zip(
        *(_cross_validate(readout(layer), probe) for layer in study.layers), strict=True
    )
    fit, choice = choose_layer(fits, sample)
    usual = int(np.bincount(choice).argmax())
    layer = study.layers[usual]
    c, chosen = mode(fit.c[choice == usual].tolist()), readout(layer)
    hidden = select_prefixes(chosen.hidden(probe), sample, point, layer)
    everything = np.ones((1, len(sample.row)), dtype=bool)
    weights = Linear(True, [c]).fit(hidden, sample, everything)[0][0].astype(np.float64)
    reads: Json = {"probe": probe, "over": study.pooled_over, "positions": positions}
    if probe == "attention":
        favour = mode(favours[usual][choice == usual].tolist())
        reads |= attention(favour, chosen.history, sample.slots[sample.prefix], weights)
    bias = -float(linear_scores(hidden, weights)[sample.prefix].mean())
    fields = {"weights": weights, "bias": bias, "kind": f"probe_{probe}", "layer": layer}
    fields |= {"reads": reads, "pattern": pattern_of(hidden[sample.prefix], weights, sample.state)}
    return fields, {"c": c, WITHIN: sample.auc(WITHIN, fit.scores).statistics()}


def _cross_validate(readout: Readout, probe: str) -> tuple[Fit, np.ndarray]:
    """The probe's fit and, for attention, what each fold's favours."""
    study = readout.study
    point = Point(readout.layout, "reasoning", readout.position)
    sample, learner = study.training_sample(point), logistic(study, WITHIN)

    def rows(hidden: np.ndarray) -> np.ndarray:
        return select_prefixes(hidden, sample, point, readout.layer)

    features = rows(readout.hidden(probe))
    if probe != "attention":
        return nested.cross_validate(learner, features, sample, WITHIN), np.zeros(0)
    # Attention takes its direction from the mean's fit.
    coefficients, candidates = learner.fit(features, sample, nested.training_sets(sample))
    mean = nested.choose(nested.by_fold(candidates, sample), learner.grid, sample, WITHIN)
    running = [coefficients @ (rows(each) - features[0]).T for each in readout.history.means]
    scores = np.stack(running)[:, :, first_equal(features)].astype(np.float64)
    return _attention(scores, readout, sample, mean)


def _attention(
    running: np.ndarray, readout: Readout, sample: Sample, mean: Fit
) -> tuple[Fit, np.ndarray]:
    """Each fold keeps the mean's penalty, and its inner folds choose what attention favours."""
    counts, grid = readout.history.counts, list(readout.study.settings.c_grid)
    if len(counts) == 1:
        return mean, np.full(sample.folds, next(iter(ATTENTION)))
    weight = weights_of(sample, nested.training_sets(sample))
    share = (weight / np.maximum(weight.sum(axis=1, keepdims=True), 1))[:, None]
    scores = rearrange(segments(running, counts), "s (set c) row -> s set c row", c=len(grid))
    used, choice = np.unique([grid.index(c) for c in mean.c], return_inverse=True)
    scores = scores[:, :, used]
    unit, candidates = inverse_spread(scores, share), []
    for sharpness, tilt in ATTENTION.values():
        attended = attend(scores, counts, sharpness * unit, tilt)
        attended -= (attended * share).sum(axis=-1, keepdims=True)
        candidates.append(nested.by_fold(attended, sample)[np.arange(sample.folds), choice])
    fit = nested.choose(np.stack(candidates, axis=1), range(len(ATTENTION)), sample, WITHIN)
    return replace(fit, c=mean.c), np.array(list(ATTENTION))[fit.c]


def attention(favour: str, history: History, rows: np.ndarray, weights: np.ndarray) -> Json:
    """Attention's parameters, with the sharpness in units of these rows' scores."""
    running = np.stack([linear_scores(mean[rows], weights) for mean in history.means])
    unit = inverse_spread(segments(running, history.counts), np.array(1 / len(rows))).item()
    sharpness, tilt = ATTENTION[favour]
    return {"favour": favour, "sharpness": sharpness * unit, "tilt": tilt}


def scores_along(
    run: StoredRun, probe: SavedProbe, layout: str, positions: Sequence[int]
) -> Float[np.ndarray, "position rollout"]:
    """A probe's scores at these stored positions. They are NaN where a rollout has ended."""

    def read(position: int, array: str | None, layer: int) -> np.ndarray:
        place = (layout, layer, position)
        return run.hidden(*place) if array is None else run.extra_hidden(array, *place)

    readouts = probe.reads["positions"] if probe.reads else ()
    follower, on_the_way = Follower(probe), {at for at in readouts if at < max(positions)}
    scores = {at: follower.at(at, partial(read, at)) for at in sorted({*on_the_way, *positions})}
    return np.stack([scores[at] for at in positions])
