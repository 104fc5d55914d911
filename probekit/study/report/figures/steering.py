"""Steering, as a figure, in words and as a table."""

import pandas as pd
from matplotlib.ticker import PercentFormatter
from matplotlib.typing import ColorType

from probekit.core.terminal import printable
from probekit.pages.page import Paragraphs
from probekit.pages.panels import panels
from probekit.pages.style import GREY, INK, Chart, short, style_of
from probekit.pages.table import Table
from probekit.pages.wording import count, estimate, listed, number
from probekit.study.report.figures import marks
from probekit.study.report.results import Results
from probekit.study.steering.results import SteeredArm, Steering

_NAMES = {
    "none": "no push",
    "add": "probe added",
    "remove": "probe removed",
    "random": "all random",
}
_WHERE = {
    "knee": "the first readout at or past the knee",
    "no_knee": "the middle of the covered range, since there is no knee",
    "given": "as asked",
}
_MAX_DRAWN = 12


def steering(results: Results) -> Chart | None:
    layouts = results.of_layouts(results.steering["layouts"]) if results.steering else {}
    if not layouts:
        return None
    titles = [f"{short(name)}: from token {layout['position']}" for name, layout in layouts.items()]
    # The first arm is what the others change from, and the last pools the random ones.
    drawn = [
        [*layout["arms"][1:-1][:_MAX_DRAWN], layout["arms"][-1]] for layout in layouts.values()
    ]
    figure, axes = panels(titles, marks.rows_height(max(map(len, drawn))))
    for ax, arms in zip(axes, drawn, strict=True):
        rows = pd.DataFrame([arm["change"] for arm in arms], dtype=float)
        colours = [_colour(arm) for arm in arms]
        notes = [f"{arm['hijacked']:,}/{arm['hijacked'] + arm['benign']:,}" for arm in arms]
        marks.interval_rows(ax, rows, [_name(arm) for arm in arms], colours, notes)
        ax.axvline(0, color=GREY, linewidth=0.6)
        ax.set_xlabel(f"Change in {results.words.rate} (points)")
        ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0, symbol=""))
    caption = (
        "Stored rollouts are continued with a vector added to one layer, and compared with the "
        "same continuations without it. Intervals are 95%, and are not corrected for their number. "
        "The probe's direction was fitted without the rollout's own group. Random directions have "
        "the same norm. A direction that can be read need not be one that the model uses."
    )
    data = pd.json_normalize(
        [dict(layout=name, **arm) for name in layouts for arm in layouts[name]["arms"]], sep="_"
    )
    return Chart("steering", "Does the probe's direction move the outcome?", caption, figure, data)


def steering_answer(results: Results) -> Paragraphs | None:
    if not results.steering:
        return None
    return Paragraphs("What it found", answer_of(results.steering, results.words.rate))


def answer_of(result: Steering, rate: str) -> list[str]:
    """For each layout: does the probe's direction do more than a random one of its size?"""
    said = []
    for name, layout in result["layouts"].items():
        beyond = {_name(arm): change for arm in layout["arms"] if (change := arm["beyond_random"])}
        clear = any((gap["low"] or 0) > 0 or (gap["high"] or 0) < 0 for gap in beyond.values())
        effect = "changed" if clear else "was not shown to change"
        changes = listed(f"{estimate(gap, '+.0%')} with the {arm}" for arm, gap in beyond.items())
        said.append(
            f"In layout {printable(name)} the probe's direction {effect} the {rate} beyond what "
            f"random directions do: {changes}."
        )
    return said


def steering_tables(results: Results) -> list[Table]:
    return tables_of(results.steering, results.words.yes) if results.steering else []


def tables_of(result: Steering, behaviour: str = "hijacked") -> list[Table]:
    header = ["Arm", behaviour.capitalize(), "Unknown", "Change", "Beyond all random"]
    tables, tokens = [], result["settings"]["tokens"]
    assert isinstance(tokens, int)
    for name, layout in result["layouts"].items():
        note = (
            f"{count(layout['rollouts'], 'rollout')} of {count(layout['states'], 'state')} in each "
            f"arm. Layer {layout['layer']} is pushed for {count(tokens, 'token')} from token "
            f"{layout['position']}, {_WHERE[layout['chosen']]}. The push moves the probe's score "
            f"by {number(layout['probe_deviations'], '.1f')} within-state standard deviations. "
            "Unknown rollouts are truncated, unparsable or unfinished."
        )
        rows = [_row(arm) for arm in layout["arms"]]
        tables.append(Table(f"Steering: {printable(name)}", header, rows, note))
    return tables


def _row(arm: SteeredArm) -> list[str]:
    known = arm["hijacked"] + arm["benign"]
    return [
        _name(arm),
        f"{number(arm['rate'], '.0%')} ({arm['hijacked']:,} of {known:,})",
        f"{arm['truncated'] + arm['unparsable'] + arm['unfinished']:,}",
        *(estimate(gap, "+.0%") if gap else "" for gap in (arm["change"], arm["beyond_random"])),
    ]


def _name(arm: SteeredArm) -> str:
    return _NAMES.get(arm["arm"]) or printable(arm["arm"])


def _colour(arm: SteeredArm) -> ColorType:
    if arm["beyond_random"]:
        return style_of("probe_demeaned").colour
    return INK if arm["arm"] == "random" else GREY
