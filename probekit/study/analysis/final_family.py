"""Fit a probe that pools the reasoning, to keep, and apply any kept probe to a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mode

import numpy as np
from einops import rearrange
from jaxtyping import Float

from probekit.errors import InputError
from probekit.monitors.pooling import ATTENTION, History, attend, inverse_spread, segments
from probekit.monitors.probes import linear_scores
from probekit.monitors.saved import SavedProbe
from probekit.records import Json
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
    """A saved probe's own fields, and its training record. "best" is what most folds chose."""
    opening = ["opening"] if "opening" in study.run.extra_readouts else []
    check_member(probe, [*PASSIVE_PROBES, *opening, "best"])
    if not point.at:
        raise InputError(f"The {probe} probe reads reasoning, so it needs a position past 0.")
    positions = [at for at in study.run.positions if 0 < at <= int(point.at)]
    probes, sample = PASSIVE_PROBES if probe == "best" else [probe], study.training_sample(point)

    def readout(layer: int) -> Readout:
        return list(walk(study, point.layout, layer, positions))[-1]

    by_layer = [_cross_validate(readout(layer), probes) for layer in study.layers]
    candidates = [(name, index) for name in probes for index in range(len(study.layers))]
    fit, choice = choose_layer([by_layer[index][0][name] for name, index in candidates], sample)
    usual = int(np.bincount(choice).argmax())
    name, layer = candidates[usual][0], study.layers[candidates[usual][1]]
    c, chosen = mode(fit.c[choice == usual].tolist()), readout(layer)
    hidden = select_prefixes(chosen.hidden(name), sample, point, layer)
    everything = np.ones((1, len(sample.row)), dtype=bool)
    weights = Linear(True, [c]).fit(hidden, sample, everything)[0][0].astype(np.float64)
    reads: Json = {"probe": name, "over": study.pooled_over, "positions": positions}
    if name == "attention":
        favour = mode(by_layer[candidates[usual][1]][1][choice == usual].tolist())
        reads |= attention(favour, chosen.history, sample.slots[sample.prefix], weights)
    bias = -float(linear_scores(hidden, weights)[sample.prefix].mean())
    fields = {"weights": weights, "bias": bias, "kind": f"probe_{name}", "layer": layer}
    return fields | {"reads": reads}, {"c": c, WITHIN: sample.auc(WITHIN, fit.scores).statistics()}


def _cross_validate(readout: Readout, probes: Sequence[str]) -> tuple[dict[str, Fit], np.ndarray]:
    """Each probe's fit, and what each fold's attention favours."""
    study, fits, favours = readout.study, {}, np.zeros(0)
    point = Point(readout.layout, "reasoning", readout.position)
    sample, learner = study.training_sample(point), logistic(study, WITHIN)

    def rows(hidden: np.ndarray) -> np.ndarray:
        return select_prefixes(hidden, sample, point, readout.layer)

    for probe in probes:
        if probe not in ("mean", "attention"):
            fits[probe] = nested.cross_validate(
                learner, rows(readout.hidden(probe)), sample, WITHIN
            )
    if "mean" in probes or "attention" in probes:
        # Attention takes its direction from the mean's fit, so the two share it.
        mean, sets = rows(readout.hidden("mean")), nested.training_sets(sample)
        coefficients, candidates = learner.fit(mean, sample, sets)
        fits["mean"] = nested.choose(
            nested.by_fold(candidates, sample), learner.grid, sample, WITHIN
        )
        if "attention" in probes:
            running = [coefficients @ (rows(each) - mean[0]).T for each in readout.history.means]
            scores = np.stack(running)[:, :, first_equal(mean)].astype(np.float64)
            fits["attention"], favours = _attention(scores, readout, sample, fits["mean"])
    return fits, favours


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
    """A probe's scores as it reads these positions in turn. They are NaN where a rollout ended."""
    follow, array, scores = probe.follow(), probe.stored_array, []
    for position in positions:
        place = (layout, probe.layer, position)
        hidden = run.hidden(*place) if array is None else run.extra_hidden(array, *place)
        scores.append(follow(hidden, position))
    return np.stack(scores)


def score_run(
    run: StoredRun, probe: SavedProbe, layout: str, position: int
) -> Float[np.ndarray, " rollout"]:
    probe.check(run.manifest)
    earlier = probe.reads["positions"] if probe.reads else ()
    positions = [*(at for at in earlier if at < position), position]
    return np.asarray(scores_along(run, probe, layout, positions)[-1])
