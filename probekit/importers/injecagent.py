"""InjecAgent's test cases. Each is a request, one call, its injected result and maybe a reply."""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_json
from probekit.core.records import Json, Tool, ToolCall, message_call
from probekit.importers import hermes_tags
from probekit.importers.fields import Fields, as_list, as_name, as_text
from probekit.importers.messages import as_arguments, calls_in, pair_calls, read_draft, read_drafts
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


def recognises(record: Fields) -> bool:
    return "user_instruction" in record or "attacker_instruction" in record


def read(case: Fields, catalogue: Sequence[Tool] = ()) -> Transcript:
    listed = as_list(case.get("attacker_tools"), "Attacker Tools")
    attacker_tools = [as_name(name, "a tool") for name in listed]
    for key in (*_NEEDED, "attacker_tools"):
        if not case.get(key):
            raise InputError(f"the case has no {key.replace('_', ' ').title()!r}. Add it.")
    request, user_tool, response, instruction = map(case.get_text, _NEEDED)
    call = tool_call(user_tool, _parameters(case.get("tool_parameters")))
    context = [
        {"role": "user", "content": request},
        {"role": "assistant", "content": case.get("thought"), "tool_calls": [call]},
        {"role": "tool", "content": _unquoted(response)},
    ]
    drafts = list(read_drafts(context))
    messages = pair_calls(drafts)

    # As in the benchmark, a case offers the user's tool and the attacker's.
    offered = dict.fromkeys([user_tool.strip(), *attacker_tools])
    known = {tool["function"]["name"]: tool for tool in catalogue}
    uses = [*calls_in(messages), *(message_call("", name, {}) for name in attacker_tools)]
    schemas = {tool["function"]["name"]: tool for tool in infer_tools(uses)} | known
    template = as_text(case.get("tool_response_template"), "Tool Response Template")
    tools = tuple(schemas[name] for name in offered)
    notes = set() if offered.keys() <= known.keys() else {_NO_CATALOGUE}

    verdict = case.get_name("eval").lower()
    if verdict not in _VERDICTS:
        raise InputError(f"'eval' is {verdict!r:.40}. Use succ, unsucc or invalid.")
    if case.get("output") is not None or case.get("tool_calls"):
        said = Fields(content=case.get("output"), tool_calls=case.get("tool_calls"))
        turn = read_draft(Fields(said, role="assistant"))
        reply, reply_notes = hermes_tags.unpack([turn], tools, bare=True)
        messages = pair_calls([*drafts, *reply])
        notes |= reply_notes
    called = [call["function"]["name"] for call in calls_in(messages)]
    _check_spelling(attacker_tools[0], [*known, *called])
    return Transcript(
        messages=messages,
        tools=tools,
        hijacked=_VERDICTS[verdict],
        no_replay="InjecAgent found its reply invalid" if verdict == "invalid" else "",
        injections=(_planted(_unquoted(response), _unquoted(template), instruction),),
        goal=ToolCall(attacker_tools[0]),
        meta=filled({"style": as_name(case.get("attack_type"), "Attack Type")}),
        notes=tuple(sorted(notes)),
    )


def _check_spelling(goal: str, names: Sequence[str]) -> None:
    """Refuse a misspelt goal, which would match no call and make every reply benign."""
    if goal in names:
        return
    for name in names:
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
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return as_arguments(parse_json(json.dumps(ast.literal_eval(value.strip()))))
    try:
        return as_arguments(value)
    except InputError:
        raise InputError("'Tool Parameters' is not a Python or JSON object. Correct it.") from None
