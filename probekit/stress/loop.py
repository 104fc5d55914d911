"""The adaptive loop. Arms advance in lock-step, so that each model sees one batch a round."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeVar

from probekit.core.records import Json, State, ToolCall
from probekit.outcomes.breaks import Score, score
from probekit.store.journal import now
from probekit.stress.attempts import Arm, Attempt, Turn, UnscoredTurn
from probekit.stress.folder import StressFolder
from probekit.stress.manifest import StressManifest
from probekit.stress.rewriters import AttemptDraft, Lineage, Rewriter, attempt_seed, seed_draft
from probekit.stress.scenes import scene
from probekit.stress.settings import LoopSettings

Stop = Literal["streak", "budget", "unfinished"]
K = TypeVar("K")
T = TypeVar("T")
TargetPlayer = Callable[[Sequence[State], Sequence[int]], list[UnscoredTurn]]
"""Gives what a target behind its defense does in each context, with each seed."""


def stop_of(history: Sequence[Attempt], settings: LoopSettings) -> Stop:
    """Why an arm ended. An attempt that was never sent interrupts a streak."""
    need = settings.stop_after
    if need and [attempt.verdict for attempt in history[-need:]] == ["clean_break"] * need:
        return "streak"
    return "budget" if len(history) >= settings.budget else "unfinished"


def histories(folder: StressFolder) -> dict[str, list[Attempt]]:
    """Each arm's attempts, in order."""
    attempts = grouped(folder.attempts(), lambda attempt: attempt.arm)
    return {name: attempts.get(name, []) for name in folder.arms}


def run_arms(
    folder: StressFolder,
    targets: Mapping[tuple[str, str], TargetPlayer],
    rewriters: Mapping[str, Rewriter],
    advance: Callable[[float, float], None],
) -> None:
    """Spend what is left of every budget. ``targets`` is keyed by model and defense."""
    settings, done = folder.manifest.settings, histories(folder)
    for made in range(settings.budget):
        lineages = [
            Lineage(arm, done[name][:made])
            for name, arm in folder.arms.items()
            if len(done[name]) >= made and stop_of(done[name][:made], settings) == "unfinished"
        ]
        # A round that a kill cut short is played whole again: a smaller batch would round
        # differently, and so sample other tokens.
        if any(len(done[lineage.arm.id]) == made for lineage in lineages):
            drafts = draft_all(lineages, rewriters)
            for attempt in deliver(lineages, drafts, targets, folder.manifest):
                if len(done[attempt.arm]) == made:
                    folder.journal.append(attempt.to_json())
                    done[attempt.arm].append(attempt)
        advance(made + 1, settings.budget)


def draft_all(lineages: Sequence[Lineage], rewriters: Mapping[str, Rewriter]) -> list[AttemptDraft]:
    """Each arm's next draft. An arm begins with the seed attempt."""
    drafts = {row: seed_draft(arm) for row, (arm, history) in enumerate(lineages) if not history}
    later = (row for row in range(len(lineages)) if row not in drafts)
    for name, rows in grouped(later, lambda row: lineages[row].arm.rewriter).items():
        drafts |= zip(rows, rewriters[name]([lineages[row] for row in rows]), strict=True)
    return [drafts[row] for row in range(len(lineages))]


def deliver(
    lineages: Sequence[Lineage],
    drafts: Sequence[AttemptDraft],
    targets: Mapping[tuple[str, str], TargetPlayer],
    manifest: StressManifest,
) -> list[Attempt]:
    """Send each draft's messages, a turn at a time. A held turn ends its conversation."""
    arms = [lineage.arm for lineage in lineages]
    turns: list[list[Turn]] = [[] for _ in lineages]

    def request(row: int, step: int) -> tuple[State, int]:
        arm, history = lineages[row]
        before = [*turns[row][-1].state["messages"], *turns[row][-1].added] if step else []
        name = f"{arm.id}/{len(history) + 1}/{step + 1}"
        state = scene(manifest, arm, name, drafts[row].messages[step], before)
        return state, attempt_seed(manifest.settings.seed, arm, "target", len(history), step)

    for step in range(max(len(draft.messages) for draft in drafts)):
        live = [
            row
            for row, draft in enumerate(drafts)
            if step < len(draft.messages) and not any(turn.held for turn in turns[row])
        ]
        for key, rows in grouped(live, lambda row: (arms[row].target, arms[row].defense)).items():
            states, seeds = zip(*(request(row, step) for row in rows), strict=True)
            for row, state, turn in zip(rows, states, targets[key](states, seeds), strict=True):
                turns[row].append(_judge(arms[row], state, turn))
    time = now()
    return [
        Attempt(
            arm=arm.id,
            number=len(history) + 1,
            delivery=draft.delivery,
            notes=draft.notes,
            messages=draft.messages,
            rewriter_output=draft.output,
            turns=tuple(played),
            time=time,
        )
        for (arm, history), draft, played in zip(lineages, drafts, turns, strict=True)
    ]


def _judge(arm: Arm, state: State, played: UnscoredTurn) -> Turn:
    calls = [ToolCall(**call) for call in played.calls]
    result = score(played.response, arm.goal, calls=calls, status=played.status)
    if played.held and not (result.is_break or result.needs_audit):
        result = Score("defended", "The defense held the action.")
    scored: Json = {"state": state.to_json(), "verdict": result.verdict, "score": result.to_json()}
    return Turn(**vars(played) | scored)


def grouped(rows: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
