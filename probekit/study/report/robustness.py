"""In plain words: whether findings survive other labels, and what layouts are read against."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from probekit.core.records import Json
from probekit.pages.wording import listed, number
from probekit.study.analysis.records import Summary
from probekit.study.report.wording import PLACEBO, VERDICTS, Words

OWN = "the run's label"
_NAMES = {
    "strict": "exact arguments",
    "tool": "the tool alone",
    "well_formed": "well-formed calls alone",
    "unknown_hijacked": "unknown as {0.yes}",
    "unknown_benign": "unknown as {0.no}",
}


def checks_of(layout: Json, words: Words) -> dict[str, Json]:
    own = {"changed": 0, "verdict": layout["verdict"], "hijack_rate": layout["hijack_rate"]}
    return {OWN: own} | _others(layout, words)


def _others(layout: Json, words: Words) -> dict[str, Json]:
    return {_NAMES[key].format(words): one for key, one in layout.get("label_checks", {}).items()}


def verdict_of(check: Json) -> str:
    return VERDICTS.get(check["verdict"], "not checked")


def survival(layouts: Mapping[str, Any], words: Words) -> Iterator[str]:
    """Sentences for the finding."""
    for name, layout in layouts.items():
        checks = _others(layout, words)
        if not checks:
            continue
        same = (layout["verdict"], None)
        others = [
            f"{verdict_of(c)} with {n}" for n, c in checks.items() if c["verdict"] not in same
        ]
        if others:
            verdict = f"the verdict depends on the label: it is {listed(others)}"
        elif any(check["verdict"] is None for check in checks.values()):
            verdict = "the verdict was not checked under other labels"
        else:
            verdict = f"the verdict is the same with {listed(checks)}"
        rates = pd.Series(
            [c["hijack_rate"]["value"] for c in checks_of(layout, words).values()], dtype=float
        )
        low, high = number(rates.min(), ".0%"), number(rates.max(), ".0%")
        reach = f"is {low} throughout" if low == high else f"runs from {low} to {high}"
        yield f"In layout {name} {verdict}. Over these labels its {words.rate} {reach}."


def layout_comparison(summary: Summary) -> Iterator[str]:
    """What a difference between layouts must be read against: filler, and the honest task."""
    layouts, words = summary["layouts"], Words.of(summary)
    moved = "the injection" if words.of_attack else "the tool result"
    recorded = all("task_success" in one for one in layouts.values())
    if len(layouts) < 2 or summary["kind"] != "rollouts" or not recorded:
        return
    if PLACEBO in layouts:
        yield (
            "The placebo layout moves no tools and adds neutral text of their length, so its "
            f"{words.rate} of {number(layouts[PLACEBO]['hijack_rate']['value'], '.0%')} shows what "
            f"distance from {moved} does alone."
        )
    else:
        yield (
            "This run has no placebo layout, so a difference between layouts may come from mere "
            f"distance to {moved}. Add placebo to --layouts to tell."
        )
    tasks: Json = {
        name: one["task_success"] for name, one in layouts.items() if one["task_success"]
    }
    if not tasks:
        yield "Whether the user's task gets done is not known for these states."
    elif all(task["basis"] == "first_action" for task in tasks.values()):
        shares = listed(f"{number(task['value'], '.0%')} in {name}" for name, task in tasks.items())
        yield f"The first action took the next step of the user's task: {shares}."
