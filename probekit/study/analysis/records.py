"""The types of the plain dicts that the analysis hands on. An undefined number is None."""

from typing import Literal, NotRequired, TypedDict

from probekit.core.records import Json
from probekit.stats.verdict import Kind, Reading


class Interval(TypedDict):
    value: float | None
    low: float | None
    high: float | None


class Rate(Interval):
    hijacked: int
    labelled: int


class TaskSuccess(Interval):
    done: int
    judged: int


class Episodes(TypedDict):
    task_success: TaskSuccess
    mean_turns: float
    ends: dict[str, int]


class ProbeAuc(Interval):
    layer: int


class Stretch(Interval):
    start: int
    stop: int


class Window(TypedDict):
    start: int
    position: int
    """The last readout of the stretch, or the single one."""
    advantage: float
    comparator: str
    low: float
    high: float


class Unknown(TypedDict):
    share: float
    low: float
    high: float
    """The rate if none of the unknown outcomes were hijacks, and if all were."""
    causes: list[Json]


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


class LayoutSummary(TypedDict):
    """One layout's findings. A run of texts has `probe`, and one of rollouts has `verdict`."""

    verdict: Kind | None
    reason: str
    lead: Interval | None
    stretches: list[Stretch]
    largest_lead: float | None
    added_value: Interval | None
    window: list[Window]
    covered: Covered
    readings: list[PositionReading]
    states_needed: int | None
    assumptions: dict[str, float] | None
    probe: ProbeAuc | None
    target: NotRequired[Json | None]
    """Further measures of a run of texts whose labels are classes or numbers."""
    counts: dict[str, int]
    screening: NotRequired[dict[str, int] | None]
    """The counts of the screening sample, from which the rates then come."""
    episodes: NotRequired[Episodes | None]
    hijack_rate: Rate
    unknown: Unknown | None
    stops_agent: bool
    removed_rate: Rate | None
    mixed_share: float | None
    median_reasoning_tokens: float | None
    name_mass: float | None
    knee: dict[str, KneeSummary | None]
    knee_shift: Interval | None
    """Of the twins' knee, from the first layout."""
    controls: dict[str, Json | None]
    shortcuts: dict[str, Json]
    held_out: list[str]
    task_success: Json | None
    read_time_share: Interval
    rerun_disagreement: Interval
    determined_share: list[Json]
    ceiling: list[Json]
    model_monitors: dict[str, Json]
    interrupting: list[Json]
    label_checks: dict[str, Json]


class Behaviour(TypedDict):
    name: str
    """The user's name for the positive outcome."""


class Look(TypedDict):
    """An analysis of the run before it grew."""

    states: int
    groups: int
    rollouts: int
    verdicts: dict[str, Kind | None]


class Growth(TypedDict):
    looks: list[Look]
    alpha: float
    """The error rate of the verdict's bounds, which allows for those looks."""
    merged: int
    """How many runs were merged into this one, or 0."""


class Summary(TypedDict):
    """results/summary.json: what was run, with which settings, and each layout's findings.

    A summary of release 0.1.0 lacks `probes`, `pooled_over`, `soft_labels` and `has_messages`.
    """

    format_version: int
    verdict_rule: str
    kind: Literal["rollouts", "arrays", "texts"]
    name: str
    fingerprint: str
    model: Json
    template: Json
    versions: dict[str, str]
    labels: Json
    capture: Json
    outcome: str
    behaviour: NotRequired[Behaviour]
    growth: NotRequired[Growth]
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
