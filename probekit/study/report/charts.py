"""One chart of a run's report, by the name of its file, and arranged for a paper."""

from collections.abc import Sequence

import pandas as pd

from probekit.core.errors import InputError
from probekit.pages.panels import drawing_on, given_axes, heading
from probekit.pages.style import Chart, theme
from probekit.study.analysis.tables import COLUMNS
from probekit.study.report.results import Results
from probekit.study.report.sections import FIGURES, sections_of

Names = str | Sequence[str] | None


def chart(
    results: Results,
    name: str,
    *,
    monitors: Names = None,
    layouts: Names = None,
    title: str | None = None,
    ax: object = None,
) -> Chart:
    """Draw one chart as `Run.figure` describes. A refused call leaves ``ax`` as it was."""
    view = results.only(_as_list(layouts), _as_list(monitors))
    with theme():
        drawn = _checked_chart(view, name)
        if ax is None:
            if title is not None:
                heading(drawn.figure, title)
            # Ticks are made when they are first drawn, which must happen within the theme.
            drawn.figure.draw_without_rendering()
            return drawn
    with drawing_on(ax):
        drawn = _checked_chart(view, name)
        if title is not None:
            first, *others = given_axes()
            # Among several panels, the first must still say which layout it shows.
            layout = "".join(first.get_title(side) for side in ("left", "center", "right"))
            first.set_title(f"{title}\n{layout}".strip() if others else title)
    return drawn


def _as_list(names: Names) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names


def _chart(results: Results, name: str) -> Chart | None:
    in_report = [part for parts in sections_of(results).values() for part in parts]
    made = next((part(results) for part in FIGURES.get(name, ()) if part in in_report), None)
    return made if isinstance(made, Chart) else None


def _checked_chart(view: Results, name: str) -> Chart:
    """The chart, or an error that names the figures or the monitors that could be chosen."""
    drawn, chosen = _chart(view, name), view.chosen_monitors
    if drawn and (chosen is None or (chosen and set(chosen) <= set(_monitors_in(drawn)))):
        return drawn
    whole = view.only(None, None)
    if not _chart(whole, name):
        names = ", ".join(other for other in FIGURES if _chart(whole, other))
        raise InputError(f"This run has no figure {name!r} for these layouts. It has: {names}.")
    tables = [whole.rows(table) for table, columns in COLUMNS.items() if "monitor" in columns]
    every = pd.concat(table["monitor"] for table in tables).unique().tolist()
    offered = _monitors_in(_chart(view.only(None, every), name))
    if not offered:
        raise InputError(f"The figure {name!r} shows no monitors. Leave monitors out.")
    raise InputError(f"monitors is {chosen}. In {name!r}, choose from {', '.join(offered)}.")


def _monitors_in(drawn: Chart | None) -> list[str]:
    if drawn is None or drawn.data is None or "monitor" not in drawn.data:
        return []
    return list(drawn.data["monitor"].dropna().unique())
