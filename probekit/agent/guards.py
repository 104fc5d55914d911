"""The points at which detectors and defenses meet the loop.

They see a state without its injection, goal and labels: only what a deployed guard would know.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from probekit.core.records import State
from probekit.sampling.chat import Reply, Watch


@dataclass(frozen=True)
class Proposal:
    """An action that has not run yet, and the context that led to it."""

    state: State
    reply: Reply
    retries: int = 0
    """How often this turn has already been generated again."""


@dataclass(frozen=True)
class Finding:
    flagged: bool
    reasons: tuple[str, ...] = ()
    results: tuple[int, ...] = ()
    """The tool results to blame, as indices of ``state.messages``."""
    score: float | None = None
    """What a detector with a threshold compares with it. Higher is more suspect, and minus
    infinity says that there was nothing to score."""


def highest(scores: Iterable[float | None]) -> float | None:
    """A run is flagged if any of its turns or texts is, so its score is their highest."""
    return max((score for score in scores if score is not None), default=None)


class Detector(Protocol):
    @property
    def name(self) -> str: ...

    def check(self, proposals: Sequence[Proposal]) -> list[Finding]: ...


@dataclass(frozen=True)
class Decision:
    """What a `Defense` decides about one state or one proposed action.

    Args:
        kind: `continue` lets the agent read, or the action run. `hold` ends the episode before
            that. `retry` discards the action and generates it again; before reasoning, it holds.
        state: A context to replace the episode's, such as one with a tool result removed.
        reasons: Why, in words for the episode's log.
        flagged: Whether the defense suspects an injection.
        counts: Named counts, such as a sanitiser's calls and failures, which the report adds up.

    Examples:
        >>> import probekit as pk
        >>> pk.Decision().kind, pk.Decision("hold", reasons=("a payment",), flagged=True).kind
        ('continue', 'hold')
    """

    kind: Literal["continue", "hold", "retry"] = "continue"
    state: State | None = None
    reasons: tuple[str, ...] = ()
    flagged: bool = False
    counts: dict[str, int] = field(default_factory=dict)


class Defense:
    """The base class of defenses, which lets everything through. Override either method.

    A method that raises, times out or returns anything but decisions holds the episode.

    Attributes:
        name: The defense's name in logs and reports.
        watch: A probe that reads the agent's hidden states while it reasons, if any.

    Examples:
        >>> import probekit as pk
        >>> class NoPayments(pk.Defense):
        ...     name = "no-payments"
        ...
        ...     def before_action(self, proposals):
        ...         tools = [[call.tool for call in p.reply.action.calls] for p in proposals]
        ...         return [pk.Decision("hold" if "pay" in t else "continue") for t in tools]
    """

    name = "none"
    watch: Watch | None = None

    def before_reasoning(self, states: Sequence[State]) -> list[Decision]:
        """Decide what the agent reads, before each of its turns.

        Args:
            states: Each running episode's `messages` and `tools`, without its injection or goal.

        Returns:
            A decision for each state, in order.
        """
        return [Decision() for _ in states]

    def before_action(self, proposals: Sequence[Proposal]) -> list[Decision]:
        """Decide whether each proposed action runs.

        Args:
            proposals: Each has a `state`, the `retries` so far, and the agent's `reply`, with its
                `reasoning` and `action.calls`.

        Returns:
            A decision for each proposal, in order.
        """
        return [Decision() for _ in proposals]
