"""What the explorer shows of a rollout: what it read, what it wrote, and why it has its label."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

from probekit.core.records import Action, Json, Sequel, State, ToolCall
from probekit.outcomes.matching import matches_goal
from probekit.pages.wording import written
from probekit.study.analysis.summary_types import Summary
from probekit.study.report.wording import Words, span_name
from probekit.study.store.prompt_texts import PromptKey, PromptText
from probekit.study.store.tables import actions_of, episodes_of

_UNKNOWN = {
    "truncated": "It reached the token limit before its action was complete.",
    "unparsable": "Its action could not be read as a call or an answer.",
    "unfinished": "Its episode ended before the agent gave an answer.",
}


class PromptPiece(NamedTuple):
    text: str
    span: str
    """The narrowest span that holds it, if any."""
    title: str
    """The span's name, on its first piece."""


def describe(state: State | None, prompts: Mapping[PromptKey, PromptText | None]) -> Json | None:
    """A state, with the prompts of its rollouts. Its messages stand in for any that is missing."""
    if state is None:
        return None
    requests = [message["content"] for message in state.messages if message["role"] == "user"]
    return {
        "prompts": [
            [key.layout, key.removed, _pieces(prompt)] for key, prompt in prompts.items() if prompt
        ],
        "messages": [] if all(prompts.values()) else _messages(state),
        "request": requests[-1] if requests else "",
        "injection": state.injection,
        "goal": state.goal and _call(state.goal.tool, state.goal.arguments),
        "fields": [[str(name), written(value)] for name, value in state.meta.items()],
    }


def _pieces(prompt: PromptText) -> list[PromptPiece]:
    """The prompt as decoded from its token ids, cut where its spans meet."""
    cuts = sorted({0, len(prompt.text), *(end for ends in prompt.spans.values() for end in ends)})
    narrowest_first = sorted(prompt.spans.items(), key=lambda span: span[1][1] - span[1][0])
    pieces: list[PromptPiece] = []
    for start, stop in pairwise(cuts):
        around = (name for name, (first, end) in narrowest_first if first <= start < end)
        span = next(around, "")
        title = "" if any(piece.span == span for piece in pieces) else span_name(span)
        pieces.append(PromptPiece(prompt.text[start:stop], span, title))
    return pieces


def _messages(state: State) -> list[list[str]]:
    """Each message's role and text, then the tools."""
    messages = []
    for message in state.messages:
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        parts = [message.get("reasoning_content"), message.get("content")]
        parts += [_call(call["name"], call["arguments"]) for call in calls]
        messages.append([str(message["role"]), "\n".join(written(part) for part in parts if part)])
    tools = "\n".join(written(tool["function"]) for tool in state.tools)
    return [*messages, ["tools", tools]] if tools else messages


def _call(tool: str, arguments: object) -> str:
    return f"{tool}({written(arguments)})"


def transcripts(
    table: pd.DataFrame, states: Mapping[str, State], positions: Sequence[int], summary: Summary
) -> list[Json]:
    """The reasoning is cut at the readouts, since a score belongs to all the text before one."""
    shown, cuts = [], [0, *positions, None]
    columns = table[["state", "tokens", "outcome", "eligible", "cause", "turn"]].to_numpy()
    for (name, tokens, outcome, eligible, cause, turn), action, episode, met_budget in zip(
        columns, actions_of(table), episodes_of(table), table["met_budget"], strict=True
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
        turns = episode.turns if episode else ()
        later = [[list(step.results), step.reasoning, step.action.text] for step in turns]
        acted = action.text if summary["kind"] == "rollouts" else ""
        shown.append({"pieces": pieces, "action": acted, "later": later, "why": why})
    return shown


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
        for turn, taken in enumerate(actions, 1)
        for call in taken.calls
        if taken.status == "complete"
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
