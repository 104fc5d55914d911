"""The references and costly monitors, beside the probe on the same rollouts."""

import pandas as pd

from probekit.pages.style import GREY, Chart, panels, short, style_of
from probekit.pages.table import Table
from probekit.pages.wording import estimate, known, listed, number
from probekit.study.report.figures.marks import (
    auc_axes,
    interval_rows,
    monitor_curves,
    reasoning_axis,
    rows_height,
)
from probekit.study.report.results import Results, defined, select
from probekit.study.report.wording import label

REFERENCES = ["opening", "forced_action", "lookahead", "ceiling"]


def references(results: Results) -> Chart | None:
    rows = results.drawn("references")
    if not defined(rows):
        return None
    monitors = sorted(rows["monitor"].unique(), key=lambda name: name != results.probe)
    titles = [short(name) for name in results.layouts]
    if rows["position"].nunique() > 1:
        figure, axes = panels(titles)
        for ax, name in zip(axes, results.layouts, strict=True):
            own = select(rows, layout=name)
            monitor_curves(ax, results, own, monitors)
            reasoning_axis(ax, own)
        auc_axes(figure, "Within-state AUC")
    else:
        figure, axes = panels(titles, rows_height(len(monitors) + 1))
        names = [short(label(monitor)) for monitor in monitors]
        colours = [style_of(monitor, results.series).colour for monitor in monitors]
        for ax, name in zip(axes, results.layouts, strict=True):
            own = select(rows, layout=name).set_index("monitor").reindex(monitors)
            notes = [
                f"{number(value)}, {number(pairs, ',.0f')} pairs" if known(value) else number(value)
                for value, pairs in zip(own["value"], own["pairs"], strict=True)
            ]
            interval_rows(ax, own, names, colours, notes)
            ax.axvline(0.5, color=GREY, linewidth=0.6, zorder=1)
            ax.set(xlim=(0, 1), xlabel=f"Within-state AUC at {rows['position'].max():g} tokens")
    caption = _caption(rows, results.probe)
    return Chart("references", "Is anything decided yet?", caption, figure, rows)


def reference_table(results: Results) -> Table:
    body = [
        [
            *(row["layout"], f"{row['position']:g}", label(row["monitor"]), estimate(row)),
            *(number(row[key], ",.0f") for key in ("pairs", "groups")),
        ]
        for row in results.rows("references").to_dict("records")
    ]
    header = ["Layout", "Tokens", "Score", "Within-state AUC", "Pairs", "Groups"]
    return Table("The references in numbers", header, body, folded=True)


def _covering(rows: pd.DataFrame, probe: pd.DataFrame) -> pd.DataFrame:
    """Those with about all the probe's pairs: a few prefixes may lack any finished continuation."""
    keys = ["layout", "position"]
    both = rows.merge(probe[[*keys, "pairs"]], on=keys, suffixes=("", "_of_probe"))
    return both[both["pairs"] >= 0.95 * both["pairs_of_probe"]]


def _caption(rows: pd.DataFrame, probe: str) -> str:
    caption = (
        "The references, and the probe on the rollouts that have them, with 95% intervals. Where a "
        "reference is clearly above the probe, more is decided than the probe can read."
    )
    if len(_covering(rows, select(rows, monitor=probe))) < len(rows):
        caption += " Some cover fewer rollouts than the probe here, as the table's pairs show."
    if others := sorted(set(rows["monitor"]) - {probe, "text_best", *REFERENCES}):
        caption += f" The verdict did not face the {listed(map(label, others))} drawn here."
    if counts := sorted(set(select(rows, monitor="ceiling")["continuations"].dropna())):
        caption += (
            f" The ceiling rests on {listed(number(n, '.10g') for n in counts)} fresh "
            "continuations of a prefix (median). With few it reads low, and a monitor can pass it."
        )
    return caption
