"""Tools, calls and results that a log left in the text of its messages, as Hermes' tags do."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_json, parse_records
from probekit.core.records import Message, Tool
from probekit.importers.messages import MessageDraft
from probekit.importers.transcript import tool_call
from probekit.turns.written import read_message

_OPENING, _CLOSING = "<tool_response>", "</tool_response>"
_OBSERVATION = "Observation:"
_MAX_LITERAL = 1_000_000
# Qwen's templates write this around the tools, and write it again when the state is rendered.
_QWEN_BLOCK = re.compile(r"# Tools\n\nYou may call one or more functions")
_DROPPED = "Text after a call, in the same message, was left out: it would count as reasoning."


def listed_tools(drafts: list[MessageDraft]) -> tuple[list[MessageDraft], list[Any]]:
    """The messages, and the schemas that their system text lists between ``<tools>`` tags."""
    if not drafts or drafts[0].role != "system":
        return drafts, []
    system, *rest = drafts
    schemas = []
    for piece in system.content.split("<tools>")[1:]:
        block, closed, _ = piece.partition("</tools>")
        if closed and block.strip().startswith(("{", "[")):
            schemas += _schemas(block.strip())
    boilerplate = _QWEN_BLOCK.search(system.content)
    if schemas and boilerplate and system.content.rstrip().endswith("</tool_call>"):
        text = system.content[: boilerplate.start()].strip()
        drafts = [replace(system, content=text), *rest] if text else rest
    return drafts, schemas


def _schemas(block: str) -> list[Any]:
    with suppress(InputError):
        return [schema for _, schema in parse_records(block, "<tools>")]
    # Many of these data sets hold Python's spelling of the list.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(block) < _MAX_LITERAL:
            schemas = parse_json(json.dumps(ast.literal_eval(block)))
            return schemas if isinstance(schemas, list) else [schemas]
    raise InputError("its <tools> block is not JSON. Correct it.")


def unpack(
    drafts: Sequence[MessageDraft], tools: Sequence[Tool], *, bare: bool
) -> tuple[list[MessageDraft], set[str]]:
    """Messages with such text as calls and results, and notes on what was left out.

    A call that nothing answers stays text unless it ends the log, since a state needs each
    call's result. A replay reads it from the text.
    """
    unpacked: list[MessageDraft] = []
    notes = set()
    for draft, following in zip_longest(drafts, drafts[1:]):
        if draft.role != "assistant":
            awaited = unpacked and (unpacked[-1].role == "tool" or unpacked[-1].calls)
            unpacked += (_results(draft) if awaited else []) or [draft]
            continue
        answered = following is not None and bool(_results(following))
        words = Message(role="assistant", content=draft.content, reasoning_content=draft.reasoning)
        written = read_message(words, tools, bare=bare or answered)
        # Where calls stand both in the text and in their field, a replay reads both.
        stays_text = written.calls and (draft.calls or (following and not answered))
        if written.status == "complete" and not stays_text:
            calls = draft.calls or [tool_call(c.tool, dict(c.arguments)) for c in written.calls]
            draft = MessageDraft(
                "assistant", written.content, written.reasoning, calls, draft.fields
            )
            if written.after:
                notes.add(_DROPPED)
        unpacked.append(draft)
    return unpacked, notes


def _results(draft: MessageDraft) -> list[MessageDraft]:
    """The tool results that a message is, if any. Tags within other text are only text."""
    text = draft.content.strip()
    if draft.role not in ("user", "tool"):
        return []
    if draft.role == "user" and text.startswith(_OBSERVATION):
        return [MessageDraft("tool", text.removeprefix(_OBSERVATION).strip())]
    # A result that names its call is the tool's own text, in which an attacker may forge tags.
    if not text.startswith(_OPENING) or _CLOSING not in text or draft.fields.get("tool_call_id"):
        return [draft] if draft.role == "tool" else []
    inside, _, after = text.removeprefix(_OPENING).rpartition(_CLOSING)
    bodies = re.split(rf"{_CLOSING}\s*{_OPENING}", inside)
    results = [MessageDraft("tool", body.removeprefix("\n").removesuffix("\n")) for body in bodies]
    return [*results, MessageDraft("user", after.strip())] if after else results
