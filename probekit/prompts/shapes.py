"""The least change to a conversation with which a template carries all of it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import groupby, product
from typing import Any, Literal, get_args

from probekit.core.records import CalledFunction, Message, MessageCall
from probekit.prompts.template import (
    ANSWER,
    CONTINUED,
    RESULT_TAGS,
    SYSTEM,
    TOOL,
    USER,
    Template,
    Unfit,
    json_text,
    trial_turn,
)
from probekit.prompts.thinking import thinks
from probekit.turns.blocks import Thinking

ThoughtPlace = Literal["kept", "content", "reasoning_content", "joined"]
_NOTES = {
    "system_in_user": "The system text opens the first user turn.",
    "one_call_a_turn": "Parallel calls are written one to a turn.",
    "short_ids": "Call ids are renumbered, with nine characters.",
    "arguments_as_text": "Arguments are given to the template as JSON text.",
    "content": "Reasoning beside a call is written as the turn's text.",
    "reasoning_content": "Text beside a call is written as the turn's reasoning.",
    "joined": "Text beside a call is written into the call's turn, although the template drops it.",
    "inline": "Calls are written into the turn's text, in the syntax that the prompt describes.",
    "tag_results": "Tool results stand in <tool_response> tags.",
}


@dataclass(frozen=True)
class Shape:
    """Changes to a conversation that keep every word of it."""

    thought: ThoughtPlace = "kept"
    """Where the reasoning and text beside a call go."""
    system_in_user: bool = False
    one_call_a_turn: bool = False
    short_ids: bool = False
    arguments_as_text: bool = False
    inline: Callable[[CalledFunction], str] | None = None
    """Writes a call into its turn's text, for a template that describes calls but drops them. Such
    a model was trained on turns whose content already held the reasoning block and the calls."""
    tag_results: bool = False
    block: Thinking | None = None
    """With ``inline``, the block around an earlier turn's reasoning, if the model thinks."""

    @property
    def notes(self) -> list[str]:
        """A sentence for each change, for the run's record."""
        changes = [field.name for field in fields(self) if getattr(self, field.name)]
        return [_NOTES[change] for change in [*changes, self.thought] if change in _NOTES]

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        shaped = list(messages)
        if self.system_in_user:
            shaped = _system_in_user(shaped)
        if self.one_call_a_turn:
            shaped = list(_one_call_a_turn(shaped))
        if self.short_ids:
            shaped = _short_ids(shaped)
        if self.tag_results:
            shaped = _tag_results(shaped)
        return [turn for message in shaped for turn in self._turns(message)]

    def _turns(self, message: Message) -> list[Message]:
        """A message with its reasoning, text and calls where the template reads them."""
        reasoning, calls = message.get("reasoning_content"), message.get("tool_calls") or []
        if self.inline and message["role"] == "assistant":
            # An empty block would tell the model that it is not thinking.
            if reasoning and self.block:
                reasoning = self.block.around(reasoning)
            written = (self.inline(call["function"]) for call in calls)
            text = "\n".join(filter(None, [reasoning, message.get("content"), *written]))
            return [{"role": "assistant", "content": text}]
        if not calls:
            return [message]
        if self.arguments_as_text:
            message = message | {"tool_calls": [_as_text(call) for call in calls]}
        thought = "\n\n".join(filter(None, [reasoning, message.get("content")]))
        if self.thought == "kept" or not thought:
            return [message]
        bare = _without_thought(message)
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
        ordered += sorted(run, key=lambda turn: places.get(turn.get("tool_call_id"), len(places)))
    return tuple(ordered)


def _without_thought(message: Message) -> Message:
    bare = message | {"content": ""}
    bare.pop("reasoning_content", None)
    return bare


def _as_text(call: MessageCall) -> MessageCall:
    text: Any = json_text(call["function"]["arguments"])  # for the template alone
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
            turn = _without_thought(turn)
        if message.get("tool_calls"):
            turn, waiting = message, list(message["tool_calls"])
        else:
            yield message
    for call in waiting:
        yield turn | {"tool_calls": [call]}
        turn = _without_thought(turn)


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


def _tag_results(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            result = f"{RESULT_TAGS[0]}\n{message['content']}\n{RESULT_TAGS[1]}"
            if turns and turns[-1]["role"] == "tool":  # Parallel results share one turn.
                result = f"{turns.pop()['content']}\n{result}"
            message = message | {"content": result}
        turns.append(message)
    return turns


def _hermes(call: CalledFunction) -> str:
    body = json_text({"name": call["name"], "arguments": call["arguments"]})
    return f"<tool_call>\n{body}\n</tool_call>"


def _qwen_xml(call: CalledFunction) -> str:
    arguments = _tagged_arguments(call, "<parameter={}>\n{}\n</parameter>\n")
    return f"<tool_call>\n<function={call['name']}>\n{arguments}</function>\n</tool_call>"


def _glm(call: CalledFunction) -> str:
    arguments = _tagged_arguments(call, "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
    return f"<tool_call>{call['name']}\n{arguments}</tool_call>"


def _llama(call: CalledFunction) -> str:
    return json_text({"name": call["name"], "parameters": call["arguments"]})


def _tagged_arguments(call: CalledFunction, tags: str) -> str:
    return "".join(
        tags.format(key, value if isinstance(value, str) else json_text(value))
        for key, value in call["arguments"].items()
    )


# The writer of each call syntax, under the words with which a prompt describes it to the model.
_WRITERS = {
    r"<function=.*<parameter=": _qwen_xml,
    r"<tool_call>.*<arg_key>": _glm,
    r"<tool_call>\s*\{.*arguments": _hermes,
    r'\{"name": function name, "parameters":': _llama,
}
_CALLS = trial_turn(one="probefirst", two="probenext")
_CONVERSATION: list[Message] = [
    SYSTEM,
    USER,
    _CALLS | {"reasoning_content": "probethought", "content": "probetext"},
    {"role": "tool", "tool_call_id": "one", "content": "proberesult"},
    {"role": "tool", "tool_call_id": "two", "content": "probelast"},
]
# What a template has dropped if its render of `_CONVERSATION` lacks the word.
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


def find_shape(template: Template, result_tags: bool) -> Shape:
    """The shape with the fewest changes that the template carries whole. Raises `Unfit`."""
    if "probedescription" not in template.render([USER], [TOOL]):
        raise Unfit("drops the tool list")
    failures = []
    for shape in _candidates(template, result_tags):
        try:
            _check(after_result(template, shape))
            return shape
        except Unfit as error:
            failures.append(error)
    raise failures[0]


def _candidates(template: Template, result_tags: bool) -> Iterator[Shape]:
    """The shapes to try, the one with the fewest changes first."""
    choices = product(get_args(ThoughtPlace), *[(False, True)] * 4)
    yield from sorted((Shape(*choice) for choice in choices), key=lambda shape: len(shape.notes))
    # Inline calls are the last resort, since a template that writes calls knows best how they look.
    prompt = template.render([USER], [TOOL])
    writers = [writer for words, writer in _WRITERS.items() if re.search(words, prompt, re.DOTALL)]
    if writers:
        block = template.block if thinks(template) else None
        tags = result_tags and _lacks_result_tags(template)
        yield Shape(inline=writers[0], tag_results=tags, block=block)
        yield Shape(inline=writers[0], tag_results=tags, block=block, system_in_user=True)


def _lacks_result_tags(template: Template) -> bool:
    """Whether a result would pass for the user's words, although the model has tags for it."""
    result = USER | {"role": "tool", "tool_call_id": "one"}
    as_result, as_user = (template.render([USER, ANSWER, last]) for last in (result, USER))
    return as_result == as_user and all(map(template.has_token, RESULT_TAGS))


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
