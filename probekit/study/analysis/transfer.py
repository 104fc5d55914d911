"""Train on one layout, style, domain or data set, and test on each, with groups held out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.monitors.protocol import checked_features
from probekit.monitors.text import Tfidf
from probekit.stats.auc import Mask, Scores
from probekit.study.analysis.nested import Fit, choose_layer, cross_validate
from probekit.study.analysis.sample import POOLED, Metric, Sample
from probekit.study.analysis.scoring import DEMEANED, PROBE, Job, Reader, fit_layers, logistic
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.texts import can_train

MAX_LEVELS = 64
OTHERS = "(all others)"

LayerScores = Mapping[int | None, Scores | None]
"""Scores by layer, and under None at each fold's own choice. They are None without a fit."""


def transfer_points(study: Study, by: str) -> list[Point]:
    """Where to test. Transfer between layouts is one test, at the first layout that has pairs."""
    at, points = study.settings.transfer_position, []
    if at is not None and at not in study.run.positions:
        raise InputError(f"transfer_position = {at} is not one of {study.run.positions}.")
    levels = study.rollouts.loc[study.rollouts["labelled"], by].nunique()
    if levels > MAX_LEVELS:
        raise InputError(
            f"transfer by {by} handles {MAX_LEVELS} values, and this run has {levels}."
        )
    for layout in study.run.layouts if levels > 1 else []:
        point = study.midpoint(layout) if at is None else Point(layout, "reasoning", at)
        if point and point in study.points(layout, "reasoning"):
            points.append(point)
    return points[:1] if by == "layout" else points


def transfer(study: Study, point: Point, by: str) -> list[Json]:
    read: Reader | None = None
    sample = study.sample(point)
    if by == "layout":
        sample, read = _across_layouts(study, point)
    level = study.rollouts[by].to_numpy()[sample.row]
    levels = {name: level == name for name in dict.fromkeys(level) if name}
    # Layer and penalty are tuned on the training level alone.
    jobs = {
        (name, metric): Job(logistic(study, metric), replace(sample, trainable=rows))
        for name, rows in levels.items()
        for _, metric in (DEMEANED, PROBE)
        if len(set(sample.outcome[rows])) == 2
    }
    monitors = {metric: name for name, metric in (DEMEANED, PROBE)}
    table = []
    for (train, metric), fits in fit_layers(study, point, jobs, study.layers, read).items():
        where = {"layout": point.layout, "axis": point.axis, "position": point.at}
        where |= {"monitor": monitors[metric], "by": by, "train": train}
        for row in _test_rows(sample, metric, _layer_scores(study, sample, fits), levels):
            table.append(where | row | ({"layout": row["test"]} if by == "layout" else {}))
    return table


def transfer_texts(study: Study, point: Point) -> list[Json]:
    """Train on each data set, and on all but each. Groups are held out across data sets too."""
    sample, learner = study.sample(point), logistic(study, POOLED)
    names = study.rollouts["dataset"].to_numpy()[sample.row]
    datasets = {name: names == name for name in dict.fromkeys(names)}
    plans = [(name, rows, datasets) for name, rows in datasets.items()]
    if len(datasets) > 2:
        plans += [(OTHERS, ~rows, {name: rows}) for name, rows in datasets.items()]
    jobs = {
        (str(index), POOLED): Job(learner, replace(sample, trainable=rows))
        for index, (_, rows, _) in enumerate(plans)
        if can_train(sample, rows)
    }
    fits, tfidf = fit_layers(study, point, jobs, study.layers), Tfidf()
    words = checked_features(tfidf, study.view(point))
    where = {"layout": point.layout, "axis": point.axis, "position": point.at, "by": "dataset"}
    table = []
    for index, (train, _, tests) in enumerate(plans):
        key = (str(index), POOLED)
        probe: LayerScores = dict.fromkeys([None, *study.layers])
        baseline: LayerScores = {None: None}
        if key in jobs:
            probe = _layer_scores(study, sample, fits[key])
            word_fits = [cross_validate(learner, each, jobs[key].sample, POOLED) for each in words]
            baseline = {None: choose_layer(word_fits, sample)[0].scores}
        for monitor, scores in {PROBE[0]: probe, tfidf.name: baseline}.items():
            trained = where | {"monitor": monitor, "train": train}
            table += [trained | row for row in _test_rows(sample, POOLED, scores, tests)]
    return table


def _layer_scores(study: Study, sample: Sample, fits: Sequence[Fit]) -> LayerScores:
    scores: dict[int | None, Scores] = {None: choose_layer(fits, sample)[0].scores}
    scores.update(zip(study.layers, (fit.scores for fit in fits), strict=True))
    return scores


def _test_rows(
    sample: Sample, metric: Metric, by_layer: LayerScores, tests: Mapping[str, Mask]
) -> Iterator[Json]:
    """A row for each layer, tested part and measure."""
    names = sample.metric_names(metric)
    for layer, scores in by_layer.items():
        for test, rows in tests.items():
            values = [{}] * len(names) if scores is None else sample.measures(metric, scores, rows)
            for name, statistics in zip(names, values, strict=True):
                yield {"layer": layer, "test": test, "metric": name} | statistics


def _across_layouts(study: Study, point: Point) -> tuple[Sample, Reader]:
    """All layouts as one sample, in which a state counts anew in each layout."""
    points = [replace(point, layout=layout) for layout in study.run.layouts]
    parts = [study.sample(each) for each in points]
    starts = np.cumsum([0] + [len(part.slots) for part in parts])
    joined: Json = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("row", "outcome", "group", "fold", "trainable")
    }
    sample = replace(
        parts[0],
        **joined,
        state=np.concatenate([part.state * len(parts) + i for i, part in enumerate(parts)]),
        prefix=np.concatenate([part.prefix + starts[i] for i, part in enumerate(parts)]),
        slots=np.arange(starts[-1]),
    )
    return sample, lambda layer: np.concatenate([study.features(each, layer) for each in points])
