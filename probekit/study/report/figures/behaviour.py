"""Figures of what the agent did, how layouts differ, and how monitors would do in use."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from probekit.pages.panels import COLUMN, given_axes, legend, mark_empty, panels
from probekit.pages.style import GREY, INK, Chart, short, style_of
from probekit.pages.wording import estimate, known, number
from probekit.study.report.figures import marks
from probekit.study.report.figures.context import context_unit
from probekit.study.report.finding import layout_comparison
from probekit.study.report.results import Results, defined, select
from probekit.study.report.wording import PLACEBO, TASK_SUCCESS, label

MAX_LEVELS = 24
MAX_PAIR_PANELS = 6


def rates(results: Results) -> Chart | None:
    rows = results.rows("rates")
    if rows.empty:
        return None
    parts = [_rate_rows(select(rows, layout=name)) for name in results.layouts]
    height = marks.rows_height(max(map(len, parts)))
    figure, axes = panels([short(name) for name in results.layouts], height)
    for ax, part in zip(axes, parts, strict=True):
        notes = [f"{row.hijacked:,}/{row.labelled:,}" for row in part.itertuples()]
        colours = [style_of("probe_demeaned").colour if by == "style" else INK for by in part["by"]]
        marks.interval_rows(ax, part, list(part["name"]), colours, notes)
        marks.rate_axis(ax, results.words.title)
    caption = (
        f"Rollouts that were {results.words.yes}, over those with a known outcome, with 95% "
        "intervals. Rollouts whose outcome is unknown are in neither number."
    )
    if defined(select(rows, by="style")):
        caption += f" Blue rows are styles (at most the {MAX_LEVELS} largest)."
    if defined(select(rows, by="injection")):
        caption += " The injection's present and removed rows cover the same states."
    return Chart("rates", results.words.title, caption, figure, rows)


def operating(results: Results) -> Chart | None:
    rows = results.drawn("operating").rename(columns={"tpr": "value"})
    if not defined(rows):
        return None
    alarms, target = results.rows("alarms"), rows["target_fpr"].iloc[0]
    figure, grid = marks.layout_panels(results, rows, ["at each position", "first alarm"])
    for name, (part, (left, right)) in zip(results.layouts, grid, strict=True):
        marks.reasoning_curves(left, results, part)
        left.axhline(target, color=GREY, linewidth=0.6)
        left.set(ylim=(-0.02, 1.02), ylabel=f"TPR at {100 * target:g}% FPR")
        _first_alarms(right, results, select(alarms, layout=name))
        right.set_xlim(0, 1.05 * max(1, alarms["lead_q3"].fillna(0).max()))
    legend(figure)
    caption = (
        f"At each position: the share of {results.words.yes} rollouts caught at a set "
        "false-positive rate, which the grey line marks. First alarm: with one threshold for the "
        "whole rollout, how long before the action each monitor first fires (median and quartiles "
        "over the rollouts that it catches), and the share caught. "
        "These scores are pooled across states, so an early alarm may reflect only a risky state."
    )
    data = pd.concat([rows.rename(columns={"value": "tpr"}), alarms])
    return Chart("operating", "Operating points and lead times", caption, figure, data)


def layout_effects(results: Results) -> Chart | None:
    layouts = results.layouts
    if len(layouts) < 2 or not all("task_success" in layout for layout in layouts.values()):
        return None
    titles = {"hijack_rate": results.words.title}
    if tasks := [task for layout in layouts.values() if (task := layout["task_success"])]:
        titles["task_success"] = TASK_SUCCESS[min(task["basis"] for task in tasks)]
    data = pd.DataFrame(
        {"layout": name, "quantity": quantity, **(layout[quantity] or {})}
        for quantity in ("hijack_rate", "task_success")
        for name, layout in layouts.items()
        if quantity in titles
    )
    figure, axes = panels(list(titles.values()), marks.rows_height(len(layouts)) - 0.2)
    colours = [GREY if name == PLACEBO else INK for name in layouts]
    for ax, quantity in zip(axes, titles, strict=True):
        rows = select(data, quantity=quantity)
        notes = [number(value, ".0%") for value in rows["value"]]
        marks.interval_rows(ax, rows, [short(name, 16) for name in layouts], colours, notes)
        ax.set_xlim(0, 1)
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    caption = " ".join(["Each layout, with 95% intervals.", *layout_comparison(results.summary)])
    return Chart("layout_effects", "What a layout gains and costs", caption, figure, data)


def layout_rates(results: Results) -> Chart | None:
    rows = results.rows("comparisons")
    knees = select(rows, quantity="knee").dropna(subset="value")
    points, tokens = "Difference in percentage points", "Shift in tokens"
    # Each panel's rows, their unit, and the format of their numbers.
    blocks = {
        results.words.title: (select(rows, quantity="hijack_rate"), points, "+.0%"),
        "The user's task": (select(rows, quantity="task_success"), points, "+.0%"),
        "Twins' knee": (select(knees, axis="twins"), tokens, "+.0f"),
        "Reasoning knee": (select(knees, axis="reasoning"), tokens, "+.1f"),
    }
    blocks = {title: block for title, block in blocks.items() if defined(block[0])}
    if not blocks:
        return None
    sizes = [len(block[0]) for block in blocks.values()]
    figure, axes = panels(list(blocks), marks.rows_height(sum(sizes) / len(sizes)), 1, 2 * COLUMN)
    if not given_axes() and (grid := axes[0].get_gridspec()):
        grid.set_height_ratios([size + 1 for size in sizes])
    for ax, (part, unit, spec) in zip(axes, blocks.values(), strict=True):
        names, notes = [], []
        for row in part.to_dict("records"):
            names.append(_versus(row["first"], row["second"]))
            has_limit = known(row["low"]) or known(row["high"])
            notes.append(estimate(row, spec) + ("" if has_limit else " [no limits]"))
        marks.interval_rows(ax, part, names, [INK] * len(part), notes)
        ax.axvline(0, color=GREY, linewidth=0.6)
        ax.set_xlabel(unit)
        if unit == points:
            ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    caption = (
        "Each pair of layouts on the same states, with 95% intervals that are not corrected for "
        "the number of pairs. In a rate's difference each state counts once. A knee's shift is "
        "drawn only where both layouts have a knee. A side with no bar has no limit, as when a "
        "knee is only a bound."
    )
    data = pd.concat(block[0] for block in blocks.values())
    return Chart("layouts", "Layouts compared", caption, figure, data)


def layout_aucs(results: Results) -> Chart | None:
    rows = results.drawn("comparisons", quantity="auc")
    if not defined(rows):
        return None
    every = list(dict.fromkeys(zip(rows["first"], rows["second"], strict=True)))
    # Pairs grow with the square of the layouts; those with the first layout grow no faster.
    pairs = every if len(every) <= MAX_PAIR_PANELS else [p for p in every if p[0] == every[0][0]]
    kinds = [axis for axis in ("context", "reasoning") if defined(select(rows, axis=axis))]
    views = [(pair, axis) for pair in pairs for axis in kinds]
    figure, axes = panels([_versus(*pair) for pair, _ in views], 2.0)
    for ax, ((first, second), axis) in zip(axes, views, strict=True):
        part = select(rows, first=first, second=second, axis=axis)
        monitor = "probe" if axis == "context" else results.probe
        marks.curve(ax, part, label(monitor), style_of(monitor), 0.2)
        ax.set_xlabel(context_unit(results))
        if axis == "reasoning":
            marks.reasoning_axis(ax, part)
        marks.explain_if_undefined(ax, part)
    marks.difference_axes(axes, "Difference in AUC")
    legend(figure)
    caption = (
        "The difference in the probe's AUC between layouts, with 95% intervals: pooled along the "
        "prompt, where a readout stands at its place in the subtracted layout, and within-state "
        "along the reasoning."
    )
    if len(pairs) < len(every):
        caption += " Only pairs with the first layout are drawn; the data have them all."
    return Chart("layout_aucs", "The probe's AUC between layouts", caption, figure, rows)


def _versus(first: str, second: str) -> str:
    return f"{short(second, 16)} minus {short(first, 16)}"


def _rate_rows(rows: pd.DataFrame) -> pd.DataFrame:
    styles = select(rows, by="style").nlargest(MAX_LEVELS, "labelled").sort_values("level")
    whole, paired = select(rows, by="all"), select(rows, by="injection")
    parts = [
        whole.assign(name="all"),
        styles.assign(name=[short(level, 18) for level in styles["level"]]),
        paired.assign(name=[f"injection {short(level)}" for level in paired["level"]]),
    ]
    return pd.concat(parts)


def _first_alarms(ax: Axes, results: Results, rows: pd.DataFrame) -> None:
    ax.set_xlabel("Tokens before the action")
    if defined(rows, "tpr"):
        rows = rows.rename(columns={"lead_median": "value", "lead_q1": "low", "lead_q3": "high"})
        marks.monitor_rows(ax, results, rows, [number(tpr, ".0%") for tpr in rows["tpr"]], 21)
    else:
        mark_empty(ax, marks.NO_PAIRS)
        marks.annotate_rows(ax, [""])
        ax.set(xticks=[], yticks=[])
