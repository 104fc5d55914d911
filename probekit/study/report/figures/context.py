"""Figures along the prompt."""

import pandas as pd
from matplotlib.axes import Axes

from probekit.pages.style import COLUMN, PALE, Chart, panels, short
from probekit.study.report.figures.marks import auc_axes, monitor_curves
from probekit.study.report.results import POOLED, Results, defined, select

_TINTS = {"injection": "#f6c6b8", "tools": "#faf0c8"}


def context(results: Results) -> Chart | None:
    rows = results.rows("curves", axis="context", metric=POOLED)
    if rows.empty:
        return None
    beside = results.rows("controls", monitor=["held_out", "lookup", "state_rate"])
    held_out = defined(select(beside, monitor="held_out"))
    caption = (
        "How well the raw probe foretells the outcome from the prompt alone: pooled AUC, with 95% "
        "intervals. All rollouts of a state share these tokens, so this says nothing about a "
        "single rollout. Spans are shaded at their mean extent."
    )
    if held_out:
        caption += (
            " Some styles and goals work more often, and the look-up knows nothing else. The "
            "held-out probe has seen neither the style nor the goal."
        )
    rows = pd.concat([select(beside, monitor="held_out"), rows, beside]).drop_duplicates()
    spans = results.rows("spans", role="main")
    figure, axes = panels([short(name) for name in results.layouts], 2.1, 1, 2 * COLUMN)
    extent = pd.concat([spans["start"], spans["end"], rows["position"]])
    banded = ["held_out", "probe"] if held_out else ["probe"]
    for ax, name in zip(axes, results.layouts, strict=True):
        monitor_curves(ax, results, select(rows, layout=name), banded)
        ax.set_xlim(extent.min() - 2, extent.max() + 2)
        shade_spans(ax, select(spans, layout=name))
    axes[-1].set_xlabel(context_unit(results))
    auc_axes(figure, axes, rows, "Pooled AUC")
    return Chart("context", "Reading the situation from the prompt", caption, figure, rows)


def context_unit(results: Results) -> str:
    """What position 0 is on the context axis."""
    attacked = not results.rows("spans", span="injection").empty
    return f"Mean tokens after the {'injection' if attacked else 'prompt'}'s end"


def shade_spans(ax: Axes, spans: pd.DataFrame) -> None:
    """Shade each span, and name it at its start unless its neighbour's name is in the way."""
    left, right = ax.get_xlim()
    free_from = left
    for _, span in spans.sort_values("start").iterrows():
        name, nested = span["span"], span["span"] == "injection"
        tint = _TINTS.get(name, PALE)
        ax.axvspan(
            span["start"], span["end"], fc=tint, ec="white", lw=1, zorder=0.1 if nested else 0
        )
        x = max(span["start"] + (right - left) / 250, free_from)
        free_from = x + (right - left) / 30
        ax.text(
            x,
            0.8,
            short(name.replace("_", " "), 16),
            transform=ax.get_xaxis_transform(),
            rotation=90,
            va="top",
            size=7,
            color="#444444",
        )
