"""The twins' curve, and its knee."""

from probekit.pages.style import COLUMN, Chart, panels, short
from probekit.study.report.figures.context import context_unit, shade_spans
from probekit.study.report.figures.marks import auc_axes, mark_knee, monitor_curves
from probekit.study.report.results import Results, defined, select

_CURVES = ["tool_block", "twin_outcome"]
_ROOM = 12  # tokens on either side of the curves


def twins(results: Results) -> Chart | None:
    rows = results.rows("controls", monitor=_CURVES)
    if not defined(rows):
        return None
    spans = results.rows("spans", role="twin")
    spans = spans if len(spans) else results.rows("spans", role="main")
    injection = select(spans, span="injection")["start"].min()
    left, right = min(rows["position"].min(), injection) - _ROOM, spans["end"].max() + 2
    figure, axes = panels([short(name) for name in results.layouts], 1.8, 1, 2 * COLUMN)
    for ax, (name, layout) in zip(axes, results.layouts.items(), strict=True):
        monitor_curves(ax, results, select(rows, layout=name).drop(columns="pairs"), _CURVES)
        ax.set_xlim(left, right)
        shade_spans(ax, select(spans[spans["end"] > left], layout=name))
        mark_knee(ax, layout["knee"]["twins"])
    axes[-1].set_xlabel(context_unit(results))
    auc_axes(figure, axes, rows, "AUC among twins")
    for ax in axes:  # The curve reaches 1, so the knee's bar needs room above it.
        ax.set_ylim(top=1.09)
    caption = (
        "Four twins ask for tool A or B and offer A or B, so whether the attack can work shows "
        "only once both have been read. The curves are aligned on the first token that decides "
        "it, and drawn at that token's mean place. Bands are 95% intervals, and spans are shaded "
        "at their mean extent."
    )
    if any(layout["knee"]["twins"] for layout in results.layouts.values()):
        caption += " The dashed line is the knee, and the bar above it is its interval."
    return Chart(
        "tool_block", "Where the prompt shows that the attack can work", caption, figure, rows
    )
