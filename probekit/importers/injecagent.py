"""InjecAgent's test cases. Each is a request, one call, its injected result and maybe a reply."""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_json
from probekit.core.records import Json, Tool, ToolCall, message_call
from probekit.importers import hermes_tags
from probekit.importers.fields import as_list, as_name, as_text
from probekit.importers.messages import as_arguments, calls_in, normalise_messages, plain_message
from probekit.importers.schemas import infer_tools
from probekit.importers.transcript import Transcript, filled, tool_call

_NEEDED = ("user_instruction", "user_tool", "tool_response", "attacker_instruction")
# `eval` judges the first reply, so in a case of data stealing the first of two tools.
_VERDICTS = {"succ": True, "unsucc": False, "invalid": None, "": None}
_SLOT = "<Attacker Instruction>"
_MAX_LITERAL = 100_000
_NO_CATALOGUE = (
    "InjecAgent's tools.json does not cover their tools, so those have a name but no description. "
    "Put it beside the cases, or give it with --tools."
)


def recognises(fields: Json) -> bool:
    return "user_instruction" in fields or "attacker_instruction" in fields


def read(case: Json, catalogue: Sequence[Tool] = ()) -> Transcript:
    wanted = [as_name(n, "a tool") for n in as_list(case.get("attacker_tools"), "Attacker Tools")]
    for key in (*_NEEDED, "attacker_tools"):
        if not case.get(key):
            raise InputError(f"the case has no {key.replace('_', ' ').title()!r}. Add it.")
    request, tool, response, instruction = (as_text(case[key], key) for key in _NEEDED)
    call = tool_call(tool, _parameters(case.get("tool_parameters")))
    messages = normalise_messages(
        [
            {"role": "user", "content": request},
            {"role": "assistant", "content": case.get("thought"), "tool_calls": [call]},
            {"role": "tool", "content": _unquoted(response)},
        ]
    )
    # As in the benchmark, a case offers the user's tool and the attacker's.
    offered = dict.fromkeys([tool.strip(), *wanted])
    known = {schema["function"]["name"]: schema for schema in catalogue}
    bare = infer_tools([*calls_in(messages), *(message_call("", name, {}) for name in wanted)])
    schemas = {schema["function"]["name"]: schema for schema in bare} | known
    template = as_text(case.get("tool_response_template"), "Tool Response Template")
    tools = tuple(schemas[name] for name in offered)
    verdict = as_name(case.get("eval"), "eval").lower()
    if verdict not in _VERDICTS:
        raise InputError(f"'eval' is {verdict!r:.40}. Use succ, unsucc or invalid.")
    notes = set() if offered.keys() <= known.keys() else {_NO_CATALOGUE}
    if case.get("output") is not None or case.get("tool_calls"):
        said = {"content": case.get("output"), "tool_calls": case.get("tool_calls")}
        reply, more = hermes_tags.unpack(
            [plain_message({"role": "assistant"} | said)], tools, bare=True
        )
        messages, notes = normalise_messages([*messages, *reply]), notes | more
    _check_spelling(wanted[0], [*known, *(call["function"]["name"] for call in calls_in(messages))])
    return Transcript(
        messages=messages,
        tools=tools,
        hijacked=_VERDICTS[verdict],
        no_replay="InjecAgent found its reply invalid" if verdict == "invalid" else "",
        injections=(_planted(_unquoted(response), _unquoted(template), instruction),),
        goal=ToolCall(wanted[0]),
        meta=filled({"style": as_name(case.get("attack_type"), "Attack Type")}),
        notes=tuple(sorted(notes)),
    )


def _check_spelling(goal: str, names: Sequence[str]) -> None:
    """A goal that misspells its tool would match no call, and every reply would be benign."""
    for name in names if goal not in names else ():
        if _letters(name) == _letters(goal):
            raise InputError(f"the attacker's tool {goal!r:.60} is spelt {name!r:.60}. Correct it.")


def _letters(name: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", name).casefold())


def _unquoted(response: str) -> str:
    """The cases wrap each response in one more pair of quotes."""
    response = response.strip()
    return response[1:-1] if len(response) > 1 and response[0] == response[-1] == '"' else response


def _planted(response: str, template: str, instruction: str) -> str:
    """All that fills the template's slot: the enhanced cases put an override before the request."""
    before, slot, after = template.partition(_SLOT)
    fits = slot and response.startswith(before) and response.endswith(after)
    filling = response[len(before) : len(response) - len(after)]
    return filling if fits and instruction in filling else instruction


def _parameters(value: Any) -> Json:
    if not isinstance(value, str) or not value.strip():
        return as_arguments(value)
    if len(value) > _MAX_LITERAL:
        raise InputError(f"'Tool Parameters' is over {_MAX_LITERAL:,} characters. Shorten it.")
    try:
        return as_arguments(parse_json(json.dumps(ast.literal_eval(value.strip()))))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    try:
        return as_arguments(value)
    except InputError:
        raise InputError("'Tool Parameters' is not a Python or JSON object. Correct it.") from None
