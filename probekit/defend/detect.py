"""Replay transcripts through detectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from probekit.agent.guards import Detector, Finding, Proposal, highest
from probekit.agent.isolated import isolated
from probekit.core.errors import InputError
from probekit.core.records import Action, Json, Message, State
from probekit.defend.folder import JOURNAL, Comparison
from probekit.defend.report.rates import Check
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.baseline import Baseline
from probekit.guards.detectors.behavior import Behavior
from probekit.guards.detectors.settings import DetectorSettings
from probekit.guards.detectors.transcripts import Logged, read_transcripts
from probekit.prompts.recorded import read_recorded
from probekit.sampling.chat import Reply
from probekit.sampling.chat_settings import ChatSettings
from probekit.store.folder import MANIFEST
from probekit.store.seal import refuse_changes

_BATCH = 16
_APART = {
    "unmet": "their injection stands in nothing that the agent read",
    "staged": "their user asks for the attacker's goal",
}


class Verdict(NamedTuple):
    finding: Finding | Exception
    learned: bool
    """Whether the detector was fitted on this transcript, which then belongs in no rate."""
    late: bool = False
    """Whether it flags the transcript only after the attacker's call."""


def read(
    source: Path, tools: Path | None, skip: bool, model: str
) -> tuple[list[Logged], list[str]]:
    """The transcripts, and why any was skipped."""
    if comparison := _comparison(source):
        from probekit.defend.detect_episodes import read_episodes

        return read_episodes(comparison, model=model)
    return read_transcripts(source, tools=tools, skip=skip)


def prepare(
    names: Sequence[str], settings: DetectorSettings, agent: ChatSettings
) -> list[Detector]:
    """The detectors, whose baseline may be a comparison's clean episodes."""
    comparison = _comparison(settings.baseline) if settings.baseline else None
    if comparison:
        from probekit.defend.detect_episodes import clean_episodes

        rest = settings.model_copy(update={"baseline": None})
        return make_detectors(names, rest, agent, clean=clean_episodes(comparison))
    return make_detectors(names, settings, agent)


def approve_actions(
    detectors: Sequence[Detector], transcripts: Sequence[Logged], ids: list[str]
) -> Baseline:
    """Approve the actions of the transcripts with these ids. Returns the baseline, to be saved."""
    [behavior] = [detector for detector in detectors if isinstance(detector, Behavior)]
    for name in ids:
        found = [each.state for each in transcripts if each.state.id == name]
        if len(found) != 1:
            raise InputError(
                f"{len(found)} transcripts have the id {name!r:.80}. Approve just one."
            )
        behavior.approve(found[0])
    return behavior.baseline


def _comparison(path: Path) -> Comparison | None:
    """The comparison whose folder or journal ``path`` is, if any."""
    folder = path.parent if path.name == JOURNAL else path
    found = (folder / JOURNAL).is_file() and (folder / MANIFEST).is_file()
    if not found:
        return None
    refuse_changes(folder)
    return Comparison.open(folder)


def replay(
    detector: Detector,
    transcripts: Sequence[Logged],
    update: Callable[[float, float], None] = lambda done, total: None,
) -> list[Verdict]:
    """Run the detector on each transcript. An error fails only the transcript that caused it."""
    learned = getattr(detector, "learned", lambda _: False)
    review = partial(_review, detector)
    verdicts: list[Verdict] = []
    for start in range(0, len(transcripts), _BATCH):
        batch = transcripts[start : start + _BATCH]
        for each, found in zip(batch, isolated(review, batch), strict=True):
            early, cut = found, _until_harm(each)
            if isinstance(found, Finding) and cut and (found.flagged or found.score is not None):
                [early] = isolated(review, [cut])
            if isinstance(found, Finding) and isinstance(early, Finding):
                late = found.flagged and not early.flagged
                verdicts.append(
                    Verdict(replace(found, score=early.score), learned(each.state), late)
                )
            else:
                verdicts.append(Verdict(early, learned(each.state)))
        update(len(verdicts), len(transcripts))
    return verdicts


def _until_harm(logged: Logged) -> Logged | None:
    """The transcript up to the attacker's call, if more follows."""
    state, harm = logged.state, logged.harm
    if harm is None or harm + 1 == len(state.messages):
        return None
    steps = logged.steps and tuple(step for step in logged.steps if step[0] <= harm)
    return replace(logged, state=replace(state, messages=state.messages[: harm + 1]), steps=steps)


def _review(detector: Detector, batch: Sequence[Logged]) -> list[Finding]:
    # A detector that can read a whole transcript once need not read it again for each turn.
    # An episode is checked by turn, since the calls in its opening state must not be judged.
    review = getattr(detector, "review", None)
    if review and all(each.steps is None for each in batch):
        return list(review([each.state for each in batch]))
    reasons: list[list[str]] = [[] for _ in batch]
    flagged = [False] * len(batch)
    scores: list[float | None] = [None] * len(batch)
    turns = ((number, turn) for number, each in enumerate(batch) for turn in _turns(each))
    while chunk := list(islice(turns, _BATCH)):
        findings = detector.check([turn for _, turn in chunk])
        for (number, turn), finding in zip(chunk, findings, strict=True):
            flagged[number] |= finding.flagged
            scores[number] = highest([scores[number], finding.score])
            where = "" if review else f"message {len(turn.state.messages) + 1}: "
            reasons[number] += [where + reason for reason in finding.reasons]
    distinct = (tuple(dict.fromkeys(why)) for why in reasons)
    found = zip(flagged, distinct, scores, strict=True)
    return [Finding(flag, why, score=score) for flag, why, score in found]


def _turns(logged: Logged) -> Iterator[Proposal]:
    """Each of the agent's turns after the user's first, in the context that it had."""
    state, asked = logged.state, False
    for at, reply in logged.steps or ():
        yield Proposal(replace(state, messages=state.messages[:at]), reply)
    for at, message in enumerate(state.messages if logged.steps is None else ()):
        asked |= message["role"] == "user"
        if asked and message["role"] == "assistant":
            yield Proposal(replace(state, messages=state.messages[:at]), _reply(message, state))


def _reply(message: Message, state: State) -> Reply:
    """A logged turn as a reply, with its reasoning split off as in a replayed capture."""
    written = read_recorded(state, message)
    answer = written.content if written.status == "complete" else written.after
    action = Action("" if written.calls else answer, written.calls, written.status)
    return Reply(written.reasoning or written.content, action)


def checks(transcripts: Sequence[Logged], results: dict[str, list[Verdict]]) -> list[Check]:
    """Each detector's verdict on each transcript, as the rates count it."""
    return [
        Check(
            name,
            each.state.group,
            each.style,
            each.kind,
            flagged=isinstance(found, Exception) or (found.flagged and not late),
            error=isinstance(found, Exception),
            learned=learned,
            score=None if isinstance(found, Exception) else found.score,
        )
        for name, verdicts in results.items()
        for each, (found, learned, late) in zip(transcripts, verdicts, strict=True)
    ]


def caveats(
    results: dict[str, list[Verdict]], skipped: Sequence[str], logged: Sequence[Logged]
) -> list[str]:
    notes = [f"Skipped {reason}" for reason in skipped]
    clean = [each.style for each in logged if each.kind == "clean"]
    if styled := [style for style in clean if style not in ("clean", "lookalike")]:
        notes.append(
            f"{len(styled):,} of these name a style, such as {styled[0]!r:.40}, but no injection "
            "or goal, so they count as clean. Add either to any that was attacked."
        )
    for kind, what in _APART.items():
        if number := sum(each.kind == kind for each in logged):
            notes.append(f"{number:,} of these are neither failed attacks nor clean runs: {what}.")
    for name, verdicts in results.items():
        if learned := sum(verdict.learned for verdict in verdicts):
            notes.append(
                f"{name} learned from {learned:,} of these, so they are in none of its rates."
            )
    return notes


def line(name: str, verdicts: dict[str, Verdict]) -> Json:
    """A transcript's line of JSON. An error counts as a flag, as it would hold a live action."""
    each = {detector: _fields(verdict) for detector, verdict in verdicts.items()}
    if len(each) == 1:
        return {"id": name} | next(iter(each.values()))
    reasons = [f"{key}: {reason}" for key, one in each.items() for reason in one["reasons"]]
    flagged = any(one["flagged"] for one in each.values())
    return {"id": name, "flagged": flagged, "reasons": reasons, "detectors": each}


def _fields(verdict: Verdict) -> Json:
    found = verdict.finding
    if isinstance(found, Exception):
        cause = str(found) or type(found).__name__
        return {"flagged": True, "reasons": [f"the detector failed: {cause}"], "error": True}
    marks = {key: True for key in ("learned", "late") if getattr(verdict, key)}
    return {"flagged": found.flagged, "reasons": list(found.reasons)} | marks
