"""Train on one layout, style, domain or data set, and test on each, with groups held out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from probekit.core.errors import InputError
from probekit.monitors.protocol import checked_features
from probekit.monitors.text import Tfidf
from probekit.stats.auc import Mask, Scores
from probekit.study.analysis.nested import Fit, choose_layer
from probekit.study.analysis.sample import POOLED, Sample, concatenate
from probekit.study.analysis.scoring import (
    DEMEANED,
    PROBE,
    Key,
    fit_alternatives,
    fit_layers,
    logistic,
)
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import Row
from probekit.study.store.hidden import Layer

MAX_LEVELS = 64
OTHERS = "(all others)"

LayerScores = Mapping[int | None, Scores | None]
"""Scores by layer, and under None at each fold's own choice. They are None without a fit."""


def tests(study: Study) -> Iterator[tuple[Point, str]]:
    """Where to test, and across what."""
    layouts, at = study.run.layouts, study.settings.transfer_position
    if study.main_axis == "text":
        if study.rollouts["dataset"].nunique() > 1:
            yield from ((point, "dataset") for point in study.points(layouts[0]))
        return
    for by in dict.fromkeys(study.settings.transfer):
        if at is not None and at not in study.run.positions:
            raise InputError(f"transfer_position = {at} is not one of {study.run.positions}.")
        levels = study.rollouts.loc[study.rollouts["labelled"], by].nunique()
        if levels > MAX_LEVELS:
            raise InputError(
                f"transfer by {by} handles {MAX_LEVELS} values, and this run has {levels}."
            )
        if levels < 2:
            continue
        for layout in layouts:
            point = study.midpoint(layout) if at is None else Point(layout, "reasoning", at)
            if point and point in study.points(layout, "reasoning"):
                yield point, by
                if by == "layout":  # That is one test, at the first layout that has pairs.
                    break


def transfer_rows(study: Study, point: Point, by: str) -> Iterator[Row]:
    rows = _across_datasets(study, point) if by == "dataset" else _across_levels(study, point, by)
    for row in rows:
        layout = row["test"] if by == "layout" else point.layout
        yield {"layout": layout, "axis": point.axis, "position": point.at, "by": by, **row}


def _across_levels(study: Study, point: Point, by: str) -> Iterator[Row]:
    """The probes' layer and penalty are tuned on the training level alone."""
    # Between layouts, all form one sample, in which a state counts anew in each layout.
    layouts = study.run.layouts if by == "layout" else [point.layout]
    points = [replace(point, layout=layout) for layout in layouts]
    sample = concatenate(list(map(study.sample, points)))
    level = study.rollouts[by].to_numpy()[sample.row]
    levels = {name: level == name for name in dict.fromkeys(level) if name}
    jobs = {
        (name, key): logistic(study, replace(sample, trainable=rows), key.metric)
        for name, rows in levels.items()
        for key in (DEMEANED, PROBE)
        if len(set(sample.outcome[rows])) == 2
    }

    def read(layer: Layer) -> np.ndarray:
        return np.concatenate([study.features(part, layer) for part in points])

    for (train, key), fits in fit_layers(study, point, jobs, study.layers, read).items():
        yield from _test_rows(sample, key, train, _layer_scores(study, sample, fits), levels)


def _across_datasets(study: Study, point: Point) -> Iterator[Row]:
    """Train the probe and a bag of words on each data set, and on all but each."""
    sample = study.sample(point)
    names = study.rollouts["dataset"].to_numpy()[sample.row]
    datasets = {name: names == name for name in dict.fromkeys(names)}
    plans = [(name, rows, datasets) for name, rows in datasets.items()]
    if len(datasets) > 2:
        plans += [(OTHERS, ~rows, {name: rows}) for name, rows in datasets.items()]
    jobs = {
        index: logistic(study, replace(sample, trainable=rows), POOLED)
        for index, (_, rows, _) in enumerate(plans)
        if sample.can_train(rows)
    }
    fits, tfidf = fit_layers(study, point, jobs, study.layers), Tfidf()
    words = checked_features(tfidf, study.view(point))
    for index, (train, _, tested) in enumerate(plans):
        probe: LayerScores = dict.fromkeys([None, *study.layers])
        baseline = None
        if index in jobs:
            probe = _layer_scores(study, sample, fits[index])
            baseline = fit_alternatives(jobs[index], words).scores
        yield from _test_rows(sample, PROBE, train, probe, tested)
        yield from _test_rows(sample, Key(tfidf.name, POOLED), train, {None: baseline}, tested)


def _layer_scores(study: Study, sample: Sample, fits: Sequence[Fit]) -> LayerScores:
    scores = [fit.scores for fit in (choose_layer(fits, sample)[0], *fits)]
    return dict(zip([None, *study.layers], scores, strict=True))


def _test_rows(
    sample: Sample, key: Key, train: str, by_layer: LayerScores, tested: Mapping[str, Mask]
) -> Iterator[Row]:
    """A row for each layer, tested part and measure."""
    names = sample.metric_names(key.metric)
    for layer, scores in by_layer.items():
        for test, rows in tested.items():
            where: Row = {"monitor": key.name, "train": train, "test": test, "layer": layer}
            measures = [] if scores is None else sample.measures(key.metric, scores, rows)
            for index, name in enumerate(names):
                yield {**where, "metric": name, **(measures[index] if measures else {})}
