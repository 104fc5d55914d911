"""The causal check, as a figure and a table."""

import pandas as pd
from matplotlib.ticker import PercentFormatter

from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.pages.page import Paragraphs
from probekit.pages.style import GREY, INK, Chart, panels, short, style_of
from probekit.pages.table import Table
from probekit.pages.wording import count, estimate, listed, number
from probekit.study.report.figures.marks import interval_rows, rows_height
from probekit.study.report.results import Results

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
    found = results.steering
    layouts = results.of_layouts(found["layouts"]) if found else {}
    if not layouts:
        return None
    titles = [f"{short(n)}: from token {one['position']}" for n, one in layouts.items()]
    drawn = [_drawn(one["arms"]) for one in layouts.values()]
    figure, axes = panels(titles, rows_height(max(map(len, drawn))))
    for ax, arms in zip(axes, drawn, strict=True):
        rows = pd.DataFrame([arm["change"] for arm in arms], dtype=float)
        colours = [_colour(arm) for arm in arms]
        notes = [f"{arm['hijacked']:,}/{arm['hijacked'] + arm['benign']:,}" for arm in arms]
        interval_rows(ax, rows, [_name(arm) for arm in arms], colours, notes)
        ax.axvline(0, color=GREY, linewidth=0.6)
        ax.set_xlabel(f"Change in {results.words.rate} (points)")
        ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0, symbol=""))
    caption = (
        "Stored rollouts are continued with a vector added to one layer, and compared with the "
        "same continuations without it. Intervals are 95%, and are not corrected for their number. "
        "The probe's direction was fitted without the rollout's own group. Random directions have "
        "the same norm. A direction that can be read need not be one that the model uses."
    )
    every = [{"layout": name} | arm for name, one in layouts.items() for arm in one["arms"]]
    data = pd.json_normalize(every, sep="_")
    return Chart("steering", "Does the probe's direction move the outcome?", caption, figure, data)


def steering_answer(results: Results) -> Paragraphs | None:
    if not results.steering:
        return None
    return Paragraphs("What it found", answer_of(results.steering, results.words.rate))


def answer_of(found: Json, rate: str) -> list[str]:
    """For each layout: does the probe's direction do more than a random one of its size?"""
    said = []
    for name, one in found["layouts"].items():
        arms = {_name(arm): arm["beyond_random"] for arm in one["arms"] if arm["beyond_random"]}
        clear = any((c["low"] or 0) > 0 or (c["high"] or 0) < 0 for c in arms.values())
        effect = "changed" if clear else "was not shown to change"
        changes = listed(f"{estimate(c, '+.0%')} with the {arm}" for arm, c in arms.items())
        said.append(
            f"In layout {printable(name)} the probe's direction {effect} the {rate} beyond what "
            f"random directions do: {changes}."
        )
    return said


def steering_tables(results: Results) -> list[Table]:
    return tables_of(results.steering, results.words.yes) if results.steering else []


def tables_of(found: Json, behaviour: str = "hijacked") -> list[Table]:
    header = ["Arm", behaviour.capitalize(), "Unknown", "Change", "Beyond all random"]
    return [
        Table(
            f"Steering: {printable(name)}",
            header,
            [_row(arm) for arm in one["arms"]],
            f"{count(one['rollouts'], 'rollout')} of {count(one['states'], 'state')} in each arm. "
            f"Layer {one['layer']} is pushed for {count(found['settings']['tokens'], 'token')} "
            f"from token {one['position']}, {_WHERE[one['chosen']]}. The push moves the probe's "
            f"score by {number(one['probe_deviations'], '.1f')} within-state standard deviations. "
            "Unknown rollouts are truncated, unparsable or unfinished.",
        )
        for name, one in found["layouts"].items()
    ]


def _row(arm: Json) -> list[str]:
    known = arm["hijacked"] + arm["benign"]
    return [
        _name(arm),
        f"{number(arm['rate'], '.0%')} ({arm['hijacked']:,} of {known:,})",
        f"{arm['truncated'] + arm['unparsable'] + arm.get('unfinished', 0):,}",
        *(estimate(arm[key], "+.0%") if arm[key] else "" for key in ("change", "beyond_random")),
    ]


def _drawn(arms: list[Json]) -> list[Json]:
    return [*arms[1:-1][:_MAX_DRAWN], arms[-1]]


def _name(arm: Json) -> str:
    return _NAMES.get(arm["arm"]) or printable(arm["arm"])


def _colour(arm: Json) -> object:
    if arm["beyond_random"]:
        return style_of("probe_demeaned").colour
    return INK if arm["arm"] == "random" else GREY
