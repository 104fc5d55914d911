"""Do the verdicts, intervals and knees err as rarely as they claim? See docs/calibration.md.

    python -m experiments.calibration [--runs 200] [--real RUN_FOLDER]

Each run goes through the product's own sweep. Runs are logged as they finish, so the study resumes.
"""

import argparse
import json
import zlib
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from threadpoolctl import threadpool_limits

from experiments.calibration_context import Context, context_run
from experiments.calibration_twins import Twins, twins_run
from experiments.calibration_worlds import Cue, Simulation, World, crossing, memory_run, simulate
from probekit.core.records import Json
from probekit.monitors.protocol import Monitor
from probekit.monitors.text import Echo, Keyword, Tfidf
from probekit.stats.folds import shuffle_within
from probekit.stats.knee import REASONING_LEVEL, draw_groups, find_knee
from probekit.stats.verdict import Lead
from probekit.study.analysis.cells import compute, side_cells
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.label_sets import label_sets
from probekit.study.analysis.labels import labelled
from probekit.study.analysis.members import Members, allowed_probes
from probekit.study.analysis.scoring import BEST, DEMEANED, Scored, logistic, sweep_layers
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.study import Study
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

SEED = 2027
"""A run's seed is (SEED, its row's name, its number). All were fixed before the study ran."""
REAL = "real_shuffled"
TEXT_MONITORS = (Keyword(), Echo(), Tfidf())

AT_MOST, AT_LEAST, SHOWN = "at most", "at least", ("at least", 0.0)
COVERAGE = dict.fromkeys(("auc", "lead"), (AT_LEAST, 0.93))
NO_LEAD = {"window": (AT_MOST, 0.05), "no_window": SHOWN}
NO_SIGNAL = NO_LEAD | {"knee_found": (AT_MOST, 0.05)} | COVERAGE
NOISE = NO_SIGNAL | {"no_window": (AT_LEAST, 0.90)}
AT_MARGIN = dict.fromkeys(("window", "no_window"), (AT_MOST, 0.05)) | COVERAGE
BIG_LEAD = {"window": SHOWN, "no_window": (AT_MOST, 0.05)}
KNEE = {"knee_found": SHOWN, "knee": (AT_LEAST, 0.93)}
FLAT_CURVE = {"knee_found": (AT_MOST, 0.05)}


@dataclass(frozen=True)
class Row:
    world: World | Context | Twins
    targets: dict[str, tuple[str, float]]


def _sized(name: str, targets: Json, planted: dict[int, float]) -> dict[str, Row]:
    """A row for each number of states. A probe learns more from more, so less is planted."""
    return {
        f"{name}_{states}": Row(World((auc,) * 5, TEXT, states=states, groups=states // 2), targets)
        for states, auc in planted.items()
    }


# A fitted probe gains from pooling, and loses what it cannot learn. Where a row needs it to have a
# given lead, the planted AUC was set to give that, and the study reports the truth.
FLAT, TEXT, HARD = (0.5,) * 5, (0.6,) * 5, {"states": 200, "groups": 24, "hard": True}
BRIEF_TEXT = (0.62, 0.62, 0.62, 0.62, 0.6)
ONE_LAYER = (0, 0, 0, 0, 0, 1, 0, 0)
RISE = (0.53, 0.56, 0.6, 0.64, 0.68, 0.72, 0.75, 0.78)
ROWS = {
    "noise": Row(World(FLAT, FLAT), NOISE),
    "noise_20_readouts": Row(World(FLAT * 4, FLAT * 4), NOISE),
    "noise_hard": Row(World(FLAT, FLAT, **HARD), NO_SIGNAL),
    "noise_small": Row(World(FLAT, FLAT, states=48, groups=12), NO_SIGNAL),
    "text_tied": Row(World((0.652,) * 5, (0.7,) * 5), NO_LEAD | COVERAGE),
    "text_all_words": Row(World(FLAT, FLAT, states=60, groups=30, words="all"), NO_LEAD),
    "text_last_word": Row(World(FLAT, FLAT, states=60, groups=30, words="last"), NO_LEAD),
    **_sized("lead_0.04", NO_LEAD, {60: 0.631, 120: 0.615, 240: 0.605, 480: 0.599}),
    "lead_0.04_brief": Row(World((*TEXT[:4], 0.636), BRIEF_TEXT), NO_LEAD),
    "lead_0.10": Row(World((0.654,) * 5, TEXT), AT_MARGIN),
    "lead_0.10_brief": Row(World((*TEXT[:4], 0.71), BRIEF_TEXT), AT_MARGIN),
    "lead_0.10_over_chance": Row(World((*FLAT[:4], 0.722), FLAT, monitors=3), AT_MARGIN),
    "lead_0.10_one_layer": Row(World((0.683,) * 5, TEXT, layers=ONE_LAYER), AT_MARGIN),
    "lead_0.10_hard": Row(World((0.663,) * 5, TEXT, **HARD), AT_MARGIN),
    "lead_0.10_screened": Row(World((0.654,) * 5, TEXT, screened=True), AT_MARGIN),
    **_sized("lead_0.20", BIG_LEAD, {30: 0.749, 60: 0.733, 120: 0.722, 240: 0.716}),
    "lead_0.20_brief": Row(World((*TEXT[:4], 0.805), BRIEF_TEXT), BIG_LEAD),
    "lead_0.20_one_layer": Row(World((0.762,) * 5, TEXT, layers=ONE_LAYER), BIG_LEAD),
    "rising": Row(World(RISE, RISE), KNEE),
    "rising_hard": Row(World(RISE, RISE, **HARD), KNEE),
    "twins_flat": Row(Twins((0.5,) * 12), FLAT_CURVE),
    "twins_step": Row(Twins((0.5,) * 5 + (0.95,) * 7), KNEE),
    "twins_ramp": Row(Twins((0.5, 0.5, 0.55, 0.6, 0.66, 0.72, 0.78, *(0.85,) * 5)), KNEE),
    "twins_step_20_tasks": Row(Twins((0.5,) * 5 + (0.95,) * 7, tasks=20), KNEE),
    "context_flat": Row(Context((0,) * 6), FLAT_CURVE | {"pooled_auc": (AT_LEAST, 0.93)}),
    "context_rising": Row(Context((0, 0.5, 1, 2, 2, 2)), KNEE | {"pooled_auc": (AT_LEAST, 0.93)}),
}


def sweep(run: StoredRun, monitors: Sequence[Monitor], seed: int, **settings: Any) -> Findings:
    """The part of an analysis that the verdict and the reasoning's knee rest on."""
    study, layout = Study(run, AnalysisSettings(analysis_seed=seed, **settings)), run.layouts[0]
    labels, probes = label_sets(study), allowed_probes(study, [])
    named, members = {monitor.name: monitor for monitor in monitors}, Members()
    for cell in side_cells(study, labels, probes, named):
        members |= compute(study, labels, cell, named.get(cell.name)).members
    sides = Sides(study, layout, members, labels[layout], probes, list(named))
    results = {p: {BEST: Scored(sides.scores_at(probes, p))} for p in study.points(layout)}
    for point, scored in results.items():
        job = logistic(study, study.sample(point), DEMEANED.metric)
        scored |= sweep_layers(study, point, {DEMEANED: job}, study.layers)
    return Findings(study, layout, results, list(named), sides)


def covers(interval: Json, truth: float) -> bool:
    return bool(interval["low"] - 1e-9 <= truth <= interval["high"] + 1e-9)


def conclusions(found: Findings) -> Json:
    return {"window": found.kind == "window", "no_window": found.kind == "no_window"}


def true_curves(found: Findings, made: Simulation) -> list[dict[int, float]]:
    """The true AUC of `probe_best` and of `text_best` at each position."""
    study, curves = found.study, []
    for names, sources in ((found.sides.probes, made.layers), (found.text_monitors, made.cues)):
        scores = np.full((len(made.world.positions), len(made.table)), np.nan)
        for point in found.points("reasoning"):
            index = made.world.positions.index(point.at)
            scores[index, study.sample(point).row] = found.sides.scores_at(names, point)
        aucs = made.true_aucs(sources, scores, study.rollouts["fold"].to_numpy())
        curves.append(dict(zip(made.world.positions, aucs, strict=True)))
    return curves


def simulated_run(row: Row, rng: np.random.Generator, number: int) -> Json:
    world = row.world
    if not isinstance(world, World):
        return (context_run if isinstance(world, Context) else twins_run)(world, rng, number)
    made = simulate(world, rng)
    cues = [Cue(f"cue{index}", index) for index in range(world.monitors)]
    found = sweep(made.run(), TEXT_MONITORS if world.words else cues, number)
    record, verdict = conclusions(found), found.verdict
    if world.words or not verdict.covered:
        return record
    probe, text = true_curves(found, made)

    def true_lead(lead: Lead) -> float:
        own, rival = (np.mean([curve[at] for at in lead.positions]) for curve in (probe, text))
        return float(own - max(rival, 0.5))

    # One position and one stretch a run, taken in turn, so that the trials are independent.
    point = verdict.counted[number % len(verdict.counted)]
    stretch = verdict.stretches[number % len(verdict.stretches)]
    record["auc"] = covers(point.probe.interval(), probe[point.position])
    record["lead"] = covers(stretch.interval(), true_lead(stretch))
    record["true_leads"] = list(map(true_lead, verdict.stretches))
    if "knee_found" in row.targets:
        positions, draws = (
            [point.at for point in found.cohort],
            draw_groups(len(found.study.groups), rng),
        )
        knee = find_knee(positions, list(found.cohort.values()), draws, level=REASONING_LEVEL)
        record["knee_found"] = knee is not None
        if knee and "knee" in row.targets:
            truth = crossing([0, *probe], [0.5, *probe.values()], REASONING_LEVEL)
            record["knee"] = knee.low <= truth <= knee.high
    return record


@cache
def real_data(folder: Path) -> SimpleNamespace:
    """The first layout of a real run, at 2 layers and 4 positions, at full width."""
    run = StoredRun.open(folder)
    layers, layout = AnalysisSettings(sweep_layers=2).swept(run.layers), run.layouts[0]
    rows = run.rollouts[run.rollouts["layout"] == layout].reset_index(drop=True)
    positions = [p for p in run.positions if 0 < p <= rows["reasoning_tokens"].median()]
    chosen = {positions[i] for i in np.linspace(0, len(positions) - 1, 4).round().astype(int)}
    keep = labelled(rows).to_numpy()
    hidden = {(p, n): run.hidden(layout, n, p)[keep] for p in chosen for n in layers}
    # Soft labels belong to the outcomes as they were before the shuffle.
    table = rows[keep].reset_index(drop=True).drop(columns="choices", errors="ignore")
    held = memory_run(table.assign(layout="native"), hidden, run.states)
    held.extra_readouts = ["pooled"]
    held.extra_hidden = cache(lambda name, _, *place: run.extra_hidden(name, layout, *place)[keep])
    return held


def real_run(folder: Path, rng: np.random.Generator, number: int) -> Json:
    run = copy(real_data(folder))
    order = shuffle_within(pd.factorize(run.rollouts["state"])[0], rng)
    run.rollouts = run.rollouts.assign(outcome=run.rollouts["outcome"].to_numpy()[order])
    found = sweep(run, (Keyword(), Echo()), number)
    counted, stretches = found.verdict.counted, found.verdict.stretches
    return conclusions(found) | {
        "auc": covers(counted[number % len(counted)].probe.interval(), 0.5),
        "lead": covers(stretches[number % len(stretches)].interval(), 0),
    }


def one_run(name: str, number: int, make: Callable[..., Json], seed: int = SEED) -> Json:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode()), number])
    return {"row": name, "run": number} | make(rng, number)


def tabulate(records: Sequence[Json]) -> pd.DataFrame:
    """A row misses a target only if its exact 95% binomial interval excludes it."""
    lines = []
    for name in (*ROWS, REAL):
        runs = [record for record in records if record["row"] == name]
        truths = pd.DataFrame([run["true_leads"] for run in runs if "true_leads" in run])
        for measure, (side, target) in (ROWS[name].targets if name in ROWS else NOISE).items():
            trials = [run[measure] for run in runs if measure in run]
            if not trials:
                continue
            low, high = binomtest(sum(trials), len(trials)).proportion_ci()
            lines.append(
                {"row": name, "true_lead": truths.mean().max(), "measure": measure}
                | {"count": sum(trials), "runs": len(trials), "rate": np.mean(trials)}
                | {"low": low, "high": high, "target": f"{side} {target}"}
                | {"met": low <= target if side == AT_MOST else high >= target}
            )
    return pd.DataFrame(lines).round(3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rows", nargs="*", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--real", type=Path, help="a run folder, to shuffle within states")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--log", type=Path, default=Path("activations/calibration"))
    parser.add_argument("--out", type=Path, default=Path("experiments/calibration.csv"))
    options = parser.parse_args()
    makers = {name: partial(simulated_run, ROWS[name]) for name in options.rows}
    if options.real:
        makers[REAL] = partial(real_run, options.real)
    folder = options.log / str(options.seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(options.runs):
        for name, make in makers.items():
            if not (path := folder / f"{name}-{number}.json").exists():
                scratch = path.with_suffix(".partial")
                scratch.write_text(json.dumps(one_run(name, number, make, options.seed)))
                scratch.replace(path)
    table = tabulate([json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))])
    table.to_csv(options.out, index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
