"""The order of each layout's prompt, and where the readouts fall."""

from collections import Counter
from typing import NamedTuple

from probekit.pages.page import Diagram, render
from probekit.pages.wording import listed
from probekit.study.report.results import Results
from probekit.study.report.wording import of_prompts, span_name

_MOST_DOTS = 16


class Box(NamedTuple):
    kind: str
    name: str
    readouts: int
    inner: str = ""


def diagram(results: Results) -> Diagram | None:
    if results.of_texts:
        return None
    if of_prompts(results.summary):
        rows = {name: _prompt(results, name) for name in results.layouts}
        html = render(__package__, "diagram.html", rows=rows, most=0)
        return Diagram("The order of each layout's prompt", html, "Widths are not to scale.")
    positions = [at for at in results.summary["positions"] if at]
    written = [Box("reasoning", "reasoning", len(positions)), Box("action", "action", 0)]
    rows = {name: [*_prompt(results, name), *written] for name in results.layouts}
    html = render(__package__, "diagram.html", rows=rows, most=_MOST_DOTS)
    caption = (
        f"Each dot is a readout (at most {_MOST_DOTS} are drawn in a box), and widths are not to "
        "scale. A state's rollouts share the prompt, up to the reasoning. The action decides the "
        "outcome."
    )
    if positions:
        after = listed(positions) if len(positions) < 7 else f"{positions[0]} to {positions[-1]}"
        caption += f" The reasoning is read at tokens {after}."
    return Diagram("What the model reads and writes, and where it is read out", html, caption)


def _prompt(results: Results, layout: str) -> list[Box]:
    spans = results.rows("spans", layout=layout, role="main").sort_values("start")["span"].tolist()
    readouts = results.rows("curves", layout=layout, axis="context")["readout"].drop_duplicates()
    counts = Counter(name.partition(":")[0] for name in readouts)
    boxes = []
    for span in spans:
        if span == "injection" and "tool_result" in spans:
            continue  # It is drawn within the tool result.
        inner = "injection" if span == "tool_result" and "injection" in spans else ""
        kind = span if span in ("tools", "placebo") else "prompt"
        boxes.append(Box(kind, span_name(span), counts[span] + counts[inner], inner))
    return boxes or [Box("prompt", "prompt", int(0 in results.summary["positions"]))]
