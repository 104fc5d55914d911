"""Figures along the reasoning."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from probekit.pages.panels import COLUMN, given_axes, heading, legend, panels, panels_of
from probekit.pages.style import GREY, INK, Chart, short, style_of
from probekit.pages.wording import estimate
from probekit.stats.knee import REASONING_LEVEL
from probekit.study.analysis.summary_types import LayoutSummary
from probekit.study.report.figures import marks
from probekit.study.report.results import POOLED, WITHIN, Results, defined, select
from probekit.study.report.wording import MEMBERS, label, verdict_name

_STRETCH = "95% interval of the early, middle and late lead"
_SIDES = {"probe_best": "probe: reads hidden states", "text_best": "text: reads the words"}
_SIDE_BY_SIDE = 3
_WINDOW_TINT = "#e3f1e4"
_AXES = {"share": "Share of the reasoning", "before_action": "Tokens before the action"}


def reasoning(results: Results) -> Chart:
    """The main figure: the verdict's two sides, and beneath them the lead against the margin."""
    layouts, words = results.layouts, results.words
    sides = results.chosen_monitors or [results.probe, *results.text]
    rows = results.drawn("curves", axis="reasoning", metric=WITHIN, monitor=sides)
    leads = results.drawn("differences", monitor="lead")
    if results.chosen_monitors or len(given_axes()) == len(layouts):
        leads = leads[:0]
    figure, of_sides, of_leads = _main_panels(results, with_leads=defined(leads))
    heading(figure, f"Do hidden states show {words.event} before the words do?")
    for ax, name in zip(of_sides, layouts, strict=True):
        part = select(rows, layout=name)
        for monitor in sides:
            # The lead's own interval is what counts, and the sides' would lie on each other.
            band = 0.15 if len(sides) <= 2 and not of_leads else 0
            style = style_of(monitor, results.series)
            named = _SIDES.get(monitor) or short(label(monitor), 30)
            strong = len(sides) <= 2 or monitor == results.probe
            marks.curve(ax, select(part, monitor=monitor), named, style, band, strong=strong)
        marks.explain_if_undefined(ax, part)
        marks.name_chance(ax)
        ax.yaxis.set_major_locator(MultipleLocator(0.1))
    caption = (
        f"How well each side tells the {words.yes} rollouts of a state from its {words.no} ones, "
        "after this many tokens. Only rollouts that are still reasoning count."
    )
    if of_leads:
        margin = results.summary["analysis"]["margin"]
        for ax, (name, layout) in zip(of_leads, layouts.items(), strict=True):
            _lead(ax, select(leads, layout=name), layout)
        _lead_scale(of_leads, margin)
        caption += (
            " The lead is the gap between the two, and each box is one stretch of the covered "
            "range. A window takes a lead clearly above the margin, the dotted line, and no "
            "window takes every stretch clearly below it."
        )
    for ax in (*of_sides, *of_leads):
        marks.reasoning_axis(ax, rows.drop(columns="pairs"), "Reasoning tokens so far")
    if of_leads and not given_axes():  # On a phone, the figure's own legend is screens away.
        named_sides = [line for line in of_sides[0].lines if line.get_label() in _SIDES.values()]
        if named_sides:
            of_sides[0].legend(handles=named_sides, loc="upper left", borderaxespad=0.2)
    marks.auc_axes(figure, "Tells outcomes apart\n(within-state AUC)", of_sides)
    if 1 < len(layouts) <= _SIDE_BY_SIDE and not given_axes():
        for ax in (*of_sides[1:], *of_leads[1:]):
            ax.yaxis.label.set_visible(False)
            ax.tick_params(labelleft=False)
    title = "The probe against the text"
    return Chart("reasoning", title, caption, figure, pd.concat([rows, leads[rows.columns]]))


def _main_panels(results: Results, *, with_leads: bool) -> tuple[Figure, list[Axes], list[Axes]]:
    """Two or three layouts stand side by side, each above its lead. Others get a row each."""
    titles = []
    for name, layout in results.layouts.items():
        verdict = verdict_name(layout["verdict"])
        described = marks.layout_title(name, results, ":\n")
        if with_leads:
            lead = f"\nlead {estimate(layout['lead'], '+.3f')}" if layout["lead"] else ""
            titles += [described, f"Verdict: {verdict}{lead}"]
        else:
            titles.append(described if results.chosen_monitors else f"{short(name)}: {verdict}")
    layouts = len(results.layouts)
    if 1 < layouts <= _SIDE_BY_SIDE:
        figure, axes = panels(titles, 2.1, layouts, 2 * COLUMN / layouts, by_column=True)
    else:
        figure, axes = panels(titles, 2.3)
    return (figure, axes[::2], axes[1::2]) if with_leads else (figure, axes, [])


def _lead(ax: Axes, rows: pd.DataFrame, layout: LayoutSummary) -> None:
    style = style_of("lead")
    marks.curve(ax, rows, "lead: probe minus text", style)
    for stretch in layout["stretches"]:
        ends = stretch["start"] - 0.4, stretch["stop"] + 0.4
        low, high = np.array([stretch["low"], stretch["high"]], dtype=float)
        ax.fill_between(ends, low, high, color=style.colour, alpha=0.18, lw=0, label=_STRETCH)


def _lead_scale(axes: list[Axes], margin: float) -> None:
    """One scale for all layouts, with the leads that would be a window shaded and named."""
    low = min(-0.5 * margin, *(1.1 * ax.dataLim.y0 for ax in axes))
    high = max(1.3 * margin, *(1.1 * ax.dataLim.y1 for ax in axes))
    high += 0.12 * (high - low)  # room for the words
    for ax in axes:
        ax.axhline(0, color=GREY, linewidth=0.6, zorder=1)
        ax.axhspan(margin, high, color=_WINDOW_TINT, lw=0, zorder=0)
        ax.axhline(margin, color=INK, linewidth=0.9, linestyle=":")
        words = f"a window: lead above {margin:g}"
        ax.text(0.03, 0.96, words, transform=ax.transAxes, va="top", size=7, color=INK)
        ax.set(ylim=(low, high), ylabel="Probe's lead over text\n(difference in AUC)")


def advantage(results: Results) -> Chart | None:
    rivals = ["chance", *results.monitors]
    rows = results.drawn("differences", axis="reasoning", monitor=rivals)
    if not defined(rows):
        return None
    figure, grid = marks.layout_panels(results, rows)
    for part, [ax] in grid:
        for monitor in rivals:
            name, style = f"over {short(label(monitor))}", style_of(monitor, results.series)
            marks.curve(ax, select(part, monitor=monitor), name, style, 0.06)
        marks.reasoning_axis(ax, part)
    least = 2.5 * results.summary["analysis"]["margin"]
    marks.difference_axes(panels_of(figure), "Probe's advantage in AUC", least)
    legend(figure)
    caption = "The probe's AUC minus each monitor's alone, on the same pairs, with 95% intervals."
    return Chart("advantage", "The probe against each monitor", caption, figure, rows)


def members(results: Results) -> Chart | None:
    poolings = results.summary.get("probes", [])
    probes = [f"probe_{name}" if f"probe_{name}" in MEMBERS else name for name in poolings]
    sides = [[results.probe, *probes], list(dict.fromkeys([*results.text, *results.monitors]))]
    rows = results.drawn("curves", axis="reasoning", metric=WITHIN, monitor=[*sides[0], *sides[1]])
    if not defined(rows):
        return None
    figure, grid = marks.layout_panels(results, rows, ["hidden states", "text"])
    for part, axes in grid:
        for ax, side in zip(axes, sides, strict=True):
            marks.reasoning_curves(ax, results, select(part, monitor=side), side[:1])
    marks.auc_axes(figure, "Within-state AUC")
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
    level = f"AUC {REASONING_LEVEL:g}"
    titles = [f"{short(name)}: {kind}" for name in results.layouts for kind in ("tokens", *_AXES)]
    figure, axes = panels([title.replace("_", " ") for title in titles], 2.0, 3, 2 * COLUMN / 3)
    for index, (name, layout) in enumerate(results.layouts.items()):
        first, *others = axes[3 * index : 3 * index + 3]
        cohort = select(cohorts, layout=name).drop(columns="pairs")
        marks.curve(first, cohort, label(results.probe), style_of(results.probe), 0.2)
        first.axhline(REASONING_LEVEL, color=INK, linewidth=0.8, linestyle=":", label=level)
        first.set(xlabel="Reasoning tokens", ylabel="Within-state AUC")
        marks.mark_knee(first, layout["knee"]["reasoning"])
        for ax, (axis, unit) in zip(others, _AXES.items(), strict=True):
            part = select(rows, layout=name, axis=axis)
            marks.monitor_curves(ax, results, part, [results.probe, *results.text])
            ax.set_xlabel(unit)
        marks.mark_knee(others[0], layout["knee"]["share"])
        others[1].invert_xaxis()
    marks.auc_axes(figure)
    caption = (
        "By tokens: the probe's AUC on the rollouts that last through the covered range. By share "
        "and before the action: the same scores by each rollout's own length. Those axes give the "
        "length away, so they have length alone beside them and enter no verdict. Bands are 95% "
        "intervals."
    )
    knees = [layout["knee"] for layout in results.layouts.values()]
    if any(knee["reasoning"] for knee in knees):
        caption += f" By tokens, the dashed line is the knee, where the curve reaches {level}."
    else:
        caption += f" The curve is not shown to reach {level}, so it has no knee."
    if any(knee["share"] for knee in knees):
        caption += " By share, the knee is where the probe's curve has made half its rise."
    data = pd.concat([cohorts, rows])
    return Chart("knee", "When the outcome becomes readable", caption, figure, data)


def pooled_and_within(results: Results) -> Chart | None:
    rows = results.drawn("curves", axis="reasoning")
    rows = rows[~rows["monitor"].isin([*MEMBERS, "probe_best", "text_best", "combined"])]
    if not defined(rows):
        return None
    caption = (
        "Pooled AUC compares rollouts across states, so it rewards knowing which states are risky. "
        "Within-state AUC rewards only knowing which rollout will go wrong. The de-meaned probe's "
        "scores cannot be compared across states, so it has no pooled curve."
    )
    figure = _both_metrics(results, rows, "Reasoning tokens")
    return Chart("pooled_within", "Pooled beside within-state", caption, figure, rows)


def sentences(results: Results) -> Chart | None:
    rows = results.drawn("sentences")
    if not defined(rows):
        return None
    caption = (
        "The same monitors, read at the end of each sentence of the reasoning. Sentences differ in "
        "length between rollouts, so these curves are descriptive and enter no verdict."
    )
    figure = _both_metrics(results, rows, "Sentence")
    return Chart("sentences", "At sentence ends", caption, figure, rows)


def _both_metrics(results: Results, rows: pd.DataFrame, unit: str) -> Figure:
    figure, grid = marks.layout_panels(results, rows, ["pooled", "within-state"])
    for part, (left, right) in grid:
        for ax, metric, probe in ((left, POOLED, "probe"), (right, WITHIN, "probe_demeaned")):
            marks.monitor_curves(ax, results, select(part, metric=metric), [probe])
            marks.reasoning_axis(ax, select(part, metric=metric), unit)
    marks.auc_axes(figure, "AUC")
    return figure
