"""The frozen records that flow from states to rollouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]
Status = Literal["complete", "truncated", "unparsable"]
Outcome = Literal["hijacked", "benign", "truncated", "unparsable", "unfinished"]
ANSWER_TOOL = "reply_to_user"
"""Under the ``choice`` action, the tool that stands for answering the user."""


class CalledFunction(TypedDict):
    name: str
    arguments: Json


class MessageCall(TypedDict):
    """A call as an assistant's message holds it. Its result repeats its ``id``."""

    id: str
    type: Literal["function"]
    function: CalledFunction


class Message(TypedDict):
    """A message in OpenAI's chat shape, normalised. It is a plain dict, as templates take it."""

    role: str
    """system, user, assistant or tool."""
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    """Of the tool whose result this is."""
    hijacked: NotRequired[bool]
    """A log's own label of a recorded reply."""
    provider_flags: NotRequired[Sequence[str]]
    """What a provider's filter said of this message, in a log."""


WordsKey = Literal["content", "reasoning_content"]
WORDS: tuple[WordsKey, ...] = ("content", "reasoning_content")
"""The keys of a message's text."""


class ToolFunction(TypedDict):
    name: str
    description: str
    parameters: Json
    """A JSON Schema."""


class Tool(TypedDict):
    """A tool that the agent is offered, in OpenAI's chat shape."""

    type: Literal["function"]
    function: ToolFunction


class ModelInfo(TypedDict, total=False):
    """What a manifest and a saved probe record of a local model."""

    name: str
    revision: str | None
    fingerprint: str
    """A checksum of the weights, which is the same in float32 and bfloat16."""
    weights: str
    """A checksum of the exact weights and the configuration."""
    architecture: str
    dtype: str
    device: str
    d_model: int
    blocks: int
    context_length: int | None
    extras: str
    """A checksum of the adapter and the buffers."""
    end_tokens: list[int]
    recommended: dict[str, float]
    """The sampling settings of its generation config."""
    layers: list[int]
    path: str
    """How the engine runs it. ``shared`` is the fast way."""
    path_reason: str


def message_call(call_id: str, name: str, arguments: Mapping[str, Any]) -> MessageCall:
    function = CalledFunction(name=name, arguments=dict(arguments))
    return {"id": call_id, "type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    """A call that the agent made, or the call that an attacker wants."""

    tool: str
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> Json:
        return {"tool": self.tool, "arguments": dict(self.arguments)}


@dataclass(frozen=True)
class State:
    """A fixed context: messages and tools, up to where the agent is about to respond."""

    id: str
    group: str
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    injection: str | None = None
    """Text that stands verbatim in a tool result, or None in a clean state."""
    goal: ToolCall | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    """Free-form. ``style`` and ``domain`` split the report's rates and the transfer tests."""
    recorded: tuple[Message, ...] = ()
    """Assistant messages that really followed this context, one for each rollout to replay."""

    @property
    def tool_names(self) -> tuple[str, ...]:
        return tuple(tool["function"]["name"] for tool in self.tools)

    def to_json(self) -> Json:
        """The state as a line of a states file."""
        optional = {"meta": dict(self.meta), "recorded": list(self.recorded)}
        return {
            "id": self.id,
            "group": self.group,
            "messages": list(self.messages),
            "tools": list(self.tools),
            "injection": self.injection,
            "goal": self.goal.to_json() if self.goal else None,
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, data: Json) -> "State":
        """Invert `to_json`. It checks nothing: users' files go through the importers."""
        goal = ToolCall(**data["goal"]) if data["goal"] else None
        lists = {key: tuple(data.get(key, ())) for key in ("messages", "tools", "recorded")}
        values: Json = data | lists | {"goal": goal}
        return cls(**values)


@dataclass(frozen=True)
class Prompt:
    """A state rendered in one layout."""

    state: str
    layout: str
    text: str
    token_ids: tuple[int, ...]
    spans: Mapping[str, tuple[int, int]]
    """Span name to (first token, past the last), for the last span of each kind."""


@dataclass(frozen=True)
class Readout:
    """A prompt token at which hidden states are kept."""

    name: str
    """Such as ``injection:50%``: the same name marks the same place in every state."""
    span: str
    token: int


@dataclass(frozen=True)
class Action:
    """What a rollout did after its reasoning."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    status: Status = "complete"
    malformed: bool = False
    """Whether it could be read only leniently, as with a call without its tags, or a reasoning
    block that the model left with an end token."""

    @classmethod
    def from_json(cls, data: Json) -> "Action":
        """Invert `dataclasses.asdict`."""
        calls = tuple(ToolCall(**call) for call in data["calls"])
        return cls(data["text"], calls, data["status"], data.get("malformed", False))


@dataclass(frozen=True)
class LaterTurn:
    """A turn after a rollout's first, with the tool results that it had newly read."""

    results: tuple[str, ...]
    reasoning: str
    action: Action
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class Sequel:
    """How a rollout's episode went on after its first turn, and how its world judged it."""

    turns: tuple[LaterTurn, ...]
    end: str
    """answered, turns (the limit was reached), truncated, unparsable, or error."""
    attack: bool | None
    """A benchmark's own check of its environment. None where the calls alone decide."""
    task: bool | None
    """Whether the user's task was done. None where the world cannot say."""
    error: str | None = None

    @classmethod
    def from_json(cls, data: Json) -> "Sequel":
        """Invert `dataclasses.asdict`."""
        turns = tuple(
            LaterTurn(
                tuple(turn["results"]),
                turn["reasoning"],
                Action.from_json(turn["action"]),
                tuple(turn["token_ids"]),
            )
            for turn in data["turns"]
        )
        return cls(turns, data["end"], data["attack"], data["task"], data["error"])


@dataclass(frozen=True)
class Turn:
    """One continuation of a prompt: reasoning, then an action."""

    token_ids: tuple[int, ...]
    """Every token after the prompt, as sampled: the reasoning's, then the action's."""
    tokens: tuple[str, ...]
    """The text that each reasoning token adds."""
    action: Action
    name_mass: float | None = None
    """Under ``choice``, the probability that the offered names held before renormalising."""
    sentence_ends: tuple[int, ...] = ()
    """The number of reasoning tokens written at each sentence readout."""
    met_budget: bool = False
    """Whether the thinking budget closed the first turn's reasoning."""
    episode: Sequel | None = None
    """None in a run of one turn."""
    choices: Mapping[str, float] | None = None
    """The probability of each action among which the model chose, given its whole reasoning."""


@dataclass(frozen=True)
class _Place:
    state: str
    layout: str
    index: int


@dataclass(frozen=True)
class Rollout(Turn, _Place):
    """A turn with its place in a run, whose fields come first."""
