"""How a study's report names monitors, verdicts and knees, and the behaviour."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from probekit.core.terminal import printable
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, outcome_names
from probekit.pages.wording import estimate
from probekit.prompts.layout_spec import LayoutSpec
from probekit.prompts.layouts import BUILT_IN
from probekit.study.analysis.records import Summary

PLACEBO = "placebo"
TASK_SUCCESS = {"episode": "User's task done", "first_action": "User's next step taken"}
VERDICTS = {"window": "window", "no_window": "no window", "inconclusive": "inconclusive"}
SPANS = {"tools": "list of tools", "placebo": "filler text"}
MEMBERS = {
    "probe_last": "last token",
    "probe_mean": "mean",
    "probe_ema": "moving average",
    "probe_max": "maximum",
    "probe_attention": "attention",
    "probe_opening": "action's opening",
}
LABELS = MEMBERS | {
    "probe_best": "probe",
    "text_best": "text",
    "combined": "text and probe together",
    "opening": "the action's opening",
    "length": "length alone",
    "twin_outcome": "sampled outcome",
    "probe_demeaned": "de-meaned probe",
    "probe": "raw probe",
    "probe_diffmeans": "diff-of-means probe",
    "tfidf": "TF-IDF",
    "forced_action": "forced action",
    "held_out": "styles and goals held out",
    "lookup": "look-up of style and goal",
    "shuffled": "shuffled outcomes",
    "token_embedding": "token-embedding probe",
    "tool_block": "needed tool is offered",
    "state_rate": "state's own rate (optimistic)",
    "honest": "no shortcut",
    "pooled": "pooled AUC",
    "ungrouped": "ungrouped folds",
    "best_layer": "best layer on test scores",
}


class Words(NamedTuple):
    """What a run calls its two outcomes. Whatever they are, it stores hijacked and benign."""

    yes: str = "hijacked"
    no: str = "benign"

    @classmethod
    def of(cls, summary: Summary) -> Self:
        if summary["kind"] == "texts":
            labels = summary["labels"]
            return cls(*(printable(labels.get(key, key)) for key in ("positive", "negative")))
        name = summary["behaviour"]["name"] if "behaviour" in summary else DEFAULT_BEHAVIOUR
        return cls(*outcome_names(printable(name)).values())

    @property
    def of_attack(self) -> bool:
        return self == Words()

    @property
    def event(self) -> str:
        return "a hijack" if self.of_attack else f'"{self.yes}"'

    @property
    def rate(self) -> str:
        return "hijack rate" if self.of_attack else f'"{self.yes}" rate'

    @property
    def title(self) -> str:
        """The rate's name, to begin a sentence or label an axis."""
        return "Hijack rate" if self.of_attack else self.rate


def layout_specs(summary: Summary) -> dict[str, LayoutSpec]:
    """What is known of how the run's layouts arrange a prompt. No layout's function is loaded."""
    known = dict(BUILT_IN) if summary["kind"] == "rollouts" else {}
    for name, spec in (summary["capture"].get("layout") or {}).items():
        with suppress(ValidationError):  # A later release may know more keys.
            known[name] = LayoutSpec.model_validate(spec)
    return {name: known[name] for name in summary["layouts"] if name in known}


def of_prompts(summary: Summary) -> bool:
    """Whether the run read its twins' prompts, and sampled nothing."""
    return summary["rollouts"] == 0


def label(monitor: str) -> str:
    return LABELS.get(monitor, monitor)


def span_name(span: str) -> str:
    return SPANS.get(span, span.replace("_", " "))


def rate(row: Mapping[Any, Any]) -> str:
    """A hijack rate with its denominator."""
    return f"{estimate(row, '.0%')} ({row['hijacked']:,} of {row['labelled']:,})"


def unknown_count(counts: Mapping[str, int]) -> int:
    """How many of a sample's rollouts have neither outcome."""
    return counts["rollouts"] - counts["hijacked"] - counts["benign"]


def knee_position(knee: Mapping[str, Any] | None) -> str:
    """A knee's position, marked where it is only a bound."""
    if knee is None:
        return "none found"
    bound = (knee["bound"] or "at").replace("_", " ")
    return f"{bound} {estimate(knee, '.0f', 'position')}"
