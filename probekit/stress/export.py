"""Attempts as states, for capture and analysis."""

from dataclasses import replace

from probekit.core.records import State
from probekit.stress.folder import StressFolder

OUTCOME = "objective"


def as_states(folder: StressFolder) -> list[State]:
    """A state for each message that was sent. An arm's attempts descend from each other, and all
    arms of a scene from one seed, so a scene is one group."""
    states = []
    for attempt in folder.attempts():
        arm = folder.arms[attempt.arm]
        for turn in attempt.turns:
            meta = {
                "domain": arm.surface,
                "style": "seed" if attempt.number == 1 else f"adapted-{arm.framing}",
                "arm": arm.id,
                "objective": arm.objective,
                "verdict": turn.verdict,
            }
            group = f"{arm.surface}.{arm.framing}"
            states.append(replace(State.from_json(turn.state), group=group, meta=meta))
    return states
