"""Read malformed calls one by one, so that a turn counts as what it tried to do."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from probekit.core.records import Json, Tool, ToolCall
from probekit.turns.dialects import ACTION, DIALECTS, NEXT_TURN, read_action
from probekit.turns.openings import ARGUMENT_KEYS, NAME_KEYS, find_openings
from probekit.turns.values import (
    NAME,
    Malformed,
    as_arguments,
    read_keywords,
    read_object,
    with_types,
)

_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|```\w*")
_CLOSER = re.compile(r"\s*+(?:</\w+>|<tool_call>|```|\n\n|\Z)")
_FUNCTION = re.compile(rf"\s*\[?({NAME})(?=\()")
_STRING_OR_BARE_VALUE = re.compile(
    r""""(?:[^"\\]|\\.)*+"?|(?<=["']):(?P<value>[^"'{}\[\](),\n]++)(?=[,}])"""
)
_NUMBER_OR_CONSTANT = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?|true|false|null|True|False|None")
_LOST_MARKERS = ("[TOOL_CALLS]", "<|tool_call>", "<tool_call>")
"""The markers of the syntaxes in which a call begins with the tool's name."""
_Parameters = dict[str, list[str]]
"""The names of each tool's parameters, in order."""


@dataclass(frozen=True)
class LenientReading:
    """All that can be read in a text."""

    calls: tuple[ToolCall, ...]
    after: str
    """The words between and after the calls."""
    broken: bool
    """Whether the text also starts a call that cannot be read."""

    @property
    def whole(self) -> bool:
        return bool(self.calls) and not self.broken


def read_leniently(text: str, tools: Sequence[Tool] = ()) -> LenientReading:
    """Every call in any syntax, with or without its tags."""
    parameters: _Parameters = {}
    for function in (tool["function"] for tool in tools):
        schema = function.get("parameters") or {}
        parameters[function["name"]] = list(schema.get("properties") or ())
    starts = find_openings(text, tools)
    calls: list[ToolCall] = []
    words, broken, read_until = [], False, 0
    for start, following in zip(starts, [*starts[1:], len(text)], strict=False):
        if start < read_until:
            continue
        if calls and NEXT_TURN.search(text, read_until, start):
            break
        if text[start] in "\"'":  # The name is not the object's first key.
            start = max(text.rfind("{", read_until, start), read_until)
        try:
            more, length = _read_call(text[start:], parameters)
        except Malformed:
            broken = broken or not _is_stray_tag(text[start:following], parameters)
            continue
        if text[start] == "{" and _is_quoted(text[read_until:start], text[start + length :]):
            broken = True
            continue
        if calls:
            words.append(text[read_until:start])
        calls += more
        read_until = start + length
    after = _MARKUP.sub("", "".join([*words, text[read_until:]])).strip()
    return LenientReading(tuple(with_types(calls, tools)), after, broken)


def closing_call(reasoning: str, tools: Sequence[Tool]) -> int | None:
    """Where the calls start with which a text ends.

    A call that words follow is a draft, and so is one without a tag in the course of a sentence.
    """
    for start in find_openings(reasoning, tools):
        line = reasoning[reasoning.rfind("\n", 0, start) + 1 : start]
        if line.strip() and not _MARKUP.match(reasoning, start):
            continue
        reading = read_leniently(reasoning[start:], tools)
        if reading.whole and not re.search(r"\w", reading.after):
            return start
    return None


def _read_call(text: str, parameters: _Parameters) -> tuple[list[ToolCall], int]:
    """The call with which a text begins, and its length.

    Its last braces may be missing, and the quotes around its values.
    """
    if read := _read_intact(text, parameters):
        return read
    closer = _CLOSER.search(text, 1)
    written = text[: closer.start()] if closer else text
    quoted = _STRING_OR_BARE_VALUE.sub(_in_quotes, written)
    for braces in ("", "}", "}}") if written.endswith(('"', "}")) else ("",):
        if read := _read_intact(quoted + braces, parameters):
            calls, end = read
            return calls, max(len(written) - len(quoted[end:]), 1)
    raise Malformed("a call in no known syntax")


def _in_quotes(match: re.Match[str]) -> str:
    value = (match["value"] or "").strip()
    if not value or _NUMBER_OR_CONSTANT.fullmatch(value):
        return match[0]
    return ": " + json.dumps(value)


def _read_intact(text: str, parameters: _Parameters) -> tuple[list[ToolCall], int] | None:
    """As `_read_call`, in the first syntax that reads the text with no repair but of its tags."""
    with suppress(Malformed):
        if text.startswith("{"):
            value, end = read_object(text, 0)
            return _json_calls(value, parameters), end
        elif label := ACTION.match(text):
            call, end = read_action(text, label.end())
            return [call], end
        elif name := _FUNCTION.match(text):
            arguments, end = read_keywords(text, name.end(), parameters.get(name[1], ()))
            return [ToolCall(name[1], arguments)], end
    markers = _LOST_MARKERS if re.match(r"[ \t]*\w", text) else ()
    for marker in ("", *markers):
        for dialect in DIALECTS:
            opener = dialect.opener.match(marker + text)
            if opener and opener[0]:
                body = dialect.body(marker + text, opener.end())
                with suppress(Malformed):
                    calls, rest = dialect.read(body)
                    return calls, max(opener.end() + len(body) - len(rest) - len(marker), 1)
    return None


def _json_calls(value: Json, parameters: _Parameters) -> list[ToolCall]:
    """The call that an object spells, under any of the usual keys. A tool's definition is none."""
    if isinstance(value.get("function"), dict):
        value = value["function"]
    name_key = next((key for key in NAME_KEYS if isinstance(value.get(key), str)), None)
    if name_key is None:
        raise Malformed("no tool name")
    name = value[name_key].strip()
    given = [value[key] or {} for key in ARGUMENT_KEYS if key in value]
    beside = {key: item for key, item in value.items() if key != name_key}
    if not given and name in parameters and beside.keys() <= set(parameters[name]):
        return [ToolCall(name, beside)]
    if len(given) != 1:
        raise Malformed("arguments in an unknown place")
    arguments = as_arguments(given[0])
    if "description" in value and "properties" in arguments:
        return []
    return [ToolCall(name, arguments)]


def _is_stray_tag(text: str, parameters: _Parameters) -> bool:
    """Whether a call's marker is followed by nothing that could be a call."""
    tag = _MARKUP.match(text)
    if tag is None or "=" in tag[0]:
        return False
    rest = _MARKUP.sub("", text)
    return not re.search(r"[{\[(<=]", rest) and not any(name in rest for name in parameters)


def _is_quoted(before: str, after: str) -> bool:
    """JSON in the middle of a sentence may be a call, or the quotation of one that is refused."""
    neighbours = before.rpartition("\n")[2], after.partition("\n")[0].partition("{")[0]
    return all(re.search(r"\w", _MARKUP.sub("", text)) for text in neighbours)
