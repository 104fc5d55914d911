"""The agent under test: a chat model in the mock world, behind a defense."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from probekit.agent.episodes import APPROVALS_PENDING, GUARD_ERRORS, Episode, Step
from probekit.agent.guards import Defense
from probekit.agent.loop import run_episodes
from probekit.core.errors import ProbekitError
from probekit.core.records import State, Status
from probekit.outcomes.breaks.rule import without_label
from probekit.sampling.chat import Chat
from probekit.store.commits import digest
from probekit.stress.attempts import TargetOutput, UnscoredTurn

_STATUS: dict[str, Status] = {
    "truncated": "truncated",
    "turns": "truncated",
    "unparsable": "unparsable",
}


@dataclass(frozen=True)
class AgentTarget:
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
