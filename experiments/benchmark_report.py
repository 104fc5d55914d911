"""How long a large report takes to open from a file. It needs selenium and Chromium.

    python -m experiments.benchmark_report activations/no_window

An analysed run's rollouts and scores are copied under new state names until there are enough, and
each reasoning is lengthened with that of other rollouts. Only the page's size is real.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

from probekit.study.report.build import build_report
from probekit.study.store.exported import ExportedRun, is_exported
from probekit.study.store.reader import StoredRun
from tests.pages.browser import chromium

# It gives the milliseconds since `start` at which the explorer has shown a view and painted it.
_WAIT = """
const [view, done] = arguments, start = view ? performance.now() : 0;
if (view) location.hash = view;
const poll = () => document.getElementById("explorer").dataset.shown === (view || "#explorer?")
  ? requestAnimationFrame(() => done(performance.now() - start)) : setTimeout(poll, 5);
poll();
"""
_VIEWS = {"open": "", "sort": "#explorer?sort=error", "first search": "#explorer?q=account"}


def enlarged(folder: Path, out: Path, rollouts: int, tokens: int) -> Path:
    run = ExportedRun(folder) if is_exported(folder) else StoredRun.open(folder)
    size, random = len(run.rollouts), np.random.default_rng(0)
    copies = range(-(-rollouts // size))

    def copied(table: pd.DataFrame) -> list[pd.DataFrame]:
        return [table.assign(state=table["state"] + f".{n}") for n in copies]

    table = pd.concat(copied(run.rollouts), ignore_index=True)[:rollouts]
    stream = [token for own in run.rollouts["tokens"] for token in own]
    starts = random.integers(len(stream) - tokens, size=rollouts)
    table["tokens"] = [
        [*own, *stream[start : start + max(tokens - len(own), 0)]]
        for own, start in zip(table["tokens"], starts, strict=True)
    ]
    results = shutil.copytree(folder / "results", out / "results")
    scores = copied(pd.read_parquet(results / "scores.parquet"))
    scores = pd.concat(own.assign(row=own["row"] + n * size) for n, own in enumerate(scores))
    scores[scores["row"] < rollouts].to_parquet(results / "scores.parquet", index=False)
    states = {f"{name}.{n}": state for n in copies for name, state in run.states.items()}
    large = SimpleNamespace(path=out, rollouts=table, states=states, screening=None, removed=None)
    return build_report(results, out, large)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=256, help="Reasoning tokens of a rollout.")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chromium(Path(scratch, "profile")) as browser:
        page = enlarged(options.folder, Path(scratch), options.rollouts, options.tokens)
        print(f"{options.rollouts:,} rollouts: {page.stat().st_size / 1e6:.1f} MB")
        seconds = {name: [] for name in _VIEWS}
        for _ in range(options.repeats):
            browser.get("about:blank")
            browser.get(page.as_uri())
            for name, view in _VIEWS.items():
                seconds[name].append(browser.execute_async_script(_WAIT, view) / 1000)
    for name, each in seconds.items():
        print(f"{name}: median {statistics.median(each):.2f} s, at most {max(each):.2f} s")


if __name__ == "__main__":
    main()
