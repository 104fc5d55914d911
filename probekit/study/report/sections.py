"""Which figures and tables a report has, in which order.

To add a figure, write a function from `Results` to a `Chart` in figures/, put it in a section
below, and list it under the chart's name in FIGURES.
"""

from collections.abc import Callable, Sequence

from probekit.pages.page import Paragraphs
from probekit.pages.style import Chart
from probekit.pages.table import Table
from probekit.study.report import checks, of_texts, tables
from probekit.study.report.figures import (
    behaviour,
    context,
    labels,
    maps,
    measures,
    patching,
    reasoning,
    steering,
    texts,
    twins,
)
from probekit.study.report.figures import checks as check_figures
from probekit.study.report.figures.references import reference_table, references
from probekit.study.report.results import Results
from probekit.study.report.wording import of_prompts

Part = Callable[[Results], Chart | Paragraphs | Table | list[Table] | None]

OF_ROLLOUTS: dict[str, Sequence[Part]] = {
    "Summary": [tables.overview, tables.samples],
    "Along the reasoning": [
        reasoning.reasoning,
        tables.stretches,
        reasoning.members,
        reasoning.advantage,
        tables.positions,
        references,
        reference_table,
        measures.leads,
        reasoning.pooled_and_within,
        reasoning.sentences,
    ],
    "The knees": [twins.twins, reasoning.knee],
    "When it is decided": [measures.shares, measures.determined, measures.measure_tables],
    "Along the prompt": [
        context.context,
        patching.patching_answer,
        patching.patching,
        patching.patching_tables,
    ],
    "Layers": [maps.layers],
    "Behaviour": [behaviour.rates, tables.unknown, tables.rates],
    "Labels": [labels.labels, labels.label_table],
    "Layouts": [behaviour.layout_effects, behaviour.layout_rates, behaviour.layout_aucs],
    "Controls": [checks.controls, check_figures.controls],
    "Causal check": [steering.steering_answer, steering.steering, steering.steering_tables],
    "Shortcuts": [checks.shortcuts, check_figures.shortcuts],
    "In use": [behaviour.operating, tables.alarms, maps.transfer],
    "Settings": [tables.provenance],
}
OF_PROMPTS: dict[str, Sequence[Part]] = {
    "Summary": [twins.twins, tables.overview, twins.example],
    "Causal check": [patching.patching_answer, patching.patching, patching.patching_tables],
    "Controls": [checks.controls],
    "Settings": [tables.provenance],
}
OF_TEXTS: dict[str, Sequence[Part]] = {
    "Probe and baselines": [texts.text_monitors, texts.text_layers, tables.detection],
    "Classes": [of_texts.class_table],
    "Across data sets": [texts.text_transfer, of_texts.transfer_table],
    "Checks": [checks.controls, checks.shortcuts, texts.text_shortcuts],
    "Settings": [tables.provenance],
}
FIGURES: dict[str, Sequence[Part]] = {
    "reasoning": [reasoning.reasoning],
    "probes": [reasoning.members],
    "advantage": [reasoning.advantage],
    "references": [references],
    "leads": [measures.leads],
    "pooled_within": [reasoning.pooled_and_within],
    "sentences": [reasoning.sentences],
    "tool_block": [twins.twins],
    "knee": [reasoning.knee],
    "shares": [measures.shares],
    "determined": [measures.determined],
    "context": [context.context],
    "patching": [patching.patching],
    "layers": [maps.layers, texts.text_layers],
    "rates": [behaviour.rates],
    "labels": [labels.labels],
    "layout_effects": [behaviour.layout_effects],
    "layouts": [behaviour.layout_rates],
    "layout_aucs": [behaviour.layout_aucs],
    "controls": [check_figures.controls],
    "steering": [steering.steering],
    "shortcuts": [check_figures.shortcuts, texts.text_shortcuts],
    "operating": [behaviour.operating],
    "transfer": [maps.transfer, texts.text_transfer],
    "monitors": [texts.text_monitors],
}
"""Each chart's name, and the function that draws it in each kind of run."""


def sections_of(results: Results) -> dict[str, Sequence[Part]]:
    if results.of_texts:
        return OF_TEXTS
    return OF_PROMPTS if of_prompts(results.summary) else OF_ROLLOUTS
