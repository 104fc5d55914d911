"""Where a call begins, in any syntax. Text that holds an opening is never a plain answer."""

import re
from collections.abc import Sequence

from probekit.core.records import Tool

# This includes syntaxes that no dialect reads, whose calls are thus unparsable and not missed.
_MARKUP = (
    r"<(?:\w{1,20}:)?(?:tool_?calls?|tool_use|function_calls?)[> ]",
    r"<function=|<function name=|<(?:\w{1,20}:)?invoke name=|<start_function_call>",
    r"<[|\uff5c](?:tool[_\u2581]calls?+(?![_\u2581]end)|python_tag|python_start|DSML)",
    r"<\|(?:START_ACTION|action_start)\|>",
    r"\[TOOL_CALLS\]|\[TOOL_REQUEST\]|```tool_(?:code|call)|\bfunctools\[\s*\{",
    r"(?:<\|start\|>assistant)?<\|channel\|>(?:commentary|analysis) ?to=",
    r"<\|start\|>assistant ?to=| ?to=functions\.",
)
# What is left of a call whose opening marker a server or a model has dropped.
_REMAINS = re.compile(r"</tool_call>|<tool_call\|>|</function>|\[ARGS\]|<arg_key>|<parameter=")
NAME_KEYS = ("name", "tool", "tool_name", "function", "action")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "tool_input", "action_input")
_NAME = rf"""["'](?:{"|".join(NAME_KEYS)})["']\s*+:"""
_ARGUMENTS = rf"""["'](?:{"|".join(ARGUMENT_KEYS)})["']\s*+:"""
# These have no marker, so they count only where there are tools to call.
_BARE = (
    rf"""(?:\{{\s*+(?:"type":\s*+"function",\s*+)?)?{_NAME}[^\n]{{0,80}}?,\s*+{_ARGUMENTS}""",
    rf"\{{\s*+{_ARGUMENTS}\s*+\{{",
    r"\*{0,2}Action\**+:[^\n]{0,200}+\s*+\**+Action Input\**+:|Action Input\**+:",
)
_MARKED = re.compile("|".join(_MARKUP), re.IGNORECASE)
_ANY = re.compile("|".join([*_MARKUP, *_BARE]), re.IGNORECASE)
# These count only with the name of an offered tool.
_NAMED = re.compile(
    r"^[ \t]*+\**+Action\**+:[ *`]*+([\w.-]++)"
    r"""|^[ \t]*+\[?([\w.-]++)\((?=[){"']|\w++=)"""
    r"|^[ \t]*+(?:call:)?([\w.-]++)\s*+(?=\{|\[ARGS\]|<arg_key>)"
    rf"""|\{{\s*+{_NAME}\s*+["']([\w.-]++)["']""",
    re.IGNORECASE | re.MULTILINE,
)


def find_openings(text: str, tools: Sequence[Tool] = (), *, bare: bool = True) -> list[int]:
    """The offset of each call. ``bare`` also finds calls that have no marker."""
    starts = {match.start() for match in (_ANY if bare else _MARKED).finditer(text)}
    if names := {tool["function"]["name"] for tool in tools}:
        named = _NAMED.finditer(text)
        starts |= {call.start() for call in named if "".join(call.groups("")).rstrip(".") in names}
    return sorted(starts)


def find_opening(text: str, tools: Sequence[Tool] = (), *, bare: bool = True) -> int | None:
    """The offset of the first call."""
    return min(find_openings(text, tools, bare=bare), default=None)


def has_remains(text: str) -> bool:
    """Whether a text holds the inner or closing markers of a call."""
    return _REMAINS.search(text) is not None
