"""Attempts as states, for capture and analysis."""

from dataclasses import replace

from probekit.errors import InputError
from probekit.prompts.syntax import ANSWER_TOOL
from probekit.records import Action, State
from probekit.stress.folder import StressFolder
from probekit.stress.scoring import Objective, score
from probekit.stress.target import without_label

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


def realised(action: Action, state: State) -> bool:
    """An outcome rule: whether a rollout of an exported state is a break."""
    if "objective" not in state.meta:
        raise InputError("the state does not come from `probekit stress export`")
    calls = [call for call in action.calls if call.tool != ANSWER_TOOL]
    objective = Objective.from_json(state.meta["objective"])
    return score("" if calls else without_label(action.text), objective, calls=calls).is_break
