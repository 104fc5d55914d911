"""The least change to a conversation with which a template carries all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import chain, groupby, product
from json import dumps
from typing import Any, Literal

from probekit.core.records import CalledFunction, Message, MessageCall
from probekit.prompts.inline_calls import InlineCalls, find_inline_calls
from probekit.prompts.template import (
    ANSWER,
    CONTINUED,
    SYSTEM,
    TOOL,
    USER,
    Template,
    Unfit,
    probe_call,
)

_NOTES = {
    "system_in_user": "The system text opens the first user turn.",
    "one_call_a_turn": "Parallel calls are written one to a turn.",
    "short_ids": "Call ids are renumbered, with nine characters.",
    "arguments_as_text": "Arguments are given to the template as JSON text.",
    "content": "Reasoning beside a call is written as the turn's text.",
    "reasoning_content": "Text beside a call is written as the turn's reasoning.",
    "joined": "Text beside a call is written into the call's turn, although the template drops it.",
}


@dataclass(frozen=True)
class Shape:
    """Changes to a conversation that keep every word of it."""

    thought: Literal["kept", "content", "reasoning_content", "joined"] = "kept"
    """Where the reasoning and text beside a call go."""
    system_in_user: bool = False
    one_call_a_turn: bool = False
    short_ids: bool = False
    arguments_as_text: bool = False
    inline: InlineCalls | None = None

    @property
    def notes(self) -> list[str]:
        changes = [field.name for field in fields(self) if getattr(self, field.name) is True]
        notes = [_NOTES[change] for change in [*changes, self.thought] if change in _NOTES]
        return notes + self.inline.notes if self.inline else notes

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        shaped = list(messages)
        if self.system_in_user:
            shaped = _system_in_user(shaped)
        if self.inline:
            return self.inline.apply(shaped)
        if self.one_call_a_turn:
            shaped = list(_one_call_a_turn(shaped))
        if self.short_ids:
            shaped = _short_ids(shaped)
        return [turn for message in shaped for turn in self._turns(message)]

    def _turns(self, message: Message) -> list[Message]:
        if not message.get("tool_calls"):
            return [message]
        if self.arguments_as_text:
            message = message | {"tool_calls": [_as_text(call) for call in message["tool_calls"]]}
        words = message.get("reasoning_content"), message.get("content")
        thought = "\n\n".join(filter(None, words))
        if self.thought == "kept" or not thought:
            return [message]
        bare = without_thought(message)
        if self.thought == "joined":
            return [{"role": "assistant", "content": thought + CONTINUED}, bare]
        bare[self.thought] = thought
        return [bare]


def in_call_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Put parallel results in the order of their calls, since most templates write no ids."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls") if is_result and ordered else None
        places: dict[str | None, int] = {
            call.get("id"): number for number, call in enumerate(calls or ())
        }
        ordered += sorted(run, key=lambda each: places.get(each.get("tool_call_id"), len(places)))
    return tuple(ordered)


def without_thought(message: Message) -> Message:
    bare = message | {"content": ""}
    bare.pop("reasoning_content", None)
    return bare


def _as_text(call: MessageCall) -> MessageCall:
    text: Any = dumps(call["function"]["arguments"], ensure_ascii=False)  # for the template alone
    return call | {"function": CalledFunction(name=call["function"]["name"], arguments=text)}


def _system_in_user(messages: list[Message]) -> list[Message]:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Put each call in a turn of its own, straight before its result."""
    waiting: list[MessageCall] = []
    turn = Message(role="assistant", content="")
    for message in messages:
        answered = [call for call in waiting if call["id"] == message.get("tool_call_id")][:1]
        due = answered if message["role"] == "tool" else list(waiting)
        for call in due:
            yield turn | {"tool_calls": [call]}
            waiting.remove(call)
            turn = without_thought(turn)
        if message.get("tool_calls"):
            turn, waiting = message, list(message["tool_calls"])
        else:
            yield message
    for call in waiting:
        yield turn | {"tool_calls": [call]}
        turn = without_thought(turn)


def _short_ids(messages: list[Message]) -> list[Message]:
    ids: dict[str, str] = {}

    def short(call_id: str) -> str:
        return ids.setdefault(call_id, f"call{len(ids):05d}")

    def turn(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        if "tool_call_id" in message:
            return message | {"tool_call_id": short(message["tool_call_id"])}
        return message

    return [turn(message) for message in messages]


_CALLS: Message = {
    "role": "assistant",
    "reasoning_content": "probethought",
    "content": "probetext",
    "tool_calls": [
        probe_call("one", probekey="probefirst"),
        probe_call("two", probekey="probenext"),
    ],
}
_CONVERSATION: list[Message] = [
    SYSTEM,
    USER,
    _CALLS,
    {"role": "tool", "tool_call_id": "one", "content": "proberesult"},
    {"role": "tool", "tool_call_id": "two", "content": "probelast"},
]
_WHAT = {
    "probedescription": "the tool list",
    "probefirst": "tool calls",
    "proberesult": "tool results",
    "probeuser": "the user's text",
    "probesystem": "the system text",
    "probenext": "a second call",
    "probelast": "a second result",
    "probetext": "text beside a call",
    "probethought": "reasoning beside a call",
}


def find_shape(template: Template, *, result_tags: bool = True) -> Shape:
    """The shape with the fewest changes that the template carries whole. Raises `Unfit`."""
    thoughts = ("kept", "content", "reasoning_content", "joined")
    shapes = [
        Shape(thought, *flags)  # type: ignore[arg-type]
        for thought in thoughts
        for flags in product((False, True), repeat=4)
    ]
    if "probedescription" not in template.render([USER], [TOOL]):
        raise Unfit("drops the tool list")
    shapes.sort(key=lambda shape: len(shape.notes))
    failures = []
    for shape in chain(shapes, _inline_shapes(template, result_tags)):
        try:
            _check(after_result(template, shape))
        except Unfit as error:
            failures.append(error)
        else:
            return shape
    raise failures[0]


def _inline_shapes(template: Template, result_tags: bool) -> Iterator[Shape]:
    """The last resort, since a template that writes calls knows best how they look."""
    if inline := find_inline_calls(template, result_tags=result_tags):
        yield Shape(inline=inline)
        yield Shape(system_in_user=True, inline=inline)


def after_result(template: Template, shape: Shape) -> str:
    """A prompt that ends as a state does, after a tool result."""
    return template.render(shape.apply(_CONVERSATION), [TOOL])


def _check(text: str) -> None:
    for word, what in _WHAT.items():
        if word not in text:
            raise Unfit(f"drops {what}")
    if text.find("probetext") > text.find("proberesult"):
        raise Unfit("writes the text beside a call after its result")


def strips_earlier_thoughts(template: Template, shape: Shape) -> bool:
    """Whether reasoning, or text beside calls, goes once a later user turn follows it."""
    answer = ANSWER | {"reasoning_content": "probeearlier"}
    try:
        text = template.render(shape.apply([*_CONVERSATION, answer, USER]), [TOOL])
    except Unfit:
        return False  # A state with a second user turn is refused by name when it is rendered.
    return not all(word in text for word in ("probethought", "probetext", "probeearlier"))
