"""Write tools, calls and results for a template that reads them from fields of its messages.

OLMo 3 Think's template ignores ``tools`` and ``tool_calls``. It takes ``functions`` and
``function_calls`` as finished text, and results from the role ``environment``.
"""

import json
import re
from collections.abc import Sequence

from probekit.core.records import CalledFunction, Json, Message, Tool

NO_FUNCTIONS = re.compile(
    r" ?You do not currently have access to any functions\. <functions></functions>"
)
"""What OLMo 3's templates say wherever their system turn lists no tools."""


def with_function_fields(
    messages: Sequence[Message], tools: Sequence[Tool], default_system: str
) -> list[Json]:
    turns = [_turn(message) for message in messages]
    if not tools:
        return turns
    if turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": default_system})
    turns[0] = turns[0] | {"functions": json.dumps(list(tools), ensure_ascii=False)}
    return turns


def _turn(message: Message) -> Json:
    if message["role"] == "tool":
        return {**message, "role": "environment"}
    if calls := message.get("tool_calls"):
        return {**message, "function_calls": "\n".join(_call(call["function"]) for call in calls)}
    return {**message}


def _call(function: CalledFunction) -> str:
    pairs = function["arguments"].items()
    arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in pairs)
    return f"{function['name']}({', '.join(arguments)})"
