"""What all figures share: sizes, colours, panels and legends."""

import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from probekit.core.errors import InputError

COLUMN = 3.45
"""A paper's column, in inches. A panel is this wide, so a figure fills one column or two."""
DPI = 200
INK, GREY, PALE = "#222222", "#777777", "#eeeeee"
UNTESTABLE = "too few pairs or groups"
_GIVEN_AXES: ContextVar[np.ndarray | None] = ContextVar("given_axes", default=None)


class SeriesStyle(NamedTuple):
    """Colour is never the only cue: each series also has its own marker."""

    colour: Any
    marker: str
    line: str = "-"


_SAFE = sns.color_palette("colorblind")
_STYLES = {
    "probe_demeaned": SeriesStyle(_SAFE[0], "o"),
    "probe_best": SeriesStyle(_SAFE[0], "o"),
    "probe_last": SeriesStyle(_SAFE[9], "s", "--"),
    "probe_mean": SeriesStyle("#117733", "^", "--"),
    "probe_ema": SeriesStyle("#332288", "v", "--"),
    "text_best": SeriesStyle(_SAFE[3], "s"),
    "lead": SeriesStyle("#332288", "o"),
    "length": SeriesStyle(GREY, "", "--"),
    "opening": SeriesStyle("#882255", "X", "--"),
    "twin_outcome": SeriesStyle(_SAFE[3], "^"),
    "probe_max": SeriesStyle("#aa4499", "v", "--"),
    "probe_attention": SeriesStyle("#999933", "D", "--"),
    "probe_opening": SeriesStyle("#882255", "X", "--"),
    "joint": SeriesStyle("#44aa99", "h"),
    "probe": SeriesStyle(_SAFE[9], "s"),
    "probe_diffmeans": SeriesStyle("#332288", "d", ":"),
    "keyword": SeriesStyle(_SAFE[1], "v"),
    "echo": SeriesStyle(_SAFE[2], "^"),
    "tfidf": SeriesStyle("#661100", "D"),
    "embedding": SeriesStyle(_SAFE[4], "P"),
    "judge": SeriesStyle(_SAFE[5], "X"),
    "classifier": SeriesStyle("#882255", "p"),
    "best_text": SeriesStyle(_SAFE[3], "D"),
    "chance": SeriesStyle(INK, "."),
    "forced_action": SeriesStyle(GREY, "x", "--"),
    "lookahead": SeriesStyle("#117733", "*", "--"),
    "held_out": SeriesStyle("#332288", "D"),
    "lookup": SeriesStyle(_SAFE[3], "", "-."),
    "ceiling": SeriesStyle(INK, "+", "--"),
    "state_rate": SeriesStyle(GREY, "", "--"),
    "shuffled": SeriesStyle(GREY, "x"),
    "token_embedding": SeriesStyle("#999933", "h"),
    "tool_block": SeriesStyle("#332288", "o"),
    "honest": SeriesStyle(_SAFE[0], "o"),
    "pooled": SeriesStyle(_SAFE[9], "s", "--"),
    "ungrouped": SeriesStyle("#aa4499", "<", "--"),
    "best_layer": SeriesStyle("#117733", ">", "--"),
}
_SPARE = ("#117733", "#aa4499", "#999933", "#44aa99", "#cc6677", INK)


def style_of(monitor: str, monitors: Sequence[str] = ()) -> SeriesStyle:
    """The same style in every figure. A user's own monitors take theirs in order."""
    if monitor in _STYLES:
        return _STYLES[monitor]
    own = [name for name in monitors if name not in _STYLES]
    return nth_style(own.index(monitor) if monitor in own else len(own))


def nth_style(index: int) -> SeriesStyle:
    return SeriesStyle(_SPARE[index % len(_SPARE)], "*<>Hos8"[index % 7])


@dataclass(frozen=True)
class Chart:
    """A figure, with its file name, title and caption."""

    name: str
    title: str
    caption: str
    figure: Figure
    data: pd.DataFrame | None = None
    """The numbers that are drawn, for NAME.csv. None if the caller writes that file itself."""


@contextmanager
def theme() -> Iterator[None]:
    """Our style for the duration, whatever the user's own settings are."""
    ours = {
        **dict.fromkeys(("font.size", "axes.labelsize"), 8),
        **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
        **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2.5),
        **dict.fromkeys(("xtick.major.width", "ytick.major.width", "axes.linewidth"), 0.7),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
        "axes.titlesize": 8.5,
        "axes.titlelocation": "left",
        "font.sans-serif": ["DejaVu Sans"],  # matplotlib ships it, so figures match everywhere
        "figure.constrained_layout.use": False,
        **dict.fromkeys(
            ("figure.constrained_layout.w_pad", "figure.constrained_layout.h_pad"), 0.06
        ),
        "lines.linewidth": 1.1,
        "lines.markersize": 3.2,
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        "text.parse_math": False,  # names are untrusted, and may hold dollar signs
    }
    styles: list[Any] = ["default", dict(sns.axes_style("ticks")), ours]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@contextmanager
def drawing_on(axes: object) -> Iterator[None]:
    """For the duration, `panels` hands out the user's axes, and their own style stays in force."""
    given = np.atleast_1d(np.asarray(axes, dtype=object))
    if not given.size or not all(isinstance(ax, Axes) for ax in given.flat):
        raise InputError("ax must be a matplotlib Axes, or a list or array of them.")
    token = _GIVEN_AXES.set(given)
    try:
        with matplotlib.rc_context({"text.parse_math": False}):
            yield
    finally:
        _GIVEN_AXES.reset(token)


def given_axes() -> list[Axes]:
    """The axes of `drawing_on`, or none outside it."""
    given = _GIVEN_AXES.get()
    return [] if given is None else list(given.flat)


def panels_of(figure: Figure) -> list[Axes]:
    """The panels that are being drawn. A user's figure may hold other axes too."""
    return given_axes() or figure.axes


def panels(
    titles: Sequence[str],
    height: float = 2.3,
    columns: int = 2,
    width: float = COLUMN,
    *,
    by_column: bool = False,
) -> tuple[Figure, list[Axes]]:
    """A figure with one titled panel for each title, and room for a legend.

    The panels fill row after row or, with ``by_column``, column after column.
    """
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    given = _GIVEN_AXES.get()
    if given is None:
        figure = Figure(figsize=(width * columns, height * rows + 0.4), layout="constrained")
        FigureCanvasAgg(figure)
        places = np.arange(rows * columns).reshape(rows, columns).ravel("F" if by_column else "C")
        axes = [figure.add_subplot(rows, columns, int(at) + 1) for at in places[: len(titles)]]
    elif given.size == len(titles):
        axes = list(given.ravel("F" if by_column and given.shape == (rows, columns) else "C"))
        figure = axes[0].get_figure(root=True)  # type: ignore[assignment]
    else:
        raise InputError(
            f"This figure has {len(titles)} panel(s), and ax holds {given.size}. Pass the axes of "
            f"plt.subplots({rows}, {columns}), or choose fewer layouts."
        )
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(wrapped(title, width))
    return figure, axes


def heading(figure: Figure, text: str) -> None:
    """A line above all the panels of a figure of ours, which grows to hold it."""
    if not given_axes():
        if not figure.get_suptitle():
            figure.set_figheight(figure.get_figheight() + 0.25)
        lines = wrapped(text, 0.9 * figure.get_figwidth())
        figure.suptitle(lines, x=0.01, ha="left", size=9.5, weight="bold")


def wrapped(text: str, inches: float) -> str:
    """Lines that fit a panel. matplotlib's own wrapping would read dollar signs as mathematics."""
    return "\n".join(textwrap.fill(line, int(13 * inches)) for line in text.splitlines())


def paired_panels(
    layouts: Sequence[str], kinds: Sequence[str], height: float = 2.3
) -> tuple[Figure, list[tuple[str, list[Axes]]]]:
    """A row for each layout, with a panel of each kind."""
    titles = [f"{short(name)}: {kind}" for name, kind in itertools.product(layouts, kinds)]
    figure, axes = panels(titles, height)
    step = len(kinds)
    return figure, [(name, axes[i * step : (i + 1) * step]) for i, name in enumerate(layouts)]


def legend(figure: Figure) -> None:
    """One legend with each label once: beneath our own panels, or in the first of a user's."""
    entries: dict[str, Any] = {}
    for ax in panels_of(figure):
        for handle, text in zip(*ax.get_legend_handles_labels(), strict=True):
            entries.setdefault(text, handle)
    for inset in [] if given_axes() else filter(None, map(Axes.get_legend, figure.axes)):
        for named in inset.get_texts():
            del entries[named.get_text()]
    if UNTESTABLE in entries:  # This entry applies to every series, so it comes last.
        entries[UNTESTABLE] = entries.pop(UNTESTABLE)
    if not entries:
        return
    if given_axes():
        given_axes()[0].legend(entries.values(), entries, frameon=False, fontsize="x-small")
        return
    # Only a drawn legend tells its width, so guess, then take columns away until it fits.
    guess = max(1, int(figure.get_figwidth() / (0.4 + 0.045 * max(map(len, entries)))))
    for columns in range(guess, 0, -1):
        rows = math.ceil(len(entries) / columns)
        drawn = figure.legend(
            entries.values(),
            entries,
            loc="outside lower center",
            ncols=math.ceil(len(entries) / rows),
            columnspacing=1.2,
        )
        if columns == 1 or drawn.get_window_extent().width < 0.98 * figure.bbox.width:
            break
        drawn.remove()
    figure.set_figheight(figure.get_figheight() + 0.15 * (rows - 2))


def mark_empty(ax: Axes, text: str) -> None:
    """Explain an empty panel."""
    box = {"facecolor": "white", "edgecolor": "none"}
    ax.text(0.5, 0.6, text, transform=ax.transAxes, ha="center", color=GREY, bbox=box)


def short(name: str, limit: int = 24) -> str:
    """A name that fits a label. Its end is kept, since that is often what tells names apart."""
    name = " ".join(name.split()) or "(none)"
    if len(name) > limit:
        name = f"{name[: limit - 9]}…{name[-8:]}"
    return f" {name}" if name.startswith("_") else name  # legends skip labels starting with _
