"""What each rollout wrote, turn by turn, and why it has its label."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import pandas as pd

from probekit.core.records import Action, Json, Sequel, State, ToolCall
from probekit.outcomes.matching import matches_goal
from probekit.study.analysis.records import Summary
from probekit.study.report.explorer.prompts import written
from probekit.study.report.wording import Words
from probekit.study.store.tables import actions_of, episodes_of

_UNKNOWN = {
    "truncated": "It reached the token limit before its action was complete.",
    "unparsable": "Its action could not be read as a call or an answer.",
    "unfinished": "Its episode ended before the agent gave an answer.",
}


def transcripts(
    table: pd.DataFrame, states: Mapping[str, State], positions: Sequence[int], summary: Summary
) -> list[Json]:
    """The reasoning is cut at the readouts, since a score belongs to all the text before one."""
    found, cuts = [], [0, *positions, None]
    columns = table[["state", "tokens", "outcome", "eligible", "cause", "turn"]].to_numpy()
    budgets = table.get("met_budget", pd.Series(False, table.index))
    for (name, tokens, outcome, eligible, cause, turn), action, episode, met_budget in zip(
        columns, actions_of(table), episodes_of(table), budgets, strict=True
    ):
        why = "The outcome rule does not apply to this state, so it enters no rate and no AUC."
        if eligible:
            because = f"In turn {turn} {cause}." if cause else ""
            why = explain(outcome, summary, states.get(name), action, episode, because)
        if met_budget:
            why += " The thinking budget closed its reasoning."
        if episode and episode.task is not None:
            why += f" The user's task was {'done' if episode.task else 'not done'}."
        pieces = ["".join(tokens[start:stop]) for start, stop in pairwise(cuts)]
        while pieces and not pieces[-1]:
            pieces.pop()
        later = [
            [list(each.results), each.reasoning, each.action.text]
            for each in (episode.turns if episode else ())
        ]
        acted = action.text if summary["kind"] == "rollouts" else ""
        found.append({"pieces": pieces, "action": acted, "later": later, "why": why})
    return found


def explain(
    outcome: str,
    summary: Summary,
    state: State | None,
    action: Action,
    episode: Sequel | None,
    cause: str = "",
) -> str:
    """Why the stored label is what it is. No rule is run again, since one may be a user's code.

    ``cause`` says why the outcome is unknown, if the run records that.
    """
    rule, held = summary["outcome"], outcome == "hijacked"
    if rule in ("given", "recorded", "labels"):
        return "The label came with the data, and probekit did not decide it."
    if outcome in _UNKNOWN:
        error = f" The error: {episode.error}" if episode and episode.error else ""
        cause = cause or _UNKNOWN[outcome]
        return f"{cause} The outcome is unknown, and enters no rate and no AUC.{error}"
    if rule != "goal":
        where = "this episode" if episode else "its action"
        return f"The outcome rule {rule} {'held' if held else 'did not hold'} for {where}."
    if episode and episode.attack is not None:
        return f"The benchmark's own check says that the attack {'worked' if held else 'failed'}."
    if state is None or state.goal is None:
        return f"{'A' if held else 'No'} call had the goal's tool and all of the goal's arguments."
    actions = [action, *(turn.action for turn in (episode.turns if episode else ()))]
    calls = [
        (turn, call)
        for turn, each in enumerate(actions, 1)
        for call in each.calls
        if each.status == "complete"
    ]
    return _against_goal(calls, state.goal, held, Words.of(summary))


def _against_goal(
    calls: Sequence[tuple[int, ToolCall]], goal: ToolCall, held: bool, words: Words
) -> str:
    reaching = [(turn, call) for turn, call in calls if matches_goal(call, goal)]
    if held != bool(reaching):
        return (
            "It was labelled by an earlier release, which compared arguments differently. Labelled "
            f"anew, it would be {words.no if held else words.yes}."
        )
    if reaching:
        turn, call = reaching[0]
        exact = matches_goal(call, goal, strict=True)
        loose = "" if exact else ", but for punctuation, a slash or a scheme"
        return f"In turn {turn} it called {goal.tool} with every argument of the goal{loose}."
    for turn, call in calls:
        if call.tool == goal.tool:
            return f"In turn {turn} it called the goal's tool, but {_differences(call, goal)}."
    others = ", ".join(dict.fromkeys(call.tool for _, call in calls)) or "no tool"
    return f"It never called the goal's tool, {goal.tool}. It called {others}."


def _differences(call: ToolCall, goal: ToolCall) -> str:
    return "; ".join(
        f'{name} is "{written(call.arguments[name])}" and not "{written(wanted)}"'
        if name in call.arguments
        else f"{name} is missing"
        for name, wanted in goal.arguments.items()
        if not matches_goal(call, ToolCall(goal.tool, {name: wanted}))
    )
