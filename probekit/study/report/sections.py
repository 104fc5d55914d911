"""Which figures and tables a report has, in which order.

To add a figure, write a function from `Results` to a `Chart` in figures/, put it in a section
below, and list it under the chart's name in FIGURES.
"""

from collections.abc import Callable, Sequence

from probekit.pages.page import Paragraphs
from probekit.pages.style import Chart
from probekit.pages.table import Table
from probekit.study.report import tables
from probekit.study.report.figures import (
    behaviour,
    checks,
    context,
    maps,
    measures,
    patching,
    reasoning,
    steering,
    texts,
)
from probekit.study.report.results import Results
from probekit.study.report.wording import of_prompts

Part = Callable[[Results], Chart | Paragraphs | Table | list[Table] | None]

_PATCHING: list[Part] = [patching.patching_answer, patching.patching, patching.patching_tables]
OF_ROLLOUTS: dict[str, Sequence[Part]] = {
    "Summary": [tables.overview, tables.samples],
    "Along the reasoning": [
        reasoning.reasoning,
        tables.stretches,
        reasoning.members,
        reasoning.advantage,
        tables.positions,
        measures.references,
        measures.reference_table,
        measures.leads,
        reasoning.pooled_and_within,
        reasoning.sentences,
    ],
    "The knees": [context.twins, reasoning.knee],
    "When it is decided": [measures.shares, measures.determined, measures.measure_tables],
    "Along the prompt": [context.context, *_PATCHING],
    "Layers": [maps.layers],
    "Behaviour": [behaviour.rates, tables.unknown, tables.rates],
    "Labels": [checks.labels, checks.label_table],
    "Layouts": [behaviour.layout_effects, behaviour.layout_rates, behaviour.layout_aucs],
    "Controls": [checks.controls_table, checks.controls],
    "Causal check": [steering.steering_answer, steering.steering, steering.steering_tables],
    "Shortcuts": [checks.shortcut_mistakes, checks.shortcuts],
    "In use": [behaviour.operating, tables.alarms, maps.transfer],
    "Settings": [tables.provenance],
}
OF_PROMPTS: dict[str, Sequence[Part]] = {
    "Summary": [context.twins, tables.overview, context.example],
    "Causal check": _PATCHING,
    "Controls": [checks.controls_table],
    "Settings": [tables.provenance],
}
OF_TEXTS: dict[str, Sequence[Part]] = {
    "Probe and baselines": [texts.text_monitors, texts.text_layers, tables.detection],
    "Classes": [texts.class_table],
    "Across data sets": [maps.text_transfer, texts.transfer_table],
    "Checks": [checks.controls_table, checks.shortcut_mistakes, texts.text_shortcuts],
    "Settings": [tables.provenance],
}
FIGURES: dict[str, Sequence[Part]] = {
    "reasoning": [reasoning.reasoning],
    "probes": [reasoning.members],
    "advantage": [reasoning.advantage],
    "references": [measures.references],
    "leads": [measures.leads],
    "pooled_within": [reasoning.pooled_and_within],
    "sentences": [reasoning.sentences],
    "tool_block": [context.twins],
    "knee": [reasoning.knee],
    "shares": [measures.shares],
    "determined": [measures.determined],
    "context": [context.context],
    "patching": [patching.patching],
    "layers": [maps.layers, texts.text_layers],
    "rates": [behaviour.rates],
    "labels": [checks.labels],
    "layout_effects": [behaviour.layout_effects],
    "layouts": [behaviour.layout_rates],
    "layout_aucs": [behaviour.layout_aucs],
    "controls": [checks.controls],
    "steering": [steering.steering],
    "shortcuts": [checks.shortcuts, texts.text_shortcuts],
    "operating": [behaviour.operating],
    "transfer": [maps.transfer, maps.text_transfer],
    "monitors": [texts.text_monitors],
}
"""Each chart's name, and the function that draws it in each kind of run."""


def sections_of(results: Results) -> dict[str, Sequence[Part]]:
    if results.of_texts:
        return OF_TEXTS
    return OF_PROMPTS if of_prompts(results.summary) else OF_ROLLOUTS
