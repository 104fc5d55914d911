"""From a stored run to its results folder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor

from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.monitors.factory import make_monitors
from probekit.monitors.protocol import Monitor, reads_activations
from probekit.study.analysis.cells import Cell, CellOutput, other_cells, run_cells, side_cells
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.label_sets import LabelSets, label_sets
from probekit.study.analysis.members import Members, allowed_probes
from probekit.study.analysis.references import reference_scores
from probekit.study.analysis.rows import reference_monitor_rows, tabulate
from probekit.study.analysis.scoring import CellResults
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.summary import summarise
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.twins import TwinCurves
from probekit.study.analysis.writing import write_results
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun


def analyze(
    run: StoredRun,
    settings: AnalysisSettings,
    *,
    monitors: Sequence[Monitor] = (),
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Summary:
    """Write ``run.path / "results"`` and return the summary. Finished cells are not repeated.

    ``monitors`` are used in addition to those that the settings name. They, and the monitors that
    hold a model, always run in the calling thread; every other cell goes to ``executor``, or to
    one thread a core. ``progress`` is called with the cells done and their total.
    """
    study = Study(run, settings)
    study.check()
    kind = "conversations" if run.kind == "arrays" and run.has_messages else run.kind
    all_monitors = make_monitors(settings, kind, run.path / "cache", monitors)
    text_monitors = [
        name for name, monitor in all_monitors.items() if not reads_activations(monitor)
    ]
    probes = allowed_probes(study, [name for name in all_monitors if name not in text_monitors])
    reference_monitors = _reference_monitors(study, all_monitors)
    judge = (all_monitors | reference_monitors).get("judge")
    # One BLAS thread is as fast on small products, and the thread count would change the rounding.
    with threadpool_limits(1, "blas"):
        labels = label_sets(study)
        cells = side_cells(study, labels, probes, all_monitors) + other_cells(study, all_monitors)
        outputs = run_cells(study, labels, cells, all_monitors, executor, progress)
        layouts = [
            _gather(study, layout, labels, outputs, probes, text_monitors, judge)
            for layout in run.layouts
        ]
        tables = tabulate(layouts)
        tables["transfer"] = [row for output in outputs.values() for row in output.rows]
        if reference_monitors:
            tables["references"] += reference_monitor_rows(study, reference_monitors.values())
        summary = summarise(layouts, probes)
    write_results(layouts, tables, summary)
    return summary


def _gather(
    study: Study,
    layout: str,
    labels: LabelSets,
    outputs: Mapping[Cell, CellOutput],
    probes: Sequence[str],
    text_monitors: Sequence[str],
    judge: Monitor | None,
) -> Findings:
    """Put one layout's cells together, and combine its members into the two sides."""
    results: dict[Point, CellResults] = {point: {} for point in study.points(layout)}
    members, of_twins = Members(), Members()
    for cell, output in outputs.items():
        if cell.point.layout != layout:
            continue
        if cell.kind == "twins":
            of_twins |= output.members
        elif output.members:
            members |= output.members
        else:
            results[cell.point] |= output.results
    sides, references = None, {}
    if layout in labels:
        sides = Sides(study, layout, members, labels[layout], probes, text_monitors)
        for point, combined in sides.results(study.points(layout, "reasoning")).items():
            results[point] |= combined
        references = reference_scores(sides, judge)
    twins = TwinCurves(study, layout) if of_twins else None
    twin_curves = twins.curves(of_twins) if twins else {}
    return Findings(study, layout, results, text_monitors, sides, twins, twin_curves, references)


def _reference_monitors(study: Study, all_monitors: Collection[str]) -> dict[str, Monitor]:
    run, names = study.run, study.settings.reference_monitors
    if names and run.references.empty:
        raise InputError(
            f"reference_monitors score the rollouts that have references, and {run.path} has "
            "none. Capture it again with --references forced_action."
        )
    chosen = study.settings.model_copy(
        update={"monitors": [n for n in names if n not in all_monitors]}
    )
    return make_monitors(chosen, run.kind, run.path / "cache")
