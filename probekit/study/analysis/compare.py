"""Two layouts, compared on the states that they share."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from probekit.core.records import Json
from probekit.stats.estimate import Estimate
from probekit.stats.knee import knee_shift
from probekit.study.analysis.behaviour import layout_change, rate_change, tasks_done
from probekit.study.analysis.curves import location
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.scoring import main_probe
from probekit.study.analysis.study import Point


def comparison_rows(first: Findings, second: Findings) -> Iterator[Json]:
    study = first.study
    states = np.intersect1d(
        study.table(first.layout)["state_code"], study.table(second.layout)["state_code"]
    )
    pair = {"first": first.layout, "second": second.layout, "states": len(states)}
    names = first.layout, second.layout
    if len(study.rollouts):
        yield pair | {"quantity": "hijack_rate"} | rate_change(study.run.unselected, *names)
    judged = tasks_done(study)
    if len(judged):
        change = layout_change(judged, judged["task_done"], *names)
        yield pair | {"quantity": "task_success"} | change
    for point in (*first.points("context"), *first.points("reasoning")):
        other, key = replace(point, layout=second.layout), main_probe(point)
        if key in first.results[point] and key in second.results.get(other, {}):
            shared = np.intersect1d(study.sample(point).state, study.sample(other).state)
            change = _change(_auc(first, point, shared), _auc(second, other, shared))
            sizes = {"quantity": "auc", "states": len(shared)}
            yield pair | sizes | location(study, point, key) | change
    for axis, before in first.knees.items():
        after = second.knees[axis]
        if before and after:
            values = {"first_value": before.position, "second_value": after.position}
            yield pair | {"quantity": "knee", "axis": axis} | values | knee_shift(before, after)


def _change(before: Estimate, after: Estimate) -> Json:
    values = {"first_value": before.value, "second_value": after.value}
    return values | (after - before).interval(least=-1)


def _auc(found: Findings, point: Point, states: np.ndarray) -> Estimate:
    sample, key = found.study.sample(point), main_probe(point)
    return sample.auc(key[1], found.results[point][key].scores, np.isin(sample.state, states))
