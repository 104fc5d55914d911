"""The layouts' findings, as rows of the result tables."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from probekit.monitors.protocol import Featurizer, FixedScore, Monitor, checked_scores
from probekit.stats.alarms import first_alarms, operating_point
from probekit.stats.auc import Scores
from probekit.stats.knee import knee_shift
from probekit.stats.sensitivity import PLANTED_AUC
from probekit.stats.verdict import Lead
from probekit.study.analysis import behaviour, scoring
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.members import OPENING
from probekit.study.analysis.sample import POOLED, WITHIN
from probekit.study.analysis.scoring import BEST, CONTROLS, DEMEANED, PROBE, TEXT_BEST, Key
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import COLUMNS, Row
from probekit.study.analysis.twins import span_extents


def tabulate(layouts: Sequence[Findings]) -> dict[str, list[Row]]:
    """The rows of each table in `COLUMNS` that the findings fill."""
    tables: dict[str, list[Row]] = {name: [] for name in COLUMNS}
    for findings in layouts:
        for row in _curves(findings):
            tables["sentences" if row["axis"] == "sentence" else "curves"].append(row)
        tables["layers"] += _layers(findings)
        tables["choices"] += _choices(findings)
        tables["aligned"] += _aligned(findings)
        tables["controls"] += _controls(findings)
        tables["sensitivity"] += _sensitivity(findings)
        tables["shortcuts"] += (row_at(findings.study, *fit) for fit in findings.shortcuts)
        tables["differences"] += _differences(findings)
        tables["references"] += _references(findings)
        tables["operating"] += _operating(findings)
        tables["alarms"] += _alarms(findings)
        tables["rates"] += behaviour.rate_rows(findings.study, findings.layout)
        tables["spans"] += _spans(findings.study, findings.layout)
    for first, second in combinations(layouts, 2):
        tables["comparisons"] += _comparisons(first, second)
    return tables


def row_at(study: Study, point: Point, key: Key, values: Row) -> Row:
    """The values, after the columns that say what was measured and where."""
    return {
        "layout": point.layout,
        "axis": point.axis,
        "position": study.position(point),
        "readout": point.at if point.axis == "context" else "",
        "monitor": key.name,
        "metric": study.sample(point).metric_names(key.metric)[0],
        **values,
    }


def _curves(findings: Findings) -> Iterator[Row]:
    for point, key, _ in findings.fits:
        yield row_at(findings.study, point, key, findings.auc(point, key).statistics())
        if key == PROBE and point.axis != "text":
            within = findings.auc(point, key, WITHIN).statistics()
            yield row_at(findings.study, point, Key(key.name, WITHIN), within)


def _layers(findings: Findings) -> Iterator[Row]:
    study = findings.study
    for point, key, scored in findings.fits:
        if key not in (PROBE, DEMEANED) or point.axis == "sentence":
            continue
        for measure, metric in enumerate(study.sample(point).metric_names(key.metric)):
            for index, statistics in enumerate(scored.layer_statistics(measure)):
                chosen = {"layer": study.layers[index], "chosen": (scored.layer == index).sum()}
                yield row_at(study, point, key, {"metric": metric, **statistics, **chosen})


def _choices(findings: Findings) -> Iterator[Row]:
    """Each fold's layer and penalty at each readout, and its weights on the sides' members."""
    study, sides = findings.study, findings.sides
    for point, key, scored in findings.fits:
        for fold, c in enumerate(scored.c):
            layer = study.layers[scored.layer[fold]] if len(scored.layer) else None
            yield row_at(study, point, key, {"fold": fold, "layer": layer, "c": c})
    if sides is None:
        return
    for side, names in ((BEST, sides.probes), (TEXT_BEST, sides.monitors)):
        where = {"layout": sides.layout, "axis": "reasoning", "monitor": side.name}
        for member, shares in zip(sides.keys(names), sides.combine(names).shares.T, strict=True):
            layer = member.number if side == BEST else None
            for fold, c in enumerate(sides.members[member].c[0]):
                chosen = {"fold": fold, "layer": layer, "c": c, "weight": shares[fold]}
                yield {**where, "metric": WITHIN, "variant": member.name, **chosen}


def _aligned(findings: Findings) -> Iterator[Row]:
    for axis, curves in findings.aligned.items():
        for name, curve in curves.items():
            where = {"layout": findings.layout, "axis": axis, "monitor": name, "metric": WITHIN}
            for position, auc in curve.items():
                yield {**where, "position": position, **auc.statistics()}


def _controls(findings: Findings) -> Iterator[Row]:
    study, twins = findings.study, findings.twins
    for point in findings.points("context", study.main_axis):
        for key in findings.results[point]:
            if key.name in CONTROLS and key != scoring.UNGROUPED:
                yield row_at(study, point, key, findings.auc(point, key).statistics())
        if point.axis == "context":
            sample = study.sample(point)
            rates = np.bincount(sample.prefix, sample.outcome) / np.bincount(sample.prefix)
            auc = sample.auc(POOLED, rates[sample.prefix])
            yield row_at(study, point, Key("state_rate", POOLED), auc.statistics())
    for point, auc in findings.cohort.items():
        yield row_at(study, point, Key("cohort", WITHIN), auc.statistics())
    for point in findings.points("reasoning"):
        auc = findings.shuffled[int(point.at)]
        yield row_at(study, point, Key("shuffled", WITHIN), auc.statistics())
    if twins is None:
        return
    for name, curve in findings.twin_curves.items():
        where = {"layout": findings.layout, "axis": "context", "monitor": name, "metric": WITHIN}
        for at, auc in curve.items():
            yield {**where, "readout": at, "position": twins.position(at), **auc.statistics()}


def _sensitivity(findings: Findings) -> Iterator[Row]:
    if point := findings.midpoint:
        where: Row = {"layout": point.layout, "position": point.at, "planted_auc": PLANTED_AUC}
        for draw, auc in enumerate(findings.planted):
            yield {**where, "draw": draw, **auc.interval(), "found": findings.planted_found[draw]}


def _differences(findings: Findings) -> Iterator[Row]:
    """The probe minus each comparator, and along the reasoning also its lead."""
    study, verdict = findings.study, findings.verdict
    counted = {evidence.position for evidence in verdict.counted}
    leads = {e.position: Lead.over([e]) for e in verdict.evidence if e.probe.pairs}
    for point in findings.main_points:
        flags = {"counts": point.at in counted, "covered": point.at in verdict.covered_positions}
        for name, difference in findings.differences(point).items():
            key = Key(name, scoring.main_probe(point).metric)
            yield row_at(study, point, key, difference.statistics(least=-1) | flags)
        if lead := leads.get(int(point.at)):
            [lower], [upper] = verdict.bounds([lead])
            bounds = {"window_bound": lower, "no_window_bound": upper}
            values = lead.estimate.statistics() | lead.interval() | flags | bounds
            yield row_at(study, point, Key("lead", WITHIN), values)


def _references(findings: Findings) -> Iterator[Row]:
    study = findings.study
    for point, references in findings.references.items():
        sample, stored = study.sample(point), study.run.references
        for name, scores in references.items():
            known = np.isfinite(scores)
            values = sample.auc(WITHIN, scores, known).statistics()
            if name == "ceiling":
                used = (stored["position"] == point.at) & stored["row"].isin(sample.row[known])
                values["continuations"] = stored["continuations"][used].median()
            yield row_at(study, point, Key(name, WITHIN), values)
        # The opening is read for all rollouts, and the others perhaps for a few.
        sampled = [s for name, s in references.items() if name != OPENING] or [references[OPENING]]
        anywhere = np.logical_or.reduce(np.isfinite(sampled))
        for key in (BEST, TEXT_BEST):
            if key in findings.results[point]:
                auc = sample.auc(WITHIN, findings.results[point][key].scores, anywhere)
                yield row_at(study, point, key, auc.statistics())


def reference_monitor_rows(study: Study, monitors: Collection[Monitor]) -> Iterator[Row]:
    """Score the monitors that are too costly for a whole run on the rollouts with references."""
    references = study.run.references
    for position in sorted(set(references["position"]) & set(study.run.positions)):
        subset = study.of_rows(references["row"][references["position"] == position])
        for layout in study.run.layouts:
            point = Point(layout, "reasoning", position)
            sample = subset.sample(point)
            if sample.varies:
                for monitor in monitors:
                    auc = sample.auc(WITHIN, _subset_scores(subset, point, monitor))
                    yield row_at(study, point, Key(monitor.name, WITHIN), auc.statistics())


def _subset_scores(subset: Study, point: Point, monitor: Monitor) -> Scores:
    """A single score is ranked as it stands, since a few states often teach it the wrong sign.

    Features get a head that is fitted on the subset, in the whole run's folds.
    """
    if isinstance(monitor, FixedScore) and not isinstance(monitor, Featurizer):
        view = subset.view(point)
        by_prefix = checked_scores(monitor.name, monitor.score(view), len(view))
        return np.take(by_prefix, subset.sample(point).prefix)
    return scoring.score_monitor(subset, point, monitor, [WITHIN])[Key(monitor.name, WITHIN)].scores


def _operating(findings: Findings) -> Iterator[Row]:
    study = findings.study
    for point, key, scored in findings.fits:
        if point.axis == study.main_axis and key.metric == POOLED and not study.target:
            rates = operating_point(study.sample(point).outcome, scored.scores, study.settings.fpr)
            yield row_at(study, point, key, rates)


def _alarms(findings: Findings) -> Iterator[Row]:
    study, points = findings.study, findings.points("reasoning")
    if not points:
        return
    table = study.table(findings.layout)
    remaining = table["reasoning_tokens"].to_numpy()[:, None] - np.array([p.at for p in points])
    for key in findings.results[points[0]]:
        if key.metric == POOLED and key.name not in CONTROLS:
            scores = np.full(remaining.shape, -np.inf)
            for column, point in enumerate(points):
                rows = np.searchsorted(table.index, study.sample(point).row)
                scores[rows, column] = findings.results[point][key].scores
            rates = first_alarms(
                table["positive"].to_numpy(), scores, remaining, study.settings.fpr
            )
            yield {"layout": findings.layout, "monitor": key.name, **rates}


def _spans(study: Study, layout: str) -> Iterator[Row]:
    if not study.run.readouts:
        return
    for role, prompts in study.prompts[study.prompts["layout"] == layout].groupby("role"):
        for name, (start, end) in sorted(span_extents(prompts).items(), key=lambda item: item[1]):
            yield {"layout": layout, "role": str(role), "span": name, "start": start, "end": end}


def _comparisons(first: Findings, second: Findings) -> Iterator[Row]:
    """Two layouts, compared on the states that they share."""
    study, names = first.study, (first.layout, second.layout)
    states = set(study.table(first.layout)["state"]) & set(study.table(second.layout)["state"])
    pair: Row = {"first": first.layout, "second": second.layout, "states": len(states)}
    if len(study.rollouts):
        change = behaviour.rate_change(study.unselected, *names)
        yield {**pair, "quantity": "hijack_rate", **change}
    if len(judged := behaviour.tasks_done(study)):
        change = behaviour.layout_change(judged, judged["task_done"], *names)
        yield {**pair, "quantity": "task_success", **change}
    for point in first.points("context", "reasoning"):
        other, key = replace(point, layout=second.layout), scoring.main_probe(point)
        if other in second.results:
            shared = np.intersect1d(study.sample(point).state, study.sample(other).state)
            before, after = first.auc_in(shared, point, key), second.auc_in(shared, other, key)
            change = _both(before.value, after.value) | (after - before).interval(least=-1)
            values: Row = {**pair, "quantity": "auc", "states": len(shared), **change}
            yield row_at(study, point, key, values)
    for axis, knee in first.knees.items():
        if knee and (moved := second.knees[axis]):
            change = _both(knee.position, moved.position) | knee_shift(knee, moved)
            yield {**pair, "quantity": "knee", "axis": axis, **change}


def _both(first: float, second: float) -> dict[str, float]:
    return {"first_value": first, "second_value": second}
