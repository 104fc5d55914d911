"""Read calls that are written as Action and Action Input lines."""

import re
from collections.abc import Sequence

from probekit.core.records import ANSWER_TOOL, Tool, ToolCall
from probekit.turns.dialects import CallsAndRest
from probekit.turns.openings import find_opening
from probekit.turns.values import NAME, Malformed, read_keywords, read_object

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
