"""The figures and tables of a run of labelled texts."""

import numpy as np
import pandas as pd

from probekit.pages.panels import panels
from probekit.pages.style import GREY, Chart, short, style_of
from probekit.pages.table import Table
from probekit.pages.wording import estimate
from probekit.study.report.figures import marks
from probekit.study.report.results import AUCS, Results, defined, plain, select
from probekit.study.report.wording import label

_OF_NUMBERS = {"r2": "R²", "spearman": "Rank correlation"}


def text_monitors(results: Results) -> Chart | None:
    caption = (
        "Out-of-fold AUC with 95% intervals, on the same folds for all. The probe's layer is "
        "chosen on the training folds alone. Shuffled labels must stay at chance, and the "
        "token-embedding probe shows what the model's blocks were not needed for."
    )
    rows = pd.concat([results.rows("curves"), results.rows("controls")])
    return _ranking(results, rows, "monitors", "The probe against the text baselines", caption)


def text_shortcuts(results: Results) -> Chart | None:
    caption = "The same data with folds that ignore groups, or the layer picked on test scores."
    title = "What the usual shortcuts would have claimed"
    return _ranking(results, results.rows("shortcuts"), "shortcuts", title, caption)


def text_layers(results: Results) -> Chart | None:
    rows = results.rows("layers", monitor="probe", metric=AUCS)
    further = results.rows("layers", monitor="probe", metric=list(_OF_NUMBERS))
    if not defined(rows):
        return None
    baselines = select(results.rows("curves"), monitor=results.monitors).dropna(subset="value")
    figure, [ax, *others] = panels([""] * (1 + further["metric"].nunique()), columns=3)
    for other, (metric, part) in zip(others, further.groupby("metric", sort=False), strict=True):
        marks.curve(other, part, "_", style_of("probe"), 0.25, x="layer")
        other.axhline(0, color=GREY, linewidth=0.6, zorder=1)
        other.set_ylabel(_OF_NUMBERS[str(metric)])
        marks.layer_axis(other)
    marks.curve(ax, rows, label("probe"), style_of("probe"), 0.25, x="layer")
    for name, value in zip(baselines["monitor"], baselines["value"], strict=True):
        colour = style_of(name, results.series).colour
        ax.axhline(value, color=colour, linestyle="--", linewidth=0.9, label=short(label(name)))
    marks.layer_axis(ax)
    marks.auc_axes(figure, "Concordance" if others else "AUC", [ax])
    caption = (
        "Each layer's out-of-fold result, with 95% intervals. A curve is descriptive: its peak is "
        "the best of many, and so reads high."
    )
    data = pd.concat([rows, further, baselines])
    return Chart("layers", "The layer sweep", caption, figure, data)


def class_table(results: Results) -> Table:
    [layout] = results.layouts.values()
    classes = (layout["target"] or {}).get("classes", ())
    rows = [[plain(auc["label"]), f"{auc['texts']:,}", estimate(auc)] for auc in classes]
    return Table("Each class against the rest", ["Class", "Texts", "Probe's AUC"], rows)


def transfer_table(results: Results) -> Table:
    rows = results.transfer
    probe, words = (select(rows, monitor=name).to_dict("records") for name in ("probe", "tfidf"))
    body = [
        [row["train"], row["test"], estimate(row), estimate(rival)]
        for row, rival in zip(probe, words, strict=True)
    ]
    header = ["Trained on", "Tested on", "Probe's AUC", "TF-IDF's AUC"]
    note = "An AUC well below 0.5 means that the direction is reversed in the other data set."
    return Table("Transfer, with 95% intervals", header, body, note, folded=len(body) > 16)


def _ranking(
    results: Results, rows: pd.DataFrame, name: str, title: str, caption: str
) -> Chart | None:
    if rows.empty:
        return None
    figure, [ax] = panels([""], marks.rows_height(len(rows)) - 0.4, width=5)
    marks.monitor_rows(ax, results, rows, [estimate(row) for row in rows.to_dict("records")], 26)
    ax.axvline(0.5, color=GREY, linewidth=0.6)
    ax.set(xlim=(np.nanmin([0.42, *rows["value"], *rows["low"]]) - 0.03, 1.0), xlabel="AUC")
    marks.explain_if_undefined(ax, rows)
    return Chart(name, title, caption, figure, rows)
