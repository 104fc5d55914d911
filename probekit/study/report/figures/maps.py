"""Heat maps: layers by positions, and transfer."""

import math
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.pages.style import (
    INK,
    PALE,
    Chart,
    mark_empty,
    paired_panels,
    panels,
    panels_of,
    short,
)
from probekit.study.report.figures.marks import NO_PAIRS
from probekit.study.report.results import POOLED, WITHIN, Results, defined, select

_METRICS = {WITHIN: "within-state", POOLED: "pooled"}
_MAX_ANNOTATED = 8


def layers(results: Results) -> Chart | None:
    rows = results.drawn("layers")
    if not defined(rows):
        return None
    pooled_axis = "context" if defined(select(rows, axis="context")) else "reasoning"
    views = {
        f"{pooled_axis}, pooled": (pooled_axis, POOLED),
        "reasoning, within-state": ("reasoning", WITHIN),
    }
    figure, grid = paired_panels(list(results.layouts), list(views), 2.5)
    for name, axes in grid:
        for ax, (axis, metric) in zip(axes, views.values(), strict=True):
            own = select(rows, layout=name, axis=axis, metric=metric)
            _layer_map(ax, own, "readout" if axis == "context" else "position", _reach(rows))
    colour_bar(figure)
    caption = (
        "Each layer's out-of-fold AUC. A dot marks a layer that most folds chose on their training "
        "data, and grey cells are undefined. The map is descriptive: its brightest cell is the "
        "best of many, and so reads high."
    )
    return Chart("layers", "Layer by position", caption, figure, rows)


def transfer(results: Results) -> Chart | None:
    rows = results.transfer
    if not defined(rows):
        return None
    # Transfer between layouts is one test; the other kinds are run within each layout.
    rows = rows.assign(within=[f"{short(name)}: by " for name in rows["layout"]])
    rows.loc[rows["by"] == "layout", ["within", "layout"]] = "By ", ""
    tests = [part for _, part in rows.groupby(["by", "layout"], sort=False)]
    blocks = [
        (select(part, metric=metric), part.iloc[0], metric) for part in tests for metric in _METRICS
    ]
    titles = [f"{first['within']}{first['by']}, {_METRICS[metric]}" for _, first, metric in blocks]
    figure, axes = panels(titles, 2.5)
    for ax, (block, _, _) in zip(axes, blocks, strict=True):
        table = block.pivot(index="train", columns="test", values="value")
        names = {name: short(name, 16) for name in (*table.index, *table.columns)}
        table = table.rename(index=names, columns=names)
        heat(ax, table, _reach(rows), annot=max(table.shape) <= _MAX_ANNOTATED)
        ax.set(xlabel="Tested on", ylabel="Trained on")
    colour_bar(figure)
    caption = (
        "A probe trained on one layout, style or domain and tested on another, with groups still "
        f"held out, after {' or '.join(f'{at:g}' for at in sorted(set(rows['position'])))} "
        "reasoning tokens. Grey cells are undefined. The data have the intervals and the pairs."
    )
    return Chart("transfer", "Transfer", caption, figure, results.rows("transfer"))


def _layer_map(ax: Axes, rows: pd.DataFrame, column: str, reach: float) -> None:
    order = list(dict.fromkeys(rows.sort_values("position")[column]))
    values, chosen = (
        rows.pivot(index="layer", columns=column, values=name)[order].iloc[::-1]
        for name in ("value", "chosen")
    )
    heat(ax, values, reach)
    if defined(rows):
        most = ((chosen > chosen.sum() / 2) & values.notna()).to_numpy().nonzero()
        ax.plot(most[1] + 0.5, most[0] + 0.5, "o", color=INK, mec="white", mew=0.4, ms=2.6)
        if column == "readout":
            _name_spans(ax, [str(name).partition(":")[0] for name in order])
    ax.set(
        xlabel="Readouts, by span" if column == "readout" else "Reasoning tokens", ylabel="Layer"
    )


def _name_spans(ax: Axes, spans: list[str]) -> None:
    """Label each span once, at its middle readout."""
    places = pd.Series(range(len(spans))).groupby(spans).median() + 0.5
    names = [short(str(name).replace("_", " "), 14) for name in places.index]
    ax.set_xticks(places, names, rotation=35, ha="right", rotation_mode="anchor")


def heat(ax: Axes, table: pd.DataFrame, reach: float, annot: bool = False) -> None:
    """One diverging scale around chance for the whole figure."""
    if table.isna().all(axis=None):
        mark_empty(ax, NO_PAIRS)
        ax.set(xticks=[], yticks=[])
        return
    scale = {"vmin": 0.5 - reach, "vmax": 0.5 + reach, "cmap": "vlag", "cbar": False}
    # Seaborn draws the whole figure to test its tick labels for overlap; hiding it skips that.
    figure: Any = ax.figure
    figure.set_visible(False)
    ticks = {"xticklabels": False, "yticklabels": False}
    sns.heatmap(table, ax=ax, annot=annot, fmt=".2f", annot_kws={"size": 6.5}, **scale, **ticks)
    figure.set_visible(True)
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


def colour_bar(figure: Figure) -> None:
    axes = panels_of(figure)
    meshes = [mesh for ax in axes for mesh in ax.collections]
    if meshes:
        bar = figure.colorbar(
            meshes[0], ax=axes, location="bottom", fraction=0.1 / figure.get_figheight(),
            aspect=30, pad=0.15 / figure.get_figheight(), label="AUC",
        )  # fmt: skip
        bar.ax.tick_params(length=2)
