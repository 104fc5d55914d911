"""Fit a probe to keep, on all of a run's groups, and apply a kept probe to a run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import mode

import numpy as np
from einops import rearrange
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.monitors import pooling
from probekit.monitors.directions import pattern_of
from probekit.monitors.following import BEST, Follower, Reads
from probekit.monitors.pooling import ATTENTION, History
from probekit.monitors.probes import DemeanedProbe, LogisticProbe, linear_scores
from probekit.monitors.saved import SavedProbe
from probekit.stats.design import DenseDesign
from probekit.stats.ridge import fit_ridge
from probekit.study.analysis import nested, text_evaluation
from probekit.study.analysis.learners import Linear, first_equal, weights_of
from probekit.study.analysis.members import OPENING, POOLINGS, Pooler, stacked_hidden
from probekit.study.analysis.nested import Fit
from probekit.study.analysis.sample import WITHIN, Sample
from probekit.study.analysis.scoring import DEMEANED, PROBE, Scored, tune_probe
from probekit.study.analysis.study import Point, Study, select_prefixes
from probekit.study.analysis.tables import jsonable
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

PASSIVE_PROBES = ("last", "mean", "max", "attention")
"""These only watch. The probe "opening" takes a pass of the model off the path that it writes."""


def fit_probe(
    run: StoredRun,
    settings: AnalysisSettings,
    *,
    layout: str | None = None,
    position: int | None = None,
    layer: int | None = None,
    demean: bool = False,
    probe: str = "last",
    datasets: Sequence[str] | None = None,
) -> SavedProbe:
    """Fit at the layer and penalty that the folds chose most often.

    The defaults are the run's first layout, and the middle of its covered range.
    """
    study = checked_study(run, settings, layer)
    point = _point(study, layout or run.layouts[0], position)
    within_states = demean or probe != "last"
    with threadpool_limits(1, "blas"):
        if point.axis == "text":
            if within_states:
                raise InputError(
                    "A run of texts has one readout and no states. Leave demean and probe out."
                )
            return _fit_texts(study, point, datasets)
        if within_states and not study.sample(point).pairs:
            raise InputError(
                "No state has both outcomes here, and a de-meaned probe needs some to."
            )
        if datasets is not None:
            raise InputError("Only a run of texts has data sets. Leave datasets out.")
        opening = [OPENING] if OPENING in run.extra_readouts else []
        check_member(probe, [*PASSIVE_PROBES, *opening, BEST])
        if probe == "last":
            return _fit_token(study, point, demean)
        return _fit_best(study, point) if probe == BEST else _fit_pooled(study, point, probe)


def checked_study(run: StoredRun, settings: AnalysisSettings, layer: int | None) -> Study:
    """A study that a probe can be fitted on. With ``layer``, it sweeps that one alone."""
    require_rollouts(run, "fit a probe on")
    if not run.manifest.model.name:
        raise InputError("This run names no model for a probe to belong to. Give from_arrays one.")
    study = Study(run, settings)
    if layer is not None:
        if layer not in run.layers:
            raise InputError(f"This run has no layer {layer!r:.60}. It has: {run.layers}.")
        study.layers = [int(layer)]
    study.check()
    return study


def require_rollouts(run: StoredRun, purpose: str) -> None:
    if run.rollouts.empty:
        raise InputError(
            f"{run.path} has no rollouts to {purpose}: with --rollouts 0 only prompts are read. "
            "Capture a run under another name with, say, --rollouts 12."
        )


def check_member(probe: str, possible: Sequence[str]) -> None:
    if probe not in possible:
        raise InputError(f"probe = {probe!r}: here, choose from {', '.join(possible)}.")


def _point(study: Study, layout: str, position: int | None) -> Point:
    study.check_layout(layout)
    points = {point.at: point for point in study.points(layout, study.main_axis)}
    if position is None and points:
        return study.midpoint(layout) or next(iter(points.values()))
    if position not in points:
        raise InputError(
            f"Layout {layout!r} has both outcomes at the positions {list(points)}, not {position}."
        )
    return points[position]


def new_probe(
    study: Study,
    layout: str,
    kind: str,
    layer: int,
    weights: np.ndarray,
    bias: float | list[float],
    pattern: np.ndarray,
    record: Json,
) -> SavedProbe:
    """A probe of this run's model. ``record`` says how it was trained."""
    manifest = study.run.manifest
    capture = manifest.settings.model_dump(include={"site", "pooling"}, exclude_unset=True)
    training = jsonable({"run": study.run.fingerprint, "layout": layout} | record)
    model = manifest.model.to_json()
    return SavedProbe(weights, bias, kind, layer, model, capture, training, pattern=pattern)


def _fit_token(study: Study, point: Point, demean: bool) -> SavedProbe:
    """A logistic probe of the readout's own token."""
    sample, key = study.sample(point), DEMEANED if demean else PROBE
    layer, c, auc = tune_probe(study, point, key, sample)
    hidden = study.features(point, layer)[sample.prefix]
    fitted: DemeanedProbe | LogisticProbe
    if demean:
        fitted = DemeanedProbe(c).fit(hidden, sample.outcome, sample.state)
    else:
        fitted = LogisticProbe(c).fit(hidden, sample.outcome)
    weights, bias = fitted.coef_[0], float(fitted.intercept_[0])
    pattern = pattern_of(hidden, weights, sample.state if demean else None)
    record = {"position": point.at, "c": c, key.metric: auc.statistics()}
    return new_probe(study, point.layout, key.name, layer, weights, bias, pattern, record)


def _fit_texts(study: Study, point: Point, datasets: Sequence[str] | None) -> SavedProbe:
    """A logistic probe for each class against the rest, or a ridge regression on numbers."""
    manifest, sample = study.run.manifest, study.sample(point)
    table = study.run.rollouts.iloc[sample.row]
    present = list(dict.fromkeys(table["dataset"]))
    wanted = [datasets] if isinstance(datasets, str) else datasets
    if wanted is None:
        wanted = present
    if not len(wanted) or not set(wanted) <= set(present):
        known = f"choose from {present}" if any(present) else "this run has only one"
        raise InputError(f"datasets = {datasets!r:.200}: {known}.")
    rows = table["dataset"].isin(wanted).to_numpy()
    if not sample.can_train(rows):
        raise InputError(f"{list(wanted)} has one label, or too few groups. Train on more texts.")
    layer, c, auc = tune_probe(study, point, PROBE, replace(sample, trainable=rows))
    hidden, table = study.features(point, layer)[sample.prefix[rows]], table[rows]
    labels, classes = table["label"].to_numpy(), text_evaluation.classes_of(study.run, table)
    record = {
        "position": point.at,
        "c": c,
        sample.metric_names(PROBE.metric)[0]: auc.statistics(),
        "datasets": list(filter(None, wanted)),
        "control_tokens": manifest.settings.control_tokens,
        **manifest.template,  # For texts, it says only how they were pooled.
    }
    if classes is None:
        everything = np.ones((1, len(hidden)), dtype=np.float32)
        weights, bias = fit_ridge(DenseDesign(hidden, None), everything, labels.astype(float), [c])
        bias -= weights @ hidden.mean(axis=0, dtype=np.float64)  # The solver centres the features.
    else:
        outcomes = [labels == name for name in (classes[1:] if len(classes) == 2 else classes)]
        probes = [LogisticProbe(c).fit(hidden, outcome) for outcome in outcomes]
        weights = np.concatenate([probe.coef_ for probe in probes])
        bias = np.concatenate([probe.intercept_ for probe in probes])
        odds = [np.log(outcome.sum() / (~outcome).sum()) for outcome in outcomes]
        record |= {"classes": classes, "prior_log_odds": odds}
    if len(weights) == 1:
        weights, bias = weights[0], bias[0]
    pattern = pattern_of(hidden, weights)
    saved = new_probe(study, point.layout, "probe", layer, weights, bias.tolist(), pattern, record)
    return replace(saved, seen=sorted(set().union(*text_evaluation.marks(table))))


def _fit_pooled(study: Study, point: Point, probe: str) -> SavedProbe:
    """A de-meaned logistic probe of one pooling of the reasoning up to the readout."""
    if not point.at:
        raise InputError(f"The {probe} probe reads reasoning, so it needs a position past 0.")
    positions = [at for at in study.run.positions if 0 < at <= int(point.at)]
    sample, learner = study.training_sample(point), Linear(True, study.settings.c_grid)

    def pool(layer: int) -> tuple[np.ndarray, History]:
        pooler = Pooler(study, point.layout, layer, probe)
        return select_prefixes(pooler.through(positions), sample, point, layer), pooler.history

    fits, favours = [], []
    for layer in study.layers:
        features, history = pool(layer)
        if probe == "attention":
            means = [select_prefixes(mean, sample, point, layer) for mean in history.means]
            fit, favour = _cross_validate_attention(learner, means, history.counts, sample)
            favours.append(favour)
        else:
            fit = nested.cross_validate(learner, features, sample, WITHIN)
        fits.append(fit)
    scored = Scored.of_layers(fits, sample, WITHIN)
    usual, c = scored.usual_layer, scored.usual_c
    layer, everything = study.layers[usual], np.ones((1, len(sample.row)), dtype=bool)
    features, history = pool(layer)
    weights = Linear(True, [c]).fit(features, sample, everything)[0][0].astype(np.float64)
    reads: Reads = {"probe": probe, "over": study.pooled_over, "positions": positions}
    if probe == "attention":
        favoured = mode(favours[usual][scored.layer == usual].tolist())
        reads = with_attention(reads, favoured, history, sample.hidden_rows[sample.prefix], weights)
    bias = -float(linear_scores(features, weights)[sample.prefix].mean())
    pattern = pattern_of(features[sample.prefix], weights, sample.state)
    record = {"position": point.at, "c": c, WITHIN: sample.auc(WITHIN, scored.scores).statistics()}
    saved = new_probe(study, point.layout, f"probe_{probe}", layer, weights, bias, pattern, record)
    return replace(saved, reads=reads)


def _cross_validate_attention(
    learner: Linear, means: Sequence[np.ndarray], counts: Sequence[int], sample: Sample
) -> tuple[Fit, np.ndarray]:
    """The fit, and what each fold's attention favours. ``means`` and ``counts`` are a `History`'s.

    Each fold keeps the direction and penalty of the mean's fit. Its inner folds choose the rest.
    """
    features, grid, sets = means[-1], list(learner.grid), nested.training_sets(sample)
    coefficients, candidates = learner.fit(features, sample, sets)
    plain = nested.choose(nested.by_fold(candidates, sample), grid, sample, WITHIN)
    if len(counts) == 1:
        return plain, np.full(sample.folds, next(iter(ATTENTION)))
    running = np.stack([coefficients @ (mean - features[0]).T for mean in means])
    scores = pooling.segments(running[:, :, first_equal(features)].astype(np.float64), counts)
    used, choice = np.unique([grid.index(c) for c in plain.c], return_inverse=True)
    scores = rearrange(scores, "s (set c) row -> s set c row", c=len(grid))[:, :, used]
    weight = weights_of(sample, sets)
    share = (weight / np.maximum(weight.sum(axis=1, keepdims=True), 1))[:, None]
    unit, by_favour = pooling.inverse_spread(scores, share), []
    for sharpness, tilt in ATTENTION.values():
        attended = pooling.attend(scores, counts, sharpness * unit, tilt)
        attended -= (attended * share).sum(axis=-1, keepdims=True)
        by_favour.append(nested.by_fold(attended, sample)[np.arange(sample.folds), choice])
    fit = nested.choose(np.stack(by_favour, axis=1), range(len(ATTENTION)), sample, WITHIN)
    return replace(fit, c=plain.c), np.array(list(ATTENTION))[fit.c]


def with_attention(
    reads: Reads, favour: str, history: History, rows: np.ndarray, weights: np.ndarray
) -> Reads:
    """Add attention's parameters, with the sharpness in units of these rows' scores."""
    running = np.stack([linear_scores(mean[rows], weights) for mean in history.means])
    scores = pooling.segments(running, history.counts)
    unit = pooling.inverse_spread(scores, np.array(1 / len(rows))).item()
    sharpness, tilt = ATTENTION[favour]
    return {**reads, "favour": favour, "sharpness": sharpness * unit, "tilt": tilt}


def _fit_best(study: Study, point: Point) -> SavedProbe:
    folds, sample = fit_folds(study, point.layout), study.sample(point)
    auc = sample.auc(WITHIN, folds.scores[study.run.positions.index(int(point.at)), sample.row])
    saved, record = folds.mean(), {"position": point.at, WITHIN: auc.statistics()}
    return replace(saved, training=jsonable({**saved.training, **record}))


@dataclass(frozen=True)
class FoldProbes:
    """`probe_best` of one layout, as a linear map for each fold."""

    probes: list[SavedProbe]
    """For each fold, the probe that was fitted without it."""
    scores: Float[np.ndarray, "position row"]
    """The out-of-fold scores, for the run's positions and table. NaN where the fit has none."""

    def mean(self) -> SavedProbe:
        """The folds' probes score on one scale, so their mean is a probe that all groups fitted."""
        weights = np.mean([probe.weights for probe in self.probes], axis=0)
        bias = float(np.mean([probe.bias for probe in self.probes]))
        return replace(self.probes[0], weights=weights, bias=bias)


def fit_folds(study: Study, layout: str) -> FoldProbes:
    """Fit `probe_best` as the analysis does, but for any member that is the user's own monitor."""
    poolings = [name for name in POOLINGS if name in (study.settings.probes or POOLINGS)]
    if not poolings:
        raise InputError(
            "The verdict's probe holds only monitors of your own, whose fits a run does not keep. "
            f"Analyse the run with probes={list(POOLINGS)}."
        )
    if not any(study.sample(point).pairs for point in study.points(layout, "reasoning")):
        raise InputError(
            f"No state of layout {layout!r} has both outcomes, so the verdict has no probe there. "
            "Check the outcome rule, or capture more states or rollouts."
        )
    stack, members, patterns = study.stack(layout), [], []
    state = stack.whole.state[stack.whole.first]
    with threadpool_limits(1, "blas"):
        for name, layer in product(poolings, study.layers):
            features = stacked_hidden(study, layout, layer, name)
            members.append(stack.fit_linear(features, study.own_labels))
            patterns.append(pattern_of(features, members[-1].weights.mean(axis=0), state))
        combined, shares, factors = stack.combine([m.scores for m in members], study.own_labels)
        # The members' sum, put on the scale of the test scores, is one linear map.
        centre, unit = stack.scales(combined).T
        weights = np.stack([m.weights for m in members], axis=1) * factors[:, :, None]
        biases = (np.vecdot(np.stack([m.bias for m in members], axis=1), factors) - centre) / unit
        by_prefix = stack.test_scores(combined)
    shape, share = (len(poolings), len(study.layers), -1), shares.mean(axis=0)
    weights = (weights / unit[:, None, None]).reshape(len(weights), *shape)
    layer = study.layers[share.reshape(shape).sum(axis=0).argmax()]
    pattern = (share[:, None] * patterns).reshape(shape)
    reads: Reads = {
        "probe": BEST,
        "over": study.pooled_over,
        "poolings": poolings,
        "layers": study.layers,
        "positions": [int(point.at) for point in study.live_points(layout) if point.at],
    }
    probes = [
        replace(new_probe(study, layout, f"probe_{BEST}", layer, w, bias, pattern, {}), reads=reads)
        for w, bias in zip(weights, biases.tolist(), strict=True)
    ]
    scores = np.full((len(study.run.positions), len(study.rollouts)), np.nan)
    for index, sample in enumerate(stack.samples):
        scores[index, sample.row] = stack.at(index, by_prefix, sample.row)
    return FoldProbes(probes, scores)


def scores_along(
    run: StoredRun, probe: SavedProbe, layout: str, positions: Sequence[int]
) -> Float[np.ndarray, "position rollout"]:
    """A probe's scores at these stored positions. They are NaN where a rollout has ended."""

    def read(position: int, extra: str | None, layer: int) -> np.ndarray:
        return run.hidden(layout, layer, position, extra)

    readouts = probe.reads["positions"] if probe.reads else ()
    follower, on_the_way = Follower(probe), {at for at in readouts if at < max(positions)}
    scores = {at: follower.at(at, partial(read, at)) for at in sorted({*on_the_way, *positions})}
    return np.stack([scores[at] for at in positions])
