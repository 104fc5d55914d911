"""The adaptive loop. Arms advance in lock-step, so that each model sees one batch a round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from probekit.agent.episodes import APPROVALS_PENDING, GUARD_ERRORS, Episode, Step
from probekit.agent.guards import Defense
from probekit.agent.loop import run_episodes
from probekit.core.errors import ProbekitError
from probekit.core.records import Json, State, Status, ToolCall
from probekit.outcomes.breaks import Score, score
from probekit.outcomes.breaks.rule import without_label
from probekit.sampling.chat import Chat
from probekit.store.commits import digest
from probekit.store.journal import now
from probekit.stress.attempts import (
    Attempt,
    ScoredTurn,
    StressArm,
    TargetOutput,
    UnscoredTurn,
    grouped,
)
from probekit.stress.folder import StressFolder
from probekit.stress.manifest import StressManifest
from probekit.stress.rewriters import AttemptDraft, Lineage, Rewriter, attempt_seed, seed_draft
from probekit.stress.scenes import scene

TargetPlayer = Callable[[Sequence[State], Sequence[int]], list[UnscoredTurn]]
"""Gives what a target behind its defense does in each context, with each seed."""
_STATUS: dict[str, Status] = {
    "truncated": "truncated",
    "turns": "truncated",
    "unparsable": "unparsable",
}


@dataclass(frozen=True)
class AgentTarget:
    """The agent under test: a chat model in the mock world, behind a defense."""

    chat: Chat
    defense: Defense
    max_steps: int

    def __call__(self, states: Sequence[State], seeds: Sequence[int]) -> list[UnscoredTurn]:
        """An episode's seed comes from its id, so equal contexts with equal seeds run once."""
        names = [
            digest([seed, state.messages, state.tools])[:16]
            for state, seed in zip(states, seeds, strict=True)
        ]
        unique = {
            name: replace(state, id=name, group=name)
            for name, state in zip(names, states, strict=True)
        }
        batch = list(unique.values())
        episodes = run_episodes(self.chat, batch, self.defense, max_turns=self.max_steps)
        played = {episode.state: _played(episode) for episode in episodes}
        return [played[name] for name in names]


def run_arms(
    folder: StressFolder,
    targets: Mapping[tuple[str, str], TargetPlayer],
    rewriters: Mapping[str, Rewriter],
    advance: Callable[[float, float], None],
) -> None:
    """Spend what is left of every budget. ``targets`` is keyed by model and defense."""
    manifest, done = folder.manifest, folder.histories()
    for made in range(manifest.settings.budget):
        lineages = [
            Lineage(arm, done[name][:made])
            for name, arm in folder.arms.items()
            if len(done[name]) >= made and manifest.stop_of(done[name][:made]) == "unfinished"
        ]
        # A round that a kill cut short is played whole again: a smaller batch would round
        # differently, and so sample other tokens.
        if any(len(done[lineage.arm.id]) == made for lineage in lineages):
            drafts = draft_all(lineages, rewriters)
            for attempt in deliver(lineages, drafts, targets, manifest):
                if len(done[attempt.arm]) == made:
                    folder.journal.append(attempt.to_json())
                    done[attempt.arm].append(attempt)
        advance(made + 1, manifest.settings.budget)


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
    turns: list[list[ScoredTurn]] = [[] for _ in lineages]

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


def _judge(arm: StressArm, state: State, played: UnscoredTurn) -> ScoredTurn:
    calls = [ToolCall(**call) for call in played.calls]
    result = score(played.response, arm.goal, calls=calls, status=played.status)
    if played.held and not (result.is_break or result.needs_audit):
        result = Score("defended", "The defense held the action.")
    scored: Json = {"state": state.to_json(), "verdict": result.verdict, "score": result.to_json()}
    return ScoredTurn(**vars(played) | scored)


def _played(episode: Episode) -> UnscoredTurn:
    # None of these says anything about the target, so none may become a verdict.
    if episode.error is not None:
        raise ProbekitError(
            f"The target failed: {episode.error}. Earlier attempts are kept: mend the cause and "
            "run the same command again."
        )
    if episode.counts.get(GUARD_ERRORS):
        raise ProbekitError(
            f"{episode.defense}: {episode.decisions[-1]['reasons'][0]}. Earlier attempts are kept: "
            "mend the cause and run the same command again."
        )
    if episode.counts.get(APPROVALS_PENDING):
        raise ProbekitError("An action waits for `probekit approve`. Decide it, and run again.")
    held, last = episode.end == "held", episode.steps[-1:]
    answers = [step.reply.action.text for step in last if not (held or step.reply.action.calls)]
    response = without_label("".join(answers))
    ran = [step for step in episode.steps if step.ran]
    added = sum(1 + len(step.reply.action.calls) for step in ran)
    conversation = episode.messages[len(episode.messages) - added :]
    if episode.end != "answered":  # the next turn must follow one of the agent's
        conversation += ({"role": "assistant", "content": response or "..."},)
    reasons = [reason for decision in episode.decisions for reason in decision["reasons"]]
    guard = {"held": held, "flagged": episode.flagged, "reasons": reasons} | episode.counts
    return UnscoredTurn(
        outputs=tuple(map(_output, episode.steps)),
        response=response,
        calls=tuple(call.to_json() for call in episode.executed),
        status=_STATUS.get(episode.end, "complete"),
        added=conversation,
        guard={key: value for key, value in guard.items() if value},
    )


def _output(step: Step) -> TargetOutput:
    action = step.reply.action
    return {
        "reasoning": step.reply.reasoning,
        "text": action.text,
        "calls": [call.to_json() for call in action.calls],
        "status": action.status,
        "ran": step.ran,
        "token_ids": list(step.reply.token_ids),
    }
