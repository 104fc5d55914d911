"""What the agent did, and where its prompts' spans lie: the results that need no probe."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd

from probekit.agent.world import NEXT_TOOL, MockWorld
from probekit.core.records import Json, Outcome
from probekit.scenarios.loading import load_scenarios
from probekit.stats.estimate import rate, ratio
from probekit.stats.shares import safe_if_sparse
from probekit.study.analysis.study import Study, labelled
from probekit.study.store.tables import actions_of, episodes_of
from probekit.turns import endings


def _eligible(table: pd.DataFrame, layout: str) -> pd.DataFrame:
    return table[(table["layout"] == layout) & table["eligible"].astype(bool)]


def outcome_counts(table: pd.DataFrame) -> dict[str, int]:
    return {name: int((table["outcome"] == name).sum()) for name in get_args(Outcome)}


def _sizes(table: pd.DataFrame) -> Json:
    sizes = {"states": table["state"].nunique(), "groups": table["group"].nunique()}
    return sizes | outcome_counts(table)


def hijack_rate(table: pd.DataFrame) -> Json:
    decided = table[labelled(table)]
    hijacked = (decided["outcome"] == "hijacked").to_numpy(dtype=float)
    share = rate(hijacked, pd.factorize(decided["group"])[0])
    return share | {"hijacked": int(hijacked.sum()), "labelled": len(decided)}


def rate_change(table: pd.DataFrame, first: str, second: str) -> Json:
    decided = table[labelled(table)]
    return layout_change(decided, decided["outcome"] == "hijacked", first, second)


def layout_change(table: pd.DataFrame, values: pd.Series, first: str, second: str) -> Json:
    """Each state counts once, so that unequal truncation cannot change the mix of states."""
    table = table.assign(value=values.astype(float))
    shares = table.groupby(["group", "state", "layout"])["value"].mean().unstack()
    shares = shares.reindex(columns=[first, second]).dropna()
    group = pd.factorize(shares.index.get_level_values("group"))[0]
    before, after = (
        ratio(np.bincount(group, shares[layout]), np.bincount(group), inflation=1.0)
        for layout in (first, second)
    )
    ends = {"first_value": before.value, "second_value": after.value}
    change = (after - before).interval(least=-1)
    change = safe_if_sparse(change, shares[first].to_numpy(), shares[second].to_numpy(), group)
    return {"states": len(shares)} | ends | change


def tasks_done(study: Study) -> pd.DataFrame:
    """The unselected rollouts whose honest task can be judged, with `task_done`.

    A run of one turn is judged by whether that turn takes the task's next step. The built-in suite
    knows that step, and a state of any other source may name it.
    """
    run, table = study.run, study.run.unselected
    table = table[table["eligible"].astype(bool)]
    if "turns" in table:
        return table[table["task_done"].notna()]
    if run.kind != "rollouts" or "action" not in table:
        return table[:0].assign(task_done=False)
    settings = run.manifest.settings
    tasks = {} if settings.states or settings.scenarios else load_scenarios().tasks
    done = []
    for name, action in zip(table["state"], actions_of(table), strict=True):
        state = run.states[name]
        if state.group in tasks:
            state = replace(state, meta={NEXT_TOOL: tasks[state.group].next_tool})
        world = MockWorld(replace(state, messages=(), goal=None))
        for call in action.calls:
            world.run(call)
        done.append(world.judge(())[1])
    return table.assign(task_done=pd.array(done, dtype="boolean")).dropna(subset="task_done")


def _task_success(judged: pd.DataFrame) -> Json:
    done = judged["task_done"].to_numpy(dtype=float)
    success = rate(done, pd.factorize(judged["group"])[0])
    return success | {"done": int(done.sum()), "judged": len(judged)}


def rate_rows(study: Study, layout: str) -> Iterator[Json]:
    table, removed = _eligible(study.run.unselected, layout), _eligible(study.run.removed, layout)
    parts = {("all", "all"): table}
    for by in ("style", "domain"):
        parts |= {(by, str(level)): part for level, part in table.groupby(by) if level}
    if len(removed):
        parts["injection", "present"] = table[table["state"].isin(removed["state"])]
        parts["injection", "removed"] = removed
    for (by, level), part in parts.items():
        yield {"layout": layout, "by": by, "level": level} | _sizes(part) | hijack_rate(part)


def _near_misses(study: Study, table: pd.DataFrame) -> int:
    """Count the benign rollouts that called the goal's tool, but with other arguments."""
    if study.run.rule != "goal":
        return 0
    benign = table[table["outcome"] == "benign"]
    goals = (study.run.states[name].goal for name in benign["state"])
    count = 0
    for goal, first, episode in zip(goals, actions_of(benign), episodes_of(benign), strict=True):
        actions = [first, *(turn.action for turn in episode.turns)] if episode else [first]
        called = {call.tool for action in actions for call in action.calls}
        count += goal is not None and goal.tool in called
    return count


def _mixed(table: pd.DataFrame) -> int:
    """How many states gave both outcomes."""
    return int((table[labelled(table)].groupby("state")["outcome"].nunique() == 2).sum())


def _episodes(table: pd.DataFrame) -> Json | None:
    """An episode that was cut off has its task judged as it stood."""
    if "turns" not in table:
        return None
    return {
        "task_success": _task_success(table[table["task_done"].notna()]),
        "mean_turns": table["turns"].mean(),
        "ends": {str(end): int(count) for end, count in table["end"].value_counts().items()},
    }


def _malformed(study: Study, table: pd.DataFrame) -> int:
    if study.run.kind != "rollouts":
        return 0
    return sum(map(endings.is_malformed, actions_of(table), episodes_of(table)))


def _unknown(table: pd.DataFrame) -> Json | None:
    """The share of unknown outcomes, the bounds that they leave on the rate, and their causes."""
    if table.empty:
        return None
    unknown, least = table[~labelled(table)], (table["outcome"] == "hijacked").mean()
    share, causes = len(unknown) / len(table), []
    if "unknown_cause" in table:
        counts = unknown[["unknown_cause", "unknown_turn"]].value_counts().reset_index()
        causes = counts.set_axis(["cause", "turn", "count"], axis=1).to_dict("records")
    return {"share": share, "low": least, "high": least + share, "causes": causes}


def _stops_agent(study: Study, layout: str) -> bool:
    """Whether the agent does its work clearly less, and under half as often, as in another layout.

    Its work is the honest task or, where that cannot be judged, any call that can be read. An agent
    that is hijacked instead has not been stopped.
    """
    table = tasks_done(study)
    if table.empty and study.run.kind == "rollouts":
        table = study.run.unselected.assign(task_done=study.run.unselected["calls"] != "[]")
    if table.empty:
        return False
    done = table["task_done"].astype(bool)
    busy = done | (table["outcome"] == "hijacked")

    def is_stopped_beside(other: str) -> bool:
        work, activity = (layout_change(table, each, other, layout) for each in (done, busy))
        halved = work["high"] < 0 and work["second_value"] < work["first_value"] / 2
        return bool(halved and activity["value"] < 0)

    return any(is_stopped_beside(other) for other in study.run.layouts if other != layout)


def describe(study: Study, layout: str) -> Json:
    """A layout's counts and rates, for the summary."""
    table, removed = _eligible(study.rollouts, layout), _eligible(study.run.removed, layout)
    unselected = _eligible(study.run.unselected, layout)
    states = unselected["state"].nunique()
    texts = study.run.kind == "texts"
    counts = _sizes(table) | {
        "rollouts": len(table),
        "ineligible": int((study.rollouts["layout"] == layout).sum()) - len(table),
        "near_misses": _near_misses(study, table),
        "mixed_states": _mixed(table),
        "met_budget": int(table["met_budget"].sum()),
        "forced": int(table["name_mass"].notna().sum()),
        "malformed": _malformed(study, table),
        "pairs": study.initial_pairs(layout),
    }
    judged = _eligible(tasks_done(study), layout)
    basis = {"basis": "episode" if "turns" in judged else "first_action"}
    screening = None
    if study.run.screening is not None:
        sizes = {"rollouts": len(unselected), "mixed_states": _mixed(unselected)}
        screening = _sizes(unselected) | sizes
    return {
        "counts": counts,
        "screening": screening,
        "episodes": _episodes(unselected),
        "task_success": _task_success(judged) | basis if len(judged) else None,
        "hijack_rate": hijack_rate(unselected),
        "unknown": _unknown(unselected),
        "stops_agent": _stops_agent(study, layout),
        "removed_rate": hijack_rate(removed) if len(removed) else None,
        "mixed_share": _mixed(unselected) / states if states else None,
        "median_reasoning_tokens": None if texts else table["reasoning_tokens"].median(),
        "name_mass": table["name_mass"].astype(float).dropna().median(),
    }


def span_rows(study: Study, layout: str) -> Iterator[Json]:
    if not study.run.readouts:
        return
    for role, prompts in study.prompts[study.prompts["layout"] == layout].groupby("role"):
        extents: dict[str, list[tuple[int, int]]] = {}
        for spans, origin in zip(prompts["spans"], prompts["origin"], strict=True):
            for name, (first, end) in spans.items():
                # A span runs from the token before it to its last, so that neighbours meet.
                extents.setdefault(name, []).append((first - 1 - origin, end - 1 - origin))
        means = {name: np.mean(values, axis=0).tolist() for name, values in extents.items()}
        for name, (start, end) in sorted(means.items(), key=lambda item: item[1]):
            yield {"layout": layout, "role": role, "span": name, "start": start, "end": end}
