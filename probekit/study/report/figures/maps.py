"""Heat maps: layers by positions, and transfer."""

import math

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.pages.panels import mark_empty, panels, panels_of
from probekit.pages.style import INK, PALE, Chart, short
from probekit.study.report.figures import marks
from probekit.study.report.results import POOLED, WITHIN, Results, defined, select
from probekit.study.report.wording import label

_METRICS = {WITHIN: "within-state", POOLED: "pooled"}
_MAX_ANNOTATED = 8


def layers(results: Results) -> Chart | None:
    rows = results.drawn("layers")
    if not defined(rows):
        return None
    pooled_axis = "context" if defined(select(rows, axis="context")) else "reasoning"
    kinds = [f"{pooled_axis}, pooled", "reasoning, within-state"]
    figure, grid = marks.layout_panels(results, rows, kinds, 2.5)
    for part, (left, right) in grid:
        column = "readout" if pooled_axis == "context" else "position"
        _layer_map(left, select(part, axis=pooled_axis, metric=POOLED), column, _reach(rows))
        _layer_map(right, select(part, axis="reasoning", metric=WITHIN), "position", _reach(rows))
    _colour_bar(figure)
    caption = (
        "Each layer's out-of-fold AUC. A dot marks a layer that most folds chose on their training "
        "data, and grey cells are undefined. The map is descriptive: its highest cell is the "
        "best of many, and so reads high."
    )
    return Chart("layers", "Layer by position", caption, figure, rows)


def transfer(results: Results) -> Chart | None:
    rows = results.transfer
    if not defined(rows):
        return None
    # Transfer between layouts is one test; the other kinds are run within each layout.
    rows = rows.assign(layout=rows["layout"].mask(rows["by"] == "layout", ""))
    titles, tables = [], []
    for (by, layout), test in rows.groupby(["by", "layout"], sort=False):
        kind = "By layout" if by == "layout" else f"{short(str(layout))}: by {by}"
        for metric, name in _METRICS.items():
            titles.append(f"{kind}, {name}")
            tables.append(_trained_by_tested(select(test, metric=metric)))
    figure, axes = panels(titles, 2.5)
    for ax, table in zip(axes, tables, strict=True):
        _transfer_map(ax, table, _reach(rows), annotate=max(table.shape) <= _MAX_ANNOTATED)
    _colour_bar(figure)
    caption = (
        "A probe trained on one layout, style or domain and tested on another, with groups still "
        f"held out, after {' or '.join(f'{at:g}' for at in sorted(set(rows['position'])))} "
        "reasoning tokens. Grey cells are undefined. The data have the intervals and the pairs."
    )
    return Chart("transfer", "Transfer", caption, figure, results.rows("transfer"))


def text_transfer(results: Results) -> Chart | None:
    rows = results.transfer
    if not defined(rows):
        return None
    trains, tests = (list(dict.fromkeys(rows[column])) for column in ("train", "test"))
    monitors = [name for name in ("probe", "tfidf") if len(select(rows, monitor=name))]
    figure, axes = panels(["Probe" if name == "probe" else label(name) for name in monitors], 2.5)
    for ax, monitor in zip(axes, monitors, strict=True):
        table = _trained_by_tested(select(rows, monitor=monitor)).loc[trains, tests]
        _transfer_map(ax, table, 0.5, annotate=len(tests) <= _MAX_ANNOTATED)
    _colour_bar(figure)
    caption = (
        "AUC when trained and tuned on one data set, or on all but the tested one. No tested group "
        "is ever trained on, even where data sets share it. Grey cells have too few groups."
    )
    return Chart("transfer", "Transfer between data sets", caption, figure, rows)


def _trained_by_tested(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.pivot(index="train", columns="test", values="value")


def _transfer_map(ax: Axes, table: pd.DataFrame, reach: float, *, annotate: bool) -> None:
    names = {name: short(name, 16) for name in (*table.index, *table.columns)}
    _heat(ax, table.rename(index=names, columns=names), reach, annotate)
    ax.set(xlabel="Tested on", ylabel="Trained on")


def _layer_map(ax: Axes, rows: pd.DataFrame, column: str, reach: float) -> None:
    order = list(dict.fromkeys(rows.sort_values("position")[column]))
    values, chosen = (
        rows.pivot(index="layer", columns=column, values=name)[order].iloc[::-1]
        for name in ("value", "chosen")
    )
    _heat(ax, values, reach)
    if defined(rows):
        most = ((chosen > chosen.sum() / 2) & values.notna()).to_numpy().nonzero()
        ax.plot(most[1] + 0.5, most[0] + 0.5, "o", color=INK, mec="white", mew=0.4, ms=2.6)
        if column == "readout":  # Each span is named once, at its middle readout.
            spans = [str(name).partition(":")[0] for name in order]
            places = pd.Series(range(len(spans))).groupby(spans).median() + 0.5
            names = [short(str(name).replace("_", " "), 14) for name in places.index]
            ax.set_xticks(places, names, rotation=35, ha="right", rotation_mode="anchor")
    ax.set_xlabel("Readouts, by span" if column == "readout" else "Reasoning tokens")
    ax.set_ylabel("Layer")


def _heat(ax: Axes, table: pd.DataFrame, reach: float, annot: bool = False) -> None:
    """A heat map of AUCs, on a diverging scale that runs ``reach`` to each side of chance."""
    if table.isna().all(axis=None):
        mark_empty(ax, marks.NO_PAIRS)
        ax.set(xticks=[], yticks=[])
        return
    scale = {"vmin": 0.5 - reach, "vmax": 0.5 + reach, "cmap": "vlag", "cbar": False}
    # Seaborn draws the whole figure to test its tick labels for overlap; hiding it skips that.
    ax.figure.set_visible(False)
    ticks = {"xticklabels": False, "yticklabels": False}
    sns.heatmap(table, ax=ax, annot=annot, fmt=".2f", annot_kws={"size": 6.5}, **scale, **ticks)
    ax.figure.set_visible(True)
    ax.set_facecolor("#cccccc" if table.isna().any(axis=None) else PALE)
    for axis, names in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        numeric = pd.api.types.is_numeric_dtype(names)
        shown = range(0, len(names), math.ceil(len(names) / (10 if numeric else 16)))
        texts = [f"{names[i]:g}" if numeric else names[i] for i in shown]
        slanted = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        style = slanted if axis is ax.xaxis and not numeric else {"rotation": 0}
        axis.set_ticks([i + 0.5 for i in shown], texts, **style)


def _reach(rows: pd.DataFrame) -> float:
    return float(max(0.2, (rows["value"] - 0.5).abs().max()))


def _colour_bar(figure: Figure) -> None:
    axes = panels_of(figure)
    meshes = [mesh for ax in axes for mesh in ax.collections]
    if meshes:
        bar = figure.colorbar(
            meshes[0], ax=axes, location="bottom", fraction=0.1 / figure.get_figheight(),
            aspect=30, pad=0.15 / figure.get_figheight(), label="AUC",
        )  # fmt: skip
        bar.ax.tick_params(length=2)
