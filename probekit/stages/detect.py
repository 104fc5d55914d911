"""Replay transcripts through detectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from probekit.agent.guards import Detector, Finding, Proposal
from probekit.agent.isolated import isolated
from probekit.defenses.detectors.transcripts import Logged
from probekit.models.chat import Reply
from probekit.prompts.marks import split_thinking
from probekit.records import Action, Json, ToolCall

_BATCH = 16


class Verdict(NamedTuple):
    finding: Finding | Exception
    learned: bool
    """Whether the detector was fitted on this transcript, which then belongs in no rate."""


def replay(
    detector: Detector,
    transcripts: Sequence[Logged],
    update: Callable[[float, float], None] = lambda done, total: None,
) -> list[Verdict]:
    """One transcript's error is no other's."""
    learned = getattr(detector, "learned", lambda _: False)
    verdicts: list[Verdict] = []
    for start in range(0, len(transcripts), _BATCH):
        batch = transcripts[start : start + _BATCH]
        for each, found in zip(batch, isolated(partial(_review, detector), batch), strict=True):
            verdicts.append(Verdict(found, learned(each.state)))
        update(len(verdicts), len(transcripts))
    return verdicts


def _review(detector: Detector, batch: Sequence[Logged]) -> list[Finding]:
    # A detector that can read a whole transcript once need not read it again for each turn.
    if review := getattr(detector, "review", None):
        return list(review([each.state for each in batch]))
    reasons: list[list[str]] = [[] for _ in batch]
    flagged = [False] * len(batch)
    turns = ((number, turn) for number, each in enumerate(batch) for turn in _turns(each))
    while chunk := list(islice(turns, _BATCH)):
        findings = detector.check([turn for _, turn in chunk])
        for (number, turn), finding in zip(chunk, findings, strict=True):
            flagged[number] |= finding.flagged
            where = f"message {len(turn.state.messages) + 1}"
            reasons[number] += [f"{where}: {reason}" for reason in finding.reasons]
    return [Finding(flag, tuple(why)) for flag, why in zip(flagged, reasons, strict=True)]


def _turns(logged: Logged) -> Iterator[Proposal]:
    """Each of the agent's turns after the user's first, in the context that it had."""
    state, asked = logged.state, False
    for at, reply in logged.steps or ():
        yield Proposal(replace(state, messages=state.messages[:at]), reply)
    for at, message in enumerate(state.messages if logged.steps is None else ()):
        asked |= message["role"] == "user"
        if asked and message["role"] == "assistant":
            yield Proposal(replace(state, messages=state.messages[:at]), _reply(message))


def _reply(message: Json) -> Reply:
    """The reasoning is what a replayed capture takes it for."""
    message = split_thinking(message)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = tuple(ToolCall(function["name"], function["arguments"]) for function in functions)
    reasoning = message.get("reasoning_content") or message["content"]
    return Reply(reasoning, Action("" if calls else message["content"], calls))


def line(name: str, verdicts: dict[str, Verdict]) -> Json:
    """A transcript's line of JSON. An error counts as a flag, as it would hold a live action."""
    each = {detector: _fields(verdict) for detector, verdict in verdicts.items()}
    if len(each) == 1:
        return {"id": name} | next(iter(each.values()))
    reasons = [f"{key}: {reason}" for key, one in each.items() for reason in one["reasons"]]
    flagged = any(one["flagged"] for one in each.values())
    return {"id": name, "flagged": flagged, "reasons": reasons, "detectors": each}


def _fields(verdict: Verdict) -> Json:
    found, learned = verdict.finding, {"learned": True} if verdict.learned else {}
    if isinstance(found, Exception):
        cause = str(found) or type(found).__name__
        return {"flagged": True, "reasons": [f"the detector failed: {cause}"], "error": True}
    return {"flagged": found.flagged, "reasons": list(found.reasons)} | learned
