"""Lay a figure out: its panels, its heading and its legend, on our own axes or a user's."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from probekit.core.errors import InputError
from probekit.pages.style import GREY

COLUMN = 3.45
"""A paper's column, in inches. A panel is this wide, so a figure fills one column or two."""
UNTESTABLE = "too few pairs or groups"
_GIVEN_AXES: ContextVar[np.ndarray | None] = ContextVar("given_axes", default=None)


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


def legend(figure: Figure) -> None:
    """One legend with each label once: beneath our own panels, or in the first of a user's."""
    entries: dict[str, Artist] = {}
    for ax in panels_of(figure):
        for handle, text in zip(*ax.get_legend_handles_labels(), strict=True):
            entries.setdefault(text, handle)
    if not given_axes():  # What a panel's own legend says is not repeated.
        for inset in filter(None, map(Axes.get_legend, figure.axes)):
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


def percent_rows(ax: Axes, names: Sequence[str], unit: str) -> None:
    """The axes of a dot plot: a row for each name, the first on top, across 0 to 100 percent."""
    ax.set_yticks(range(len(names)), names)
    ax.set(xlim=(-4, 104), ylim=(len(names) - 0.5, -0.5), xlabel=unit)


def mark_empty(ax: Axes, text: str) -> None:
    """Explain an empty panel."""
    box = {"facecolor": "white", "edgecolor": "none"}
    ax.text(0.5, 0.6, text, transform=ax.transAxes, ha="center", color=GREY, bbox=box)
