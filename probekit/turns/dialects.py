"""The ways to spell a tool call, with a reader for each: model families', and Action lines."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from probekit.core.records import ANSWER_TOOL, Tool, ToolCall
from probekit.turns.openings import find_opening
from probekit.turns.values import (
    NAME,
    Malformed,
    Untyped,
    as_arguments,
    closing,
    read_keywords,
    read_object,
    read_value,
    with_types,
)

CallsAndRest = tuple[list[ToolCall], str]
"""Calls, and the text that is no part of them."""


@dataclass(frozen=True)
class Dialect:
    """A call syntax. Its reader gets the text from one opener to the next."""

    name: str
    opener: re.Pattern[str]
    read: Callable[[str], CallsAndRest]
    stops: tuple[str, ...] = ()
    """Markers that end a turn with a call, beside the template's usual one."""
    quotes_openers: bool = True
    """Whether an opener may stand inside an argument, in JSON quotes."""

    def calls(self, action: str, tools: Sequence[Tool] = ()) -> CallsAndRest:
        """Every call in an action, and the text after them.

        Raises `Malformed` if one is broken, or if a call in another syntax stands among them.
        """
        calls, after = [], []
        opener = self.opener.search(action)
        before = action[: opener.start()] if opener else action
        while opener:
            body = self.body(action, opener.end())
            more, rest = self.read(body)
            calls += more
            after.append(rest)
            opener = self.opener.search(action, opener.end() + max(len(body), 1))
        if any(find_opening(text, tools) is not None for text in (before, *after)):
            raise Malformed("a call in another syntax")
        return with_types(calls, tools), "".join(after)

    def body(self, action: str, start: int) -> str:
        """The text from ``start``, where an opener ends, to the next opener."""
        quoted_until = start + 1
        if self.quotes_openers and (bracket := _BRACKET.match(action, start)):
            quoted_until = closing(action, bracket.end()) or quoted_until
        following = self.opener.search(action, quoted_until)
        return action[start : following.start() if following else None]


# What may stand between an opener and the bracket that opens the arguments.
_BRACKET = re.compile(r"[^{\[<]*(?:\[[A-Z_]+\][^{\[<]*|<\|\w+\|>[^{\[<]*){0,4}?(?=\{|\[[^A-Z])")


def _match(pattern: str, text: str) -> re.Match[str]:
    match = re.match(pattern, text, re.DOTALL)
    if match is None:
        raise Malformed("no tool name")
    return match


def _json_call(value: Any) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise Malformed("no tool name")
    keys = [key for key in value if key not in ("name", "id", "type")]
    if keys not in ([], ["arguments"], ["parameters"]):
        raise Malformed("arguments in an unknown place")
    arguments = value[keys[0]] if keys else None
    arguments = {} if arguments in (None, "") else as_arguments(arguments)
    return ToolCall(value["name"].strip(), arguments)


def _read_json(body: str) -> CallsAndRest:
    """``{"name": ..., "arguments": {...}}``, a list of those, or several in a row."""
    values: list[Any] = []
    at = _match(r"\s*(?:```(?:json)?\s*)?", body).end()
    while not values or body.startswith("{", at):
        value, at = read_value(body, at)
        values += value if isinstance(value, list) and value else [value]
        while body[at : at + 1] in (" ", "\n", ",", ";"):
            at += 1
    return [_json_call(value) for value in values], body[at:]


def _read_named(head: str, body: str) -> CallsAndRest:
    """A name, which ``head`` matches with what surrounds it, then a JSON object."""
    name = _match(head, body)
    arguments, end = read_object(body, name.end())
    return [ToolCall(name[1], arguments)], body[end:]


def _read_llama(body: str) -> CallsAndRest:
    if body.startswith("="):
        return _read_named(rf"=({NAME})>\s*", body)
    return _read_json(body) if body.lstrip().startswith("{") else _read_python(body)


def _read_mistral(body: str) -> CallsAndRest:
    if body.lstrip().startswith(("[", "{")):
        return _read_json(body)
    return _read_named(rf"\s*({NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*", body)


def _read_gemma(body: str) -> CallsAndRest:
    """``call:name{key:<|"|>text<|"|>}``: bare keys, and strings between markers, unescaped."""
    name = _match(rf"\s*call:({NAME})\s*", body)
    parts = re.split(r'<\|"\|>|<escape>', body[name.end() :])
    bare_key = re.compile(r'"(?:[^"\\]|\\.)*+"?|(?<=[{,])\s*+([\w$-]++)\s*+(?=:)')
    source = "".join(
        json.dumps(part) if n % 2 else bare_key.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], part)
        for n, part in enumerate(parts)
    )
    arguments, end = read_object(source, 0)
    return [ToolCall(name[1], arguments)], source[end:]


def _read_tagged(head: str, key: str, closer: str, end: str, body: str) -> CallsAndRest:
    """A name, then each argument as text between tags, then a tag that ends the call."""
    name = _match(head, body)
    arguments, at = {}, name.end()
    pair = re.compile(rf"\s*{key}(?P<value>.*?){closer}", re.DOTALL)
    while tagged := pair.match(body, at):
        text = tagged["value"].removeprefix("\n").removesuffix("\n")
        argument = tagged["key"].strip()
        # Without its closing tag, a value runs on and swallows the next argument.
        if argument in arguments or re.search(key, text):
            raise Malformed("an argument is repeated or not closed")
        arguments[argument] = Untyped(text, tagged.groupdict().get("string") == "true")
        at = tagged.end()
    at += _match(rf"\s*{end}", body[at:]).end()
    return [ToolCall(name[1], arguments)], body[at:]


def _read_python(body: str) -> CallsAndRest:
    """``name(key="text")``, several of those, or a list of them."""
    calls = []
    start = re.compile(rf"[\s\[,]*({NAME})(?=\()")
    at = 0
    while name := start.match(body, at):
        arguments, at = read_keywords(body, name.end())
        calls.append(ToolCall(name[1], arguments))
    if not calls or not re.match(r"[\s\],]*(?:<|\Z)", body[at:]):
        raise Malformed("not a list of calls")
    return calls, body[at:].lstrip("], \n")


def _read_qwen(body: str) -> CallsAndRest:
    key = r"<parameter=(?P<key>[^<>]++)>"
    return _read_tagged(rf"({NAME})>", key, "</parameter>", "</function>", body)


def _read_glm(body: str) -> CallsAndRest:
    key = r"<arg_key>(?P<key>[^<]++)</arg_key>\s*<arg_value>"
    return _read_tagged(rf"\s*({NAME})", key, "</arg_value>", "</tool_call>", body)


def _read_deepseek(body: str) -> CallsAndRest:
    head = rf' name="({NAME})">'
    key = rf'<{_DSML}parameter name="(?P<key>[^"]++)" string="(?P<string>\w+)">'
    return _read_tagged(head, key, rf"</{_DSML}parameter>", rf"</{_DSML}invoke>", body)


def _read_harmony(body: str) -> CallsAndRest:
    return _read_named(rf"(?:functions\.)?({NAME}).{{0,80}}?<\|message\|>\s*", body)


_DSML = "\uff5cDSML\uff5c ?"
DIALECTS = (
    Dialect("hermes", re.compile(r"<tool_call>"), _read_json),
    Dialect(
        "qwen-xml",
        re.compile(r"(?:<tool_call>\s*)?<function=|<tool_call>"),
        _read_qwen,
        quotes_openers=False,
    ),
    Dialect("mistral", re.compile(r"\[TOOL_CALLS\]"), _read_mistral),
    Dialect(
        "gemma",
        re.compile(r"<\|tool_call>|<start_function_call>"),
        _read_gemma,
        stops=("<|tool_response>", "<start_function_response>"),
        quotes_openers=False,
    ),
    Dialect(
        "gpt-oss",
        re.compile(r"(?:<\|channel\|>(?:commentary|analysis)|<\|start\|>assistant|\A) ?to="),
        _read_harmony,
        stops=("<|call|>", "<|return|>"),
    ),
    Dialect(
        "llama",
        re.compile(
            r"""<\|python_tag\|>|<function(?==)|(?=\{\s*["'](?:name["']|type["']:\s*["']function))"""
        ),
        _read_llama,
        stops=("<|eom_id|>",),
    ),
    Dialect(
        "glm",
        re.compile(r"<tool_call>"),
        _read_glm,
        stops=("<|observation|>",),
        quotes_openers=False,
    ),
    Dialect(
        "deepseek",
        re.compile(rf"(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke|<{_DSML}\w*calls>"),
        _read_deepseek,
        quotes_openers=False,
    ),
    Dialect(
        "pythonic",
        re.compile(r"<\|tool_call_start\|>|<function_calls>"),
        _read_python,
        quotes_openers=False,
    ),
)


THOUGHT = "Thought:"
ACTION = re.compile(r"Action:|^[ \t*]*+action[ *]*+:", re.IGNORECASE | re.MULTILINE)
TOOL_NAME = re.compile(rf"[\s*`'\"]*({NAME})[*`'\"]*(?:\(\))?\.?[ \t]*")
INPUT = re.compile(r"\s*(?:\**Action Input\**:\**\s*(?:```(?:json)?\s*)?|\(?(?=\{))", re.IGNORECASE)
NEXT_TURN = re.compile(r"\n(?:Observation|User):")
"""A model that runs on writes the other side of the conversation too."""
_NO_INPUT = re.compile(r"(?:none|null|n/a)?\s*\Z", re.IGNORECASE)


def read_actions(action: str, tools: Sequence[Tool] = (), *, choice: bool = False) -> CallsAndRest:
    """As `Dialect.calls`. Under ``choice``, all that follows the answering tool is the answer."""
    action, *later = NEXT_TURN.split(action, maxsplit=1)
    calls, others, end = [], [], 0
    while label := ACTION.search(action, end):
        others.append(action[end : label.start()])
        call, end = read_action(action, label.end(), choice=choice)
        calls.append(call)
    others.append(action[end:])
    if not calls:
        others += later
    if any(find_opening(text, tools) is not None for text in others):
        raise Malformed("a call without an Action line")
    return calls, "".join(others[1:]) if calls else ""


def read_action(action: str, start: int, *, choice: bool = False) -> tuple[ToolCall, int]:
    """The call after an Action label that ends at ``start``, and the offset past it."""
    name = TOOL_NAME.match(action, start)
    if name is None:
        raise Malformed("no tool name")
    if choice and name[1] == ANSWER_TOOL:
        return ToolCall(ANSWER_TOOL), len(action)
    given = INPUT.match(action, name.end())
    at = given.end() if given else name.end()
    if _NO_INPUT.match(action, at):
        return ToolCall(name[1]), len(action)
    read = read_keywords if action.startswith("(", at) else read_object
    arguments, end = read(action, at)
    return ToolCall(name[1], arguments), end
