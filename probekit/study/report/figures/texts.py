"""Figures of a run of labelled texts."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from probekit.pages.style import GREY, Chart, mark_empty, panels, short, style_of
from probekit.pages.wording import estimate
from probekit.study.report.figures.maps import colour_bar, heat
from probekit.study.report.figures.marks import (
    NO_PAIRS,
    auc_axes,
    curve,
    interval_rows,
    rows_height,
)
from probekit.study.report.results import AUCS, Results, defined, select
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
    rows, further = (
        results.rows("layers", monitor="probe", metric=names) for names in (AUCS, [*_OF_NUMBERS])
    )
    if not defined(rows):
        return None
    baselines = select(results.rows("curves"), monitor=results.monitors).dropna(subset="value")
    figure, [ax, *others] = panels([""] * (1 + further["metric"].nunique()), columns=3)
    for other, (metric, own) in zip(others, further.groupby("metric", sort=False), strict=True):
        curve(other, own, "_", style_of("probe"), 0.25, x="layer")
        other.axhline(0, color=GREY, linewidth=0.6, zorder=1)
        other.set(xlabel="Layer", ylabel=_OF_NUMBERS[str(metric)])
        other.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    curve(ax, rows, label("probe"), style_of("probe"), 0.25, x="layer")
    for name, value in zip(baselines["monitor"], baselines["value"], strict=True):
        colour = style_of(name, results.series).colour
        ax.axhline(value, color=colour, linestyle="--", linewidth=0.9, label=short(label(name)))
    ax.set_xlabel("Layer")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    auc_axes(figure, "Concordance" if others else "AUC", [ax])
    caption = (
        "Each layer's out-of-fold result, with 95% intervals. A curve is descriptive: its peak is "
        "the best of many, and so reads high."
    )
    data = pd.concat([rows, further, baselines])
    return Chart("layers", "The layer sweep", caption, figure, data)


def text_transfer(results: Results) -> Chart | None:
    rows = results.transfer
    if not defined(rows):
        return None
    trains, tests = (list(dict.fromkeys(rows[column])) for column in ("train", "test"))
    monitors = [name for name in ("probe", "tfidf") if len(select(rows, monitor=name))]
    figure, axes = panels(["Probe" if name == "probe" else label(name) for name in monitors], 2.5)
    for ax, monitor in zip(axes, monitors, strict=True):
        table = select(rows, monitor=monitor).pivot(index="train", columns="test", values="value")
        names = {name: short(name, 16) for name in (*trains, *tests)}
        table = table.loc[trains, tests].rename(index=names, columns=names)
        heat(ax, table, 0.5, annot=len(tests) <= 8)
        ax.set(xlabel="Tested on", ylabel="Trained on")
    colour_bar(figure)
    caption = (
        "AUC when trained and tuned on one data set, or on all but the tested one. No tested group "
        "is ever trained on, even where data sets share it. Grey cells have too few groups."
    )
    return Chart("transfer", "Transfer between data sets", caption, figure, rows)


def _ranking(
    results: Results, rows: pd.DataFrame, name: str, title: str, caption: str
) -> Chart | None:
    if rows.empty:
        return None
    figure, [ax] = panels([""], rows_height(len(rows)) - 0.4, width=5)
    names = [short(label(monitor), 26) for monitor in rows["monitor"]]
    colours = [style_of(monitor, results.series).colour for monitor in rows["monitor"]]
    interval_rows(ax, rows, names, colours, [estimate(row) for row in rows.to_dict("records")])
    ax.axvline(0.5, color=GREY, linewidth=0.6)
    ax.set(xlim=(np.nanmin([0.42, *rows["value"], *rows["low"]]) - 0.03, 1.0), xlabel="AUC")
    if not defined(rows):
        mark_empty(ax, NO_PAIRS)
    return Chart(name, title, caption, figure, rows)
