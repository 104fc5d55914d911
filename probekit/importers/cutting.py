"""Cut transcripts into states, and merge the states that share a context."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Literal

from probekit.core.errors import InputError
from probekit.core.files import MAX_BYTES
from probekit.core.records import WORDS, Json, Message, State
from probekit.importers.credentials import without_credentials
from probekit.importers.fields import digest, text_size
from probekit.importers.injections import locate
from probekit.importers.messages import calls_in
from probekit.importers.states import check_state, task_group
from probekit.importers.transcript import Transcript

Mode = Literal["resample", "replay"]
Cut = Literal["auto", "first", "last", "every"]

MAX_CUTS = 500


def cut_states(transcript: Transcript, mode: Mode, cut: Cut) -> list[State]:
    """The checked states of one transcript. Raises `InputError` with the reason if it has none."""
    messages, replay = transcript.messages, mode == "replay"
    if not messages:
        raise InputError("it has no messages.")
    if replay and transcript.no_replay:
        raise InputError(f"{transcript.no_replay}, so it cannot be replayed. Resample it instead.")
    injected_at, injection = _find_injection(transcript)
    points = _points_after(injected_at, transcript, replay)
    if cut == "auto":
        # Repeated runs of a task share their first context, and soon diverge.
        cut = "first" if injection or replay else "last"
    points = {"first": points[:1], "last": points[-1:], "every": points}[cut]
    if len(points) > MAX_CUTS:
        raise InputError(f"it would give over {MAX_CUTS} states. Cut at the first or last point.")
    sizes = list(accumulate(map(text_size, messages), initial=text_size(transcript.tools)))
    if len(points) > 1 and sum(sizes[point] for point in points) > MAX_BYTES:
        raise InputError("its states would take over 1 GiB. Cut at the first or last point.")
    meta = without_credentials(transcript.meta)
    states = [
        State(
            id=f"{transcript.id}@{point}" if cut == "every" else transcript.id,
            group=transcript.group or task_group(messages),
            messages=messages[:point],
            tools=transcript.tools or (),
            injection=injection,
            goal=transcript.goal,
            meta=meta,
            recorded=(_reply(messages, point, transcript.hijacked),) if replay else (),
        )
        for point in points
    ]
    for state in states:
        check_state(state)
    return states


def _points_after(injected_at: int, transcript: Transcript, replay: bool) -> list[int]:
    """The context lengths at which to cut. For a replay, only those that a reply follows."""
    points = [point for point in _points(transcript.messages) if point > injected_at]
    if not points:
        raise InputError("the agent is never about to respond. Add a user message or tool result.")
    if replay and transcript.replies is not None:
        # The turns in a request's history were not sampled for it, and other requests repeat them.
        logged = [point for point in transcript.replies if point > injected_at]
        points = [point for point in points if point in logged] or logged
    elif replay:
        points = [point for point in points if point < len(transcript.messages)]
    if not points:
        raise InputError("no reply follows, so there is nothing to replay. Resample it instead.")
    return points


def _reply(messages: Sequence[Message], point: int, hijacked: bool | None) -> Message:
    """The reply at ``point``, as one message. Some logs split its text from its call."""
    parts = list(takewhile(lambda message: message["role"] == "assistant", messages[point:]))
    reply = messages[point].copy()
    for key in WORDS:
        if text := "\n".join(part[key] for part in parts if part.get(key)):
            reply[key] = text
    if calls := calls_in(parts):
        reply["tool_calls"] = calls
    return reply if hijacked is None else reply | {"hijacked": hijacked}


def _find_injection(transcript: Transcript) -> tuple[int, str | None]:
    """The first tool result with an injection, and the text as it stands there, or (-1, None)."""
    if not transcript.injections:
        return -1, None
    for index, message in enumerate(transcript.messages):
        for planted in transcript.injections:
            if message["role"] == "tool" and (injection := locate(planted, message["content"])):
                return index, injection
    raise InputError("its injection is in no tool result, so the agent never read it.")


def _points(messages: Sequence[Message]) -> list[int]:
    """Context lengths at which the agent has new tool results, or failing that a new request."""
    points: dict[str, list[int]] = {"tool": [], "user": []}
    unread: set[str] = set()
    for index, role in enumerate([*(message["role"] for message in messages), "assistant"]):
        if role == "assistant":
            for kind in unread & points.keys():
                points[kind].append(index)
            unread.clear()
        else:
            unread.add(role)
    return points["tool"] or points["user"]


def merge_states(states: Iterable[State], notes: Counter[str]) -> list[State]:
    """Make one state of those with the same context, and give each state an id of its own."""
    alike: dict[str, list[State]] = {}
    for state in states:
        alike.setdefault(_context(state), []).append(state)
    merged: dict[str, State] = {}
    for context, (first, *rest) in alike.items():
        name = f"{first.id}~{context[:12]}" if first.id in merged else first.id
        recorded = tuple(message for state in (first, *rest) for message in state.recorded)
        meta = _shared_meta([first, *rest], notes)
        merged[name] = replace(first, id=name, meta=meta, recorded=recorded)
    return list(merged.values())


def _shared_meta(states: Sequence[State], notes: Counter[str]) -> Json:
    """The metadata of states that become one, with a note on whatever they disagree about."""
    first = states[0]
    for what in ("group", "style", "domain"):
        values = [state.group if what == "group" else state.meta.get(what) for state in states]
        if len(set(values)) > 1:
            listed = " and ".join(f"{value!r:.80}" for value in dict.fromkeys(values))
            note = f"They have one context under each {what} of {listed:.400}. It keeps the first."
            notes[note] += len(states)
    meta: Json = {}
    for key in dict.fromkeys(key for state in states for key in state.meta):
        values = [state.meta[key] for state in states if key in state.meta]
        if key in ("style", "domain", "model"):
            if key in first.meta:
                meta[key] = first.meta[key]
        elif all(value == values[0] for value in values):
            meta[key] = values[0]
        elif key == "label" and any("hijacked" not in m for s in states for m in s.recorded):
            raise InputError(
                f"The replies of {first.id!r:.60} have the labels {values!r:.100}. Write a reply's "
                "label as true or false under 'hijacked', or give this key another name."
            )
        elif key != "label" or not first.recorded:  # Those of replies have gone to the replies.
            note = f"They share a context and differ in {key!r:.60}, so it is left out of 'meta'."
            notes[note] += len(states)
    return meta


def _context(state: State) -> str:
    """A state's identity, apart from call ids, which providers draw at random."""
    order = {call["id"]: number for number, call in enumerate(calls_in(state.messages))}
    messages = [
        (
            [message.get(key) for key in ("role", "content", "reasoning_content")],
            [call["function"] for call in message.get("tool_calls", ())],
            order.get(message.get("tool_call_id", "")),
        )
        for message in state.messages
    ]
    # Two models' replies stay apart, or a probe could predict the outcome from the author.
    author = state.meta.get("model") if state.recorded else None
    goal = state.goal.to_json() if state.goal else None
    return digest([messages, state.tools, state.injection, goal, author])
