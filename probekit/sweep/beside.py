"""Monitors that are too costly for a whole run, on the rollouts that have references."""

from collections.abc import Iterator, Mapping

from probekit.monitors.protocol import Monitor
from probekit.records import Json
from probekit.sweep.curves import place
from probekit.sweep.sample import WITHIN
from probekit.sweep.scoring import score_monitor, statistics
from probekit.sweep.study import Study


def beside_rows(study: Study, monitors: Mapping[str, Monitor]) -> Iterator[Json]:
    """Rows of references.csv. Each head is fitted on that subset, in the whole run's folds."""
    references = study.run.references
    for position in sorted(set(references["position"])) if monitors else ():
        subset = study.restricted(references["row"][references["position"] == position])
        points = (p for name in study.run.layouts for p in subset.points(name, "reasoning"))
        for point in (point for point in points if point.at == position):
            for monitor in monitors.values():
                [(key, scored)] = score_monitor(subset, point, monitor, [WITHIN]).items()
                auc = subset.sample(point).auc(WITHIN, scored.scores)
                yield place(study, point, key) | statistics(auc)
