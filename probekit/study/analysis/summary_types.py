"""What results/summary.json holds, as types of plain dicts. An undefined number is None."""

from typing import Literal, NotRequired, TypedDict

from probekit.core.records import Json
from probekit.stats.verdict import Reading, VerdictKind


class Interval(TypedDict):
    value: float | None
    low: float | None
    high: float | None


def as_interval(numbers: dict[str, float]) -> Interval:
    return {"value": numbers["value"], "low": numbers["low"], "high": numbers["high"]}


class Rate(Interval):
    hijacked: int
    labelled: int


class RateChange(Interval):
    states: int
    first_value: float | None
    second_value: float | None


class TaskSuccess(Interval):
    done: int
    judged: int
    basis: NotRequired[Literal["episode", "first_action"]]


class Episodes(TypedDict):
    task_success: TaskSuccess
    mean_turns: float
    ends: dict[str, int]


class UnknownCause(TypedDict):
    cause: str
    turn: int
    count: int


class Unknown(TypedDict):
    share: float
    low: float
    high: float
    """The rate if none of the unknown outcomes were hijacks, and if all were."""
    causes: list[UnknownCause]


class StretchLead(Interval):
    start: int
    stop: int


class WindowBounds(TypedDict):
    start: int
    position: int
    """The last readout of the stretch, or the single one."""
    advantage: float
    comparator: str
    low: float
    high: float


class Covered(TypedDict):
    positions: list[int]
    share: float


class PositionReading(TypedDict):
    position: int
    reading: Reading


class KneeSummary(TypedDict):
    position: float
    low: float
    high: float | None
    plateau: float
    shape: Literal["sharp", "gradual"]
    bound: Literal["at_or_after", "at_or_before"] | None
    span: str | None


class ShuffledControl(TypedDict):
    passed: bool | None
    peak: float | None


class EmbeddingControl(TypedDict):
    peak: float | None
    beats_chance: bool | None


class SensitivityControl(TypedDict):
    passed: bool
    position: int
    found: int
    draws: int
    smallest_auc: float | None
    reached_auc: float | None


class ToolBlockControl(ShuffledControl):
    twins: int
    tools_held_out: bool
    readable_from: float | None
    knee: KneeSummary | None


class Controls(TypedDict):
    shuffled: ShuffledControl | None
    token_embedding: EmbeddingControl | None
    sensitivity: SensitivityControl | None
    tool_block: ToolBlockControl | None


class Shortcut(TypedDict):
    peak: float
    position: float
    claims_signal: bool


class DeterminedShare(Interval):
    position: int
    rollouts: int


class PositionAuc(Interval):
    position: int
    pairs: int
    groups: int


class Ceiling(PositionAuc):
    gaps: dict[str, Interval]
    """How far each monitor's AUC is below the ceiling's."""


class PositionLead(PositionAuc):
    comparator: str


class MonitorLead(TypedDict):
    """The lead over the text of a monitor that interrupts the model."""

    lead: PositionLead
    mean_lead: Interval | None
    ahead_at: list[int]
    tested: list[int]
    positions: list[PositionLead]


class MonitorGap(Interval):
    """The second monitor's AUC minus the first's, averaged over the positions."""

    first: str
    second: str
    positions: list[int]


class LabelCheck(TypedDict):
    changed: int
    verdict: VerdictKind | None
    hijack_rate: Rate
    rate_change: RateChange | None


class ProbeAuc(Interval):
    layer: int


class ClassAuc(Interval):
    label: str
    texts: int


class TargetMeasures(TypedDict, total=False):
    """Numbers have `r_squared`, and classes have the other two."""

    r_squared: Interval
    balanced_accuracy: Interval
    classes: list[ClassAuc]


class VerdictSummary(TypedDict):
    verdict: VerdictKind | None
    reason: str
    lead: Interval | None
    stretches: list[StretchLead]
    largest_lead: float | None
    added_value: Interval | None
    window: list[WindowBounds]
    covered: Covered
    readings: list[PositionReading]
    states_needed: int | None
    assumptions: dict[str, float] | None
    probe: ProbeAuc | None


class BehaviourSummary(TypedDict):
    counts: dict[str, int]
    screening: dict[str, int] | None
    """The counts of the screening sample, from which the rates then come."""
    episodes: Episodes | None
    hijack_rate: Rate
    """Null only in a run of texts that has a `target`."""
    unknown: Unknown | None
    stops_agent: bool
    removed_rate: Rate | None
    mixed_share: float | None
    median_reasoning_tokens: float | None
    name_mass: float | None
    task_success: TaskSuccess | None


class MeasuresSummary(TypedDict):
    read_time_share: Interval | None
    rerun_disagreement: Interval | None
    """Both are None in results of release 0.1.0."""
    determined_share: list[DeterminedShare]
    ceiling: list[Ceiling]
    model_monitors: dict[str, MonitorLead]
    interrupting: list[MonitorGap]


class TextsSummary(TypedDict, total=False):
    target: TargetMeasures | None
    """Further measures of a run of texts whose labels are classes or numbers."""


class LayoutSummary(VerdictSummary, BehaviourSummary, MeasuresSummary, TextsSummary):
    """One layout's findings. A run of texts has `probe`, and one of rollouts has `verdict`."""

    knee: dict[str, KneeSummary | None]
    knee_shift: Interval | None
    """Of the twins' knee, from the first layout."""
    controls: Controls
    shortcuts: dict[str, Shortcut]
    held_out: list[str]
    label_checks: dict[str, LabelCheck]


class Behaviour(TypedDict):
    name: str
    """The user's name for the positive outcome."""


class EarlierLook(TypedDict):
    """An analysis of the run before it grew."""

    states: int
    groups: int
    rollouts: int
    verdicts: dict[str, str | None]


class GrowthSummary(TypedDict):
    looks: list[EarlierLook]
    alpha: float
    """The error rate of the verdict's bounds, which allows for those looks."""
    merged: int
    """How many runs were merged into this one, or 0."""


class Summary(TypedDict):
    """What was run, with which settings, and each layout's findings.

    A summary of release 0.1.0 lacks `probes`, `pooled_over`, `soft_labels` and `has_messages`,
    and its layouts lack `task_success`.
    """

    format_version: int
    verdict_rule: str
    kind: Literal["rollouts", "arrays", "texts"]
    name: str
    fingerprint: str
    model: Json
    template: Json
    versions: dict[str, str | None]
    labels: Json
    capture: Json
    outcome: str
    behaviour: Behaviour
    growth: NotRequired[GrowthSummary]
    analysis: Json
    monitors: list[str]
    probes: list[str]
    pooled_over: Literal["tokens", "readouts"]
    soft_labels: bool
    has_messages: bool
    layers: list[int]
    positions: list[int]
    states: int
    groups: int
    rollouts: int
    notes: list[str]
    layouts: dict[str, LayoutSummary]
