"""Several runs of texts side by side."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.ticker import MaxNLocator

from probekit.core.terminal import printable
from probekit.pages.page import Lead, Report, save, write_page
from probekit.pages.style import Chart, nth_style, panels, short, theme
from probekit.pages.table import Table
from probekit.pages.wording import estimate, listed
from probekit.store.outputs import Output
from probekit.study.report.comparison import settings_that_differ
from probekit.study.report.figures.marks import auc_axes, curve
from probekit.study.report.of_texts import measures, question
from probekit.study.report.results import AUCS, Results
from probekit.study.report.terms import terms
from probekit.study.report.wording import label

_UNTESTED = (
    "Brackets hold 95% intervals. Each rests on its own run, and no difference between runs is "
    "tested."
)


def compare_texts(runs: Mapping[str, Results], out: Output) -> Report:
    tables = [table for table in (_aucs(runs), settings_that_differ(runs)) if table.rows]
    finding = []
    for name, results in runs.items():
        asked = [question(results.summary), results.layouts["text"]["reason"]]
        finding.append(printable(" ".join([f"{name}:", *asked, *measures(results.summary)])))
    aucs = (f"{estimate(one.layouts['text']['probe'])} in {name}" for name, one in runs.items())
    answer = f"On held-out groups the probe's AUC is {listed(aucs)}."
    with theme():
        picture = save(_layers(runs))
    page = write_page(
        out,
        title=listed(runs),
        subtitle="probekit comparison",
        lead=Lead("How well does a probe read the labels in each run?", answer, _UNTESTED, picture),
        finding=finding,
        sections={"Side by side": tables},
        terms={term: text for one in runs.values() for term, text in terms(one.summary).items()},
    )
    return Report(page, finding, tables, [answer, _UNTESTED])


def _aucs(runs: Mapping[str, Results]) -> Table:
    columns = []
    for results in runs.values():
        summary, rows = results.summary, [results.rows("curves"), results.rows("controls")]
        facts = {
            "Model": printable(summary["model"].get("name", "")),
            "Texts": f"{summary['rollouts']:,}",
            "Groups": f"{summary['groups']:,}",
            "Layer chosen most often": str(results.layouts["text"]["probe"]["layer"]),
        }
        records = pd.concat(rows).to_dict("records")
        columns.append(facts | {f"AUC: {label(row['monitor'])}": estimate(row) for row in records})
    names = dict.fromkeys(name for column in columns for name in column)
    body = [[name, *(column.get(name, "n/a") for column in columns)] for name in names]
    return Table("Probes, baselines and controls", ["", *runs], body)


def _layers(runs: Mapping[str, Results]) -> Chart:
    figure, [ax] = panels([""], width=5)
    each = {name: results.rows("layers", metric=AUCS) for name, results in runs.items()}
    for index, (name, rows) in enumerate(each.items()):
        curve(ax, rows, short(name), nth_style(index), 0.12, x="layer")
    ax.set_xlabel("Layer")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    data = pd.concat([rows.assign(run=name) for name, rows in each.items()])
    auc_axes(figure, "AUC")
    caption = "Each layer's out-of-fold AUC, with 95% intervals. A peak is the best of many layers."
    return Chart("comparison", "The runs' layer sweeps", caption, figure, data)
