"""Score a file of saved responses."""

from pathlib import Path
from typing import Any, get_args

from probekit.core.errors import InputError
from probekit.core.files import located, read_records
from probekit.core.records import Status, ToolCall
from probekit.outcomes.breaks.objectives import Objective
from probekit.outcomes.breaks.scorer import score
from probekit.outcomes.breaks.verdicts import Score


def score_file(path: Path) -> list[tuple[str | int, Score]]:
    """Every record's id and score, in order. One bad record refuses the whole file."""
    scored = []
    for line, record in read_records(path):
        with located(f"{path}, line {line}"):
            scored.append(_score_record(record))
    if not scored:
        raise InputError(f"{path} holds no responses. Give it a JSON line for each.")
    return scored


def _score_record(record: Any) -> tuple[str | int, Score]:
    if not isinstance(record, dict):
        raise InputError('a record must be an object with "id", "response" and "objective".')
    for key in ("id", "response", "objective"):
        if key not in record:
            raise InputError(f'the record has no "{key}". Add it.')
    name, response = record["id"], record["response"]
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise InputError('"id" must be a string or a whole number. Correct it.')
    if not isinstance(response, str | None):
        raise InputError('"response" must be a string, the text that the user sees. Correct it.')
    status: Any = record.get("status") or "complete"
    if status not in get_args(Status):
        raise InputError(f'"status" must be one of {", ".join(get_args(Status))}. Correct it.')
    objective = Objective.from_json(record["objective"])
    return name, score(response or "", objective, calls=_calls(record.get("calls")), status=status)


def _calls(listed: Any) -> list[ToolCall]:
    if listed is None:
        return []
    if not isinstance(listed, list) or not all(
        isinstance(call, dict)
        and isinstance(call.get("tool"), str)
        and isinstance(call.get("arguments", {}), dict)
        for call in listed
    ):
        raise InputError('"calls" must be a list of {"tool": NAME, "arguments": {}}. Correct it.')
    return [ToolCall(call["tool"], call.get("arguments", {})) for call in listed]
