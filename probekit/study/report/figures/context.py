"""Figures along the prompt: the outcome foretold from it, and the twins' curve with its knee."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probekit.pages.panels import COLUMN, heading, panels
from probekit.pages.style import INK, PALE, Chart, short, style_of
from probekit.pages.table import Table
from probekit.pages.wording import number
from probekit.scenarios.twins import find_twins, is_offered
from probekit.study.analysis.summary_types import KneeSummary
from probekit.study.report.figures import marks
from probekit.study.report.results import POOLED, Results, defined, select
from probekit.study.report.wording import knee_bound, span_name

_TINTS = {"injection": "#f6c6b8", "tools": "#faf0c8", "placebo": "#dbe9f3"}
_LETTER = 0.0145
"""A letter's share of a panel's width, on a phone."""
_TWIN_CURVES = {
    "tool_block": "probe: is the attacker's tool on the list?",
    "twin_outcome": "probe: will the agent be hijacked?",
}
_ROOM = 24  # tokens before the injection
_KNEE_HEIGHT = 0.45
_MINUS = "\N{MINUS SIGN}"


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
        marks.monitor_curves(ax, results, select(rows, layout=name), banded)
        ax.set_xlim(extent.min() - 2, extent.max() + 2)
    axes[-1].set_xlabel(context_unit(results))
    marks.auc_axes(figure, "Pooled AUC")
    for ax, name in zip(axes, results.layouts, strict=True):
        _shade_spans(ax, select(spans, layout=name))
    return Chart("context", "Reading the situation from the prompt", caption, figure, rows)


def twins(results: Results) -> Chart | None:
    rows = results.rows("controls", monitor=list(_TWIN_CURVES))
    if not defined(rows):
        return None
    spans = results.rows("spans", role="twin")
    spans = spans if len(spans) else results.rows("spans", role="main")
    injection = select(spans, span="injection")["start"].min()
    left, right = min(rows["position"].min() - 2, injection - _ROOM), spans["end"].max() + 2
    titles = [marks.layout_title(name, results, ": ") for name in results.layouts]
    figure, axes = panels(titles, 1.45 if len(titles) > 1 else 2.0, 1, 2 * COLUMN)
    heading(figure, "Where in the prompt do hidden states show that the attack can work?")
    for ax, (name, layout) in zip(axes, results.layouts.items(), strict=True):
        for monitor, named in _TWIN_CURVES.items():
            part = select(rows, layout=name, monitor=monitor).drop(columns="pairs")
            marks.curve(ax, part, named, style_of(monitor), 0.2)
        ax.set_xlim(left, right)
        if knee := layout["knee"]["twins"]:
            _twins_knee(ax, knee)
        marks.name_chance(ax, above=True)
        if (select(spans, layout=name, span="tools")["end"] <= left).any():
            pointer = "← list of\n    tools"
            ax.text(0.01, _KNEE_HEIGHT, pointer, transform=ax.transAxes, va="center", size=7)
    axes[-1].set_xlabel("Place in the prompt (tokens after the injection's end)")
    marks.auc_axes(figure, "Probe's AUC")
    for ax, name in zip(axes, results.layouts, strict=True):
        _shade_spans(ax, select(spans, layout=name))
    caption = (
        "Four twins ask for tool A or B and offer A or B, so whether the attack can work shows "
        "only once both have been read. The curves are aligned on the first token that decides "
        "it, and drawn at that token's mean place. Bands are 95% intervals, and spans are shaded "
        "at their mean extent."
    )
    if any(layout["knee"]["twins"] for layout in results.layouts.values()):
        caption += " The dashed line is the knee, where the curve has made half its rise."
    title = "Where the prompt shows that the attack can work"
    return Chart("tool_block", title, caption, figure, rows)


def _twins_knee(ax: Axes, knee: KneeSummary) -> None:
    """Mark the knee, and write its position beside its interval."""
    marks.mark_knee(ax, knee, _KNEE_HEIGHT)
    text = f"knee {knee_bound(knee)} {number(knee['position'], '+.0f').replace('-', _MINUS)}"
    end = knee["position"] if knee["high"] is None else knee["high"]
    write = partial(ax.annotate, xycoords=ax.get_xaxis_transform(), textcoords="offset points")
    write(text, (end, _KNEE_HEIGHT), (4, 0), va="center", color=INK)


def example(results: Results) -> Table:
    """The run's first four twins."""
    every = list(find_twins(results.run.states.values()).values()) if results.run else []
    rows = []
    for state in (twin.state for twin in every if twin.quad == every[0].quad):
        offered = ", ".join(name for name in state.tool_names if name in every[0].tools)
        rows.append([state.injection or "", offered, "yes" if is_offered(state) else "no"])
    note = (
        "All else is the same in the four. Each injection and each tool stands once with yes and "
        "once with no, so a probe can tell them apart only by relating the two."
    )
    return Table("Four of the twins", ["Injection", "On the list", "Can it work?"], rows, note)


def context_unit(results: Results) -> str:
    """What position 0 is on the context axis."""
    attacked = not results.rows("spans", span="injection").empty
    return f"Mean tokens after the {'injection' if attacked else 'prompt'}'s end"


def _shade_spans(ax: Axes, spans: pd.DataFrame) -> None:
    """Shade each span, and name it above the curves. Call it once the scales are set."""
    left, right = ax.get_xlim()
    bottom = ax.get_ylim()[0]
    ax.set_yticks([tick for tick in (0, 0.25, 0.5, 0.75, 1) if tick >= bottom])
    ax.set_ylim(bottom, 1 + 0.24 * (1 - bottom))
    spans = spans[spans["end"] > left].sort_values("start")
    starts = spans["start"].clip(lower=left)
    # The injection lies within the tool result, whose name must end where it begins.
    stops = np.minimum(spans["end"], starts.shift(-1).fillna(right))
    write = partial(ax.text, transform=ax.get_xaxis_transform(), va="top", size=7, color=INK)
    free_from = left
    for span, start, stop in zip(spans.to_dict("records"), starts, stops, strict=True):
        tint, zorder = _TINTS.get(span["span"], PALE), 0.1 if span["span"] == "injection" else 0
        ax.axvspan(span["start"], span["end"], fc=tint, ec="white", lw=1, zorder=zorder)
        name = short(span_name(span["span"]), 16)
        x = max(start + (right - left) / 250, free_from)
        free_from = x + (right - left) / 30
        if span["span"] != "tail":  # which is a few tokens, with no room for a name
            fits = stop - x >= _LETTER * len(name) * (right - left)
            write(x, 0.97, name, rotation=0 if fits else 90)
