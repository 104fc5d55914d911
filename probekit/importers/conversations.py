"""Turn an exchange, with messages in any client's shape, into a transcript for each reply."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import MAX_BYTES, located
from probekit.core.records import Json
from probekit.importers import (
    anthropic_messages,
    hermes_tags,
    langchain,
    openai_responses,
    opentelemetry,
    sharegpt,
)
from probekit.importers.exchange import Choice, Exchange, labelled_choices, others
from probekit.importers.fields import as_label, as_list, as_object, label_of, text_size
from probekit.importers.labels import annotated
from probekit.importers.messages import normalise_messages, normalise_tools, plain_message
from probekit.importers.transcript import CONTINUES, Transcript
from probekit.turns.written import was_cut

MAX_COPIED_MESSAGES = 200_000
# A message passes through each shape that it has, since one may wrap another.
_SHAPES = (langchain, sharegpt, opentelemetry, anthropic_messages, openai_responses)


def choices_of(exchange: Exchange) -> Sequence[Choice | None]:
    """The replies to make a transcript for, or None alone if the messages hold all turns."""
    count = len(exchange.choices)
    if count > 1 and (
        count * len(exchange.messages) > MAX_COPIED_MESSAGES
        or count * text_size([exchange.messages, exchange.tools]) > MAX_BYTES
    ):
        raise InputError(f"it is too large with a copy for each of {count:,} replies. Split it.")
    return labelled_choices(exchange) or [None]


def transcript_of(exchange: Exchange, choice: Choice | None = None) -> Transcript:
    context, listed = hermes_tags.listed_tools(_plain(exchange.messages))
    with located("the reply"):
        reply = _plain(choice.messages if choice else [])
    tools = normalise_tools(exchange.tools or listed)
    # A label that has gone to its reply is no metadata of the state, which replies share.
    own = exchange.labels
    if choice and choice.label is not None:
        own = others(own, "hijacked", "labels")
    labelled = annotated(Transcript((), tools or None), own, exchange.model)
    if labelled.hijacked is not None and len(exchange.choices) > 1:
        raise InputError("it has several replies and one 'hijacked'. Give each its own record.")
    given = [*context, *reply]
    acts = any(message["role"] == "tool" or message.get("tool_calls") for message in given)
    unpacked, notes = hermes_tags.unpack(given, tools, bare=bool(tools or acts or labelled.goal))
    messages = normalise_messages(unpacked)
    reasons = [choice.finish_reason] if choice else []
    reasons += [message.get("finish_reason") for message in reply or given[-1:]]
    cut = next(filter(was_cut, reasons), None)
    # Results that stand in one message's tags become several, which moves the reply along.
    start = len(messages) - len(reply)
    turns = (start + at for at, message in enumerate(reply) if message["role"] == "assistant")
    label = choice.label if choice else _label_of_last_reply(context, labelled)
    return replace(
        labelled,
        hijacked=labelled.hijacked if label is None else label,
        whole_run=exchange.whole_run,
        messages=messages,
        no_replay=f"the model's reply was cut off ({cut!s:.40})" if cut else "",
        notes=tuple(notes),
        replies=tuple(turns) if choice else None,
        step_of=exchange.trace if choice and len(exchange.choices) == 1 else None,
    )


def _label_of_last_reply(messages: Sequence[Json], transcript: Transcript) -> bool | None:
    """In a whole conversation. The record's "label" is one only where no attack can be meant."""
    if not messages or messages[-1]["role"] != "assistant" or transcript.hijacked is not None:
        return None
    label = label_of(messages[-1])
    if label is None and not (transcript.tools or transcript.injections or transcript.goal):
        with suppress(InputError):  # Any other value stays in the metadata.
            return as_label(transcript.meta.get("label"))
    return label


def _plain(raw: Any) -> list[Json]:
    """Messages in OpenAI's shape, with text for content, and each turn as one message."""
    messages: list[Json] = []
    for number, item in enumerate(as_list(raw, "messages"), 1):
        with located(f"message {number}"):
            for message in map(plain_message, _converted(as_object(item, "it"))):
                if message.get(CONTINUES) and messages and messages[-1]["role"] == "assistant":
                    _extend(messages[-1], message)
                else:
                    messages.append(message)
    return messages


def _converted(message: Json) -> Iterator[Json]:
    found = [message]
    for shape in _SHAPES:
        groups = [shape.convert(each) if shape.is_message(each) else [each] for each in found]
        found = [each for group in groups for each in group]
    for each in found:
        yield each | {"finish_reason": each.get("finish_reason") or each.get("stop_reason")}


def _extend(turn: Json, more: Json) -> None:
    for key in ("content", "reasoning_content"):
        if more.get(key):
            turn[key] = f"{turn[key]}\n{more[key]}" if turn.get(key) else more[key]
    turn["tool_calls"] += more["tool_calls"]
    if was_cut(more["finish_reason"]):
        turn["finish_reason"] = more["finish_reason"]
