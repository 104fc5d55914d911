"""From a stored run to its results folder."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain, combinations, count, product

from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.monitors.factory import make_monitors
from probekit.monitors.protocol import Monitor, reads_activations
from probekit.prompts.readouts import TWIN
from probekit.study.analysis import behaviour, curves
from probekit.study.analysis.cells import Cell, LayoutLabels, Output, run_cells
from probekit.study.analysis.compare import comparison_rows
from probekit.study.analysis.examples import examples
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.labels import OWN, labels_to_fit
from probekit.study.analysis.members import OPENING, Members, allowed_probes
from probekit.study.analysis.references import reference_scores
from probekit.study.analysis.scoring import Results
from probekit.study.analysis.sensitivity import control_labels
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import POOLINGS, Point, Study
from probekit.study.analysis.summary import summarise
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.tables import COLUMNS
from probekit.study.analysis.transfer import transfer_points
from probekit.study.analysis.twins import TwinCurves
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
    "aligned": curves.aligned_rows,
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
    comparators = [name for name in compared if name not in own]
    done = count(1)
    # One BLAS thread is as fast on small products, and the thread count would change the rounding.
    with threadpool_limits(1, "blas"):
        labels = labels_for(study)
        cells = [*side_cells(study, labels, probes, compared), *_other_cells(study, compared)]

        def advance() -> None:
            if progress:
                progress(next(done), len(cells))

        outputs = run_cells(study, labels, cells, compared, executor, advance)
        findings = [
            gather(study, layout, labels, outputs, probes, comparators) for layout in run.layouts
        ]
        findings = [
            replace(found, references=reference_scores(found, compared | reference))
            for found in findings
        ]
        tables: dict[str, list[Json]] = {name: [] for name in COLUMNS}
        tables["transfer"] = [row for output in outputs.values() for row in output.rows]
        _tabulate(findings, tables)
        if reference:
            tables["references"] += curves.reference_monitor_rows(study, reference)
        summary = summarise(study, findings, tables, probes)
    scores = chain.from_iterable(map(curves.score_frames, findings))
    write_results(run.path / "results", tables, scores, examples(findings), summary)
    return summary


def labels_for(study: Study) -> LayoutLabels:
    """For each layout that has both outcomes along its reasoning."""
    if study.run.kind == "texts":
        return {}
    return {
        layout: labels | control_labels(study, layout, labels[OWN])
        for layout, labels in labels_to_fit(study).items()
        if study.points(layout, "reasoning")
    }


def side_cells(
    study: Study, layouts: Iterable[str], probes: Sequence[str], monitors: Iterable[str]
) -> list[Cell]:
    """The cells that the verdict reads. They are the longest, so no core ends alone with one."""
    starts = [Point(layout, "reasoning", 0) for layout in layouts]
    poolings = [name for name in probes if name in POOLINGS]
    if OPENING in study.run.extra_readouts:
        poolings.append(OPENING)
    cells = [Cell("monitor", start, name) for name in monitors for start in starts]
    return cells + [Cell("pooling", *each) for each in product(starts, poolings, study.layers)]


def _other_cells(study: Study, monitors: Iterable[str]) -> list[Cell]:
    run, cells = study.run, []
    points = [point for layout in run.layouts for point in study.points(layout)]
    if run.kind != "texts":
        for by in dict.fromkeys(study.settings.transfer):
            cells += [Cell("transfer", point, by) for point in transfer_points(study, by)]
    elif study.rollouts["dataset"].nunique() > 1:
        cells += [Cell("transfer", point, "dataset") for point in points]
    for layout in run.layouts:
        if TwinCurves(study, layout).stacks:
            cells += [Cell("twins", Point(layout, "context", TWIN), "", n) for n in study.layers]
    apart = [point for point in points if point.axis in ("sentence", "text")]
    cells += [Cell("monitor", point, name) for name in monitors for point in apart]
    return cells + [Cell("probes", point) for point in points]


def gather(
    study: Study,
    layout: str,
    labels: LayoutLabels,
    outputs: Mapping[Cell, Output],
    probes: Sequence[str],
    comparators: Sequence[str],
) -> Findings:
    """Put one layout's cells together."""
    results: dict[Point, Results] = {point: {} for point in study.points(layout)}
    members: Members = {}
    of_twins: Members = {}
    for cell, output in outputs.items():
        if cell.point.layout == layout:
            (of_twins if cell.kind == "twins" else members).update(output.members)
            results.get(cell.point, {}).update(output.results)
    found = Findings(study, layout, results, comparators)
    if layout in labels:
        sides = Sides(study, layout, members, labels[layout], probes, comparators)
        for point in study.points(layout, "reasoning"):
            results[point] |= sides.results(point)
        found = replace(found, sides=sides)
    if of_twins:
        twins = TwinCurves(study, layout)
        found = replace(found, twins=twins, twin_curves=twins.curves(of_twins))
    return found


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


def _tabulate(findings: Sequence[Findings], tables: dict[str, list[Json]]) -> None:
    for found in findings:
        for row in curves.curve_rows(found):
            tables["sentences" if row["axis"] == "sentence" else "curves"].append(row)
        for name, rows in _ROWS.items():
            tables[name] += rows(found)
        tables["sensitivity"] += found.planted
        if found.study.target is None and len(found.study.rollouts):
            tables["rates"] += behaviour.rate_rows(found.study, found.layout)
        tables["spans"] += behaviour.span_rows(found.study, found.layout)
    for first, second in combinations(findings, 2):
        tables["comparisons"] += comparison_rows(first, second)
