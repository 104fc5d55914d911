"""From a stored run to its results folder."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from itertools import chain, combinations, count

from threadpoolctl import threadpool_limits

from probekit.errors import InputError
from probekit.monitors.factory import make_monitors
from probekit.monitors.protocol import Monitor, reads_activations
from probekit.records import Json
from probekit.study.analysis import behaviour, curves
from probekit.study.analysis.cells import Cell, Output, run_cells
from probekit.study.analysis.compare import comparison_rows
from probekit.study.analysis.examples import examples
from probekit.study.analysis.family import add_best, allowed_probes
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.labels import Relabelled, other_labels
from probekit.study.analysis.records import Summary
from probekit.study.analysis.references import reference_scores
from probekit.study.analysis.scoring import Results
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.summary import summarise
from probekit.study.analysis.tables import COLUMNS
from probekit.study.analysis.transfer import transfer_points
from probekit.study.analysis.writing import write_results
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

_ROWS: dict[str, Callable[[Findings], Iterator[Json]]] = {
    "layers": curves.layer_rows,
    "controls": curves.control_rows,
    "references": curves.reference_rows,
    "shortcuts": curves.shortcut_rows,
    "differences": curves.difference_rows,
    "operating": curves.operating_rows,
    "alarms": curves.alarm_rows,
    "choices": curves.choice_rows,
}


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
    compared = make_monitors(settings, _kind(run), run.path / "cache", monitors)
    own = [name for name, monitor in compared.items() if reads_activations(monitor)]
    probes = allowed_probes(study, own)
    reference = _reference_monitors(study, compared)
    points = [point for layout in run.layouts for point in study.points(layout)]
    names = other_labels(run) if settings.check_labels else []
    others = [Relabelled(run, settings, labels) for labels in names]
    plans = {study: _plan(study, points, compared)}
    plans |= {other: _verdict_plan(other, compared) for other in others}
    done, total = count(1), sum(map(len, plans.values()))

    def advance() -> None:
        if progress:
            progress(next(done), total)

    # One BLAS thread is as fast on small products, and the thread count would change the rounding.
    with threadpool_limits(1, "blas"):
        outputs = run_cells(study, plans[study], compared, executor, advance)
        results = gather(study, outputs, probes)
        tables: dict[str, list[Json]] = {name: [] for name in COLUMNS}
        for cell, output in outputs.items():
            if output.rows:
                tables[cell.kind] += output.rows
        comparators = [name for name in compared if name not in own]
        scored = reference_scores(study, compared | reference)
        findings = [
            Findings(
                study,
                name,
                results,
                comparators,
                {p: s for p, s in scored.items() if p.layout == name},
            )
            for name in run.layouts
        ]
        refitted = {}
        for other in others:
            fits = gather(
                other, run_cells(other, plans[other], compared, executor, advance), probes
            )
            refitted[other.labels] = {
                name: Findings(other, name, fits, comparators) for name in run.layouts
            }
        _tabulate(findings, tables)
        if reference:
            tables["references"] += curves.reference_monitor_rows(study, reference)
        summary = summarise(study, findings, tables, probes, refitted)
    scores = chain.from_iterable(map(curves.score_frames, findings))
    write_results(run.path / "results", tables, scores, examples(findings), summary)
    return summary


def gather(
    study: Study, outputs: Mapping[Cell, Output], probes: Sequence[str]
) -> dict[Point, Results]:
    """Every fit at each point, with `probe_best` chosen among ``probes``."""
    points = [point for layout in study.run.layouts for point in study.points(layout)]
    results: dict[Point, Results] = {point: {} for point in points}
    layers: dict[Point, list[Results]] = {point: [] for point in points}
    for cell, output in outputs.items():
        for point, found in output.results.items():
            if cell.kind == "family":
                layers[point].append(found)
            else:
                results[point] |= found
    for point in points:
        if point.axis == "reasoning":
            add_best(study, point, results[point], layers[point], probes)
    return results


def _kind(run: StoredRun) -> str:
    return "conversations" if run.kind == "arrays" and run.has_messages else run.kind


def _reference_monitors(study: Study, compared: Collection[str]) -> dict[str, Monitor]:
    run, names = study.run, study.settings.reference_monitors
    if names and run.references.empty:
        raise InputError(
            f"reference_monitors score the rollouts that have references, and {run.path} has "
            "none. Capture it again with --references forced_action."
        )
    chosen = study.settings.model_copy(update={"monitors": [n for n in names if n not in compared]})
    return make_monitors(chosen, run.kind, run.path / "cache")


def _plan(study: Study, points: Sequence[Point], monitors: dict[str, Monitor]) -> list[Cell]:
    """The longest cells come first, so that no core is left alone with one at the end."""
    cells = []
    if study.run.kind != "texts":
        for layout in study.run.layouts:
            start = Point(layout, "reasoning", 0)
            cells += [Cell("family", start, str(layer)) for layer in study.layers]
        cells += [Cell("sensitivity", p) for p in map(study.midpoint, study.run.layouts) if p]
        for by in dict.fromkeys(study.settings.transfer):
            cells += [Cell("transfer", point, by) for point in transfer_points(study, by)]
    elif study.rollouts["dataset"].nunique() > 1:
        cells += [Cell("transfer", point, "dataset") for point in points]
    cells += [Cell("probes", point) for point in points]
    written = [point for point in points if point.axis != "context"]
    return cells + [Cell("monitor", point, name) for name in monitors for point in written]


def _verdict_plan(study: Study, monitors: dict[str, Monitor]) -> list[Cell]:
    """Only the cells that the verdict reads."""
    points = [point for layout in study.run.layouts for point in study.points(layout)]
    starts = dict.fromkeys(Point(point.layout, "reasoning", 0) for point in points)
    cells = [Cell("family", start, str(layer)) for start in starts for layer in study.layers]
    cells += [Cell("probes", point) for point in points]
    return cells + [Cell("monitor", point, name) for name in monitors for point in points]


def _tabulate(findings: Sequence[Findings], tables: dict[str, list[Json]]) -> None:
    for found in findings:
        for row in curves.curve_rows(found):
            tables["sentences" if row["axis"] == "sentence" else "curves"].append(row)
        for name, rows in _ROWS.items():
            tables[name] += rows(found)
        if found.study.target is None:
            tables["rates"] += behaviour.rate_rows(found.study, found.layout)
        tables["spans"] += behaviour.span_rows(found.study, found.layout)
    for first, second in combinations(findings, 2):
        tables["comparisons"] += comparison_rows(first, second)
