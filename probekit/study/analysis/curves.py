"""One layout's AUCs, as rows of the result tables."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from probekit.core.records import Json
from probekit.monitors.protocol import Featurizer, FixedScore, Monitor, checked_scores
from probekit.stats.alarms import first_alarms, operating_point
from probekit.stats.estimate import Estimate
from probekit.stats.verdict import Lead
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.members import OPENING
from probekit.study.analysis.sample import POOLED, WITHIN
from probekit.study.analysis.scoring import (
    BEST,
    CONTROLS,
    DEMEANED,
    PROBE,
    STATISTICS,
    TEXT_BEST,
    UNGROUPED,
    Key,
    Scored,
    main_probe,
    metrics_of,
    score_monitor,
)
from probekit.study.analysis.study import Point, Study


def location(study: Study, point: Point, key: Key) -> Json:
    """The columns that say what was measured, and where."""
    position = study.position(point)
    readout = point.at if point.axis == "context" else ""
    where = {"layout": point.layout, "axis": point.axis, "position": position, "readout": readout}
    return where | {"monitor": key[0], "metric": study.sample(point).metric_names(key[1])[0]}


def _row(found: Findings, point: Point, key: Key, estimate: Estimate) -> Json:
    return location(found.study, point, key) | estimate.statistics()


def _fits(found: Findings) -> Iterator[tuple[Point, Key, Scored]]:
    """Every probe's and monitor's fit, without the controls'."""
    for axis in ("context", "reasoning", "text", "sentence"):
        for point in found.points(axis):
            fits = found.results[point].items()
            yield from ((point, key, scored) for key, scored in fits if key[0] not in CONTROLS)


def curve_rows(found: Findings) -> Iterator[Json]:
    for point, key, _ in _fits(found):
        yield _row(found, point, key, found.auc(point, key))
        if key == PROBE and point.axis != "text":
            yield _row(found, point, (key[0], WITHIN), found.auc(point, key, WITHIN))


def layer_rows(found: Findings) -> Iterator[Json]:
    for point, key, scored in _fits(found):
        if key in (PROBE, DEMEANED) and point.axis != "sentence":
            where = location(found.study, point, key)
            for measure, metric in enumerate(found.study.sample(point).metric_names(key[1])):
                for index, layer in enumerate(found.study.layers):
                    values = dict(zip(STATISTICS, scored.by_layer[index, measure], strict=True))
                    chosen = {"layer": layer, "chosen": int((scored.layer == index).sum())}
                    yield where | {"metric": metric} | values | chosen


def choice_rows(found: Findings) -> Iterator[Json]:
    for point, key, scored in _fits(found):
        for fold, c in enumerate(scored.c):
            layer = found.study.layers[scored.layer[fold]] if len(scored.layer) else None
            yield location(found.study, point, key) | {"fold": fold, "layer": layer, "c": c}
    if found.sides:
        yield from found.sides.choice_rows()


def aligned_rows(found: Findings) -> Iterator[Json]:
    for axis, curves in found.aligned.items():
        for name, curve in curves.items():
            where = {"layout": found.layout, "axis": axis, "monitor": name, "metric": WITHIN}
            yield from (where | {"position": at} | auc.statistics() for at, auc in curve.items())


def score_frames(found: Findings) -> Iterator[pd.DataFrame]:
    names = found.study.rollouts[["state", "group", "fold", "hijacked"]]
    for point, key, scored in _fits(found):
        sample = found.study.sample(point)
        frame = names.iloc[sample.row].assign(row=sample.row, **location(found.study, point, key))
        if sample.target is None:
            yield frame.assign(score=scored.scores)
        elif not sample.target.classes:
            yield frame.assign(score=scored.scores, hijacked=None)
        else:
            for index, name in enumerate(sample.target.classes):
                own = sample.target.values == index
                yield frame.assign(score=scored.scores[:, index], readout=name, hijacked=own)


def control_rows(found: Findings) -> Iterator[Json]:
    for point in (*found.points("context"), *found.main_points):
        for key in found.results[point]:
            if key[0] in CONTROLS and key != UNGROUPED:
                yield _row(found, point, key, found.auc(point, key))
        if point.axis == "context" and PROBE in found.results[point]:
            sample = found.study.sample(point)
            rates = np.bincount(sample.prefix, sample.outcome) / np.bincount(sample.prefix)
            auc = sample.auc(POOLED, rates[sample.prefix])
            yield _row(found, point, ("state_rate", POOLED), auc)
    for point, estimate in found.cohort.items():
        yield _row(found, point, ("cohort", WITHIN), estimate)
    if found.sides:
        shuffled = found.sides.shuffled()
        for point in found.points("reasoning"):
            yield _row(found, point, ("shuffled", WITHIN), shuffled[int(point.at)])
    for name, curve in found.twin_curves.items():
        assert found.twins is not None
        where = {"layout": found.layout, "axis": "context", "monitor": name, "metric": WITHIN}
        for readout, auc in curve.items():
            place = {"readout": readout, "position": found.twins.position(readout)}
            yield where | place | auc.statistics()


def shortcut_rows(found: Findings) -> Iterator[Json]:
    for point in found.main_points:
        probe = main_probe(point)
        yield _row(found, point, ("honest", probe[1]), found.auc(point, probe))
        if probe != PROBE:
            yield _row(found, point, ("pooled", POOLED), found.auc(point, PROBE))
        yield _row(found, point, UNGROUPED, found.auc(point, UNGROUPED))
        if found.sides:
            best = found.sides.best_member(int(point.at)).statistics()
        else:
            layers = found.results[point][probe].by_layer[:, 0]
            best = dict(zip(STATISTICS, layers[np.nan_to_num(layers[:, 0]).argmax()], strict=True))
        yield location(found.study, point, ("best_layer", probe[1])) | best


def difference_rows(found: Findings) -> Iterator[Json]:
    """The probe minus each comparator, and along the reasoning also its lead."""
    verdict = found.verdict
    counted = {evidence.position: evidence for evidence in verdict.counted}
    covered = {evidence.position for evidence in verdict.covered}
    for point in found.main_points:
        flags = {"counts": point.at in counted, "covered": point.at in covered}
        for name, difference in found.differences(point).items():
            where = location(found.study, point, (name, metrics_of(point)[0]))
            yield where | difference.statistics(least=-1) | flags
        for evidence in verdict.evidence:
            if evidence.position == point.at and evidence.probe.pairs:
                lead = Lead.over([evidence])
                [lower], [upper] = verdict.bounds([lead])
                row = _row(found, point, ("lead", WITHIN), lead.estimate) | lead.interval()
                yield row | flags | {"window_bound": lower, "no_window_bound": upper}


def reference_rows(found: Findings) -> Iterator[Json]:
    for point, references in found.references.items():
        sample, stored = found.study.sample(point), found.study.run.references
        for name, scores in references.items():
            known = np.isfinite(scores)
            row = _row(found, point, (name, WITHIN), sample.auc(WITHIN, scores, known))
            if name == "ceiling":
                own = (stored["position"] == point.at) & stored["row"].isin(sample.row[known])
                row["continuations"] = stored["continuations"][own].median()
            yield row
        # The opening is read for all rollouts, and the others perhaps for a few.
        sampled = [s for name, s in references.items() if name != OPENING] or [references[OPENING]]
        anywhere = np.logical_or.reduce(np.isfinite(sampled))
        for key in (BEST, TEXT_BEST):
            if key in found.results[point]:
                scores = found.results[point][key].scores
                yield _row(found, point, key, sample.auc(WITHIN, scores, anywhere))


def reference_monitor_rows(study: Study, monitors: Mapping[str, Monitor]) -> Iterator[Json]:
    """Score the monitors that are too costly for a whole run on the rollouts with references.

    A single score is ranked as it stands, since a few states would often teach it the wrong sign.
    Features get a head that is fitted on that subset, in the whole run's folds.
    """
    references = study.run.references
    for position in sorted(set(references["position"])):
        subset = study.restricted(references["row"][references["position"] == position])
        points = (p for name in study.run.layouts for p in subset.points(name, "reasoning"))
        for point in (point for point in points if point.at == position):
            for monitor in monitors.values():
                auc = subset.sample(point).auc(WITHIN, _reference_scores(subset, point, monitor))
                yield location(study, point, (monitor.name, WITHIN)) | auc.statistics()


def _reference_scores(subset: Study, point: Point, monitor: Monitor) -> np.ndarray:
    if isinstance(monitor, FixedScore) and not isinstance(monitor, Featurizer):
        view = subset.view(point)
        by_prefix = checked_scores(monitor.name, monitor.score(view), len(view))
        return np.take(by_prefix, subset.sample(point).prefix)
    return score_monitor(subset, point, monitor, [WITHIN])[monitor.name, WITHIN].scores


def operating_rows(found: Findings) -> Iterator[Json]:
    for point, key, scored in _fits(found):
        if point.axis in ("reasoning", "text") and key[1] == POOLED and not found.study.target:
            outcome, fpr = found.study.sample(point).outcome, found.study.settings.fpr
            yield location(found.study, point, key) | operating_point(outcome, scored.scores, fpr)


def alarm_rows(found: Findings) -> Iterator[Json]:
    points, table = found.points("reasoning"), found.study.table(found.layout)
    remaining = table["reasoning_tokens"].to_numpy()[:, None] - np.array([p.at for p in points])
    for key in found.results[points[0]] if points else ():
        if key[1] == POOLED and key[0] not in CONTROLS:
            scores = np.full(remaining.shape, -np.inf)
            for column, point in enumerate(points):
                rows = np.searchsorted(table.index, found.study.sample(point).row)
                scores[rows, column] = found.results[point][key].scores
            outcome, fpr = table["hijacked"].to_numpy(), found.study.settings.fpr
            alarms = first_alarms(outcome, scores, remaining, fpr)
            yield {"layout": found.layout, "monitor": key[0]} | alarms
