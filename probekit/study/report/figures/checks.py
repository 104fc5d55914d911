"""Figures that test the analysis itself: controls and shortcuts."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from probekit.pages.style import GREY, Chart, mark_empty, paired_panels, panels, short, style_of
from probekit.study.report.figures.marks import NO_PAIRS, auc_axes, monitor_curves, reasoning_axis
from probekit.study.report.results import WITHIN, Results, defined, select


def controls(results: Results) -> Chart | None:
    probe = results.drawn("curves", axis="reasoning", metric=WITHIN, monitor=[results.probe])
    nulls = results.drawn("controls", axis="reasoning", monitor=["shuffled", "token_embedding"])
    if not defined(nulls):
        return None
    rows, draws = pd.concat([probe, nulls]), results.rows("sensitivity")
    figure, grid = paired_panels(list(results.layouts), ["controls", "sensitivity"])
    for name, (left, right) in grid:
        own = select(rows, layout=name)
        monitor_curves(left, results, own, ["shuffled", "token_embedding"])
        reasoning_axis(left, own)
        _sensitivity(right, select(draws, layout=name))
    auc_axes(figure, "Within-state AUC")
    caption = (
        "Controls: with outcomes shuffled within states the probe must stay at chance, "
        "and the token-embedding probe shows what the newest token alone gives. Sensitivity: each "
        "dot is one attempt to find a planted signal."
    )
    return Chart("controls", "The controls, drawn", caption, figure, pd.concat([rows, draws]))


def shortcuts(results: Results) -> Chart | None:
    rows = results.drawn("shortcuts", axis="reasoning")
    if not defined(rows):
        return None
    figure, axes = panels([short(name) for name in results.layouts])
    for ax, name in zip(axes, results.layouts, strict=True):
        own = select(rows, layout=name)
        monitor_curves(ax, results, own, ["honest"])
        reasoning_axis(ax, own.drop(columns="pairs"))
    auc_axes(figure, "AUC")
    caption = (
        "The same data, analysed with three common shortcuts: AUC pooled across states, folds "
        "that split a state's rollouts, and the layer picked on the test scores. Only the solid "
        "curve takes none of them."
    )
    return Chart("shortcuts", "What the usual shortcuts would have claimed", caption, figure, rows)


def _sensitivity(ax: Axes, draws: pd.DataFrame) -> None:
    ax.set_xlabel("Planted AUC")
    if not defined(draws):
        mark_empty(ax, NO_PAIRS)
        ax.set_xticks([])
        return
    result = draws["found"].map({True: "planted signal found", False: "planted signal missed"})
    sns.scatterplot(
        x=draws["planted_auc"] + 0.003 * (draws["draw"] - draws["draw"].mean()),
        y=draws["value"],
        hue=result.rename(None),
        style=result.rename(None),
        palette={
            "planted signal found": style_of("honest").colour,
            "planted signal missed": GREY,
        },
        markers={"planted signal found": "o", "planted signal missed": "X"},
        s=18,
        ax=ax,
    )
    if drawn := ax.get_legend():
        drawn.remove()
    levels = sorted(set(draws["planted_auc"]))
    ax.set(xticks=levels, xlim=(levels[0] - 0.025, levels[-1] + 0.025))
