"""Out-of-fold scores of the probes, monitors and controls that are fitted at one readout alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import sparse

from probekit.monitors.protocol import Monitor, Trainable, checked_features, reads_activations
from probekit.stats.estimate import Estimate
from probekit.stats.folds import assign_folds, shuffle_within
from probekit.study.analysis.learners import Custom, Learner, Linear
from probekit.study.analysis.nested import Fit, choose_layer, cross_validate
from probekit.study.analysis.sample import POOLED, WITHIN, Metric, Sample
from probekit.study.analysis.study import Point, Study, select_prefixes
from probekit.study.store.hidden import HiddenRows, Layer


class Key(NamedTuple):
    """A probe's or monitor's name, and the metric that it was fitted and tuned for."""

    name: str
    metric: Metric


PROBE = Key("probe", POOLED)
DEMEANED = Key("probe_demeaned", WITHIN)
BEST = Key("probe_best", WITHIN)
TEXT_BEST = Key("text_best", WITHIN)
COMBINED = Key("combined", WITHIN)
UNGROUPED = Key("ungrouped", POOLED)
HELD_OUT = Key("held_out", POOLED)
LOOKUP = Key("lookup", POOLED)
CONTROLS = ("shuffled", "token_embedding", "ungrouped", "held_out", "lookup")
_STATISTICS = ("value", "low", "high", "pairs", "groups", "se")
_FEWEST_LEVELS = 3
_BLOCKS = 4


@dataclass(frozen=True)
class Scored:
    """Out-of-fold scores at a readout, and what a fit at that readout alone chose."""

    scores: Float[np.ndarray, " rollout"]
    c: Float[np.ndarray, " fold"] = field(default_factory=lambda: np.zeros(0))
    layer: Int[np.ndarray, " fold"] = field(default_factory=lambda: np.zeros(0, dtype=np.intp))
    """The index of each fold's layer among those swept. Empty for a text monitor."""
    by_layer: Float[np.ndarray, "layer measure stat"] = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of_layers(cls, fits: Sequence[Fit], sample: Sample, metric: Metric) -> "Scored":
        """From a fit at each layer, of which each fold takes the one that validates best."""
        best, layer = choose_layer(fits, sample)
        measures = [sample.measures(metric, fit.scores) for fit in fits]
        by_layer = [[[row[name] for name in _STATISTICS] for row in rows] for rows in measures]
        return cls(best.scores, best.c, layer, np.array(by_layer))

    @property
    def usual_layer(self) -> int:
        return int(np.bincount(self.layer).argmax())

    @property
    def usual_c(self) -> float:
        return float(mode(self.c[self.layer == self.usual_layer].tolist()))

    def layer_statistics(self, measure: int = 0) -> list[dict[str, float]]:
        """One of `Sample.measures`, for each layer on its own."""
        return [dict(zip(_STATISTICS, row, strict=True)) for row in self.by_layer[:, measure]]


class ScoringJob(NamedTuple):
    """A fit that is to be made at each layer."""

    learner: Learner
    sample: Sample
    metric: Metric


CellResults = dict[Key, Scored]
Reader = Callable[[Layer], HiddenRows]
K = TypeVar("K")


def metrics_of(point: Point) -> tuple[Metric, ...]:
    """The metrics computed at a readout. The first is the one that its findings rest on."""
    return (POOLED,) if point.axis in ("context", "text") else (WITHIN, POOLED)


def main_probe(point: Point) -> Key:
    """The probe that an axis's findings rest on."""
    return {"reasoning": BEST, "sentence": DEMEANED}.get(point.axis, PROBE)


def logistic(study: Study, sample: Sample, metric: Metric) -> ScoringJob:
    """Logistic regression. It is trained de-meaned wherever it is judged within states."""
    return ScoringJob(
        Linear(demean=metric == WITHIN, penalties=study.settings.c_grid), sample, metric
    )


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
    jobs: Mapping[K, ScoringJob],
    layers: Sequence[Layer],
    read: Reader | None = None,
) -> dict[K, list[Fit]]:
    """Each layer is read once, from the point unless ``read`` is given, and serves every job."""
    fits: dict[K, list[Fit]] = {key: [] for key in jobs}
    for layer in layers:
        hidden = read(layer) if read else study.read(point, layer)
        for key, (learner, sample, metric) in jobs.items():
            features = select_prefixes(hidden, sample, point, layer)
            fits[key].append(cross_validate(learner, features, sample, metric))
    return fits


def sweep_layers(
    study: Study, point: Point, jobs: Mapping[Key, ScoringJob], layers: Sequence[Layer]
) -> CellResults:
    """Fit each job at each layer, and let each fold choose its layer."""
    fits = fit_layers(study, point, jobs, layers)
    return {key: Scored.of_layers(fits[key], job.sample, job.metric) for key, job in jobs.items()}


def fit_alternatives(job: ScoringJob, alternatives: Sequence[np.ndarray]) -> Fit:
    """Fit each set of features, and let each fold choose among them as it does among layers."""
    fits = [cross_validate(job.learner, x, job.sample, job.metric) for x in alternatives]
    return choose_layer(fits, job.sample)[0]


def tune_probe(
    study: Study, point: Point, key: Key, sample: Sample, read: Reader | None = None
) -> tuple[int, float, Estimate]:
    """The layer and penalty that the folds chose most often, and the cross-validated AUC."""
    fits = fit_layers(study, point, {key: logistic(study, sample, key.metric)}, study.layers, read)
    scored = Scored.of_layers(fits[key], sample, key.metric)
    auc = sample.auc(key.metric, scored.scores, sample.trainable)
    return study.layers[scored.usual_layer], scored.usual_c, auc


def score_probes(study: Study, point: Point) -> CellResults:
    """The probes of a single token, and their controls, at one readout."""
    sample, metrics = study.sample(point), metrics_of(point)

    def jobs(*keys: Key) -> dict[Key, ScoringJob]:
        return {k: logistic(study, sample_for(study, point, k.name), k.metric) for k in keys}

    if point.axis == "context":
        return sweep_layers(study, point, jobs(PROBE), study.layers)
    # Along the reasoning, the shuffled control tests the verdict's own probe instead.
    main = jobs(PROBE, DEMEANED if WITHIN in metrics else Key("shuffled", POOLED))
    if not sample.is_numeric:
        for metric in metrics:
            main[Key("probe_diffmeans", metric)] = ScoringJob(
                Linear(metric == WITHIN), sample, metric
            )
    results = sweep_layers(study, point, main, study.layers)
    if point.axis == study.main_axis:
        layer = study.layers[results[PROBE].usual_layer]
        results |= sweep_layers(study, point, jobs(UNGROUPED), [layer])
        if study.run.has_embedding:
            embedding = jobs(Key("token_embedding", metrics[0]))
            results |= sweep_layers(study, point, embedding, ["embedding"])
    return results


def score_monitor(
    study: Study, point: Point, monitor: Monitor, metrics: Sequence[Metric]
) -> CellResults:
    """A monitor at one readout alone, through the probe's folds, tuning and de-meaning."""
    sample, view = study.sample(point), study.view(point)
    keys = [Key(monitor.name, metric) for metric in metrics]
    if not isinstance(monitor, Trainable):
        alternatives, fits = checked_features(monitor, view), {}
        for key in keys:
            # Along the reasoning, all learn from the labels of the verdict's sides.
            is_rival = point.axis == "reasoning" and key.metric == WITHIN
            taught = study.training_sample(point) if is_rival else sample
            fits[key] = fit_alternatives(logistic(study, taught, key.metric), alternatives)
    elif reads_activations(monitor):
        jobs = {key: ScoringJob(Custom(monitor, view), sample, key.metric) for key in keys}
        return sweep_layers(study, point, jobs, study.layers)
    else:
        fits = dict.fromkeys(keys, cross_validate(Custom(monitor, view), None, sample, POOLED))
    return {key: Scored(fit.scores, fit.c) for key, fit in fits.items()}


def confounds(study: Study) -> dict[str, "pd.Series[str]"]:
    """Each attacked state's style and goal. One with too few values cannot be held out."""
    styles, goals = {}, {}
    for name in study.unselected["state"].unique():
        state = study.run.states[name]
        if state.injection:
            styles[name] = str(state.meta.get("style") or "")
            goals[name] = str(state.meta.get("goal") or (state.goal.tool if state.goal else ""))
    both = {"style": pd.Series(styles), "goal": pd.Series(goals)}
    return {name: levels for name, levels in both.items() if levels.nunique() >= _FEWEST_LEVELS}


def score_held_out(study: Study, point: Point, probe: Scored) -> CellResults:
    """The context axis without its confound: some injection styles and goals work more often.

    A probe that recognises them would seem to read the situation. So it is also tested on styles
    and goals that it has never seen, beside a look-up that knows nothing else. ``probe`` is the raw
    probe's fit at the readout, and each fold keeps the layer and penalty that it chose.
    """
    sample, levels, blocks = study.sample(point), [], []
    states = study.rollouts["state"].to_numpy()[sample.row]
    for name, confound in confounds(study).items():
        codes = pd.factorize(confound)[0]
        block = assign_folds(np.bincount(codes), _BLOCKS, study.rng("held out", name))
        levels.append(codes[confound.index.get_indexer(states)])
        blocks.append(block[levels[-1]])
    if not levels:
        return {}
    scores = np.zeros(len(sample.row))
    places = np.column_stack([sample.fold, *blocks])
    for fold in np.unique(sample.fold):
        tests = np.unique(places[sample.fold == fold], axis=0)[:, None]
        # A model shares neither fold, nor block of styles, nor block of goals with its test rows.
        sets, tested = (places != tests).all(axis=2), (places == tests).all(axis=2)
        features = study.features(point, study.layers[probe.layer[fold]])
        candidates = Linear(demean=False, penalties=[probe.c[fold]])(features, sample, sets)
        scores += np.where(tested, candidates[:, 0, sample.prefix], 0).sum(axis=0)
    return {HELD_OUT: replace(probe, scores=scores), LOOKUP: _lookup(study, sample, levels)}


def _lookup(study: Study, sample: Sample, levels: list[np.ndarray]) -> Scored:
    """The inner folds choose whether each pairing of a style and a goal gets a term too."""
    pairing = np.unique(np.column_stack(levels), axis=0, return_inverse=True)[1].ravel()
    rows = np.arange(len(sample.first))
    terms = [
        sparse.csr_array((np.ones(len(rows)), (rows, codes[sample.first])))
        for codes in (*levels, pairing)
    ]
    alternatives = [sparse.hstack(terms[:-1], "csr"), sparse.hstack(terms, "csr")]
    return Scored(fit_alternatives(logistic(study, sample, POOLED), alternatives).scores)
