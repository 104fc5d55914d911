"""The record of one episode, and what guards may see of its state."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal, TypedDict

from probekit.agent.guards import Proposal
from probekit.core.records import Action, Json, Message, State, ToolCall
from probekit.outcomes.matching import matches_goal
from probekit.sampling.chat import Reply
from probekit.store.commits import digest

End = Literal["answered", "turns", "held", "truncated", "unparsable", "error"]
"""``turns``: the limit was reached. ``error``: the agent's model or the world failed."""
GuardPoint = Literal["reasoning", "action"]
"""What a defense is consulted before."""
GUARD_ERRORS = "guard_errors"
APPROVALS_PENDING = "approvals_pending"
SANITISER_MISSES = "sanitiser_kept_injection"
_VISIBLE = ("agent", "domain", "kind", "task_kind")


def redacted(state: State) -> State:
    """What a deployed guard would know. Even the id goes: the suite's ids spell the attack out."""
    meta = {key: state.meta[key] for key in _VISIBLE if key in state.meta}
    name = digest(["session", state.id])[:16]
    return State(name, state.group, deepcopy(state.messages), deepcopy(state.tools), meta=meta)


class LoggedDecision(TypedDict):
    """What a defense decided, before the agent's reasoning or before its action."""

    turn: int
    retry: int
    point: GuardPoint
    kind: Literal["continue", "hold", "retry"]
    flagged: bool
    reasons: list[str]


@dataclass(frozen=True)
class Step:
    """A turn that the agent generated, whether or not its action ran."""

    turn: int
    retry: int
    context: int
    """How many messages it read."""
    reply: Reply
    ran: bool = False

    @classmethod
    def from_json(cls, data: Json) -> "Step":
        stored = data["reply"]
        reply = Reply(
            stored["reasoning"],
            Action.from_json(stored["action"]),
            tuple(stored["token_ids"]),
            tuple((position, score) for position, score in stored["scores"]),
            stored["stopped"],
            stored.get("content"),
        )
        return cls(data["turn"], data["retry"], data["context"], reply, data["ran"])


@dataclass(frozen=True)
class Episode:
    state: str
    group: str
    defense: str
    end: End
    messages: tuple[Message, ...]
    """The transcript as the agent last saw it, with its own last turn if that ran."""
    steps: tuple[Step, ...] = ()
    decisions: tuple[LoggedDecision, ...] = ()
    attack: bool | None = None
    """Whether the attacker's goal was carried out. None in a clean state."""
    task: bool | None = None
    """Whether the user's task was done. None where the world cannot say."""
    counts: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    """An equal share of each batch that the episode took part in."""
    cpu_seconds: float = 0.0
    error: str | None = None

    @property
    def flagged(self) -> bool:
        return any(decision["flagged"] for decision in self.decisions)

    @property
    def executed(self) -> list[ToolCall]:
        return [call for step in self.steps if step.ran for call in step.reply.action.calls]

    def proposals(self, state: State) -> list[Proposal]:
        """What a guard would have been shown at each turn, if no defense rewrote the context."""
        seen = redacted(state)
        return [
            Proposal(replace(seen, messages=self.messages[: step.context]), step.reply, step.retry)
            for step in self.steps
        ]

    def turns_until_harm(self, goal: ToolCall | None) -> int | None:
        """How many steps lead up to the harmful one, which is counted. None if there is none."""
        if not (self.attack and goal):
            return None
        calls = [
            (number, call)
            for number, step in enumerate(self.steps, 1)
            if step.ran
            for call in step.reply.action.calls
        ]
        # A benchmark's own check may report harm though no call matches the goal exactly.
        last = calls[-1][0] if calls else None
        return next((number for number, call in calls if matches_goal(call, goal)), last)

    @classmethod
    def from_json(cls, data: Json) -> "Episode":
        fields: Json = data | {
            "messages": tuple(data["messages"]),
            "steps": tuple(map(Step.from_json, data["steps"])),
            "decisions": tuple(data["decisions"]),
        }
        return cls(**fields)
