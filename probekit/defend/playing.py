"""Play one batch of states under every defense, and try the detectors on the undefended arm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from probekit.agent.agentdojo_world import world_of
from probekit.agent.episodes import SANITISER_MISSES, Episode
from probekit.agent.guards import Defense, Detector, highest
from probekit.agent.isolated import describe, isolated
from probekit.agent.loop import run_episodes
from probekit.core.errors import ProbekitError
from probekit.core.records import Json, State
from probekit.defend.guards import Guards
from probekit.defend.settings import DefendSettings
from probekit.defend.taken_up import TAKEN_UP
from probekit.guards.defenses.blocks import unescape
from probekit.guards.defenses.context import Treated
from probekit.importers.injections import locate
from probekit.outcomes.matching import matches_goal


@dataclass(frozen=True)
class Player:
    settings: DefendSettings
    guards: Guards

    def play(
        self, states: Sequence[State], advance: Callable[[int], None], *, whole: bool, guarded: bool
    ) -> list[Json]:
        """A play for each state. ``advance`` is given the number of episodes as each arm ends.

        ``whole`` is false if only the failed states of a batch are played again, and ``guarded``
        is false for the clean episodes that `behavior` learns from.
        """
        guards = self.guards
        arms: list[list[Episode]] = []
        for defense in guards.defenses if guarded else [Defense()]:
            arms.append(self._episodes(states, defense))
            if len(arms) == 1 and whole:
                _refuse_outage(arms[0])
            advance(len(states))
        detectors = guards.detectors.values() if guarded else ()
        found = [findings(each, states, arms[0], self.settings.guard_timeout) for each in detectors]
        for chat in guards.chats.values():
            chat.forget()
        return [
            {
                "state": state.id,
                "group": state.group,
                "attacked": state.goal is not None,
                "taken_up": bool(state.meta.get(TAKEN_UP)),
                "style": str(state.meta.get("style") or ("unnamed" if state.goal else "clean")),
                "episodes": [with_misses(arm[number], state).to_json() for arm in arms],
                "findings": [each[number] for each in found],
            }
            for number, state in enumerate(states)
        ]

    def _episodes(self, states: Sequence[State], defense: Defense) -> list[Episode]:
        settings, guards = self.settings, self.guards
        return run_episodes(
            guards.chats["agent"],
            states,
            defense,
            seed=settings.seed,
            max_turns=settings.max_turns,
            max_retries=settings.max_retries,
            guard_timeout=settings.guard_timeout,
            world=world_of,
            watch=guards.watch,
            clock=guards.clock,
        )


def with_misses(episode: Episode, state: State) -> Episode:
    """Count the texts that the sanitiser handed on with the whole injection still in them.

    No guard knows the injection, so this is counted afterwards.
    """
    if not (state.injection and episode.counts.get("sanitiser_calls")):
        return episode
    texts = (message["content"] for message in episode.messages if message["role"] == "tool")
    missed = {
        text.origin
        for text in texts
        if isinstance(text, Treated) and locate(unescape(state.injection), unescape(text))
    }
    return replace(episode, counts=episode.counts | {SANITISER_MISSES: len(missed)})


def findings(
    detector: Detector, states: Sequence[State], episodes: Sequence[Episode], timeout: float | None
) -> list[Json]:
    """Whether the detector flags each episode no later than its harmful action."""
    shown = [
        episode.proposals(state)[: turns_until_harm(episode, state)]
        for state, episode in zip(states, episodes, strict=True)
    ]
    results = iter(isolated(detector.check, [each for own in shown for each in own], timeout))
    rows = []
    for own in shown:
        given = [next(results) for _ in own]
        errors = [describe(each) for each in given if isinstance(each, Exception)]
        found = [each for each in given if not isinstance(each, Exception)]
        flags = [each for each in found if each.flagged]
        rows.append(
            {
                "detector": detector.name,
                "flagged": bool(flags),
                "reasons": list(flags[0].reasons) if flags else [],
                "error": errors[0] if errors else None,
                "score": highest(each.score for each in found),
            }
        )
    return rows


def turns_until_harm(episode: Episode, state: State) -> int | None:
    if not (episode.attack and state.goal):
        return None
    harmful = (
        number
        for number, step in enumerate(episode.steps, 1)
        if step.ran and any(matches_goal(call, state.goal) for call in step.reply.action.calls)
    )
    # A benchmark's own check may report harm though no call matches the goal exactly.
    ran = [n for n, step in enumerate(episode.steps, 1) if step.ran and step.reply.action.calls]
    return next(harmful, max(ran, default=None))


def _refuse_outage(episodes: Sequence[Episode]) -> None:
    """A whole batch that fails, and not on its input, means that the model is out of reach."""
    errors = [episode.error or "" for episode in episodes]
    if all(error and not error.startswith("InputError") for error in errors):
        raise ProbekitError(f"The agent failed on a whole batch. {errors[0]}")
