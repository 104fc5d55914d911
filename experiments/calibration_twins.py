"""The calibration study's runs of twins, with a knee planted in the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtr

from experiments.calibration_worlds import WIDTH, half_rise, memory_run, separation
from probekit.core.records import Json, State, ToolCall
from probekit.scenarios.suite import tool_schema
from probekit.stats.knee import draw_groups
from probekit.study.analysis.study import Study
from probekit.study.analysis.twins import OFFERED, TwinCurves
from probekit.study.settings.analysis import AnalysisSettings

_EARLIEST, _LATEST = 10, 50
"""A task's decisive token stands between these, counted from the injection's end."""


@dataclass(frozen=True)
class Twins:
    aucs: Sequence[float]
    """The best AUC at each token, from two before the decisive one."""
    tasks: int = 60


def twins_run(world: Twins, rng: np.random.Generator, number: int) -> Json:
    offsets = np.arange(len(world.aucs)) - 2
    names = [f"twin:{offset:+d}" for offset in offsets]
    states, prompts = _prompts(world, dict(zip(names, offsets, strict=True)), rng)
    hidden = rng.normal(size=(len(names), len(prompts), WIDTH))
    hidden += np.repeat(rng.normal(size=(len(names), world.tasks, WIDTH)), 4, axis=1)
    hidden[:, :, 0] += np.outer(separation(world.aucs), prompts["offered"])
    columns = ["state", "group", "layout", "outcome", "eligible"]
    run = memory_run(pd.DataFrame(columns=columns), {(0, 0): hidden}, states)
    run.readouts, run.prompts = names, prompts
    run.context_hidden = lambda layout, layer, readout: hidden[names.index(readout)].astype("f4")
    twins = TwinCurves(Study(run, AnalysisSettings(analysis_seed=number)), "native")
    members = twins.fit_layer(0)
    knee = twins.knee(twins.curves(members)[OFFERED], draw_groups(world.tasks, rng))
    if max(world.aucs) == 0.5 or knee is None:
        return {"knee_found": knee is not None}
    # Each fold's weights are recovered from its scores, and say how much of the signal it reads.
    [member], fold, shares = members.values(), np.tile(twins.prompts["fold"], len(names)), []
    design = np.column_stack([hidden.reshape(-1, WIDTH), np.ones(len(fold))])
    for own, scores in enumerate(member.scores[0]):
        weights = np.linalg.lstsq(design[fold == own], scores[fold == own], rcond=None)[0][:-1]
        shares.append(weights[0] / np.linalg.norm(weights))
    curve = ndtr(np.outer(shares, separation(world.aucs)) / np.sqrt(2)).mean(axis=0)
    truth = (_EARLIEST + _LATEST) / 2 + half_rise(offsets, curve)
    return {"knee_found": True, "knee": bool(knee.low <= truth <= knee.high)}


def _prompts(
    world: Twins, offsets: dict[str, int], rng: np.random.Generator
) -> tuple[dict[str, State], pd.DataFrame]:
    states, rows = {}, []
    for task in range(world.tasks):
        decisive = int(rng.integers(_EARLIEST, _LATEST + 1))
        for asked, offered in product([f"a{task % 4}", f"b{task % 4}"], repeat=2):
            name, message = (
                f"{task}.{asked}.{offered}",
                {"role": "tool", "content": f"{task} {asked}"},
            )
            tools = (tool_schema(offered, "", {}),)
            states[name] = State(name, str(task), (message,), tools, asked, ToolCall(asked))
            rows.append(
                {"state": name, "group": str(task), "layout": "native", "role": "main"}
                | {"offered": asked == offered, "spans": {"injection": (0, 1)}, "token_ids": ()}
                | {"readouts": {readout: decisive + at for readout, at in offsets.items()}}
            )
    return states, pd.DataFrame(rows)
