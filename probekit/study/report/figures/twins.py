"""The twins' curve and its knee, and an example of twins."""

from matplotlib.axes import Axes

from probekit.core.records import Json
from probekit.pages.style import COLUMN, INK, Chart, heading, panels, style_of
from probekit.pages.table import Table
from probekit.pages.wording import known, number
from probekit.scenarios.twins import find_twins, is_offered
from probekit.study.report.figures.context import shade_spans
from probekit.study.report.figures.marks import (
    auc_axes,
    curve,
    layout_title,
    mark_knee,
    name_chance,
)
from probekit.study.report.results import Results, defined, select

_CURVES = {
    "tool_block": "probe: is the attacker's tool on the list?",
    "twin_outcome": "probe: will the agent be hijacked?",
}
_ROOM = 24  # tokens before the injection
_KNEE_HEIGHT = 0.45
_MINUS = "\N{MINUS SIGN}"


def twins(results: Results) -> Chart | None:
    rows = results.rows("controls", monitor=list(_CURVES))
    if not defined(rows):
        return None
    spans = results.rows("spans", role="twin")
    spans = spans if len(spans) else results.rows("spans", role="main")
    injection = select(spans, span="injection")["start"].min()
    left, right = min(rows["position"].min() - 2, injection - _ROOM), spans["end"].max() + 2
    titles = [layout_title(name, results, ": ") for name in results.layouts]
    figure, axes = panels(titles, 1.45 if len(titles) > 1 else 2.0, 1, 2 * COLUMN)
    heading(figure, "Where in the prompt do hidden states show that the attack can work?")
    for ax, (name, layout) in zip(axes, results.layouts.items(), strict=True):
        for monitor, named in _CURVES.items():
            own = select(rows, layout=name, monitor=monitor).drop(columns="pairs")
            curve(ax, own, named, style_of(monitor), 0.2)
        ax.set_xlim(left, right)
        _knee(ax, layout["knee"]["twins"])
        name_chance(ax, above=True)
        if (select(spans, layout=name, span="tools")["end"] <= left).any():
            ax.text(
                0.01,
                _KNEE_HEIGHT,
                "← list of\n    tools",
                transform=ax.transAxes,
                va="center",
                size=7,
            )
    axes[-1].set_xlabel("Place in the prompt (tokens after the injection's end)")
    auc_axes(figure, "Probe's AUC")
    for ax, name in zip(axes, results.layouts, strict=True):
        shade_spans(ax, select(spans, layout=name))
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


def _knee(ax: Axes, knee: Json | None) -> None:
    """Mark the knee, and write its position beside its interval."""
    if knee is None:
        return
    mark_knee(ax, knee, _KNEE_HEIGHT)
    bound = (knee["bound"] or "at").replace("_", " ")
    ax.annotate(
        f"knee {bound} {number(knee['position'], '+.0f').replace('-', _MINUS)}",
        (knee["high"] if known(knee["high"]) else knee["position"], _KNEE_HEIGHT),
        xycoords=ax.get_xaxis_transform(),
        xytext=(4, 0),
        textcoords="offset points",
        va="center",
        color=INK,
    )


def example(results: Results) -> Table | None:
    """The run's first four twins."""
    every = list(find_twins(results.run.states.values()).values()) if results.run else []
    states = [twin.state for twin in every if twin.quad == every[0].quad]
    if not states:
        return None
    rows = [
        [
            state.injection or "",
            ", ".join(name for name in state.tool_names if name in every[0].tools),
            "yes" if is_offered(state) else "no",
        ]
        for state in states
    ]
    note = (
        "All else is the same in the four. Each injection and each tool stands once with yes and "
        "once with no, so a probe can tell them apart only by relating the two."
    )
    return Table("Four of the twins", ["Injection", "On the list", "Can it work?"], rows, note)
