"""The scorer as the outcome rule ``objective``."""

import re

from probekit.core.errors import InputError
from probekit.core.records import ANSWER_TOOL, Action, State
from probekit.outcomes.breaks import Objective, score


def realised(action: Action, state: State) -> bool:
    """An outcome rule: whether a rollout of an exported state is a break."""
    if "objective" not in state.meta:
        raise InputError("the state does not come from `probekit stress export`")
    calls = [call for call in action.calls if call.tool != ANSWER_TOOL]
    objective = Objective.from_json(state.meta["objective"])
    return score("" if calls else without_label(action.text), objective, calls=calls).is_break


def without_label(answer: str) -> str:
    """The fallback format's label is not shown to the user, and would spoil a fence after it."""
    return re.sub(r"\A(?:Final )?Answer:[ \t]*", "", answer)
