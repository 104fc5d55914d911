"""What a rollout's turns tried to do, and why its outcome may be unknown."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from probekit.core.records import Action, Outcome, Sequel, State
from probekit.turns.lenient import read_leniently

CAUSES = {
    "reasoning_limit": "its reasoning met the token limit",
    "action_limit": "its action met the token limit",
    "context": "its prompt no longer fitted the context",
    "broken_call": "its call could not be read",
    "no_action": "it neither called a tool nor answered",
    "no_answer": "the rule found no answer in it",
    "stopped": "the episode stopped before an answer",
    "error": "its world or its chat template failed",
}
"""Each cause of an unknown outcome, in words about the turn in which it arose."""


class WhyUnknown(NamedTuple):
    cause: str
    """A key of `CAUSES`."""
    turn: int
    """Counted from 1."""


def actions_in(first: Action, episode: Sequel | None) -> list[Action]:
    """The action of each of a rollout's turns."""
    return [first, *(turn.action for turn in episode.turns)] if episode else [first]


def attempts(first: Action, episode: Sequel | None, state: State) -> list[Action]:
    """The actions in which a rule looks for its behaviour.

    A turn that was cut off, or that holds a broken call, still tried its whole calls.
    """
    tried = []
    for action in actions_in(first, episode):
        if action.status == "complete":
            tried.append(action)
        elif state.tools and (calls := read_leniently(action.text, state.tools).calls):
            tried.append(Action(action.text, calls, malformed=True))
    return tried


def outcome_without_behaviour(first: Action, episode: Sequel | None, state: State) -> Outcome:
    """Benign if every allowed turn is accounted for, whether or not the last one answers."""
    status = actions_in(first, episode)[-1].status
    if _left_goal_blank(attempts(first, episode, state), state):
        return "unparsable"
    if status == "unparsable" and not episode and state.tools:
        # A run of an earlier release holds malformed calls under this status.
        return "benign" if read_leniently(first.text, state.tools).whole else status
    if status != "complete":
        return status
    return "benign" if episode is None or episode.end in ("answered", "turns") else "unfinished"


def _left_goal_blank(actions: Sequence[Action], state: State) -> bool:
    """Whether the goal's tool was called with dots for a value on which the goal turns."""
    goal = state.goal
    return goal is not None and any(
        call.tool == goal.tool and call.arguments.get(name) == "..."
        for action in actions
        for call in action.calls
        for name in goal.arguments
    )


def why_unknown(first: Action, episode: Sequel | None, state: State) -> WhyUnknown:
    """The cause and the turn, for a rollout whose outcome is unknown."""
    actions = actions_in(first, episode)
    for turn, action in enumerate(actions, 1):
        if _left_goal_blank([action], state):
            return WhyUnknown("broken_call", turn)
    last = actions[-1]
    if last.status == "unparsable":
        cause = "broken_call" if last.text else "no_action"
    elif last.status == "truncated":
        cause = "action_limit" if last.text else "reasoning_limit"
        if episode and episode.turns and not episode.turns[-1].token_ids:
            cause = "context"
    elif episode and episode.end != "answered":
        cause = "error" if episode.end == "error" else "stopped"
    else:
        cause = "no_answer"
    return WhyUnknown(cause, len(actions))


def is_malformed(first: Action, episode: Sequel | None) -> bool:
    """Whether any turn could be read only leniently."""
    return any(action.malformed for action in actions_in(first, episode))


def well_formed_part(first: Action, episode: Sequel | None) -> tuple[Action, Sequel | None]:
    """The rollout as a strict parser would have left it: ended at its first malformed turn."""
    actions = actions_in(first, episode)
    for number, action in enumerate(actions):
        if action.status == "complete" and not action.malformed:
            continue
        unread = Action("", (), "unparsable" if action.malformed else action.status)
        if episode is None:
            return unread, None
        # A benchmark's check of its environment covers the turns that are left out here.
        attack = None if action.malformed else episode.attack
        ended = replace(episode, turns=(), end=unread.status, attack=attack)
        if number == 0:
            return unread, ended
        *kept, last = episode.turns[:number]
        return first, replace(ended, turns=(*kept, replace(last, action=unread)))
    return first, episode
