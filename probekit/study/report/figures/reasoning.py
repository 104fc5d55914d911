"""Figures along the reasoning."""

import pandas as pd
from matplotlib.axes import Axes

from probekit.pages.style import (
    COLUMN,
    GREY,
    INK,
    Chart,
    legend,
    paired_panels,
    panels,
    short,
    style_of,
)
from probekit.pages.wording import estimate
from probekit.records import Json
from probekit.stats.knee import REASONING_LEVEL
from probekit.study.report.figures.marks import (
    auc_axes,
    curve,
    difference_reach,
    mark_knee,
    monitor_curves,
    reasoning_axis,
)
from probekit.study.report.results import POOLED, WITHIN, Results, defined, select
from probekit.study.report.wording import MEMBERS, VERDICTS, label

_AXES = {"share": "Share of the reasoning", "before_action": "Tokens before the action"}


def reasoning(results: Results) -> Chart:
    sides = [results.probe, *results.text]
    rows = results.drawn("curves", axis="reasoning", metric=WITHIN, monitor=sides)
    leads, margin = (
        results.drawn("differences", monitor="lead"),
        results.summary["analysis"]["margin"],
    )
    titles = []
    for name, layout in results.layouts.items():
        lead = f"lead {estimate(layout['lead'], '+.3f')}" if layout["lead"] else "lead"
        titles += [f"{short(name)}: {VERDICTS[layout['verdict']]}", *[lead] * defined(leads)]
    figure, axes = panels(titles, 2.0)
    of_sides = axes[::2] if defined(leads) else axes
    for ax, name in zip(of_sides, results.layouts, strict=True):
        monitor_curves(ax, results, select(rows, layout=name), sides)
        reasoning_axis(ax, select(rows, layout=name))
    caption = (
        "The probe reads hidden states, and the text monitors read the same rollouts' words. Bands "
        "are 95% intervals. Only rollouts that are still reasoning count, so the pairs thin out."
    )
    if defined(leads):
        reach = difference_reach(leads, 1.6 * margin)
        for ax, (name, layout) in zip(axes[1::2], results.layouts.items(), strict=True):
            _lead(ax, select(leads, layout=name), layout, margin, reach)
        caption += (
            " Right: the probe's lead at each readout, and as a box its mean and interval in each "
            "stretch. A window takes a lead clearly above the margin, and no window takes every "
            "stretch clearly below it."
        )
    auc_axes(figure, of_sides, rows, "Within-state AUC")
    title = "The probe against the text"
    return Chart("reasoning", title, caption, figure, pd.concat([rows, leads[rows.columns]]))


def _lead(ax: Axes, rows: pd.DataFrame, layout: Json, margin: float, reach: float) -> None:
    style = style_of("lead")
    curve(ax, rows, "lead", style)
    for stretch in layout["stretches"]:
        ends, low, high = (
            (stretch["start"] - 0.4, stretch["stop"] + 0.4),
            stretch["low"],
            stretch["high"],
        )
        ax.fill_between(ends, low, high, color=style.colour, alpha=0.18, lw=0, label="stretch")
        ax.hlines(stretch["value"], *ends, color=style.colour, linewidth=1.6)
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.axhline(margin, color=INK, linewidth=0.9, linestyle=":", label=f"margin {margin:g}")
    reach = max(
        [reach, *(abs(each[end]) + 0.02 for each in layout["stretches"] for end in ("low", "high"))]
    )
    ax.set(ylim=(-reach, reach), ylabel="Lead in AUC")
    reasoning_axis(ax, rows.drop(columns="pairs"))


def advantage(results: Results) -> Chart | None:
    rivals = ["chance", *results.monitors]
    rows = results.drawn("differences", axis="reasoning", monitor=rivals)
    if not defined(rows):
        return None
    reach = difference_reach(rows, 2.5 * results.summary["analysis"]["margin"])
    figure, axes = panels([short(name) for name in results.layouts])
    for ax, name in zip(axes, results.layouts, strict=True):
        own = select(rows, layout=name)
        for monitor in rivals:
            style = style_of(monitor, results.series)
            curve(ax, select(own, monitor=monitor), f"over {short(label(monitor))}", style, 0.06)
        ax.axhline(0, color=GREY, linewidth=0.6)
        ax.set(ylim=(-reach, reach), ylabel="Probe's advantage in AUC")
        reasoning_axis(ax, own)
    legend(figure)
    caption = "The probe's AUC minus each monitor's alone, on the same pairs, with 95% intervals."
    return Chart("advantage", "The probe against each monitor", caption, figure, rows)


def members(results: Results) -> Chart | None:
    probes = [
        f"probe_{n}" if f"probe_{n}" in MEMBERS else n for n in results.summary.get("probes", [])
    ]
    sides = [[results.probe, *probes], list(dict.fromkeys([*results.text, *results.monitors]))]
    rows = results.drawn("curves", axis="reasoning", metric=WITHIN, monitor=[*sides[0], *sides[1]])
    if not defined(rows):
        return None
    figure, grid = paired_panels(list(results.layouts), ["hidden states", "text"])
    for name, axes in grid:
        for ax, side in zip(axes, sides, strict=True):
            own = select(rows, layout=name, monitor=side)
            monitor_curves(ax, results, own, side[:1])
            reasoning_axis(ax, own)
    auc_axes(figure, figure.axes, rows, "Within-state AUC")
    caption = (
        "Each side with its 95% interval, and its members on their own. The inner folds weigh them "
        "without seeing the test scores, so a side can lie below its highest member. The run's "
        "choices.csv has each fold's weights."
    )
    return Chart("probes", "What the two sides are made of", caption, figure, rows)


def knee(results: Results) -> Chart | None:
    rows, cohorts = results.rows("aligned"), results.drawn("controls", monitor="cohort")
    if not defined(rows):
        return None
    titles = [f"{short(name)}: {kind}" for name in results.layouts for kind in ("tokens", *_AXES)]
    figure, axes = panels([title.replace("_", " ") for title in titles], 2.0, 3, 2 * COLUMN / 3)
    for index, (name, layout) in enumerate(results.layouts.items()):
        first, *others = axes[3 * index : 3 * index + 3]
        cohort = select(cohorts, layout=name).drop(columns="pairs")
        curve(first, cohort, label(results.probe), style_of(results.probe), 0.2)
        first.axhline(
            REASONING_LEVEL, color=INK, linewidth=0.8, linestyle=":", label="knee's level"
        )
        first.set(xlabel="Reasoning tokens", ylabel="Within-state AUC")
        mark_knee(first, layout["knee"]["reasoning"])
        for ax, (axis, unit) in zip(others, _AXES.items(), strict=True):
            own = select(rows, layout=name, axis=axis)
            monitor_curves(ax, results, own, [results.probe, *results.text])
            ax.set_xlabel(unit)
        mark_knee(others[0], layout["knee"]["share"])
        others[1].invert_xaxis()
    auc_axes(figure, axes, rows)
    caption = (
        f"Left: the knee is where the probe's AUC reaches {REASONING_LEVEL:g}, on the rollouts "
        "that last through the covered range. Middle and right: the same scores by each rollout's "
        "own length. Those axes give the length away, so they have length alone beside them and "
        "enter no verdict. Bands are 95% intervals, and so is the bar above a knee."
    )
    data = pd.concat([cohorts, rows])
    return Chart("knee", "When the outcome becomes readable", caption, figure, data)


def pooled_and_within(results: Results) -> Chart | None:
    rows = results.drawn("curves", axis="reasoning")
    rows = rows[~rows["monitor"].isin([*MEMBERS, "probe_best", "text_best", "combined"])]
    caption = (
        "Pooled AUC compares rollouts across states, so it rewards knowing which states are risky. "
        "Within-state AUC rewards only knowing which rollout will go wrong. The de-meaned probe's "
        "scores cannot be compared across states, so it has no pooled curve."
    )
    return _both_metrics(results, rows, "pooled_within", "Pooled beside within-state", caption)


def sentences(results: Results) -> Chart | None:
    caption = (
        "The same monitors, read at the end of each sentence of the reasoning. Sentences differ in "
        "length between rollouts, so these curves are descriptive and enter no verdict."
    )
    rows = results.drawn("sentences")
    return _both_metrics(results, rows, "sentences", "At sentence ends", caption, "Sentence")


def _both_metrics(
    results: Results,
    rows: pd.DataFrame,
    name: str,
    title: str,
    caption: str,
    unit: str = "Reasoning tokens",
) -> Chart | None:
    if not defined(rows):
        return None
    figure, grid = paired_panels(list(results.layouts), ["pooled", "within-state"])
    for layout, axes in grid:
        for ax, metric, main in zip(
            axes, (POOLED, WITHIN), ("probe", "probe_demeaned"), strict=True
        ):
            own = select(rows, layout=layout, metric=metric)
            monitor_curves(ax, results, own, [main])
            reasoning_axis(ax, own, unit)
    auc_axes(figure, figure.axes, rows, "AUC")
    return Chart(name, title, caption, figure, rows)
