"""The published measures, and the leads of forced_action and lookahead."""

import pandas as pd
from matplotlib.axes import Axes

from probekit.core.records import Json
from probekit.pages.style import (
    GREY,
    INK,
    Chart,
    SeriesStyle,
    legend,
    mark_empty,
    paired_panels,
    panels,
    short,
    style_of,
)
from probekit.pages.table import Table
from probekit.pages.wording import estimate, number
from probekit.study.report.figures.marks import (
    curve,
    difference_axes,
    interval_rows,
    monitor_curves,
    reasoning_axis,
    rows_height,
)
from probekit.study.report.figures.references import REFERENCES
from probekit.study.report.results import Results, defined, plain, select
from probekit.study.report.wording import label

_SHARES = {"read_time_share": "Read-time share", "rerun_disagreement": "Rerun disagreement"}
_NUMBERS = ["position", "value", "low", "high", "pairs", "groups"]


def shares(results: Results) -> Chart | None:
    layouts = results.layouts
    rows = {key: _frame([one.get(key) or {} for one in layouts.values()]) for key in _SHARES}
    if not any(map(defined, rows.values())):
        return None
    figure, axes = panels(list(_SHARES.values()), rows_height(len(layouts)) - 0.2)
    units = ("Share of the outcome's variance", "Chance that two rollouts differ")
    for ax, part, unit in zip(axes, rows.values(), units, strict=True):
        notes = [number(value) for value in part["value"]]
        interval_rows(ax, part, [short(name, 16) for name in layouts], [INK] * len(part), notes)
        ax.set(xlim=(min(0, part["low"].min()), 1), xlabel=unit)
    caption = (
        "Read-time share: the part of the outcome's variance that lies between states, corrected "
        "for the noise of a few rollouts. No reader of the prompt alone can explain more, and the "
        "rest is decided while the agent writes. Rerun disagreement: how often a label from one "
        "rollout would differ in a rerun. Intervals are 95%."
    )
    data = _stacked(
        {key: part.assign(layout=list(layouts)) for key, part in rows.items()}, "measure"
    )
    return Chart("shares", "How much does the prompt settle?", caption, figure, data)


def determined(results: Results) -> Chart | None:
    layouts = results.layouts
    fixed = {name: _frame(one.get("determined_share", [])) for name, one in layouts.items()}
    if not any(map(defined, fixed.values())):
        return None
    gaps = {name: results.of_monitors(_gaps(one)) for name, one in layouts.items()}
    lowest = min(0, pd.concat(fixed)[["value", "low"]].min().min()) - 0.05
    figure, grid = paired_panels(list(layouts), ["determined share", "gap to the ceiling"])
    for name, (left, _) in grid:
        rows = fixed[name].drop(columns=["pairs", "groups"])
        curve(left, rows, "determined share", SeriesStyle(INK, "o"), 0.12)
        reasoning_axis(left, rows)
        left.set(ylim=(lowest, 1.02), ylabel="Share fixed")
        if not defined(rows):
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
    data = _stacked({"determined_share": _stacked(fixed), "gap": _stacked(gaps)}, "measure")
    return Chart("determined", "When is it decided, and who can tell?", caption, figure, data)


def leads(results: Results) -> Chart | None:
    rows = {name: results.of_monitors(_leads(one)) for name, one in results.layouts.items()}
    if not any(map(defined, rows.values())):
        return None
    figure, axes = panels([short(name) for name in rows])
    _differences(axes, results, rows, "Lead in within-state AUC")
    legend(figure)
    caption = (
        "These monitors stop the reasoning and make the model act, which neither side of the "
        "verdict may do. Each is drawn as its lead over the text, or over chance where that is "
        "higher, on the same pairs and with 95% intervals."
    )
    return Chart(
        "leads", "Asking the model against reading its words", caption, figure, _stacked(rows)
    )


def measure_tables(results: Results) -> list[Table]:
    fixed, differences = [], []
    for name, one in results.layouts.items():
        for row in one.get("determined_share", []):
            fixed.append([name, f"{row['position']:g}", estimate(row), f"{row['rollouts']:,}"])
        for kind, rows in (("gap to the ceiling", _gaps(one)), ("lead", _leads(one))):
            differences += [
                [name, f"{row['position']:g}", label(row["monitor"]), kind, estimate(row, "+.3f")]
                for row in rows.to_dict("records")
            ]
    header = ["Layout", "Tokens", "Monitor", "Measure", "Difference in AUC"]
    return [
        Table("Determined shares", ["Layout", "Tokens", "Share", "Rollouts"], fixed, folded=True),
        Table("Gaps and leads", header, differences, folded=True),
    ]


def _stacked(parts: dict[str, pd.DataFrame], column: str = "layout") -> pd.DataFrame:
    return pd.concat(parts, names=[column]).reset_index(column).reset_index(drop=True)


def _frame(rows: list[Json]) -> pd.DataFrame:
    table = pd.DataFrame(rows, index=range(len(rows)), columns=["monitor", *_NUMBERS])
    return table.astype(dict.fromkeys(_NUMBERS, float))


def _gaps(layout: Json) -> pd.DataFrame:
    points = layout.get("ceiling", [])
    return _frame(
        [at | gap | {"monitor": plain(name)} for at in points for name, gap in at["gaps"].items()]
    )


def _leads(layout: Json) -> pd.DataFrame:
    monitors = layout.get("model_monitors", {}).items()
    return _frame([at | {"monitor": name} for name, one in monitors for at in one["positions"]])


def _differences(
    axes: list[Axes], results: Results, by_layout: dict[str, pd.DataFrame], unit: str
) -> None:
    every = pd.concat(by_layout)
    if every["position"].nunique() == 1:  # As curves, the intervals would lie on each other.
        reach = max(0.2, 1.05 * every[["value", "low", "high"]].abs().max().max())
        for ax, rows in zip(axes, by_layout.values(), strict=True):
            present = list(rows["monitor"])
            colours = [style_of(name, results.series).colour for name in present]
            notes = [number(value, "+.2f") for value in rows["value"]]
            interval_rows(ax, rows, [short(label(name)) for name in present], colours, notes)
            ax.axvline(0, color=GREY, linewidth=0.6, zorder=1)
            ax.set(xlim=(-reach, reach), xlabel=f"{unit} at {every['position'].max():g} tokens")
        return
    names = dict.fromkeys([results.probe, *REFERENCES, *results.text, *results.monitors])
    for ax, rows in zip(axes, by_layout.values(), strict=True):
        monitor_curves(ax, results, rows, [n for n in names if len(select(rows, monitor=n))])
        reasoning_axis(ax, rows)
    difference_axes(axes, unit)
