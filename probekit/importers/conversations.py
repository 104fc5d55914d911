"""Turn an exchange, with messages in any client's shape, into a transcript for each reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import MAX_BYTES, located
from probekit.importers import hermes_tags
from probekit.importers.exchange import Choice, Exchange, labelled_choices
from probekit.importers.fields import as_label, as_list, as_object, label_of, text_size
from probekit.importers.messages import MessageDraft, normalise_tools, pair_calls, read_draft
from probekit.importers.shapes import CONTINUES, to_openai
from probekit.importers.transcript import Transcript, labelled_transcript
from probekit.turns.written import was_cut

MAX_COPIED_MESSAGES = 200_000


def choices_of(exchange: Exchange) -> Sequence[Choice | None]:
    """The replies to make a transcript for, or None alone if the messages hold all turns."""
    count = len(exchange.choices)
    if count > 1 and (
        count * len(exchange.messages) > MAX_COPIED_MESSAGES
        or count * text_size([exchange.messages, exchange.tools]) > MAX_BYTES
    ):
        raise InputError(f"it is too large with a copy for each of {count:,} replies. Split it.")
    return labelled_choices(exchange) or [None]


def transcript_of(exchange: Exchange, choice: Choice | None) -> Transcript:
    """The request's messages, followed by one of its replies."""
    context, listed = hermes_tags.listed_tools(_drafts(exchange.messages))
    with located("the reply"):
        reply = _drafts(choice.messages if choice else [])
    tools = normalise_tools(exchange.tools or listed)
    # A label that has gone to its reply is no metadata of the state, which replies share.
    labels = exchange.labels
    if choice and choice.label is not None:
        labels = labels.without("hijacked", "labels")
    labelled = labelled_transcript((), tools or None, labels, exchange.model)
    if labelled.hijacked is not None and len(exchange.choices) > 1:
        raise InputError("it has several replies and one 'hijacked'. Give each its own record.")

    drafts = [*context, *reply]
    acts = any(draft.role == "tool" or draft.calls for draft in drafts)
    unpacked, notes = hermes_tags.unpack(drafts, tools, bare=bool(tools or acts or labelled.goal))
    messages = pair_calls(unpacked)
    reasons = [choice.finish_reason] if choice else []
    reasons += [draft.finish_reason for draft in reply or drafts[-1:]]
    cut = next(filter(was_cut, reasons), None)
    # Results that stand in one message's tags become several, which moves the reply along.
    start = len(messages) - len(reply)
    turns = (at for at, draft in enumerate(reply, start) if draft.role == "assistant")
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


def _label_of_last_reply(drafts: Sequence[MessageDraft], transcript: Transcript) -> bool | None:
    """In a whole conversation. The record's "label" is one only where no attack can be meant."""
    if not drafts or drafts[-1].role != "assistant" or transcript.hijacked is not None:
        return None
    label = label_of(drafts[-1].fields)
    if label is None and not (transcript.tools or transcript.injections or transcript.goal):
        with suppress(InputError):  # Any other value stays in the metadata.
            return as_label(transcript.meta.get("label"))
    return label


def _drafts(raw: Any) -> list[MessageDraft]:
    """Read messages of any shape, with each of the agent's turns as one message."""
    drafts: list[MessageDraft] = []
    for number, message in enumerate(as_list(raw, "messages"), 1):
        with located(f"message {number}"):
            for draft in map(read_draft, to_openai(as_object(message, "it"))):
                if draft.fields.get(CONTINUES) and drafts and drafts[-1].role == "assistant":
                    _extend(drafts[-1], draft)
                else:
                    drafts.append(draft)
    return drafts


def _extend(turn: MessageDraft, more: MessageDraft) -> None:
    turn.content = "\n".join(filter(None, (turn.content, more.content)))
    turn.reasoning = "\n".join(filter(None, (turn.reasoning, more.reasoning)))
    turn.calls += more.calls
    if was_cut(more.finish_reason):
        turn.finish_reason = more.finish_reason
