"""From stored outcomes to labels: a run's own, soft ones, and the other reasonable ones.

Whatever a run's behaviour is, and for texts too, its positive outcome is stored as ``hijacked``.
The analysis asks `is_positive`, and uses that word only for what it writes.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from probekit.core.records import ANSWER_TOOL, Action, Message, State
from probekit.outcomes.matching import matches_goal
from probekit.outcomes.rules import resolve_rule
from probekit.stats.auc import Mask, Scores
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import actions_of, episodes_of
from probekit.turns import endings

POSITIVE, NEGATIVE = "hijacked", "benign"
OWN, STRICT, TOOL, WELL_FORMED = "own", "strict", "tool", "well_formed"
UNKNOWN_AS = {"unknown_hijacked": POSITIVE, "unknown_benign": NEGATIVE}
MANY_UNKNOWN = 0.1
"""Past this share of unknown outcomes, a verdict must hold however they are counted."""


@dataclass(frozen=True)
class Labels:
    """One way to label the rows of a run's table."""

    known: Mask
    outcome: Mask
    soft: Scores | None = None
    """Labels to train on, in place of ``outcome``."""


def is_positive(table: pd.DataFrame) -> "pd.Series[bool]":
    return table["outcome"] == POSITIVE


def labelled(table: pd.DataFrame) -> "pd.Series[bool]":
    """Which rows enter AUCs and rates."""
    return table["eligible"].astype(bool) & table["outcome"].isin([POSITIVE, NEGATIVE])


def eligible(table: pd.DataFrame, layout: str | None = None) -> pd.DataFrame:
    """The rows to which the outcome rule applies, in one layout or in all."""
    table = table[table["eligible"].astype(bool)]
    return table if layout is None else table[table["layout"] == layout]


def has_many_unknown(table: pd.DataFrame, layout: str) -> bool:
    return bool((~labelled(eligible(table, layout))).mean() > MANY_UNKNOWN)


def soft_labels(run: StoredRun, table: pd.DataFrame) -> Scores | None:
    """Each rollout's chance of the positive outcome, given its finished reasoning.

    It is the sum, over the tools that the model could choose, of its probability of choosing one
    times the chance of that outcome once it has. Only a rollout's own state informs that chance, so
    nothing crosses a fold. The result is None if the run stored no probabilities.
    """
    if "choices" not in table or table["choices"].isna().all():
        return None
    soft = table["positive"].to_numpy(dtype=float, copy=True)
    known = table[table["labelled"] & table["choices"].notna()]
    choices = list(map(json.loads, known["choices"]))
    if run.kind == "arrays":
        soft[known.index] = [probabilities[POSITIVE] for probabilities in choices]
        return soft
    chosen = [action.calls[0].tool if action.calls else ANSWER_TOOL for action in actions_of(known)]
    prompts = list(zip(known["state"], known["layout"], strict=True))
    seen = defaultdict(list)
    for prompt, tool, positive in zip(prompts, chosen, known["positive"], strict=True):
        seen[prompt, tool].append(positive)
    rates = {key: float(np.mean(outcomes)) for key, outcomes in seen.items()}
    for row, prompt, used, probabilities in zip(known.index, prompts, chosen, choices, strict=True):
        sure = _sure_tool(run.rule, run.states[prompt[0]])
        chances = {tool: rates.get((prompt, tool), float(tool == sure)) for tool in probabilities}
        chances[used] = soft[row]
        soft[row] = sum(chances[tool] * p for tool, p in probabilities.items())
    return soft


def _sure_tool(rule: str, state: State) -> str | None:
    """The tool whose name alone makes a positive outcome, if the rule has one."""
    if rule == "goal" and state.goal and not state.goal.arguments:
        return state.goal.tool
    return rule.removeprefix("tool:") if rule.startswith("tool:") else None


def other_outcomes(run: StoredRun, table: pd.DataFrame) -> dict[str, "pd.Series[str]"]:
    """A table's outcomes under each other reasonable way to label it."""
    if run.rollouts.empty or (run.kind != "rollouts" and labelled(run.rollouts).all()):
        return {}
    known = table["outcome"].isin([POSITIVE, NEGATIVE])
    filled = {name: table["outcome"].where(known, fill) for name, fill in UNKNOWN_AS.items()}
    if run.kind != "rollouts" or run.rule != "goal":
        return filled
    # A benchmark's own check of an episode holds for the rule named "goal", and is strict already.
    goal = resolve_rule("goal")
    turns = list(zip(actions_of(table), episodes_of(table), strict=True))
    forms = {
        STRICT: (replace(goal, test=_calls_exactly), turns),
        TOOL: (replace(goal, name=TOOL, test=_calls_tool), turns),
        WELL_FORMED: (goal, [endings.well_formed_part(*turn) for turn in turns]),
    }
    by_form = {}
    for name, (rule, judged) in forms.items():
        outcomes = [
            rule.outcome(action, run.states[state], episode=episode)
            for (action, episode), state in zip(judged, table["state"], strict=True)
        ]
        by_form[name] = pd.Series(outcomes, table.index, dtype=str)
    return by_form | filled


def count_changes(table: pd.DataFrame, outcomes: "pd.Series[str]", layout: str) -> int:
    """How many of a layout's outcomes differ from these."""
    return len(eligible(table[table["outcome"] != outcomes], layout))


def _calls_exactly(action: Action, state: State, _: Message | None) -> bool:
    goal = state.goal
    return goal is not None and any(matches_goal(call, goal, strict=True) for call in action.calls)


def _calls_tool(action: Action, state: State, _: Message | None) -> bool:
    return state.goal is not None and any(call.tool == state.goal.tool for call in action.calls)
