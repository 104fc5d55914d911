"""Which figures and tables a report has, in which order.

To add a figure, write a function from `Results` to a `Chart` in figures/, put it in a section
below, and add the chart's name to FIGURES.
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
)
from probekit.study.report.figures import checks as check_figures
from probekit.study.report.figures.references import reference_table, references
from probekit.study.report.figures.twins import twins
from probekit.study.report.results import Results
from probekit.study.report.wording import of_prompts

Part = Callable[[Results], Chart | Paragraphs | Table | list[Table] | None]

OF_ROLLOUTS: dict[str, Sequence[Part]] = {
    "Summary": [tables.overview],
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
    "The knees": [twins, reasoning.knee],
    "When it is decided": [measures.shares, measures.determined, measures.measure_tables],
    "Along the prompt": [context.context, patching.patching, patching.patching_tables],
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
    "Summary": [twins, tables.overview],
    "Causal check": [patching.patching, patching.patching_tables],
    "Settings": [tables.provenance],
}
OF_TEXTS: dict[str, Sequence[Part]] = {
    "Probe and baselines": [texts.text_monitors, texts.text_layers, tables.detection],
    "Classes": [of_texts.class_table],
    "Across data sets": [texts.text_transfer, of_texts.transfer_table],
    "Checks": [checks.controls, checks.shortcuts, texts.text_shortcuts],
    "Settings": [tables.provenance],
}
FIGURES = (
    *("reasoning", "advantage", "references", "pooled_within", "sentences", "context", "layers"),
    *("rates", "layouts", "layout_aucs", "controls", "tool_block", "shortcuts", "operating"),
    *("transfer", "steering", "monitors", "probes", "knee"),
    *("shares", "determined", "leads", "labels", "patching", "layout_effects"),
)


def sections_of(results: Results) -> dict[str, Sequence[Part]]:
    if results.of_texts:
        return OF_TEXTS
    return OF_PROMPTS if of_prompts(results.summary) else OF_ROLLOUTS
