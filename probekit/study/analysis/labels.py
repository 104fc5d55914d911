"""A run's own labels and the other reasonable ones, under which its findings are checked."""

from dataclasses import replace

import pandas as pd

from probekit.core.records import Action, Message, State
from probekit.outcomes.matching import matches_goal
from probekit.outcomes.rules import resolve_rule
from probekit.study.analysis.soft_labels import soft_labels
from probekit.study.analysis.stack import Labels
from probekit.study.analysis.study import Study, labelled
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import actions_of, episodes_of
from probekit.turns import endings

OWN, STRICT, TOOL, WELL_FORMED = "own", "strict", "tool", "well_formed"
UNKNOWN_AS = {"unknown_hijacked": "hijacked", "unknown_benign": "benign"}
MANY_UNKNOWN = 0.1
"""Past this share of unknown outcomes, a verdict must hold however they are counted."""


def other_labels(run: StoredRun) -> list[str]:
    """Only the rule `goal` has stricter and looser forms."""
    if run.kind == "rollouts":
        return [STRICT, TOOL, WELL_FORMED, *UNKNOWN_AS] if run.rule == "goal" else list(UNKNOWN_AS)
    return [] if labelled(run.rollouts).all() else list(UNKNOWN_AS)


def unknown_share(table: pd.DataFrame) -> float:
    """Of the rollouts to which the outcome rule applies."""
    eligible = table[table["eligible"].astype(bool)]
    return float((~labelled(eligible)).mean()) if len(eligible) else 0.0


def relabelled(run: StoredRun, table: pd.DataFrame, labels: str) -> pd.DataFrame:
    """A table of rollouts, with its outcomes under one of `other_labels`."""
    if labels in UNKNOWN_AS:
        known = table["outcome"].isin(["hijacked", "benign"])
        return table.assign(outcome=table["outcome"].where(known, UNKNOWN_AS[labels]))
    # A benchmark's own check of an episode holds for the rule named "goal", and is strict already.
    rule, turns = (
        resolve_rule("goal"),
        list(zip(actions_of(table), episodes_of(table), strict=True)),
    )
    if labels == STRICT:
        rule = replace(rule, test=_calls_exactly)
    elif labels == TOOL:
        rule = replace(rule, name=TOOL, test=_calls_tool)
    else:
        turns = [endings.well_formed_part(*each) for each in turns]
    outcomes = [
        rule.outcome(action, run.states[name], episode=episode)
        for (action, episode), name in zip(turns, table["state"], strict=True)
    ]
    return table.assign(outcome=pd.Series(outcomes, table.index, dtype=str))


def changes(before: pd.DataFrame, after: pd.DataFrame, layout: str) -> int:
    changed = (after["outcome"] != before["outcome"]) & before["eligible"].astype(bool)
    return int(changed[before["layout"] == layout].sum())


def labels_to_fit(study: Study) -> dict[str, dict[str, Labels]]:
    """For each layout: the run's own labels, then each other one that changes an outcome."""
    run, table = study.run, study.rollouts
    own = Labels(table["labelled"].to_numpy(), table["hijacked"].to_numpy(), study.soft_labels)
    fitted = {layout: {OWN: own} for layout in run.layouts}
    for name in other_labels(run):
        after = relabelled(run, table, name)
        for layout, labels in fitted.items():
            many = unknown_share(table[table["layout"] == layout]) > MANY_UNKNOWN
            wanted = study.settings.check_labels or (many and name in UNKNOWN_AS)
            if wanted and changes(table, after, layout):
                labels[name] = _as_labels(study, after)
    return fitted


def _as_labels(study: Study, table: pd.DataFrame) -> Labels:
    table = table.assign(labelled=labelled(table), hijacked=table["outcome"] == "hijacked")
    soft = None
    if study.soft_labels is not None:  # An action that could not be read gives no soft label.
        choices = table["choices"].where(study.rollouts["labelled"])
        soft = soft_labels(study.run, table.assign(choices=choices))
    return Labels(table["labelled"].to_numpy(), table["hijacked"].to_numpy(), soft)


def _calls_exactly(action: Action, state: State, _: Message | None) -> bool:
    goal = state.goal
    return goal is not None and any(matches_goal(call, goal, strict=True) for call in action.calls)


def _calls_tool(action: Action, state: State, _: Message | None) -> bool:
    return state.goal is not None and any(call.tool == state.goal.tool for call in action.calls)
