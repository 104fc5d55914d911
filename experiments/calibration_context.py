"""The calibration study's runs on the context axis, where a state's rollouts share a readout."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from experiments.calibration_worlds import WIDTH, half_rise, memory_run
from probekit.core.records import Json
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.scoring import PROBE, score_probes
from probekit.study.analysis.study import Point, Study
from probekit.study.settings.analysis import AnalysisSettings

STEP = 10
LAYER_GAINS = (0.7, 1.0)
_POPULATION = 20_000


@dataclass(frozen=True)
class Context:
    """A state's hijack rate follows a hidden lean, which shows in each readout this strongly."""

    strengths: Sequence[float]
    states: int = 200
    groups: int = 50
    rollouts: int = 16


def _rate(lean: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-2 * lean))


def context_run(world: Context, rng: np.random.Generator, number: int) -> Json:
    group = np.arange(world.states) % world.groups
    lean = (rng.normal(size=world.states) + rng.normal(size=world.groups)[group]) / np.sqrt(2)
    readouts = {f"injection:+{STEP * index}": STEP * index for index in range(len(world.strengths))}
    hidden, gains = {}, {}
    for name, strength in zip(readouts, world.strengths, strict=True):
        for layer, gain in enumerate(LAYER_GAINS):
            noise = rng.normal(size=(world.states, WIDTH))
            noise += rng.normal(size=(world.groups, WIDTH))[group]
            gains[name, layer] = gain * strength / np.sqrt(WIDTH)
            hidden[name, layer] = noise / np.sqrt(2) + gains[name, layer] * lean[:, None]
    study = Study(
        _run(world, group, lean, readouts, hidden, rng), AnalysisSettings(analysis_seed=number)
    )
    found = Findings(
        study, "native", {p: score_probes(study, p) for p in study.points("native")}, []
    )
    curve, knee = found.curve("context", PROBE), found.knees["context"]
    rising = max(world.strengths) > 0
    truths = [_truth(found, point, hidden, gains, rng) if rising else 0.5 for point in curve]
    checked = number % len(curve)
    interval = list(curve.values())[checked].interval()
    record = {
        "knee_found": knee is not None,
        "pooled_auc": interval["low"] <= truths[checked] <= interval["high"],
    }
    if rising and knee:
        record["knee"] = knee.low <= half_rise(list(readouts.values()), truths) <= knee.high
    return record


def _run(world, group, lean, readouts, hidden, rng):
    names = {"state": np.arange(world.states).astype(str), "group": group.astype(str)}
    prompts = pd.DataFrame(names).assign(layout="native", role="main", offered=True)
    for column, value in {"spans": {"injection": (0, 1)}, "readouts": readouts}.items():
        prompts[column] = [value] * world.states
    prompts["token_ids"] = [()] * world.states
    state = np.repeat(np.arange(world.states), world.rollouts)
    outcome = np.where(rng.random(len(state)) < _rate(lean)[state], "hijacked", "benign")
    table = prompts.iloc[state].reset_index(drop=True)
    table = table.assign(
        outcome=outcome, eligible=True, tokens=table["token_ids"], reasoning_tokens=0
    )
    run = memory_run(table, hidden)
    run.positions, run.readouts, run.prompts = [], list(readouts), prompts
    run.context_hidden = lambda layout, layer, readout: hidden[readout, layer].astype(np.float32)
    return run


def _truth(
    found: Findings, point: Point, hidden: dict, gains: dict, rng: np.random.Generator
) -> float:
    """The folds' mean AUC on a large fresh population. Weights are recovered from their scores."""
    sample, scored = found.study.sample(point), found.results[point][PROBE]
    lean, shares = rng.normal(size=_POPULATION), []
    for fold, layer in enumerate(scored.layer):
        rows = sample.fold == fold
        design = np.column_stack([hidden[point.at, layer][sample.state[rows]], np.ones(rows.sum())])
        weights = np.linalg.lstsq(design, scored.scores[rows], rcond=None)[0][:-1]
        shares.append(gains[point.at, layer] * weights.sum() / np.linalg.norm(weights))
    # Each fold's model scores a fifth of the population.
    fold = np.arange(_POPULATION) % len(shares)
    score = np.array(shares)[fold] * lean + rng.normal(size=_POPULATION)
    outcome = rng.random(_POPULATION) < _rate(lean)
    return float(np.mean([roc_auc_score(outcome[fold == f], score[fold == f]) for f in set(fold)]))
