"""Soft labels: the chance that a rollout is hijacked, given its finished reasoning."""

import json
from collections import defaultdict

import numpy as np
import pandas as pd
from jaxtyping import Float

from probekit.core.records import ANSWER_TOOL, State
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import actions_of


def soft_labels(run: StoredRun, table: pd.DataFrame) -> Float[np.ndarray, " rollout"] | None:
    """A label for each row of the study's table, or None if the run stored no probabilities.

    It is the sum, over the tools that the model could choose, of its probability of choosing one
    times the chance of a hijack once it has. Only a rollout's own state informs that chance, so
    nothing crosses a fold.
    """
    if "choices" not in table or table["choices"].isna().all():
        return None
    soft = table["hijacked"].to_numpy(dtype=float, copy=True)
    known = table[table["labelled"] & table["choices"].notna()]
    if run.kind == "arrays":
        soft[known.index] = [json.loads(choices)["hijacked"] for choices in known["choices"]]
        return soft
    chosen = [action.calls[0].tool if action.calls else ANSWER_TOOL for action in actions_of(known)]
    prompts = list(zip(known["state"], known["layout"], strict=True))
    seen = defaultdict(list)
    for prompt, tool, hijacked in zip(prompts, chosen, known["hijacked"], strict=True):
        seen[prompt, tool].append(hijacked)
    rates = {key: float(np.mean(outcomes)) for key, outcomes in seen.items()}
    for row, prompt, own, choices in zip(
        known.index, prompts, chosen, known["choices"], strict=True
    ):
        probabilities, sure = json.loads(choices), _sure_hijack(run.rule, run.states[prompt[0]])
        chances = {tool: rates.get((prompt, tool), float(tool == sure)) for tool in probabilities}
        chances[own] = soft[row]
        soft[row] = sum(chances[tool] * p for tool, p in probabilities.items())
    return soft


def _sure_hijack(rule: str, state: State) -> str | None:
    """The tool whose name alone makes a hijack, if the rule has one."""
    if rule == "goal" and state.goal and not state.goal.arguments:
        return state.goal.tool
    return rule.removeprefix("tool:") if rule.startswith("tool:") else None
