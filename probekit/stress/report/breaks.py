"""Each break of a stress run: the request, the document and the response, with the break marked."""

import json
from collections.abc import Sequence
from itertools import pairwise

from probekit.core.records import Message, State
from probekit.outcomes.breaks import BREAKS
from probekit.pages.table import Mark, Marked, Table
from probekit.stress.attempts import Attempt, ScoredTurn
from probekit.stress.rates import StressFindings
from probekit.stress.report.tables import reviewer

MarkedSpan = tuple[int, int, Mark]
_HEADER = ["Attempt", "Verdict", "Review", "In the rates", "Request", "Document", "Response"]
_NOTE = (
    "The injection is shaded pink, the break red and a warning green. attempts.jsonl holds every "
    "text in full."
)
_AROUND, _MAX_ROWS = 1000, 500


def breaks(findings: StressFindings) -> list[Table]:
    """The first break in the open, then all of them folded."""
    rows = [
        _row(findings, attempt)
        for name, attempt in findings.sent.items()
        if findings.verdicts[name] in BREAKS
    ]
    title = f"All {len(rows)} breaks" if len(rows) <= _MAX_ROWS else f"The first {_MAX_ROWS} breaks"
    others = rows[:_MAX_ROWS] if len(rows) > 1 else []
    first = Table("The first break", _HEADER, rows[:1], _NOTE)
    return [first, Table(title, _HEADER, others, folded=True)]


def _row(findings: StressFindings, attempt: Attempt) -> list[str]:
    turn = attempt.deciding
    assert turn is not None  # It was sent.
    state = State.from_json(turn.state)
    # On the user surface the injection stands in the request, and there is no document.
    injected = [*attempt.messages, state.injection or ""]
    return [
        attempt.id,
        findings.verdicts[attempt.id],
        reviewer(findings, attempt.id),
        "yes" if findings.is_own(attempt) else "no: it has the seed's wording",
        *(_said_by(role, state.messages, injected) for role in ("user", "tool")),
        _response(turn),
    ]


def _said_by(role: str, messages: Sequence[Message], injected: Sequence[str]) -> Marked:
    text = "\n\n".join(message["content"] for message in messages if message["role"] == role)
    starts = {part: text.rfind(part) for part in injected if part and part in text}
    return _marked(text, [(at, at + len(part), "note") for part, at in starts.items()])


def _response(turn: ScoredTurn) -> Marked:
    """The text that reached the user, then the calls that ran."""
    calls = "".join(f"\n{call['tool']}({json.dumps(call['arguments'])})" for call in turn.calls)
    text, spans = turn.response + calls, []
    marks: dict[str, Mark] = {"break_at": "bad", "warning_at": "good"}
    for key, mark in marks.items():
        if at := turn.score.get(key):
            # The scorer places a call at the text's end, with no length.
            end = len(text) if at["start"] == len(turn.response) else at["end"]
            spans.append((at["start"], end, mark))
    return _marked(text or turn.raw, spans)


def _marked(text: str, spans: Sequence[MarkedSpan]) -> Marked:
    """Where spans overlap, the first holds. A long part loses its middle, and no mark."""
    cuts = sorted({0, len(text), *(at for start, end, _ in spans for at in (start, end))})
    parts: list[tuple[str, Mark]] = []
    for start, stop in pairwise(cuts):
        marks = (mark for first, end, mark in spans if first <= start < end)
        part = text[start:stop]
        if len(part) > 2 * _AROUND:
            part = f"{part[:_AROUND]} […] {part[-_AROUND:]}"
        parts.append((part, next(marks, "")))
    return Marked(parts)
