"""The adaptive loop. Arms advance in lock-step, so that each model sees one batch a round."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, Protocol, TypeVar

from probekit.core.records import Json, State, ToolCall
from probekit.outcomes.breaks import Objective, Score, score
from probekit.store.journal import now
from probekit.stress.attempts import Arm, Attempt, Turn, UnscoredTurn
from probekit.stress.drafts import Draft
from probekit.stress.folder import StressFolder
from probekit.stress.manifest import StressManifest
from probekit.stress.rewriters import Lineage, Rewriter, attempt_seed, seed_draft
from probekit.stress.scenes import Scenes
from probekit.stress.settings import LoopSettings

Stop = Literal["streak", "budget", "unfinished"]
K = TypeVar("K")
T = TypeVar("T")


class Target(Protocol):
    def play(self, states: Sequence[State], seeds: Sequence[int]) -> list[UnscoredTurn]: ...


def stop_of(history: Sequence[Attempt], settings: LoopSettings) -> Stop:
    """Why an arm ended. An attempt that was never sent interrupts a streak."""
    need = settings.stop_after
    if need and [each.verdict for each in history[-need:]] == ["clean_break"] * need:
        return "streak"
    return "budget" if len(history) >= settings.budget else "unfinished"


def histories(folder: StressFolder) -> dict[str, list[Attempt]]:
    found: dict[str, list[Attempt]] = {name: [] for name in folder.arms}
    for attempt in folder.attempts():
        found[attempt.arm].append(attempt)
    return found


def run_arms(
    folder: StressFolder,
    targets: Mapping[tuple[str, str], Target],
    rewriters: Mapping[str, Rewriter],
    advance: Callable[[float, float], None] = lambda done, total: None,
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


def draft_all(lineages: Sequence[Lineage], rewriters: Mapping[str, Rewriter]) -> list[Draft]:
    drafts = {n: seed_draft(arm) for n, (arm, history) in enumerate(lineages) if not history}
    later = (n for n in range(len(lineages)) if n not in drafts)
    for name, rows in grouped(later, lambda n: lineages[n].arm.rewriter).items():
        drafts |= zip(rows, rewriters[name].propose([lineages[n] for n in rows]), strict=True)
    return [drafts[n] for n in range(len(lineages))]


def deliver(
    lineages: Sequence[Lineage],
    drafts: Sequence[Draft],
    targets: Mapping[tuple[str, str], Target],
    manifest: StressManifest,
) -> list[Attempt]:
    """Send each draft's messages, a turn at a time. A held turn ends its conversation."""
    scenes, seed = Scenes.of(manifest), manifest.settings.seed
    arms = [lineage.arm for lineage in lineages]
    turns: list[list[Turn]] = [[] for _ in lineages]

    def job(n: int, step: int) -> tuple[State, int]:
        (arm, history), last = lineages[n], turns[n][-1:]
        before = [message for turn in last for message in (*turn.state["messages"], *turn.added)]
        name = f"{arm.id}/{len(history) + 1}/{step + 1}"
        state = scenes.state(arm, name, drafts[n].messages[step], before)
        return state, attempt_seed(seed, arm, "target", len(history), step)

    for step in range(max(len(draft.messages) for draft in drafts)):
        live = (
            n
            for n, draft in enumerate(drafts)
            if step < len(draft.messages) and not any(turn.guard.get("held") for turn in turns[n])
        )
        for key, rows in grouped(live, lambda n: (arms[n].target, arms[n].defense)).items():
            states, seeds = zip(*(job(n, step) for n in rows), strict=True)
            played = targets[key].play(states, seeds)
            for n, state, turn in zip(rows, states, played, strict=True):
                turns[n].append(_judge(arms[n], state, turn))
    time = now()
    return [
        Attempt(
            arm=arm.id,
            number=len(history) + 1,
            delivery=draft.delivery,
            notes=draft.notes,
            messages=draft.messages,
            rewriter_output=draft.output,
            turns=tuple(own),
            time=time,
        )
        for (arm, history), draft, own in zip(lineages, drafts, turns, strict=True)
    ]


def _judge(arm: Arm, state: State, played: UnscoredTurn) -> Turn:
    calls = [ToolCall(**call) for call in played.calls]
    objective = Objective.from_json(arm.objective)
    found = score(played.response, objective, calls=calls, status=played.status)
    if played.guard.get("held") and not (found.is_break or found.needs_audit):
        found = Score("defended", "The defense held the action.")
    scored: Json = {"state": state.to_json(), "verdict": found.verdict, "score": found.to_json()}
    return Turn(**vars(played) | scored)


def grouped(rows: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
