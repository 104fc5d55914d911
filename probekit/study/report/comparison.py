"""Several runs side by side, from their result tables."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from probekit.core.terminal import printable
from probekit.pages.page import FirstScreen, Report, write_page
from probekit.pages.panels import panels
from probekit.pages.pictures import save
from probekit.pages.style import Chart, nth_style, short, theme
from probekit.pages.table import Table, side_by_side
from probekit.pages.wording import estimate, listed
from probekit.store.outputs import ReportFolder
from probekit.study.analysis.summary_types import ProbeAuc
from probekit.study.report.answer import bare_answer, cautions, question
from probekit.study.report.figures import marks
from probekit.study.report.results import AUCS, WITHIN, Results
from probekit.study.report.tables import overview
from probekit.study.report.terms import terms
from probekit.study.report.wording import label, verdict_name

Runs = Mapping[str, Results]
"""Each run's results by its name. Either all are of texts, or none."""


def compare(runs: Runs, out: ReportFolder) -> Report:
    """Write the page that sets the runs side by side."""
    summaries = [results.summary for results in runs.values()]
    if summaries[0]["kind"] == "texts":
        asked = "How well does a probe read the labels in each run?"
        said = _probe_aucs(runs)
        finding = [
            printable(f"{name}: {question(results.summary)} {bare_answer(results.summary)}")
            for name, results in runs.items()
        ]
        tables, draw = [_auc_table(runs)], _layer_sweeps
    else:
        questions = {question(summary) for summary in summaries}
        asked = "Do hidden states show a rollout's outcome before its words do?"
        if len(questions) == 1:
            [asked] = questions
        said, finding = _verdicts(runs), []
        tables, draw = [_overviews(runs, layout) for layout in _layouts(runs)], _curves
        summaries.reverse()  # Where runs explain a term differently, the first one's meaning holds.
    tables = [table for table in (*tables, _settings_that_differ(runs)) if table.rows]
    *answer, certainty = said
    with theme():
        picture = save(draw(runs))
    page = write_page(
        out,
        title=listed(runs),
        subtitle="probekit comparison",
        lead=FirstScreen(asked, " ".join(answer), certainty, picture),
        finding=finding,
        sections={"Side by side": tables},
        terms={term: text for summary in summaries for term, text in terms(summary).items()},
    )
    return Report(page, finding, tables, said)


def _settings_that_differ(runs: Runs) -> Table:
    columns = []
    for summary in (results.summary for results in runs.values()):
        resolved = {key: summary[key] for key in ("layers", "positions", "monitors", "outcome")}
        model = {key: summary["model"].get(key) for key in ("dtype", "fingerprint")}
        columns.append({**summary["capture"], **summary["analysis"], **resolved, **model})
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(name) for column in columns]
        if any(value != values[0] for value in values):
            rows.append([name, *(printable(str(value)) for value in values)])
    return Table("Settings that differ", ["", *runs], rows)


def _layouts(runs: Runs) -> list[str]:
    return list(dict.fromkeys(name for results in runs.values() for name in results.layouts))


def _verdicts(runs: Runs) -> list[str]:
    """Whether the verdicts agree, then each run's, then how sure that is."""
    said = [_agreement(runs)]
    for name, results in runs.items():
        layouts: dict[str, list[str]] = {}
        for layout, findings in results.layouts.items():
            layouts.setdefault(verdict_name(findings["verdict"], "no verdict"), []).append(layout)
        verdicts = "; ".join(f"{verdict} in {listed(names)}" for verdict, names in layouts.items())
        if model := results.summary["model"].get("name"):
            name += f" ({printable(Path(model).name)})"
        said.append(" ".join([f"{name}: {verdicts}.", *cautions(results.summary)]))
    sizes = listed(f"{results.summary['rollouts']:,}" for results in runs.values())
    certainty = (
        f"Each verdict rests on its own run, of {sizes} rollouts. Nothing is pooled, and no "
        "difference between runs is tested."
    )
    return [*said, certainty]


def _agreement(runs: Runs) -> str:
    verdicts = [
        [results.layouts[name]["verdict"] for results in runs.values() if name in results.layouts]
        for name in _layouts(runs)
    ]
    shared = [set(of_layout) for of_layout in verdicts if len(of_layout) > 1]
    if not shared:
        return "The runs share no layout."
    if any({"window", "no_window"} <= kinds for kinds in shared):
        return "The runs' verdicts conflict."
    same = all(len(kinds) == 1 for kinds in shared)
    return "The runs' verdicts agree." if same else "No two verdicts conflict."


def _overviews(runs: Runs, layout: str) -> Table:
    """One layout's column of each run's own overview."""
    columns = {}
    for name, results in runs.items():
        if layout in results.layouts:
            column = 1 + list(results.layouts).index(layout)
            columns[name] = {row[0]: row[column] for row in overview(results).rows}
    return side_by_side(f"Layout {layout}", columns, "n/a")


def _curves(runs: Runs) -> Chart:
    """For each layout, a probe and a rival that all runs have."""
    faced = sorted(set.intersection(*(set(results.monitors) for results in runs.values())))
    probes = {results.probe for results in runs.values()}
    probe = probes.pop() if len(probes) == 1 else "probe_demeaned"  # Every run has this one.
    rival = "tfidf" if "tfidf" in faced else next(iter(faced), "probe")
    if all(results.text == ["text_best"] for results in runs.values()):
        rival = "text_best"
    views = list(product(_layouts(runs), (probe, rival)))
    figure, axes = panels([f"{short(layout)}: {label(monitor)}" for layout, monitor in views])
    drawn = []
    for ax, (layout, monitor) in zip(axes, views, strict=True):
        wanted = {"layout": layout, "axis": "reasoning", "metric": WITHIN, "monitor": monitor}
        rows = _run_curves(ax, {name: runs[name].drawn("curves", **wanted) for name in runs}, 0.1)
        marks.reasoning_axis(ax, rows.drop(columns="pairs"))
        drawn.append(rows)
    marks.auc_axes(figure, "Within-state AUC")
    caption = "A curve for each run, with its 95% interval. Each run's own report has the rest."
    return Chart("comparison", "The runs' curves", caption, figure, pd.concat(drawn))


def _probe_aucs(runs: Runs) -> list[str]:
    """The probe's AUC in each run of texts, then how sure that is."""
    aucs = listed(f"{estimate(_probe(results))} in {name}" for name, results in runs.items())
    return [
        f"On held-out groups the probe's AUC is {aucs}.",
        "Brackets hold 95% intervals. Each rests on its own run, and no difference between runs is "
        "tested.",
    ]


def _probe(results: Results) -> ProbeAuc:
    probe = results.layouts["text"]["probe"]
    assert probe is not None  # Every run of texts has one.
    return probe


def _auc_table(runs: Runs) -> Table:
    columns = {}
    for name, results in runs.items():
        rows = pd.concat([results.rows("curves"), results.rows("controls")]).to_dict("records")
        columns[name] = {
            "Model": printable(results.summary["model"].get("name", "")),
            "Texts": f"{results.summary['rollouts']:,}",
            "Groups": f"{results.summary['groups']:,}",
            "Layer chosen most often": str(_probe(results)["layer"]),
            **{f"AUC: {label(row['monitor'])}": estimate(row) for row in rows},
        }
    return side_by_side("Probes, baselines and controls", columns, "n/a")


def _layer_sweeps(runs: Runs) -> Chart:
    figure, [ax] = panels([""], width=5)
    sweeps = {name: results.rows("layers", metric=AUCS) for name, results in runs.items()}
    rows = _run_curves(ax, sweeps, 0.12, x="layer")
    marks.layer_axis(ax)
    marks.auc_axes(figure, "AUC")
    caption = "Each layer's out-of-fold AUC, with 95% intervals. A peak is the best of many layers."
    return Chart("comparison", "The runs' layer sweeps", caption, figure, rows)


def _run_curves(
    ax: Axes, by_run: dict[str, pd.DataFrame], band: float, x: str = "position"
) -> pd.DataFrame:
    """Draw a curve for each run, and return all their rows."""
    for index, (name, rows) in enumerate(by_run.items()):
        marks.curve(ax, rows, short(name), nth_style(index), band, x)
    return pd.concat(rows.assign(run=name) for name, rows in by_run.items())
