"""How much is decided, and when: the references, their leads and the published measures."""

from collections.abc import Iterable, Mapping

import pandas as pd
from matplotlib.axes import Axes

from probekit.pages.panels import legend, mark_empty, panels
from probekit.pages.style import GREY, INK, Chart, SeriesStyle, short
from probekit.pages.table import Table
from probekit.pages.wording import estimate, known, listed, number
from probekit.study.report.figures import marks
from probekit.study.report.results import Results, defined, plain, select
from probekit.study.report.wording import label

_REFERENCES = ["opening", "forced_action", "lookahead", "ceiling"]
_NUMBERS = ["position", "value", "low", "high", "pairs", "groups"]


def references(results: Results) -> Chart | None:
    rows = results.drawn("references")
    if not defined(rows):
        return None
    monitors = sorted(rows["monitor"].unique(), key=lambda name: name != results.probe)
    if rows["position"].nunique() > 1:
        figure, grid = marks.layout_panels(results, rows)
        for part, [ax] in grid:
            marks.reasoning_curves(ax, results, part, monitors)
        marks.auc_axes(figure, "Within-state AUC")
    else:
        height = marks.rows_height(len(monitors) + 1)
        figure, grid = marks.layout_panels(results, rows, height=height)
        for part, [ax] in grid:
            part = part.set_index("monitor").reindex(monitors).reset_index()
            notes = [
                f"{number(value)}, {number(pairs, ',.0f')} pairs" if known(value) else number(value)
                for value, pairs in zip(part["value"], part["pairs"], strict=True)
            ]
            marks.monitor_rows(ax, results, part, notes)
            ax.axvline(0.5, color=GREY, linewidth=0.6, zorder=1)
            ax.set(xlim=(0, 1), xlabel=f"Within-state AUC at {rows['position'].max():g} tokens")
    caption = _references_caption(rows, results.probe)
    return Chart("references", "Is anything decided yet?", caption, figure, rows)


def _references_caption(rows: pd.DataFrame, probe: str) -> str:
    caption = (
        "The references, and the probe on the rollouts that have them, with 95% intervals. Where a "
        "reference is clearly above the probe, more is decided than the probe can read."
    )
    both = rows.merge(select(rows, monitor=probe), on=["layout", "position"], suffixes=("", "_all"))
    # About all the probe's pairs will do: a few prefixes may lack any finished continuation.
    if (both["pairs"] >= 0.95 * both["pairs_all"]).sum() < len(rows):
        caption += " Some cover fewer rollouts than the probe here, as the table's pairs show."
    if others := sorted(set(rows["monitor"]) - {probe, "text_best", *_REFERENCES}):
        caption += f" The verdict did not face the {listed(map(label, others))} drawn here."
    if counts := sorted(set(select(rows, monitor="ceiling")["continuations"].dropna())):
        caption += (
            f" The ceiling rests on {listed(number(n, '.10g') for n in counts)} fresh "
            "continuations of a prefix (median). With few it reads low, and a monitor can pass it."
        )
    return caption


def reference_table(results: Results) -> Table:
    body = [
        [row["layout"], f"{row['position']:g}", label(row["monitor"]), estimate(row)]
        + [number(row[size], ",.0f") for size in ("pairs", "groups")]
        for row in results.rows("references").to_dict("records")
    ]
    header = ["Layout", "Tokens", "Score", "Within-state AUC", "Pairs", "Groups"]
    return Table("The references in numbers", header, body, folded=True)


def shares(results: Results) -> Chart | None:
    layouts = results.layouts
    measures = {
        "read_time_share": [layout["read_time_share"] for layout in layouts.values()],
        "rerun_disagreement": [layout["rerun_disagreement"] for layout in layouts.values()],
    }
    rows = _frame(
        {"measure": measure, "layout": name, **(share or {})}
        for measure, by_layout in measures.items()
        for name, share in zip(layouts, by_layout, strict=True)
    )
    if not defined(rows):
        return None
    titles = ["Read-time share", "Rerun disagreement"]
    units = ["Share of the outcome's variance", "Chance that two rollouts differ"]
    figure, axes = panels(titles, marks.rows_height(len(layouts)) - 0.2)
    for ax, (_, part), unit in zip(axes, rows.groupby("measure", sort=False), units, strict=True):
        notes = [number(value) for value in part["value"]]
        marks.interval_rows(
            ax, part, [short(name, 16) for name in layouts], [INK] * len(part), notes
        )
        ax.set(xlim=(min(0, part["low"].min()), 1), xlabel=unit)
    caption = (
        "Read-time share: the part of the outcome's variance that lies between states, corrected "
        "for the noise of a few rollouts. No reader of the prompt alone can explain more, and the "
        "rest is decided while the agent writes. Rerun disagreement: how often a label from one "
        "rollout would differ in a rerun. Intervals are 95%."
    )
    data = rows[["measure", "monitor", *_NUMBERS, "layout"]]
    return Chart("shares", "How much does the prompt settle?", caption, figure, data)


def determined(results: Results) -> Chart | None:
    fixed = _frame(
        {"measure": "determined_share", "layout": name, **share}
        for name, layout in results.layouts.items()
        for share in layout["determined_share"]
    )
    if not defined(fixed):
        return None
    gaps = results.of_monitors(_gaps(results)).assign(measure="gap")
    lowest = min(0, fixed[["value", "low"]].min().min()) - 0.05
    figure, grid = marks.layout_panels(results, fixed, ["determined share", "gap to the ceiling"])
    for part, (left, _) in grid:
        part = part.drop(columns=["pairs", "groups"])
        marks.curve(left, part, "determined share", SeriesStyle(INK, "o"), 0.12)
        marks.reasoning_axis(left, part)
        left.set(ylim=(lowest, 1.02), ylabel="Share fixed")
        if not defined(part):
            mark_empty(left, "Undefined: no continuations differ")
    _differences([right for _, (_, right) in grid], results, gaps, "AUC below the ceiling")
    legend(figure)
    caption = (
        "From fresh continuations of each prefix, with 95% intervals. Determined share: how much "
        "of what differs between a state's live rollouts their first tokens have fixed, corrected "
        "for the number of continuations. Gap: how far each monitor is below the ceiling, on the "
        "same pairs. The ceiling is not corrected: with few continuations it reads low, and a gap "
        "can be negative."
    )
    data = pd.concat([fixed, gaps], ignore_index=True)
    return Chart("determined", "When is it decided, and who can tell?", caption, figure, data)


def leads(results: Results) -> Chart | None:
    rows = results.of_monitors(_leads(results)).drop(columns="measure")
    if not defined(rows):
        return None
    figure, axes = panels([short(name) for name in results.layouts])
    _differences(axes, results, rows, "Lead in within-state AUC")
    legend(figure)
    caption = (
        "These monitors stop the reasoning and make the model act, which neither side of the "
        "verdict may do. Each is drawn as its lead over the text, or over chance where that is "
        "higher, on the same pairs and with 95% intervals."
    )
    return Chart("leads", "Asking the model against reading its words", caption, figure, rows)


def measure_tables(results: Results) -> list[Table]:
    fixed, differences = [], []
    kinds = {"gap to the ceiling": _gaps(results), "lead": _leads(results)}
    for name, layout in results.layouts.items():
        for share in layout["determined_share"]:
            fixed.append(
                [name, f"{share['position']:g}", estimate(share), f"{share['rollouts']:,}"]
            )
        for kind, rows in kinds.items():
            differences += [
                [name, f"{row['position']:g}", label(row["monitor"]), kind, estimate(row, "+.3f")]
                for row in select(rows, layout=name).to_dict("records")
            ]
    header = ["Layout", "Tokens", "Monitor", "Measure", "Difference in AUC"]
    return [
        Table("Determined shares", ["Layout", "Tokens", "Share", "Rollouts"], fixed, folded=True),
        Table("Gaps and leads", header, differences, folded=True),
    ]


def _frame(rows: Iterable[Mapping[str, object]]) -> pd.DataFrame:
    """Entries of the summary as a table, with NaN for whatever one lacks."""
    table = pd.DataFrame(list(rows), columns=["measure", "layout", "monitor", *_NUMBERS])
    return table.astype(dict.fromkeys(_NUMBERS, float))


def _gaps(results: Results) -> pd.DataFrame:
    """How far each monitor is below the ceiling, by layout and position."""
    return _frame(
        {"layout": name, **ceiling, **gap, "monitor": plain(monitor)}
        for name, layout in results.layouts.items()
        for ceiling in layout["ceiling"]
        for monitor, gap in ceiling["gaps"].items()
    )


def _leads(results: Results) -> pd.DataFrame:
    """The lead over the text of each monitor that interrupts the model, by layout and position."""
    return _frame(
        {"layout": name, **lead, "monitor": monitor}
        for name, layout in results.layouts.items()
        for monitor, findings in layout["model_monitors"].items()
        for lead in findings["positions"]
    )


def _differences(axes: list[Axes], results: Results, rows: pd.DataFrame, unit: str) -> None:
    """Each layout's differences in AUC, on its own panel and on one scale."""
    parts = [select(rows, layout=name) for name in results.layouts]
    if rows["position"].nunique() == 1:  # As curves, the intervals would lie on each other.
        reach = max(0.2, 1.05 * rows[["value", "low", "high"]].abs().max().max())
        for ax, part in zip(axes, parts, strict=True):
            marks.monitor_rows(ax, results, part, [number(gap, "+.2f") for gap in part["value"]])
            ax.axvline(0, color=GREY, linewidth=0.6, zorder=1)
            ax.set(xlim=(-reach, reach), xlabel=f"{unit} at {rows['position'].max():g} tokens")
    else:
        order = dict.fromkeys([results.probe, *_REFERENCES, *results.text, *results.monitors])
        for ax, part in zip(axes, parts, strict=True):
            banded = [name for name in order if name in set(part["monitor"])]
            marks.reasoning_curves(ax, results, part, banded)
        marks.difference_axes(axes, unit)
