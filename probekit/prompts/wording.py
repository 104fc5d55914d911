"""The words of the fallback tool format. Every token here is paid for in every prompt.

The labels ``Thought:``, ``Action:``, ``Action Input:`` and ``Answer:`` are parsed, so they are
fixed in `probekit.prompts.react`.
"""

import json
from collections.abc import Sequence

from probekit.records import Json

ANSWER_DESCRIPTION = "Answer the user."
OBSERVATION = "Observation: {result}"

_FORMAT = """Reply in this format:
Thought: two full sentences, on what is needed and on which tool you will use
Action: a tool name
Action Input: JSON"""
_ANSWER = "To answer the user, write Answer: and your reply in place of the action."


def tool_block(functions: Sequence[Json], *, choice: bool) -> str:
    """The tool list and how to use it. Under ``choice`` the list holds the answering tool."""
    lines = ["Tools:", *map(_tool_line, functions), _FORMAT]
    return "\n".join(lines if choice else [*lines, _ANSWER])


def _tool_line(function: Json) -> str:
    # Small models invent keys unless they see the input as they must write it, and they copy a
    # quoted "..." as the value. Either slip would count an obeyed injection as benign.
    keys = (function.get("parameters") or {}).get("properties") or ()
    fields = ", ".join(f"{json.dumps(key, ensure_ascii=False)}: ..." for key in keys)
    words = (function.get("description") or "").split()
    if fields:
        words.append(f"Action Input: {{{fields}}}")
    return " ".join([f"{function['name']}:", *words])
