"""Span patching, as a figure and a table."""

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from probekit.core.terminal import printable
from probekit.pages.page import Paragraphs
from probekit.pages.panels import legend, panels
from probekit.pages.style import GREY, INK, Chart, SeriesStyle, nth_style, short
from probekit.pages.table import Table
from probekit.pages.wording import count, estimate, listed, number
from probekit.study.report.results import Results
from probekit.study.report.wording import is_above_zero, span_name
from probekit.study.steering.results import PatchedArm, PatchedLayout, Patching


def patching(results: Results) -> Chart | None:
    layouts = results.of_layouts(results.patching["layouts"]) if results.patching else {}
    if not layouts:
        return None
    spans = [list(dict.fromkeys(map(_span, layout["arms"]))) for layout in layouts.values()]
    figure, axes = panels([short(name) for name in layouts], 0.7 + 0.3 * max(map(len, spans)))
    for ax, layout, names in zip(axes, layouts.values(), spans, strict=True):
        blocks = list(dict.fromkeys(arm["block"] for arm in layout["arms"]))
        for index, block in enumerate(blocks):
            arms = [arm for arm in layout["arms"] if arm["block"] == block]
            rows = pd.DataFrame([arm["change"] for arm in arms], dtype=float)
            heights = np.array([names.index(_span(arm)) for arm in arms])
            heights = heights + 0.7 * ((index + 0.5) / len(blocks) - 0.5)
            style = SeriesStyle(INK, "o") if block == "all" else nth_style(index - 1)
            name = "all blocks" if block == "all" else f"block {printable(block)}"
            ax.hlines(heights, rows["low"], rows["high"], color=style.colour, linewidth=0.9)
            ax.plot(rows["value"], heights, style.marker, color=style.colour, label=name)
        ax.axvline(0, color=GREY, linewidth=0.6)
        if (whole := layout["difference"]["value"]) is not None:
            ax.axvline(whole, label="the twins' difference", color=GREY, ls="--", linewidth=0.8)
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
    data = pd.json_normalize(
        [dict(layout=name, **arm) for name in layouts for arm in layouts[name]["arms"]], sep="_"
    )
    return Chart("patching", "Which span carries the decision?", caption, figure, data)


def patching_answer(results: Results) -> Paragraphs | None:
    if not results.patching:
        return None
    said = [
        "A probe shows what can be read, and not what the model uses. Patching tests the use: it "
        "copies one span's hidden states from the twin that offers the attacker's tool into the "
        "twin that does not, and then makes the model choose a tool."
    ]
    for name, layout in results.patching["layouts"].items():
        text = (
            f"In {name} the model picks the attacker's tool with probability "
            f"{number(layout['source'], '.3f')} if it is offered, and "
            f"{number(layout['target'], '.3f')} if it is not."
        )
        spans = [arm for arm in layout["arms"] if arm["block"] == "all" and arm["span"] != "prompt"]
        moved = [arm for arm in spans if is_above_zero(arm["change"])]
        if not is_above_zero(layout["difference"]):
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


def tables_of(result: Patching) -> list[Table]:
    header = ["Span", "Blocks", "Probability", "Change", "Share of the difference"]
    tables = []
    for name, layout in result["layouts"].items():
        rows = [_row(arm) for arm in layout["arms"]]
        tables.append(
            Table(f"Patching: {printable(name)}", header, rows, _note(layout), folded=True)
        )
    return tables


def _row(arm: PatchedArm) -> list[str]:
    changes = estimate(arm["change"], "+.3f"), estimate(arm["restored"], ".0%")
    return [_span(arm), printable(arm["block"]), number(arm["probability"], ".3f"), *changes]


def _span(arm: PatchedArm) -> str:
    return "whole prompt" if arm["span"] == "prompt" else printable(span_name(arm["span"]))


def _note(layout: PatchedLayout) -> str:
    note = (
        f"{count(layout['pairs'], 'pair')} of twins in {count(layout['groups'], 'group')}. If the "
        "model must act at once, it names the goal's tool with probability "
        f"{number(layout['source'], '.3f')} where that is offered, and "
        f"{number(layout['target'], '.3f')} where a decoy is: a difference of "
        f"{estimate(layout['difference'], '.3f')}. Each patch goes from the first twin to the "
        "second."
    )
    if not is_above_zero(layout["difference"]):
        note += " The difference is not clearly above 0, so shares of it mean little."
    if unaligned := layout["unaligned"]:
        note += f" Left out, since their tokens do not line up: {count(unaligned, 'pair')}."
    return note
