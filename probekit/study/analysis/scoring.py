"""Out-of-fold scores of probes and monitors at one readout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode

import numpy as np
from jaxtyping import Float, Int

from probekit.monitors.protocol import Monitor, Trainable, checked_features, reads_activations
from probekit.stats.estimate import Estimate
from probekit.stats.folds import shuffle_within
from probekit.study.analysis.learners import Custom, Learner, Linear
from probekit.study.analysis.nested import Fit, choose_layer, cross_validate
from probekit.study.analysis.sample import POOLED, WITHIN, Metric, Sample
from probekit.study.analysis.study import Point, Study, select_prefixes
from probekit.study.store.capture import Layer

Key = tuple[str, Metric]
"""A monitor's name, and the metric that it was fitted and tuned for."""

PROBE: Key = ("probe", POOLED)
DEMEANED: Key = ("probe_demeaned", WITHIN)
BEST: Key = ("probe_best", WITHIN)
TEXT_BEST: Key = ("text_best", WITHIN)
COMBINED: Key = ("combined", WITHIN)
UNGROUPED: Key = ("ungrouped", POOLED)
HELD_OUT: Key = ("held_out", POOLED)
LOOKUP: Key = ("lookup", POOLED)
CONTROLS = ("shuffled", "token_embedding", "ungrouped", "held_out", "lookup")
STATISTICS = ("value", "low", "high", "pairs", "groups", "se")


@dataclass(frozen=True)
class Scored:
    """Out-of-fold scores at a readout, and what a fit at that readout alone chose."""

    scores: Float[np.ndarray, " rollout"]
    c: Float[np.ndarray, " fold"] = field(default_factory=lambda: np.zeros(0))
    layer: Int[np.ndarray, " fold"] = field(default_factory=lambda: np.zeros(0, dtype=np.intp))
    """The index of each fold's layer among those swept. Empty for a text monitor."""
    by_layer: Float[np.ndarray, "layer measure stat"] = field(default_factory=lambda: np.zeros(0))
    """`STATISTICS` of each of `Sample.measures`, for each layer on its own."""

    @property
    def usual_layer(self) -> int:
        return int(np.bincount(self.layer).argmax())


Results = dict[Key, Scored]
Reader = Callable[[Layer], np.ndarray]


@dataclass(frozen=True)
class Job:
    learner: Learner
    sample: Sample


def metrics_of(point: Point) -> tuple[Metric, ...]:
    """The metrics computed at a readout. The first is the one that its findings rest on."""
    return (POOLED,) if point.axis in ("context", "text") else (WITHIN, POOLED)


def main_probe(point: Point) -> Key:
    """The probe that an axis's findings rest on."""
    return {"reasoning": BEST, "sentence": DEMEANED}.get(point.axis, PROBE)


def logistic(study: Study, metric: Metric) -> Linear:
    """The logistic learner. It is trained de-meaned wherever it is judged within states."""
    return Linear(demean=metric == WITHIN, penalties=study.settings.c_grid)


def sample_for(study: Study, point: Point, name: str) -> Sample:
    """The rollouts, outcomes and folds of a monitor or control."""
    sample, rng = study.sample(point), study.rng(name, point.layout, point.at)
    if name == "shuffled":
        return sample.shuffled(shuffle_within(sample.fold, rng))
    if name == "ungrouped":
        return replace(sample, fold=rng.permutation(len(sample.row)) % sample.folds)
    return sample


def fit_layers(
    study: Study,
    point: Point,
    jobs: Mapping[Key, Job],
    layers: Sequence[Layer],
    read: Reader | None = None,
) -> dict[Key, list[Fit]]:
    """Each layer is read once, from the point unless ``read`` is given, and serves every job."""
    fits: dict[Key, list[Fit]] = {key: [] for key in jobs}
    for layer in layers:
        hidden = read(layer) if read else study.read(point, layer)
        for key, job in jobs.items():
            features = select_prefixes(hidden, job.sample, point, layer)
            fits[key].append(cross_validate(job.learner, features, job.sample, key[1]))
    return fits


def sweep_layers(
    study: Study,
    point: Point,
    jobs: Mapping[Key, Job],
    layers: Sequence[Layer],
    read: Reader | None = None,
) -> Results:
    """Fit each job at each layer, and let each fold choose its layer."""
    fits = fit_layers(study, point, jobs, layers, read)
    return {key: combine(fits[key], job.sample, key[1]) for key, job in jobs.items()}


def tune_probe(
    study: Study, point: Point, key: Key, sample: Sample, read: Reader | None = None
) -> tuple[int, float, Estimate]:
    """The layer and penalty that the folds chose most often, and the cross-validated AUC."""
    job = Job(logistic(study, key[1]), sample)
    scored = sweep_layers(study, point, {key: job}, study.layers, read)[key]
    c = mode(scored.c[scored.layer == scored.usual_layer].tolist())
    rows = sample.trainable if point.axis == "text" else slice(None)
    return study.layers[scored.usual_layer], c, sample.auc(key[1], scored.scores, rows)


def score_probes(study: Study, point: Point) -> Results:
    """The logistic probes of a single token, and their controls, at one readout."""
    metric = metrics_of(point)[0]
    controlled = point.axis in ("reasoning", "text")

    def jobs(*keys: Key) -> dict[Key, Job]:
        made = {key: Job(logistic(study, key[1]), sample_for(study, point, key[0])) for key in keys}
        return {key: job for key, job in made.items() if job.sample.has_both_outcomes}

    if point.axis == "context":
        return sweep_layers(study, point, jobs(PROBE), study.layers)
    main = jobs(PROBE, DEMEANED) if metric == WITHIN else jobs(PROBE)
    if point.axis == "text":
        main |= jobs(("shuffled", POOLED))
    if not study.sample(point).is_numeric:
        for each in metrics_of(point):
            main["probe_diffmeans", each] = Job(Linear(demean=each == WITHIN), study.sample(point))
    results = sweep_layers(study, point, main, study.layers)
    if controlled:
        layer = study.layers[results[PROBE].usual_layer]
        results |= sweep_layers(study, point, jobs(UNGROUPED), [layer])
    if controlled and study.run.has_embedding:
        results |= sweep_layers(study, point, jobs(("token_embedding", metric)), ["embedding"])
    return results


def score_monitor(
    study: Study, point: Point, monitor: Monitor, metrics: Sequence[Metric]
) -> Results:
    """A monitor at one readout alone, through the probe's folds, tuning and de-meaning."""
    sample, view = study.sample(point), study.view(point)
    if not isinstance(monitor, Trainable):
        alternatives, fits = checked_features(monitor, view), {}
        for metric in metrics:
            # Along the reasoning, all learn from the labels of the verdict's sides.
            rival = point.axis == "reasoning" and metric == WITHIN
            taught = study.training_sample(point) if rival else sample
            each = [
                cross_validate(logistic(study, metric), x, taught, metric) for x in alternatives
            ]
            fits[metric] = choose_layer(each, sample)[0]
    elif reads_activations(monitor):
        jobs = {(monitor.name, m): Job(Custom(monitor, view), sample) for m in metrics}
        return sweep_layers(study, point, jobs, study.layers)
    else:
        fits = dict.fromkeys(metrics, cross_validate(Custom(monitor, view), None, sample, POOLED))
    return {(monitor.name, metric): Scored(fit.scores, fit.c) for metric, fit in fits.items()}


def combine(fits: Sequence[Fit], sample: Sample, metric: Metric) -> Scored:
    best, layer = choose_layer(fits, sample)
    layers = [sample.measures(metric, fit.scores) for fit in fits]
    by_layer = np.array([[[row[name] for name in STATISTICS] for row in own] for own in layers])
    return Scored(best.scores, best.c, layer, by_layer)
