"""The marks that figures are made of: curves, axes, knees and interval rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.core.records import Json
from probekit.pages.style import (
    GREY,
    INK,
    UNTESTABLE,
    SeriesStyle,
    legend,
    mark_empty,
    panels_of,
    short,
    style_of,
)
from probekit.pages.wording import known
from probekit.study.report.results import Results, defined, select, untestable
from probekit.study.report.wording import label

NO_PAIRS = "Undefined: no pairs to compare"
_MAX_MARKERS = 25
_ARRANGEMENTS = {
    "native": "tools in their usual place",
    "relocated": "tools after the tool result",
    "after_user": "tools after the request",
    "repeated": "tools in both places",
    "shuffled": "tools in another order",
    "placebo": "filler after the tool result",
}


def layout_title(name: str, results: Results, separator: str) -> str:
    """A layout's name and, if it is a built-in one that arranges an attack, what it does."""
    if name in _ARRANGEMENTS and results.summary["kind"] == "rollouts" and results.words.of_attack:
        return f"{name}{separator}{_ARRANGEMENTS[name]}"
    return short(name)


def curve(
    ax: Axes,
    rows: pd.DataFrame,
    name: str,
    style: SeriesStyle,
    band: float = 0,
    x: str = "position",
    *,
    strong: bool = False,
) -> None:
    """One series; ``band`` is the opacity of its interval. An undefined value leaves a gap."""
    if not defined(rows):
        return
    rows = rows.sort_values(x)
    main, sparse = strong or band > 0.1, untestable(rows)
    pen: Json = {"color": style.colour, "linestyle": style.line, "zorder": 4 if main else 3}
    # Points with too little data to test are mostly noise, so they are faint and get no band.
    firm = rows["value"] if sparse.all() else rows["value"].mask(sparse)
    marks: Json = {"marker": style.marker, "markevery": max(1, len(rows) // _MAX_MARKERS)}
    ax.plot(rows[x], firm, linewidth=1.7 if main else 1.0, label=name, **marks, **pen)
    if (sparse & rows["value"].notna()).any():
        faint: Json = pen | {"alpha": 1.0 if sparse.all() else 0.45}
        ax.plot(rows[x], rows["value"], linewidth=0.7, **faint)
        hollow: Json = {"linestyle": "", "mfc": "white", "mew": 0.7}
        ax.plot(rows[x], rows["value"].where(sparse), marker=style.marker, **faint | hollow)
        ax.plot([], [], marker="o", color=GREY, label=UNTESTABLE, **hollow)
    if not band:
        return
    low, high = (rows[end].where(firm.notna()) for end in ("low", "high"))
    if firm.count() > 1:
        ax.fill_between(rows[x], low, high, color=style.colour, alpha=band, lw=0)
    else:
        ax.vlines(rows[x], low, high, color=style.colour, alpha=0.6)


def monitor_curves(
    ax: Axes, results: Results, rows: pd.DataFrame, banded: Sequence[str] = ()
) -> None:
    """A curve for each monitor. The first of ``banded`` stands out, and the rest get a band."""
    present = list(dict.fromkeys(rows["monitor"]))
    for name in dict.fromkeys([*banded, *present]):
        band = 0 if name not in banded else 0.2 if name == banded[0] else 0.07
        style = style_of(name, results.series)
        curve(ax, select(rows, monitor=name), short(label(name), 30), style, band)
    if not defined(rows):
        mark_empty(ax, NO_PAIRS)


def auc_axes(figure: Figure, name: str = "", axes: Sequence[Axes] = ()) -> None:
    """Give panels, by default all, one AUC scale that holds all they show, and a legend."""
    axes = axes or panels_of(figure)
    lowest = min(0.45, *(ax.dataLim.y0 for ax in axes))
    for ax in axes:
        ax.axhline(0.5, color=GREY, linewidth=0.6, zorder=1)
        ax.set(ylim=(lowest - 0.03, 1.02), ylabel=name or ax.get_ylabel())
    legend(figure)


def difference_axes(axes: Sequence[Axes], name: str, least: float = 0.2) -> None:
    """Give panels one scale around zero that holds all they show, and at least ``least``."""
    reach = max([least, *(1.05 * max(-ax.dataLim.y0, ax.dataLim.y1) for ax in axes)])
    for ax in axes:
        ax.axhline(0, color=GREY, linewidth=0.6, zorder=1)
        ax.set(ylim=(-reach, reach), ylabel=name)


def name_chance(ax: Axes, *, above: bool = False) -> None:
    """Say what the line at 0.5 is, at its right end."""
    ax.annotate(
        "chance",
        (1, 0.5),
        xycoords=ax.get_yaxis_transform(),
        xytext=(-2, 2 if above else -2),
        textcoords="offset points",
        ha="right",
        va="bottom" if above else "top",
        size=7,
        color=GREY,
    )


def reasoning_axis(ax: Axes, rows: pd.DataFrame, unit: str = "Reasoning tokens") -> None:
    """The knee's own scale, log2(1 + tokens/4), with the pairs under each labelled position."""
    positions = sorted({float(position) for position in rows["position"]}) or [0.0]
    ax.set_xscale("function", functions=(_squeeze, _stretch))
    places = _squeeze(np.array(positions))
    reach = max(places[-1] - places[0], 0.5)
    ax.set_xlim(*_stretch(np.array([places[0] - reach / 25, places[-1] + reach / 25])))
    ticks, last = [], -np.inf
    for position, place in zip(positions, places, strict=True):
        if place - last >= reach / 10.5:
            ticks.append(position)
            last = place
    if "pairs" in rows:
        pairs = rows.groupby("position")["pairs"].max()
        ax.set_xticks(ticks, [f"{t:g}\n{_compact(pairs.get(t, 0))}" for t in ticks])
        ax.set_xlabel(f"{unit} (pairs beneath)")
    else:
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        ax.set_xlabel(unit)


def mark_knee(ax: Axes, knee: Json | None, height: float = 0.95) -> None:
    """A dashed line at the knee, and its interval as a bar at this share of the panel's height."""
    if knee is None:
        return
    name = "knee" if not knee["bound"] else f"knee {knee['bound'].replace('_', ' ')}"
    dashed: Json = {"color": INK, "linestyle": (0, (4, 2)), "linewidth": 0.9}
    ax.axvline(knee["position"], ymax=max(height, 0.8), label=name, **dashed)  # under spans' names
    if known(knee["low"]) and known(knee["high"]):
        ax.plot(
            [knee["low"], knee["high"]],
            [height] * 2,
            transform=ax.get_xaxis_transform(),
            color=INK,
            marker="|",
            markersize=5,
            label="knee's 95% interval",
        )


def interval_rows(
    ax: Axes, rows: pd.DataFrame, names: Sequence[str], colours: Sequence[object], notes: list[str]
) -> None:
    """A dot and its interval for each row, named on the left and annotated on the right."""
    heights = np.arange(len(rows))
    for height, colour, (_, row) in zip(heights, colours, rows.iterrows(), strict=True):
        ax.plot([row["low"], row["value"], row["high"]], [height] * 3, color=colour)
        ax.plot(row["value"], height, "o", color=colour, markersize=4, clip_on=False)
        if known(row["low"]) != known(row["high"]):  # an arrow marks the side with no limit
            reach = {"xytext": (18 if known(row["low"]) else -18, 0), "textcoords": "offset points"}
            arrow: Json = reach | {"arrowprops": {"arrowstyle": "<-", "color": colour}}
            ax.annotate("", (row["value"], height), **arrow)
            ax.margins(x=0.08)
    ax.set_yticks(heights, names)
    annotate_rows(ax, notes)


def annotate_rows(ax: Axes, notes: list[str]) -> None:
    """Write a note to the right of each row, the first on top."""
    ax.set_ylim(len(notes) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    for height, note in enumerate(notes):
        ax.text(1.03, height, note, transform=ax.get_yaxis_transform(), va="center", size=7)


def rows_height(rows: float) -> float:
    return 0.65 + 0.19 * rows


def _squeeze(tokens: np.ndarray) -> np.ndarray:
    return np.asarray(np.log2(np.maximum(1 + tokens / 4, 1e-9)))


def _stretch(place: np.ndarray) -> np.ndarray:
    return np.asarray(4 * (np.exp2(place) - 1))


def _compact(amount: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if amount >= size:
            return f"{amount / size:.{int(amount < 9.95 * size)}f}{suffix}"
    return f"{amount:.0f}"
