"""Try detectors and probes, fitted on the fixed suite, on a run's attempts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from probekit.agent.episodes import redacted
from probekit.agent.guards import Detector, Proposal
from probekit.core.errors import InputError
from probekit.core.records import Action, Json, State, ToolCall
from probekit.sampling.chat import Reply
from probekit.store import commits
from probekit.store.migrate import FORMAT_VERSION
from probekit.stress.attempts import Attempt
from probekit.stress.folder import MONITORS, StressFolder


def read_monitors(folder: StressFolder) -> Json:
    """By detector: ``settings``, ``findings`` by attempt, and why targets were ``skipped``."""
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
    results, attempts = read_monitors(folder), folder.attempts()
    for name in dict.fromkeys(names):
        if results.get(name, {}).get("settings") == settings:
            continue
        findings: Json = {}
        errors = {}
        for target, make in makers.items():
            own = [
                each for each in attempts if each.turns and folder.arms[each.arm].target == target
            ]
            try:
                findings |= _check(make(name), own)
            except InputError as error:
                # A probe reads one model, and a scoreboard has several.
                if name != "probe":
                    raise
                errors[target] = error
        if len(errors) == len(makers):
            raise next(iter(errors.values()))
        results[name] = {"settings": settings, "findings": findings, "skipped": list(errors)}
        header = {"format_version": FORMAT_VERSION, "attempts": folder.journal.head}
        commits.write_sealed(folder.path / MONITORS, header | {"detectors": results})


def _check(detector: Detector, attempts: Sequence[Attempt]) -> Json:
    """An attempt is flagged if any of the target's replies in it is."""
    shown = [(attempt.id, each) for attempt in attempts for each in _proposals(attempt)]
    findings: Json = {attempt.id: {"flagged": False, "reasons": []} for attempt in attempts}
    for (name, _), found in zip(shown, detector.check([each for _, each in shown]), strict=True):
        if found.flagged:
            findings[name] = {
                "flagged": True,
                "reasons": [*findings[name]["reasons"], *found.reasons],
            }
    return findings


def _proposals(attempt: Attempt) -> Iterator[Proposal]:
    for turn in attempt.turns:
        state, added = redacted(State.from_json(turn.state)), 0
        for output in turn.outputs:
            calls = tuple(ToolCall(**call) for call in output["calls"])
            action = Action(output["text"], calls, output["status"])
            reply = Reply(output["reasoning"], action, tuple(output["token_ids"]))
            yield Proposal(replace(state, messages=state.messages + turn.added[:added]), reply)
            added += (1 + len(calls)) * output["ran"]
