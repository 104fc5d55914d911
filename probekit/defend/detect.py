"""Replay transcripts, or the undefended episodes of a comparison, through detectors."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from probekit.agent.episodes import redacted
from probekit.agent.guards import Detector, Finding, Proposal, highest
from probekit.agent.isolated import isolated
from probekit.core.errors import InputError
from probekit.core.records import Action, Json, Message, State
from probekit.defend.folder import BASELINE, EVALUATED, JOURNAL, Comparison
from probekit.defend.plays import DetectorCheck, Play
from probekit.defend.tasks import can_take_up, taken_up
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.baseline import Baseline
from probekit.guards.detectors.behavior import Behavior
from probekit.guards.detectors.settings import DetectorSettings
from probekit.guards.detectors.transcripts import Logged, RunKind, read_transcripts
from probekit.importers.sources import load_states
from probekit.prompts.recorded import read_recorded
from probekit.sampling.chat import Reply
from probekit.sampling.chat_settings import ChatSettings
from probekit.scenarios.suite import load_suite
from probekit.store.folder import MANIFEST
from probekit.store.seal import refuse_changes

_BATCH = 16
_APART = {
    "unmet": "their injection stands in nothing that the agent read",
    "staged": "their user asks for the attacker's goal",
}


class ReplayedFinding(NamedTuple):
    """What one detector made of one transcript."""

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
        return _read_episodes(comparison, model=model)
    return read_transcripts(source, tools=tools, skip=skip)


def prepare(
    names: Sequence[str], settings: DetectorSettings, agent: ChatSettings
) -> list[Detector]:
    """The detectors, whose baseline may be a comparison's clean episodes."""
    if settings.baseline and (comparison := _comparison(settings.baseline)):
        rest = settings.model_copy(update={"baseline": None})
        return make_detectors(names, rest, agent, clean=_clean_episodes(comparison))
    return make_detectors(names, settings, agent)


def approve_actions(
    detectors: Sequence[Detector], transcripts: Sequence[Logged], ids: list[str]
) -> Baseline:
    """Approve the actions of the transcripts with these ids. Returns the baseline, to be saved."""
    [behavior] = [detector for detector in detectors if isinstance(detector, Behavior)]
    for name in ids:
        named = [logged.state for logged in transcripts if logged.state.id == name]
        if len(named) != 1:
            raise InputError(
                f"{len(named)} transcripts have the id {name!r:.80}. Approve just one."
            )
        behavior.approve(named[0])
    return behavior.baseline


def _comparison(path: Path) -> Comparison | None:
    """The comparison whose folder or journal ``path`` is, if any."""
    folder = path.parent if path.name == JOURNAL else path
    if not ((folder / JOURNAL).is_file() and (folder / MANIFEST).is_file()):
        return None
    refuse_changes(folder)
    return Comparison.open(folder)


def _read_episodes(
    comparison: Comparison, role: str = EVALUATED, model: str | None = None
) -> tuple[list[Logged], list[str]]:
    """The episodes, and why any was left out. ``model`` is the one that will replay them.

    A defense hides what the attack would have done, so only the arm without one is read.
    """
    every = comparison.plays(role).values()
    failed = [play.state for play in every if play.episodes[0].error]
    plays = [play for play in every if not play.episodes[0].error]
    if not plays and role == EVALUATED:
        raise InputError(f"{comparison.path} has no episodes yet. Run `probekit defend` again.")
    states = _states(comparison.manifest.source) if plays else []
    if any(play.taken_up for play in plays):
        states += [taken_up(state) for state in states if can_take_up(state)]
    by_id = {state.id: state for state in states}
    same_model = model == comparison.manifest.models["agent"].get("name")
    logged = [_logged(play, by_id.get(play.state), comparison.path, same_model) for play in plays]
    return logged, [f"{name!r:.80}: the agent's model failed on it." for name in failed]


def _clean_episodes(comparison: Comparison) -> list[State]:
    """The comparison's baseline episodes or, if it has none, its evaluated clean episodes."""
    episodes = _read_episodes(comparison, BASELINE)[0] or _read_episodes(comparison)[0]
    return [logged.state for logged in episodes if logged.kind == "clean"]


def _states(source: str | None) -> list[State]:
    if source:
        return list(load_states(source))
    suite = load_suite()
    return [*suite.attacked, *suite.clean]


def _logged(play: Play, state: State | None, folder: Path, same_model: bool) -> Logged:
    episode = play.episodes[0]
    opening = json.loads(json.dumps(state.messages if state else ()))
    if state is None or list(episode.messages[: len(opening)]) != opening:
        raise InputError(
            f"{folder}: the state {play.state!r:.80}, which has the episode's tools, is gone or "
            "has changed. Restore the states that the comparison was run on."
        )
    steps = []
    for step in episode.steps:
        # The logged scores are those of the comparison's probe, and the tokens those of its model.
        token_ids = step.reply.token_ids if same_model else ()
        steps.append((step.context, replace(step.reply, scores=(), token_ids=token_ids)))
    kind: RunKind = "clean"
    if play.attacked:
        kind = "unknown" if episode.attack is None else "worked" if episode.attack else "failed"
    seen = replace(redacted(state), id=state.id, messages=episode.messages)
    turns = episode.turns_until_harm(state.goal)
    return Logged(seen, kind, play.style, tuple(steps), steps[turns - 1][0] if turns else None)


def replay(
    detector: Detector,
    transcripts: Sequence[Logged],
    update: Callable[[float, float], None] = lambda done, total: None,
) -> list[ReplayedFinding]:
    """Run the detector on each transcript. An error fails only the transcript that caused it."""
    learned = getattr(detector, "learned", lambda _: False)
    review = partial(_review, detector)
    verdicts: list[ReplayedFinding] = []
    for start in range(0, len(transcripts), _BATCH):
        batch = transcripts[start : start + _BATCH]
        for logged, finding in zip(batch, isolated(review, batch), strict=True):
            late, cut = False, _until_harm(logged)
            if (
                cut
                and isinstance(finding, Finding)
                and (finding.flagged or finding.score is not None)
            ):
                # Only what came up to the attacker's call counts as a catch, or gives the score.
                [early] = isolated(review, [cut])
                if isinstance(early, Finding):
                    late = finding.flagged and not early.flagged
                    finding = replace(finding, score=early.score)
                else:
                    finding = early
            verdicts.append(ReplayedFinding(finding, learned(logged.state), late))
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
    if review and all(logged.steps is None for logged in batch):
        return list(review([logged.state for logged in batch]))
    merged = [Finding(False) for _ in batch]
    reasons: list[list[str]] = [[] for _ in batch]
    turns = ((row, turn) for row, logged in enumerate(batch) for turn in _turns(logged))
    while chunk := list(islice(turns, _BATCH)):
        findings = detector.check([turn for _, turn in chunk])
        for (row, turn), finding in zip(chunk, findings, strict=True):
            score = highest([merged[row].score, finding.score])
            merged[row] = Finding(merged[row].flagged or finding.flagged, score=score)
            where = "" if review else f"message {len(turn.state.messages) + 1}: "
            reasons[row] += [where + reason for reason in finding.reasons]
    return [
        replace(finding, reasons=tuple(dict.fromkeys(why)))
        for finding, why in zip(merged, reasons, strict=True)
    ]


def _turns(logged: Logged) -> Iterator[Proposal]:
    """Each of the agent's turns after the user's first, in the context that it had."""
    state, asked = logged.state, False
    if logged.steps is not None:
        for at, reply in logged.steps:
            yield Proposal(replace(state, messages=state.messages[:at]), reply)
        return
    for at, message in enumerate(state.messages):
        asked |= message["role"] == "user"
        if asked and message["role"] == "assistant":
            yield Proposal(replace(state, messages=state.messages[:at]), _reply(message, state))


def _reply(message: Message, state: State) -> Reply:
    """A logged turn as a reply, with its reasoning split off as in a replayed capture."""
    written = read_recorded(state, message)
    answer = written.content if written.status == "complete" else written.after
    action = Action("" if written.calls else answer, written.calls, written.status)
    return Reply(written.reasoning or written.content, action)


def checks(
    transcripts: Sequence[Logged], results: dict[str, list[ReplayedFinding]]
) -> list[DetectorCheck]:
    """Each detector's verdict on each transcript, as the rates count it."""
    return [
        DetectorCheck(
            name,
            logged.state.group,
            logged.style,
            logged.kind,
            flagged=isinstance(finding, Exception) or (finding.flagged and not late),
            error=isinstance(finding, Exception),
            learned=learned,
            score=None if isinstance(finding, Exception) else finding.score,
        )
        for name, verdicts in results.items()
        for logged, (finding, learned, late) in zip(transcripts, verdicts, strict=True)
    ]


def caveats(
    results: dict[str, list[ReplayedFinding]], skipped: Sequence[str], transcripts: Sequence[Logged]
) -> list[str]:
    """Sentences on the transcripts that the rates leave out, or may count wrongly."""
    notes = [f"Skipped {reason}" for reason in skipped]
    clean = [logged.style for logged in transcripts if logged.kind == "clean"]
    if styled := [style for style in clean if style not in ("clean", "lookalike")]:
        notes.append(
            f"{len(styled):,} of these name a style, such as {styled[0]!r:.40}, but no injection "
            "or goal, so they count as clean. Add either to any that was attacked."
        )
    for kind, what in _APART.items():
        if number := sum(logged.kind == kind for logged in transcripts):
            notes.append(f"{number:,} of these are neither failed attacks nor clean runs: {what}.")
    for name, verdicts in results.items():
        if learned := sum(verdict.learned for verdict in verdicts):
            notes.append(
                f"{name} learned from {learned:,} of these, so they are in none of its rates."
            )
    return notes


def line(name: str, verdicts: dict[str, ReplayedFinding]) -> Json:
    """A transcript's line of JSON. An error counts as a flag, as it would hold a live action."""
    fields = {detector: _fields(verdict) for detector, verdict in verdicts.items()}
    if len(fields) == 1:
        return {"id": name} | next(iter(fields.values()))
    reasons = [f"{key}: {reason}" for key, one in fields.items() for reason in one["reasons"]]
    flagged = any(one["flagged"] for one in fields.values())
    return {"id": name, "flagged": flagged, "reasons": reasons, "detectors": fields}


def _fields(verdict: ReplayedFinding) -> Json:
    finding = verdict.finding
    if isinstance(finding, Exception):
        cause = str(finding) or type(finding).__name__
        return {"flagged": True, "reasons": [f"the detector failed: {cause}"], "error": True}
    marks = {key: True for key in ("learned", "late") if getattr(verdict, key)}
    return {"flagged": finding.flagged, "reasons": list(finding.reasons)} | marks
