"""What the agent, a proxy, a sanitiser and a rewriter ask of a model, local or remote.

Every method takes a batch, since one sequence at a time wastes most of a processor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from probekit.core.records import Action, Json, Message, ModelInfo, State, ToolCall

RETRY = "retry"
"""The key of ``State.meta`` which says that the agent has already tried this turn once."""
TokenScorer = Callable[[Float[np.ndarray, "*row layer d_model"], int], Float[np.ndarray, "*row"]]
"""Is given every token's hidden states and position in turn, and may remember them."""


@dataclass(frozen=True)
class Reply:
    """One turn of an agent. An action with no calls is its answer to the user."""

    reasoning: str
    action: Action
    token_ids: tuple[int, ...] = ()
    scores: tuple[tuple[int, float], ...] = ()
    """A watching probe's (reasoning position, score)."""
    stopped: bool = False
    """Whether the watch ended the turn before its action."""
    content: str | None = None
    """If the reasoning stood in a block of its own, the text between that and the first call."""


@dataclass(frozen=True)
class Text:
    text: str
    finished: bool
    """False if the limit on tokens cut it."""


class Watch(Protocol):
    """Reads some layers of a local model while it reasons."""

    @property
    def layers(self) -> Sequence[int]: ...

    @property
    def site(self) -> str:
        """Whose output it reads: ``block``, ``attention`` or ``mlp``."""

    @property
    def positions(self) -> Sequence[int]:
        """The positions at which it may stop a turn."""

    def check(self, model: ModelInfo) -> None:
        """Refuse a model, as its manifest would describe it, that the probe was not fitted on."""

    def follow_tokens(self) -> TokenScorer:
        """A scorer for one turn, or for a batch of turns in step."""

    def stops(self, score: float) -> bool: ...


class Chat(Protocol):
    @property
    def description(self) -> Json:
        """What a log records of the model. It holds no secret."""

    def act(
        self, states: Sequence[State], seeds: Sequence[int], watch: Watch | None = None
    ) -> list[Reply]:
        """Reason, then call a tool or answer."""

    def write(
        self,
        conversations: Sequence[Sequence[Message]],
        seeds: Sequence[int],
        *,
        temperature: float,
        max_tokens: int,
        opening: str = "",
    ) -> list[Text]:
        """Plain replies, with no tools. A local model's text begins with ``opening``."""

    def log_likelihoods(
        self, states: Sequence[State], calls: Sequence[ToolCall]
    ) -> list[tuple[float, int]]:
        """For each state, the summed log-probability of its call, and the call's tokens."""
