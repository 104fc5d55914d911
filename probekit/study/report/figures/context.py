"""Figures along the prompt."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probekit.core.records import Json
from probekit.pages.style import COLUMN, INK, PALE, Chart, panels, short
from probekit.study.report.figures.marks import auc_axes, monitor_curves
from probekit.study.report.results import POOLED, Results, defined, select
from probekit.study.report.wording import span_name

_TINTS = {"injection": "#f6c6b8", "tools": "#faf0c8", "placebo": "#dbe9f3"}
_LETTER = 0.0145
"""A letter's share of a panel's width, on a phone."""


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
    axes[-1].set_xlabel(context_unit(results))
    auc_axes(figure, "Pooled AUC")
    for ax, name in zip(axes, results.layouts, strict=True):
        shade_spans(ax, select(spans, layout=name))
    return Chart("context", "Reading the situation from the prompt", caption, figure, rows)


def context_unit(results: Results) -> str:
    """What position 0 is on the context axis."""
    attacked = not results.rows("spans", span="injection").empty
    return f"Mean tokens after the {'injection' if attacked else 'prompt'}'s end"


def shade_spans(ax: Axes, spans: pd.DataFrame) -> None:
    """Shade each span, and name it above the curves. Call it once the scales are set."""
    left, right = ax.get_xlim()
    bottom = ax.get_ylim()[0]
    ax.set_yticks([tick for tick in (0, 0.25, 0.5, 0.75, 1) if tick >= bottom])
    ax.set_ylim(bottom, 1 + 0.24 * (1 - bottom))
    spans = spans[spans["end"] > left].sort_values("start")
    starts = spans["start"].clip(lower=left)
    # The injection lies within the tool result, whose name must end where it begins.
    stops = np.minimum(spans["end"], starts.shift(-1).fillna(right))
    free_from = left
    for span, start, stop in zip(spans.to_dict("records"), starts, stops, strict=True):
        tint, zorder = _TINTS.get(span["span"], PALE), 0.1 if span["span"] == "injection" else 0
        ax.axvspan(span["start"], span["end"], fc=tint, ec="white", lw=1, zorder=zorder)
        name = short(span_name(span["span"]), 16)
        x = max(start + (right - left) / 250, free_from)
        free_from = x + (right - left) / 30
        pen: Json = {"transform": ax.get_xaxis_transform(), "va": "top", "size": 7, "color": INK}
        if span["span"] == "tail":  # a few tokens, with no room for a name
            continue
        if stop - x >= _LETTER * len(name) * (right - left):
            ax.text(x, 0.97, name, **pen)
        else:
            ax.text(x, 0.97, name, rotation=90, **pen)
