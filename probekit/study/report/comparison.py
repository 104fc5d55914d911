"""Several runs side by side, from their result tables."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.pages.page import Lead, Report, save, write_page
from probekit.pages.style import Chart, nth_style, paired_panels, short, theme
from probekit.pages.table import Table
from probekit.pages.wording import listed
from probekit.store.outputs import Output
from probekit.study.analysis.records import Summary
from probekit.study.report.answer import cautions, question
from probekit.study.report.figures.marks import auc_axes, curve, reasoning_axis
from probekit.study.report.results import WITHIN, Results
from probekit.study.report.tables import overview
from probekit.study.report.terms import terms
from probekit.study.report.wording import VERDICTS, label

_MONITOR = "tfidf"
_QUESTION = "Do hidden states show a rollout's outcome before its words do?"


def compare(runs: Mapping[str, Results], out: Output) -> Report:
    """Write the page that sets the runs side by side."""
    tables = [*(_layout(runs, name) for name in _layouts(runs)), settings_that_differ(runs)]
    tables = [table for table in tables if table.rows]
    summaries = [results.summary for results in runs.values()]
    verdicts = [
        " ".join([f"{name}{_model(results)}: {_verdicts(results)}.", *cautions(results.summary)])
        for name, results in runs.items()
    ]
    sizes = listed(f"{summary['rollouts']:,}" for summary in summaries)
    certainty = (
        f"Each verdict rests on its own run, of {sizes} rollouts. Nothing is pooled, and no "
        "difference between runs is tested."
    )
    questions = {question(summary) for summary in summaries}
    asked = questions.pop() if len(questions) == 1 else _QUESTION
    with theme():
        picture = save(_curves(runs))
    page = write_page(
        out,
        title=listed(runs),
        subtitle="probekit comparison",
        lead=Lead(asked, " ".join([_agreement(runs), *verdicts]), certainty, picture),
        finding=[],
        sections={"Side by side": tables},
        terms={term: meaning for one in summaries[::-1] for term, meaning in terms(one).items()},
    )
    return Report(page, [], tables, [_agreement(runs), *verdicts, certainty])


def _agreement(runs: Mapping[str, Results]) -> str:
    verdicts = [
        [results.layouts[name]["verdict"] for results in runs.values() if name in results.layouts]
        for name in _layouts(runs)
    ]
    shared = [set(each) for each in verdicts if len(each) > 1]
    if not shared:
        return "The runs share no layout."
    if any({"window", "no_window"} <= each for each in shared):
        return "The runs' verdicts conflict."
    same = all(len(each) == 1 for each in shared)
    return "The runs' verdicts agree." if same else "No two verdicts conflict."


def _layouts(runs: Mapping[str, Results]) -> list[str]:
    return list(dict.fromkeys(name for results in runs.values() for name in results.layouts))


def _model(results: Results) -> str:
    name = results.summary["model"].get("name")
    return f" ({printable(Path(name).name)})" if name else ""


def _verdicts(results: Results) -> str:
    layouts: dict[str, list[str]] = {}
    for name, one in results.layouts.items():
        layouts.setdefault(VERDICTS.get(one["verdict"], "no verdict"), []).append(name)
    return "; ".join(f"{verdict} in {listed(names)}" for verdict, names in layouts.items())


def _layout(runs: Mapping[str, Results], layout: str) -> Table:
    """Each run's own overview, a column a run."""
    columns = {}
    for name, results in runs.items():
        table = overview(results)
        if layout in table.header[1:]:
            column = table.header.index(layout, 1)
            columns[name] = {row[0]: row[column] for row in table.rows}
    facts = dict.fromkeys(fact for column in columns.values() for fact in column)
    rows = [[fact, *(own.get(fact, "n/a") for own in columns.values())] for fact in facts]
    return Table(f"Layout {layout}", ["", *columns], rows)


def settings_that_differ(runs: Mapping[str, Results]) -> Table:
    def settings(summary: Summary) -> Json:
        resolved = {key: summary[key] for key in ("layers", "positions", "monitors", "outcome")}
        model = {key: summary["model"].get(key) for key in ("dtype", "fingerprint")}
        return dict(summary["capture"] | summary["analysis"] | resolved | model)

    each = [settings(results.summary) for results in runs.values()]
    rows = [
        [name, *(printable(str(own.get(name))) for own in each)]
        for name in dict.fromkeys(name for own in each for name in own)
        if any(own.get(name) != each[0].get(name) for own in each)
    ]
    return Table("Settings that differ", ["", *runs], rows)


def _curves(runs: Mapping[str, Results]) -> Chart:
    faced = sorted(set.intersection(*(set(results.monitors) for results in runs.values())))
    probes = {results.probe for results in runs.values()}
    probe = probes.pop() if len(probes) == 1 else "probe_demeaned"  # Every run has this one.
    rival = _MONITOR if _MONITOR in faced else next(iter(faced), "probe")
    if all(results.text == ["text_best"] for results in runs.values()):
        rival = "text_best"
    monitors = [probe, rival]
    figure, grid = paired_panels(_layouts(runs), [label(name) for name in monitors])
    drawn = []
    for layout, axes in grid:
        for ax, monitor in zip(axes, monitors, strict=True):
            wanted = {"layout": layout, "axis": "reasoning", "metric": WITHIN, "monitor": monitor}
            series = [results.drawn("curves", **wanted) for results in runs.values()]
            for index, (name, rows) in enumerate(zip(runs, series, strict=True)):
                curve(ax, rows, short(name), nth_style(index), 0.1)
                drawn.append(rows.assign(run=name))
            reasoning_axis(ax, pd.concat(series).drop(columns="pairs"))
    auc_axes(figure, "Within-state AUC")
    caption = "A curve for each run, with its 95% interval. Each run's own report has the rest."
    return Chart("comparison", "The runs' curves", caption, figure, pd.concat(drawn))
