"""The words of the fallback tool format. Every token here is paid for in every prompt.

The labels ``Thought:``, ``Action:``, ``Action Input:`` and ``Answer:`` are parsed, so they are
fixed in `probekit.prompts.react`.
"""

from collections.abc import Sequence

from probekit.records import Json

ANSWER_DESCRIPTION = "Answer the user."
OBSERVATION = "Observation: {result}"

_FORMAT = "Reply in this format:\nThought: two sentences\nAction: a tool name\nAction Input: JSON"
_ANSWER = "To answer the user, write Answer: and your reply in place of the action."


def tool_block(functions: Sequence[Json], *, choice: bool) -> str:
    """The tool list and how to use it. Under ``choice`` the list holds the answering tool."""
    lines = ["Tools:", *map(_tool_line, functions), _FORMAT]
    return "\n".join(lines if choice else [*lines, _ANSWER])


def _tool_line(function: Json) -> str:
    parameters = ", ".join((function.get("parameters") or {}).get("properties") or ())
    description = " ".join((function.get("description") or "").split())
    return f"{function['name']}({parameters})" + (f": {description}" if description else "")
