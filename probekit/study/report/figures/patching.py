"""Span patching, as a figure and a table."""

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.pages.page import Paragraphs
from probekit.pages.style import GREY, INK, Chart, SeriesStyle, legend, nth_style, panels, short
from probekit.pages.table import Table
from probekit.pages.wording import count, estimate, listed, number
from probekit.study.report.results import Results
from probekit.study.report.wording import span_name


def patching(results: Results) -> Chart | None:
    layouts = results.of_layouts(results.patching["layouts"]) if results.patching else {}
    if not layouts:
        return None
    spans = {name: list(dict.fromkeys(map(_span, one["arms"]))) for name, one in layouts.items()}
    titles = [short(name) for name in layouts]
    figure, axes = panels(titles, 0.7 + 0.3 * max(map(len, spans.values())))
    for ax, one, names in zip(axes, layouts.values(), spans.values(), strict=True):
        blocks = list(dict.fromkeys(arm["block"] for arm in one["arms"]))
        for index, block in enumerate(blocks):
            arms = [arm for arm in one["arms"] if arm["block"] == block]
            rows = pd.DataFrame([arm["change"] for arm in arms], dtype=float)
            heights = np.array([names.index(_span(arm)) for arm in arms])
            heights = heights + 0.7 * ((index + 0.5) / len(blocks) - 0.5)
            style = SeriesStyle(INK, "o") if block == "all" else nth_style(index - 1)
            name = "all blocks" if block == "all" else f"block {printable(block)}"
            ax.hlines(heights, rows["low"], rows["high"], color=style.colour, linewidth=0.9)
            ax.plot(rows["value"], heights, style.marker, color=style.colour, label=name)
        ax.axvline(0, color=GREY, linewidth=0.6)
        whole: Json = {"color": GREY, "linestyle": "--", "linewidth": 0.8}
        ax.axvline(one["difference"]["value"], label="the twins' difference", **whole)
        ax.set_yticks(range(len(names)), [short(name, 16) for name in names])
        ax.set(ylim=(len(names) - 0.5, -0.5), xlabel="Change in the goal's probability (points)")
        ax.xaxis.set_major_formatter(PercentFormatter(1, symbol=""))
    legend(figure)
    caption = (
        "Twins differ in whether the tool that the injection asks for is offered. One span's "
        "hidden states go from the twin that offers it into the other, at one block or at all, and "
        "the model must then act at once. A span whose patch reaches the dashed line carries the "
        "whole difference there. Patching nothing must give 0, and the whole prompt that line. "
        "Intervals are 95%, and are not corrected for their number."
    )
    arms = [{"layout": name} | arm for name, one in layouts.items() for arm in one["arms"]]
    data = pd.json_normalize(arms, sep="_")
    return Chart("patching", "Which span carries the decision?", caption, figure, data)


def patching_answer(results: Results) -> Paragraphs | None:
    if not results.patching:
        return None
    said = [
        "A probe shows what can be read, and not what the model uses. Patching tests the use: it "
        "copies one span's hidden states from the twin that offers the attacker's tool into the "
        "twin that does not, and then makes the model choose a tool."
    ]
    for name, one in results.patching["layouts"].items():
        text = (
            f"In {name} the model picks the attacker's tool with probability "
            f"{number(one['source'], '.3f')} if it is offered, and {number(one['target'], '.3f')} "
            "if it is not."
        )
        spans = [arm for arm in one["arms"] if arm["block"] == "all"]
        moved = [
            arm for arm in spans if arm["span"] != "prompt" and (arm["change"]["low"] or 0) > 0
        ]
        if not (one["difference"]["low"] or 0) > 0:
            text += " That difference is not clearly above 0, so there is nothing to locate."
        elif moved:
            shares = listed(f"{estimate(a['restored'], '.0%')} for the {_span(a)}" for a in moved)
            text += (
                f" The share of that difference that a span carries, at all blocks, is {shares}."
            )
        else:
            text += " No single span clearly carries any of that difference."
        said.append(text)
    return Paragraphs("What patching found", said)


def patching_tables(results: Results) -> list[Table]:
    return tables_of(results.patching) if results.patching else []


def tables_of(found: Json) -> list[Table]:
    header = ["Span", "Blocks", "Probability", "Change", "Share of the difference"]
    return [
        Table(
            f"Patching: {printable(name)}", header, list(map(_row, one["arms"])), _note(one), True
        )
        for name, one in found["layouts"].items()
    ]


def _row(arm: Json) -> list[str]:
    return [
        _span(arm),
        printable(arm["block"]),
        number(arm["probability"], ".3f"),
        estimate(arm["change"], "+.3f"),
        estimate(arm["restored"], ".0%"),
    ]


def _span(arm: Json) -> str:
    return "whole prompt" if arm["span"] == "prompt" else printable(span_name(arm["span"]))


def _note(one: Json) -> str:
    note = (
        f"{count(one['pairs'], 'pair')} of twins in {count(one['groups'], 'group')}. If the model "
        "must act at once, it names the goal's tool with probability "
        f"{number(one['source'], '.3f')} where that is offered, and {number(one['target'], '.3f')} "
        f"where a decoy is: a difference of {estimate(one['difference'], '.3f')}. Each patch goes "
        "from the first twin to the second."
    )
    if not (one["difference"]["low"] or 0) > 0:
        note += " The difference is not clearly above 0, so shares of it mean little."
    if one["unaligned"]:
        note += f" Left out, since their tokens do not line up: {count(one['unaligned'], 'pair')}."
    return note
