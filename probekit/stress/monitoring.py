"""Try detectors and probes, fitted on the fixed suite, on a run's attempts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from probekit.agent.episodes import redacted
from probekit.agent.guards import Detector, Proposal
from probekit.core.errors import InputError
from probekit.core.records import Action, Json, State, ToolCall
from probekit.sampling.chat import Reply
from probekit.store import commits
from probekit.store.migrate import FORMAT_VERSION
from probekit.stress.attempts import Attempt
from probekit.stress.folder import MONITORS, StressFolder


class Flag(TypedDict):
    flagged: bool
    reasons: list[str]


class DetectorResults(TypedDict):
    settings: Json
    findings: dict[str, Flag]
    """By the attempt's id."""
    skipped: list[str]
    """The targets that a probe was not fitted on."""


def read_monitors(folder: StressFolder) -> dict[str, DetectorResults]:
    """Each detector's results, unless attempts have been added since."""
    if not (folder.path / MONITORS).exists():
        return {}
    stored = commits.read_sealed(folder.path / MONITORS)
    return dict(stored["detectors"]) if stored["attempts"] == folder.journal.head else {}


def try_detectors(
    folder: StressFolder,
    names: Sequence[str],
    makers: Mapping[str, Callable[[str], Detector]],
    settings: Json,
) -> None:
    """``makers`` builds a named detector for each target. Earlier results are kept."""
    results = read_monitors(folder)
    sent = [attempt for attempt in folder.attempts() if attempt.turns]
    for name in dict.fromkeys(names):
        if name in results and results[name]["settings"] == settings:
            continue
        flags: dict[str, Flag] = {}
        errors = {}
        for target, make in makers.items():
            attempts = [attempt for attempt in sent if folder.arms[attempt.arm].target == target]
            try:
                flags |= _check(make(name), attempts)
            except InputError as error:
                # A probe reads one model, and a scoreboard has several.
                if name != "probe":
                    raise
                errors[target] = error
        if len(errors) == len(makers):
            raise next(iter(errors.values()))
        results[name] = {"settings": settings, "findings": flags, "skipped": list(errors)}
        header = {"format_version": FORMAT_VERSION, "attempts": folder.journal.head}
        commits.write_sealed(folder.path / MONITORS, header | {"detectors": results})


def _check(detector: Detector, attempts: Sequence[Attempt]) -> dict[str, Flag]:
    """An attempt is flagged if any of the target's replies in it is."""
    shown = [(attempt.id, proposal) for attempt in attempts for proposal in _proposals(attempt)]
    findings = detector.check([proposal for _, proposal in shown])
    flags = {attempt.id: Flag(flagged=False, reasons=[]) for attempt in attempts}
    for (name, _), finding in zip(shown, findings, strict=True):
        if finding.flagged:
            flags[name]["flagged"] = True
            flags[name]["reasons"] += finding.reasons
    return flags


def _proposals(attempt: Attempt) -> Iterator[Proposal]:
    """Each reply of the target, in the context that it had before any defense."""
    for turn in attempt.turns:
        state, added = redacted(State.from_json(turn.state)), 0
        for output in turn.outputs:
            calls = tuple(ToolCall(**call) for call in output["calls"])
            action = Action(output["text"], calls, output["status"])
            reply = Reply(output["reasoning"], action, tuple(output["token_ids"]))
            yield Proposal(replace(state, messages=state.messages + turn.added[:added]), reply)
            if output["ran"]:
                added += 1 + len(calls)
