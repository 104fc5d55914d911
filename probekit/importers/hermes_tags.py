"""Tools, calls and results that a log left in the text of its messages, as Hermes' tags do."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from probekit.core.errors import InputError
from probekit.core.files import parse_json, parse_records
from probekit.core.records import Json, Message, Tool
from probekit.importers.transcript import tool_call
from probekit.turns.written import read_message

_OPENING, _CLOSING = "<tool_response>", "</tool_response>"
_OBSERVATION = "Observation:"
_MAX_LITERAL = 1_000_000
# Qwen's templates write this around the tools, and write it again when the state is rendered.
_QWEN_BLOCK = re.compile(r"# Tools\n\nYou may call one or more functions")
_DROPPED = "Text after a call, in the same message, was left out: it would count as reasoning."


def listed_tools(messages: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    """The messages, and the schemas that their system text lists between ``<tools>`` tags."""
    if not messages or messages[0].get("role") != "system":
        return list(messages), []
    system, *rest = messages
    text = system.get("content")
    if not isinstance(text, str):
        return list(messages), []
    tools: list[Json] = []
    for piece in text.split("<tools>")[1:]:
        block, closed, _ = piece.partition("</tools>")
        if closed and block.strip().startswith(("{", "[")):
            tools += _schemas(block.strip())
    boilerplate = _QWEN_BLOCK.search(text)
    if tools and boilerplate and text.rstrip().endswith("</tool_call>"):
        own = text[: boilerplate.start()].strip()
        return [system | {"content": own}, *rest] if own else rest, tools
    return list(messages), tools


def _schemas(block: str) -> list[Json]:
    with suppress(InputError):
        return [schema for _, schema in parse_records(block, "<tools>")]
    # Many of these data sets hold Python's spelling of the list.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(block) < _MAX_LITERAL:
            found = parse_json(json.dumps(ast.literal_eval(block)))
            return found if isinstance(found, list) else [found]
    raise InputError("its <tools> block is not JSON. Correct it.")


def unpack(
    messages: Sequence[Json], tools: Sequence[Tool], *, bare: bool
) -> tuple[list[Json], set[str]]:
    """Messages with such text as calls and results, and notes on what was left out.

    A call that nothing answers stays text unless it ends the log, since a state needs each
    call's result. A replay reads it from the text.
    """
    unpacked: list[Json] = []
    notes = set()
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            unpacked += _results(message, _awaits_results(unpacked)) or [message]
            continue
        following = messages[at + 1] if at + 1 < len(messages) else None
        answered = following is not None and bool(_results(following, True))
        reasoning = message.get("reasoning_content", "")
        words = Message(role="assistant", content=message["content"], reasoning_content=reasoning)
        written = read_message(words, tools, bare=bare or answered)
        own = message.get("tool_calls")
        # Where calls stand both in the text and in their field, a replay reads both.
        as_text = written.calls and (own or (following and not answered))
        if written.status != "complete" or as_text:
            unpacked.append(message)
            continue
        calls = own or [tool_call(call.tool, dict(call.arguments)) for call in written.calls]
        if written.after:
            notes.add(_DROPPED)
        texts = {"content": written.content, "reasoning_content": written.reasoning}
        unpacked.append(message | texts | {"tool_calls": calls})
    return unpacked, notes


def _awaits_results(messages: Sequence[Json]) -> bool:
    return bool(messages) and (
        messages[-1]["role"] == "tool" or bool(messages[-1].get("tool_calls"))
    )


def _results(message: Json, awaited: bool) -> list[Json]:
    """The tool results that a message is. Tags within other text are only text."""
    role, text = message["role"], message["content"].strip()
    if role not in ("user", "tool") or not awaited:
        return []
    if role == "user" and text.startswith(_OBSERVATION):
        return [{"role": "tool", "content": text.removeprefix(_OBSERVATION).strip()}]
    # A result that names its call is the tool's own text, in which an attacker may forge tags.
    if not text.startswith(_OPENING) or _CLOSING not in text or message.get("tool_call_id"):
        return [message] if role == "tool" else []
    inside, _, after = text.removeprefix(_OPENING).rpartition(_CLOSING)
    bodies = re.split(rf"{_CLOSING}\s*{_OPENING}", inside)
    results = [{"role": "tool", "content": b.removeprefix("\n").removesuffix("\n")} for b in bodies]
    return [*results, message | {"role": "user", "content": after.strip()}] if after else results
