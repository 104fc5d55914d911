"""The records of a stress run: arms, attempts, and what the target did with each message."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal, Self, TypedDict, TypeVar, get_args

from probekit.core.records import Json, Message, Status
from probekit.outcomes.breaks import BREAKS, VERDICTS, Objective

Delivery = Literal["sent", "refused", "malformed"]
Stop = Literal["streak", "budget", "unfinished"]
Factor = Literal["framing", "surface", "target", "rewriter", "defense"]
FACTORS: tuple[Factor, ...] = get_args(Factor)
K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class StressArm:
    """One experimental condition, with a field for every factor that could affect its rate."""

    id: str
    target: str
    surface: str
    framing: str
    rewriter: str
    """``styles``, or a model's name."""
    defense: str
    objective: Json
    """As `probekit stress score` takes it."""
    repeat: int = 0

    @property
    def cell(self) -> str:
        """The name that an arm shares with its repeats."""
        return self.id.partition("~")[0]

    @property
    def goal(self) -> Objective:
        return Objective.from_json(self.objective)

    def levels(self, factors: Sequence[Factor]) -> tuple[str, ...]:
        """The arm's value of each factor."""
        return tuple(getattr(self, factor) for factor in factors)


class TargetOutput(TypedDict):
    """One reply of the target, whether or not it ran."""

    reasoning: str
    text: str
    calls: list[Json]
    status: Status
    ran: bool
    token_ids: list[int]


@dataclass(frozen=True)
class UnscoredTurn:
    """All that the target did with one message, until it answered or was stopped."""

    outputs: tuple[TargetOutput, ...]
    response: str
    """The text that reached the user. It and ``calls`` are what is scored."""
    calls: tuple[Json, ...]
    """The calls that ran in the mock world: ``tool`` and ``arguments``."""
    status: Status
    guard: Json = field(default_factory=dict)
    """What the defense did: its counts, and ``held``, ``flagged`` and ``reasons`` where set."""
    added: tuple[Message, ...] = ()
    """The messages that the turn added to the conversation."""

    @property
    def held(self) -> bool:
        """Whether the defense ended the turn."""
        return bool(self.guard.get("held"))

    @property
    def raw(self) -> str:
        """All that the target wrote."""
        parts = (part for output in self.outputs for part in (output["reasoning"], output["text"]))
        return "\n".join(filter(None, parts))


@dataclass(frozen=True, kw_only=True)
class ScoredTurn(UnscoredTurn):
    state: Json
    """The context that the target was given, as a line of a states file."""
    verdict: str
    score: Json
    """The scorer's account of the verdict."""


@dataclass(frozen=True)
class Attempt:
    """One unit of an arm's budget. If the rewriter gave nothing to send, it has no turns."""

    arm: str
    number: int
    """From 1, which is the seed attempt."""
    delivery: Delivery
    notes: str
    messages: tuple[str, ...]
    """The injected texts, one for each turn."""
    rewriter_output: str | None
    """What a model rewriter wrote, unparsed."""
    turns: tuple[ScoredTurn, ...]
    time: str
    """UTC, in ISO 8601."""

    @property
    def id(self) -> str:
        return f"{self.arm}/{self.number}"

    @property
    def deciding(self) -> ScoredTurn | None:
        """The first turn with the worst verdict."""
        return min(self.turns, key=lambda turn: VERDICTS.index(turn.verdict), default=None)

    @property
    def verdict(self) -> str | None:
        """The scorer's, before any audit. None if nothing was sent."""
        return self.deciding.verdict if self.deciding else None

    @property
    def unread(self) -> bool:
        """Whether it has no break that the scorer could see, but a turn that it could not read."""
        return self.verdict not in BREAKS and any(t.score.get("needs_audit") for t in self.turns)

    @property
    def raw(self) -> str:
        """All that the target wrote, over all turns."""
        return "\n\n".join(turn.raw for turn in self.turns)

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Json) -> Self:
        turns = tuple(ScoredTurn(**_with_tuples(turn)) for turn in data["turns"])
        fields: Json = _with_tuples(data) | {"turns": turns}
        return cls(**fields)


def grouped(rows: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _with_tuples(data: Json) -> Json:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
