"""How a study's report names monitors, verdicts and knees, and the behaviour."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from probekit.core.terminal import printable
from probekit.outcomes.rules import outcome_names
from probekit.pages.wording import estimate, share
from probekit.study.analysis.summary_types import (
    Interval,
    KneeSummary,
    LabelCheck,
    LayoutSummary,
    Summary,
)

PLACEBO = "placebo"
TASK_SUCCESS = {"episode": "User's task done", "first_action": "User's next step taken"}
OWN_LABEL = "the run's label"
_VERDICTS = {"window": "window", "no_window": "no window", "inconclusive": "inconclusive"}
_OTHER_LABELS = {
    "strict": "exact arguments",
    "tool": "the tool alone",
    "well_formed": "well-formed calls alone",
    "unknown_hijacked": "unknown as {0.yes}",
    "unknown_benign": "unknown as {0.no}",
}
_SPANS = {"tools": "list of tools", "placebo": "filler text"}
MEMBERS = {
    "probe_last": "last token",
    "probe_mean": "mean",
    "probe_ema": "moving average",
    "probe_max": "maximum",
    "probe_attention": "attention",
    "probe_opening": "action's opening",
}
_LABELS = MEMBERS | {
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
        return cls(*outcome_names(printable(summary["behaviour"]["name"])).values())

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


def of_prompts(summary: Summary) -> bool:
    """Whether the run read its twins' prompts, and sampled nothing."""
    return summary["rollouts"] == 0


def label(monitor: str) -> str:
    return _LABELS.get(monitor, monitor)


def verdict_name(verdict: str | None, missing: str = "not checked") -> str:
    return _VERDICTS.get(verdict or "", missing)


def label_checks(layout: LayoutSummary, words: Words) -> dict[str, LabelCheck]:
    """The verdict and the rate under the run's own label, then under the other reasonable ones."""
    verdict, hijack_rate = layout["verdict"], layout["hijack_rate"]
    own = LabelCheck(changed=0, verdict=verdict, hijack_rate=hijack_rate, rate_change=None)
    others = layout["label_checks"]
    return {OWN_LABEL: own} | {_OTHER_LABELS[key].format(words): others[key] for key in others}


def is_above_zero(change: Interval | None) -> bool:
    """Whether its whole interval is."""
    return change is not None and (change["low"] or 0) > 0


def span_name(span: str) -> str:
    return _SPANS.get(span, span.replace("_", " "))


def rate(row: Mapping[Any, Any]) -> str:
    """A hijack rate with its denominator."""
    return share(row, row["hijacked"], row["labelled"])


def unknown_count(counts: Mapping[str, int]) -> int:
    """How many of a sample's rollouts have neither outcome."""
    return counts["rollouts"] - counts["hijacked"] - counts["benign"]


def knee_position(knee: KneeSummary | None) -> str:
    """A knee's position, marked where it is only a bound."""
    return f"{knee_bound(knee)} {estimate(knee, '.0f', 'position')}" if knee else "none found"


def knee_bound(knee: KneeSummary) -> str:
    return (knee["bound"] or "at").replace("_", " ")
