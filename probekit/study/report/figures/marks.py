"""What a study's figures are made of: panels by layout, curves, scales, knees and dot plots."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.typing import ColorType

from probekit.pages.panels import UNTESTABLE, legend, mark_empty, panels, panels_of
from probekit.pages.style import GREY, INK, SeriesStyle, short, style_of
from probekit.pages.wording import known
from probekit.study.analysis.summary_types import KneeSummary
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


def layout_panels(
    results: Results, rows: pd.DataFrame, kinds: Sequence[str] = (), height: float = 2.3
) -> tuple[Figure, list[tuple[pd.DataFrame, list[Axes]]]]:
    """A figure, and each layout's rows with its panels: one of each kind, or a single one."""
    parts = {name: select(rows, layout=name) for name in results.layouts}
    endings = [f": {kind}" for kind in kinds] or [""]
    figure, axes = panels([short(name) + ending for name in parts for ending in endings], height)
    remaining = iter(axes)
    return figure, [(part, [next(remaining) for _ in endings]) for part in parts.values()]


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
    plot = partial(ax.plot, rows[x], color=style.colour, ls=style.line, zorder=4 if main else 3)
    # Points with too little data to test are mostly noise, so they are faint and get no band.
    firm = rows["value"] if sparse.all() else rows["value"].mask(sparse)
    spacing = max(1, len(rows) // _MAX_MARKERS)
    plot(firm, lw=1.7 if main else 1.0, label=name, marker=style.marker, markevery=spacing)
    if (sparse & rows["value"].notna()).any():
        faint = partial(plot, alpha=1.0 if sparse.all() else 0.45)
        faint(rows["value"], lw=0.7)
        faint(rows["value"].where(sparse), marker=style.marker, ls="", mfc="white", mew=0.7)
        ax.plot([], [], "o", color=GREY, mfc="white", mew=0.7, label=UNTESTABLE)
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
    for name in dict.fromkeys([*banded, *rows["monitor"]]):
        band = 0.0
        if name in banded:
            band = 0.2 if name == banded[0] else 0.07
        style = style_of(name, results.series)
        curve(ax, select(rows, monitor=name), short(label(name), 30), style, band)
    explain_if_undefined(ax, rows)


def reasoning_curves(
    ax: Axes, results: Results, rows: pd.DataFrame, banded: Sequence[str] = ()
) -> None:
    """`monitor_curves` along the reasoning's tokens."""
    monitor_curves(ax, results, rows, banded)
    reasoning_axis(ax, rows)


def explain_if_undefined(ax: Axes, rows: pd.DataFrame) -> None:
    if not defined(rows):
        mark_empty(ax, NO_PAIRS)


def layer_axis(ax: Axes) -> None:
    ax.set_xlabel("Layer")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def rate_axis(ax: Axes, name: str) -> None:
    ax.set(xlim=(0, 1), xticks=[0, 0.5, 1], xlabel=name)
    ax.xaxis.set_major_formatter(PercentFormatter(1))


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
    offset, side = ((-2, 2), "bottom") if above else ((-2, -2), "top")
    write = partial(ax.annotate, xycoords=ax.get_yaxis_transform(), textcoords="offset points")
    write("chance", (1, 0.5), offset, ha="right", va=side, size=7, color=GREY)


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


def mark_knee(ax: Axes, knee: KneeSummary | None, height: float = 0.95) -> None:
    """A dashed line at the knee, and its interval as a bar at this share of the panel's height."""
    if knee is None:
        return
    name = f"knee {knee['bound'].replace('_', ' ')}" if knee["bound"] else "knee"
    top = max(height, 0.8)  # under the spans' names
    ax.axvline(knee["position"], ymax=top, label=name, color=INK, ls=(0, (4, 2)), lw=0.9)
    ends = np.array([knee["low"], knee["high"]], dtype=float)
    if np.isfinite(ends).all():
        bar = partial(ax.plot, transform=ax.get_xaxis_transform(), color=INK, marker="|", ms=5)
        bar(ends, [height] * 2, label="knee's 95% interval")


def interval_rows(
    ax: Axes, rows: pd.DataFrame, names: list[str], colours: Sequence[ColorType], notes: list[str]
) -> None:
    """A dot and its interval for each row, named on the left and annotated on the right."""
    intervals = rows[["low", "value", "high"]].to_numpy(dtype=float)
    for height, (colour, (low, value, high)) in enumerate(zip(colours, intervals, strict=True)):
        ax.plot([low, value, high], [height] * 3, color=colour)
        ax.plot(value, height, "o", color=colour, markersize=4, clip_on=False)
        if known(low) != known(high):  # An arrow marks the side with no limit.
            offset, arrow = (18 if known(low) else -18, 0), {"arrowstyle": "<-", "color": colour}
            ax.annotate("", (value, height), offset, textcoords="offset points", arrowprops=arrow)
            ax.margins(x=0.08)
    ax.set_yticks(range(len(rows)), names)
    annotate_rows(ax, notes)


def monitor_rows(
    ax: Axes, results: Results, rows: pd.DataFrame, notes: list[str], letters: int = 24
) -> None:
    """`interval_rows` with each row's monitor in its own colour, and named in so many letters."""
    names = [short(label(monitor), letters) for monitor in rows["monitor"]]
    colours = [style_of(monitor, results.series).colour for monitor in rows["monitor"]]
    interval_rows(ax, rows, names, colours, notes)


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
    """1200 as 1.2k, and 12000 as 12k."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if amount >= size:
            return f"{amount / size:.{int(amount < 9.95 * size)}f}{suffix}"
    return f"{amount:.0f}"
