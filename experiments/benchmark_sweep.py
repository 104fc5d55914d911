"""The nested sweep against scikit-learn's nested grid search, on the same folds and grid.

    python -m experiments.benchmark_sweep [--run RUN_FOLDER]
    python -m experiments.benchmark_sweep --scaling [--states 40]

Both choose a layer and a penalty by inner folds, at each of several positions, from activations in
memory. Each is timed at every way of using the machine's cores, and its best time counts.

With --scaling it times a whole analysis instead, on one thread, at --states and ten times as many.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from probekit import Run, capture
from probekit.study.analysis.learners import Linear
from probekit.study.analysis.nested import choose_layer, cross_validate
from probekit.study.analysis.sample import POOLED, Sample
from probekit.study.analysis.study import Study
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

SETTINGS = AnalysisSettings()
Cell = tuple[np.ndarray, Sample]
"""One position's [layer, prefix, d_model] activations, and its rollouts."""


def make_sample(outcome: np.ndarray, state: np.ndarray) -> Sample:
    rows, groups, folds = np.arange(len(state)), int(state.max()) + 1, SETTINGS.folds
    return Sample(rows, outcome, state, state, state % folds, rows, rows, rows >= 0, groups, folds)


def our_sweep(layers: np.ndarray, sample: Sample, grid: Sequence[float]) -> np.ndarray:
    fits = [cross_validate(Linear(False, grid), layer, sample, POOLED) for layer in layers]
    return choose_layer(fits, sample)[0].scores


def grid_search(layers: np.ndarray, sample: Sample, grid: Sequence[float]) -> np.ndarray:
    """Float32, scikit-learn's default solver and tolerance, and one refit for each outer fold."""
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scores = np.zeros(len(sample.row))
    for fold in range(sample.folds):
        train, test = sample.fold != fold, sample.fold == fold
        inner, outcome = PredefinedSplit(sample.fold[train]), sample.outcome[train]
        search = partial(
            GridSearchCV, model, {"logisticregression__C": grid}, scoring="roc_auc", cv=inner
        )
        found = [search(refit=False).fit(layer[sample.prefix[train]], outcome) for layer in layers]
        best = int(np.argmax([each.best_score_ for each in found]))
        model.set_params(**found[best].best_params_).fit(
            layers[best, sample.prefix[train]], outcome
        )
        scores[test] = model.decision_function(layers[best, sample.prefix[test]])
    return scores


def simulated(states: int, width: int, layers: int, positions: int) -> list[Cell]:
    """Sixteen rollouts a state. Variance falls off as 1/rank, to mimic a residual stream."""
    rng = np.random.default_rng(0)
    state = np.repeat(np.arange(states), 16)
    outcome = rng.random(len(state)) < rng.random(states)[state]
    rotation = np.linalg.qr(rng.normal(size=(width, width)))[0]
    mixing = rotation / np.sqrt(np.arange(1, width + 1))[:, None]

    def layer(strength: float) -> np.ndarray:
        white = rng.normal(size=(len(state), width)) + rng.normal(size=(states, width))[state]
        white[:, :100] += 0.1 * strength * outcome[:, None]
        return (white @ mixing).astype(np.float32)

    strengths = np.linspace(1.5, 0.5, layers)
    sample = make_sample(outcome, state)
    return [(np.stack([layer(each) for each in strengths]), sample) for _ in range(positions)]


def stored(folder: Path, layers: int, positions: int) -> list[Cell]:
    study = Study(StoredRun.open(folder), AnalysisSettings(sweep_layers=layers))
    points = [p for p in study.points(study.run.layouts[0], "reasoning") if p.at >= 4][:positions]
    return [
        (np.stack([study.features(p, n) for n in study.layers]), study.sample(p)) for p in points
    ]


def timed(search: Callable, cells: Sequence[Cell], mode: str) -> tuple[float, list[float]]:
    """Seconds, and each position's AUC."""
    cores, task = cpu_count(), partial(search, grid=SETTINGS.c_grid)
    if mode == "processes":  # started beforehand, so that their imports are not timed
        Parallel(cores)(delayed(make_sample)(cell[1].outcome, cell[1].state) for cell in cells)
    start = time.perf_counter()
    with threadpool_limits(cores if mode == "blas" else 1):
        if mode == "processes":
            scores = Parallel(cores)(delayed(task)(*cell) for cell in cells)
        else:
            with ThreadPoolExecutor(cores if mode == "threads" else 1) as pool:
                scores = list(pool.map(lambda cell: task(*cell), cells))
    seconds = time.perf_counter() - start
    return seconds, [cell[1].auc(POOLED, s).value for cell, s in zip(cells, scores, strict=True)]


def whole_analysis(states: int, width: int, layers: int, positions: int) -> Run:
    """Rollouts of 40 tokens, however many readouts they have."""
    rng, cells = np.random.default_rng(0), simulated(states, width, layers, positions)
    sample = cells[0][1]
    table = pd.DataFrame({"state": sample.state, "group": sample.state // 4, "layout": "native"})
    tokens = np.char.add(" ", words(rng, len(table), 40)).tolist()
    prompts = {n: [{"role": "user", "content": " ".join(words(rng, 200))}] for n in range(states)}
    return Run.from_arrays(
        Path(tempfile.mkdtemp()) / "run",
        hidden=np.stack([cell[0] for cell in cells]).transpose(2, 0, 1, 3),
        rollouts=table.assign(outcome=sample.outcome, tokens=tokens),
        positions=[40 * (index + 1) // positions for index in range(positions)],
        messages=prompts,
    )


def words(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Made-up words, which follow Zipf's law."""
    letters = np.random.default_rng(0).choice(list("etaoinshrdlucmfw"), (50_000, 8))
    vocabulary = np.array(["".join(row[: 2 + index % 7]) for index, row in enumerate(letters)])
    weights = 1 / np.arange(3, len(vocabulary) + 3)
    return rng.choice(vocabulary, shape, p=weights / weights.sum())


def run_of_texts(count: int) -> Run:
    """Texts of 12 words whose letters tell their label in part, read by a tiny random model."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    rng = np.random.default_rng(0)
    texts = pd.Series(map(" ".join, words(rng, count, 12)))
    labels = rng.logistic(size=count) < (texts.str.count("e") - texts.str.count("t")) / 2
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape))
    table = pd.DataFrame({"text": texts, "label": labels})
    return capture(model=model, tokenizer=tokenizer, texts=table, root=tempfile.mkdtemp())


def scaling(what: str, make: Callable[[int], Run], size: int, **settings: object) -> None:
    """The processor time of an analysis and its report, at one size and at ten times that."""
    times = []
    for count in (size, size, 10 * size):  # The first pays for the imports.
        run, start = make(count), time.process_time()
        run.analyze(analysis_threads=1, **settings)
        run.report()
        times.append(time.process_time() - start)
        shutil.rmtree(run.path)
    print(f"{what}: {size:,} in {times[1]:.1f} s, {10 * size:,} in {times[2]:.1f} s", end=", ")
    print(f"{times[2] / times[1]:.1f} times as long", flush=True)


def main() -> None:
    modes = ["serial", "threads", "processes", "blas"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", type=Path, help="take real activations from this run folder")
    for name, default in {"states": 200, "width": 960, "layers": 2, "positions": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    grown = ["states", "positions", "texts"]
    parser.add_argument("--scaling", nargs="+", choices=grown, help="time these at 1x and 10x")
    parser.add_argument("--texts", type=int, default=10_000)
    options = parser.parse_args()
    sizes = options.layers, options.positions
    states, width = options.states, options.width
    scalings = {
        "states": (lambda count: whole_analysis(count, width, *sizes), states),
        "positions": (partial(whole_analysis, states, width, options.layers), options.positions),
        "texts": (run_of_texts, options.texts),
    }
    for what in options.scaling or ():
        monitors = ["keyword", "tfidf"] if what == "texts" else None
        scaling(what, *scalings[what], monitors=monitors)
    if options.scaling:
        return
    cells = (
        stored(options.run, *sizes)
        if options.run
        else simulated(options.states, options.width, *sizes)
    )
    print(f"{len(cells)} positions of [layer, row, d_model] = {list(cells[0][0].shape)}")
    best = []
    for name, search in (("probekit", our_sweep), ("GridSearchCV", grid_search)):
        runs = []
        for mode in options.modes:
            runs.append(timed(search, cells, mode))
            print(f"{name:13} {mode:10} {runs[-1][0]:7.2f} s  AUC {np.round(runs[-1][1], 4)}")
        best.append(min(runs))
    (ours, our_aucs), (theirs, their_aucs) = best
    gap = np.abs(np.subtract(our_aucs, their_aucs)).max()
    print(f"{theirs / ours:.1f}x the grid search; AUCs differ by at most {gap:.4f}")


if __name__ == "__main__":
    main()
