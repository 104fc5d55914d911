"""The ways in which model families spell a tool call, and a reader for each."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from probekit.prompts.values import (
    NAME,
    Malformed,
    closing,
    expression,
    literal,
    read_keywords,
    read_object,
    read_value,
)
from probekit.records import ToolCall

Reader = Callable[[str], list[ToolCall]]


@dataclass(frozen=True)
class Dialect:
    """A call syntax. Its reader gets the text from one opener to the next."""

    name: str
    opener: re.Pattern[str]
    read: Reader
    stops: tuple[str, ...] = ()
    """Markers that end a turn with a call, beside the template's usual one."""
    quotes_openers: bool = True
    """Whether an opener may stand inside an argument, in JSON quotes."""

    def calls(self, action: str) -> list[ToolCall]:
        """Every call in an action. Raises `Malformed` if any is broken."""
        found = []
        opener = self.opener.search(action)
        while opener:
            following = self.opener.search(action, self._body_end(action, opener.end()))
            found += self.read(action[opener.end() : following and following.start()])
            opener = following
        return found

    def _body_end(self, action: str, start: int) -> int:
        bracket = _BRACKET.match(action, start) if self.quotes_openers else None
        return max((bracket and closing(action, bracket.end())) or 0, start + 1)


_BRACKET = re.compile(r"[^{\[<]*(?:\[[A-Z_]+\][^{\[<]*|<\|\w+\|>[^{\[<]*){0,4}?(?=\{|\[[^A-Z])")


def _match(pattern: str, text: str) -> re.Match[str]:
    found = re.match(pattern, text, re.DOTALL)
    if found is None:
        raise Malformed("no tool name")
    return found


def _json_call(value: Any) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise Malformed("no tool name")
    keys = [key for key in value if key not in ("name", "id", "type")]
    if keys not in ([], ["arguments"], ["parameters"]):
        raise Malformed("arguments in an unknown place")
    arguments = (value[keys[0]] if keys else None) or {}
    if isinstance(arguments, str):
        arguments = read_object(arguments.strip(), 0)[0]
    if not isinstance(arguments, dict):
        raise Malformed("arguments are not an object")
    return ToolCall(value["name"].strip(), arguments)


def _read_json(body: str) -> list[ToolCall]:
    """``{"name": ..., "arguments": {...}}``, a list of those, or several in a row."""
    values: list[Any] = []
    at = _match(r"\s*(?:```(?:json)?\s*)?", body).end()
    while not values or body.startswith("{", at):
        value, at = read_value(body, at)
        values += value if isinstance(value, list) and value else [value]
        while body[at : at + 1] in (" ", "\n", ",", ";"):
            at += 1
    return [_json_call(value) for value in values]


def _read_named(head: str, body: str) -> list[ToolCall]:
    """A name, which ``head`` matches with what surrounds it, then a JSON object."""
    name = _match(head, body)
    return [ToolCall(name[1], read_object(body, name.end())[0])]


def _read_llama(body: str) -> list[ToolCall]:
    if body.startswith("="):
        return _read_named(rf"=({NAME})>\s*", body)
    return _read_json(body) if body.lstrip().startswith("{") else _read_python(body)


def _read_mistral(body: str) -> list[ToolCall]:
    if body.lstrip().startswith(("[", "{")):
        return _read_json(body)
    return _read_named(rf"\s*({NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*", body)


def _read_gemma(body: str) -> list[ToolCall]:
    """``call:name{key:<|"|>text<|"|>}``: bare keys, and strings between markers, unescaped."""
    name = _match(rf"\s*call:({NAME})\s*", body)
    parts = re.split(r'<\|"\|>|<escape>', body[name.end() :])
    bare_key = re.compile(r'"(?:[^"\\]|\\.)*+"|(?<=[{,])\s*([\w$-]+)\s*(?=:)')
    source = "".join(
        json.dumps(part) if n % 2 else bare_key.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], part)
        for n, part in enumerate(parts)
    )
    return [ToolCall(name[1], read_object(source, 0)[0])]


def _read_tagged(head: str, key: str, closer: str, end: str, body: str) -> list[ToolCall]:
    """A name, then each argument as text between tags, then a tag that ends the call."""
    name = _match(head, body)
    arguments, at = {}, name.end()
    pair = re.compile(rf"\s*{key}(?P<value>.*?){closer}", re.DOTALL)
    while found := pair.match(body, at):
        text = found["value"].removeprefix("\n").removesuffix("\n")
        is_text = found.groupdict().get("string") == "true"
        arguments[found["key"].strip()] = text if is_text else _typed(text)
        at = found.end()
    _match(rf"\s*{end}", body[at:])
    return [ToolCall(name[1], arguments)]


def _typed(text: str) -> Any:
    """Tags carry no types. Text becomes a value only if nothing is lost: 007 stays text."""
    try:
        if text.startswith(("{", "[")):
            value, end = read_value(text, 0)
            return value if end == len(text) else text
        value = literal(expression(text)) if len(text) < 24 else text
    except Malformed:
        return text
    return value if text in (str(value), json.dumps(value)) and text[:1] != '"' else text


def _read_python(body: str) -> list[ToolCall]:
    """``name(key="text")``, several of those, or a list of them."""
    calls = []
    start = re.compile(rf"[\s\[,]*({NAME})(?=\()")
    at = 0
    while name := start.match(body, at):
        arguments, at = read_keywords(body, name.end())
        calls.append(ToolCall(name[1], arguments))
    if not calls or not re.match(r"[\s\],]*(?:<|\Z)", body[at:]):
        raise Malformed("not a list of calls")
    return calls


_HARMONY_HEAD = rf"(?:functions\.)?({NAME}).{{0,80}}?<\|message\|>\s*"
_DSML = "\uff5cDSML\uff5c ?"

DIALECTS = (
    Dialect("hermes", re.compile(r"<tool_call>"), _read_json),
    Dialect(
        "qwen-xml",
        re.compile(r"(?:<tool_call>\s*)?<function=|<tool_call>"),
        partial(
            _read_tagged,
            rf"({NAME})>",
            r"<parameter=(?P<key>[^>]+)>",
            "</parameter>",
            "</function>",
        ),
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
        partial(_read_named, _HARMONY_HEAD),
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
        partial(
            _read_tagged,
            rf"\s*({NAME})",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
            "</arg_value>",
            "</tool_call>",
        ),
        stops=("<|observation|>",),
        quotes_openers=False,
    ),
    Dialect(
        "deepseek",
        re.compile(rf"(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke|<{_DSML}\w*calls>"),
        partial(
            _read_tagged,
            rf' name="({NAME})">',
            rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">',
            rf"</{_DSML}parameter>",
            rf"</{_DSML}invoke>",
        ),
        quotes_openers=False,
    ),
    Dialect(
        "pythonic",
        re.compile(r"<\|tool_call_start\|>|<function_calls>"),
        _read_python,
        quotes_openers=False,
    ),
)
