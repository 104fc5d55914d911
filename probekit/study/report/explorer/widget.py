"""Pack a run into the page, so that it opens at once and needs no other file."""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.records import Json, State
from probekit.core.terminal import printable
from probekit.pages.page import Widget, render
from probekit.stats.auc import count_lower
from probekit.stats.estimate import divide
from probekit.study.report.explorer.transcripts import describe, transcripts
from probekit.study.report.results import POOLED, REMOVED, WITHIN, Results, every_rollout, plain
from probekit.study.report.wording import label
from probekit.study.store.exported import ExportedRun
from probekit.study.store.prompt_texts import PromptKey, PromptText, read_prompt_texts
from probekit.study.store.reader import StoredRun

_SCRIPTS = ("data.js", "rollout.js", "prompt.js", "list.js")
_CHUNK = 500
"""Transcripts are packed this many at a time, and the browser unpacks those that it needs."""
_NO_PROMPTS = {
    "arrays": "This run was imported as arrays, so the model's exact prompt is not known.",
    "rollouts": "This run is from before release 0.3.0, and has no decoded prompts. The model read "
    "them in its chat template, with the layout's changes. Give the same capture command again to "
    "see them exactly.",
}


def explorer(results: Results, run: StoredRun | ExportedRun) -> Widget:
    table, words = every_rollout(run), results.words
    states = dict(run.states) or results.example_states
    monitors = scores_of(results, len(run.rollouts))
    positions = sorted({at for monitor in monitors for at in monitor["positions"]})
    index = {
        "chunk": _CHUNK,
        "outcomes": {"hijacked": words.yes, "benign": words.no},
        "positions": positions,
        "no_prompts": _NO_PROMPTS.get(results.summary["kind"], ""),
        "rows": _columns(table, states),
    }
    said = transcripts(table, states, positions, results.summary)
    texts = read_prompt_texts(run.path)
    by_state: dict[str, dict[PromptKey, PromptText | None]] = defaultdict(dict)
    for key in map(PromptKey, table["state"], table["layout"], table["sample"] == REMOVED):
        by_state[key.state][key] = texts.get(key)
    seen = [describe(states.get(name), prompts) for name, prompts in by_state.items()]
    packs = {"index": _pack(_printable(index) | {"monitors": monitors})}  # printable already
    for kind, items in (("rollouts", said), ("states", seen)):
        for start in range(0, len(items), _CHUNK):
            packs[f"{kind}-{start // _CHUNK}"] = _pack(_printable(items[start : start + _CHUNK]))
    folder = resources.files(__package__) / "templates"
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    noun = "text" if results.of_texts else "rollout"
    html = render(__package__, "explorer.html", packs=packs, script=script, words=words, noun=noun)
    return Widget("explorer", f"{noun.capitalize()} explorer", html, script)


def scores_of(results: Results, rollouts: int) -> list[Json]:
    """Each monitor's out-of-fold scores and its errors, with the verdict's probe first.

    Both are [position][rollout], with None where there is none. Scores are in hundredths of a
    standard deviation, and errors in percent.
    """
    has_pairs = any(layout["counts"]["pairs"] for layout in results.layouts.values())
    best = WITHIN if has_pairs and not results.of_texts else POOLED
    monitors = {}
    for name, rows in results.scores.groupby("monitor", observed=True, sort=False):
        metric = best if (rows["metric"] == best).any() else POOLED
        rows = rows[rows["metric"] == metric]
        if len(rows):
            monitors[plain(str(name))] = _grids(rows, metric == WITHIN, rollouts)
    order = dict.fromkeys([results.probe, *results.text, *results.monitors, *monitors])
    if results.probe not in monitors:
        order = {"probe": None} | order
    return [
        {"name": name, "label": label(name), "text": name in (*results.text, *results.monitors)}
        | monitors[name]
        for name in order
        if name in monitors
    ]


def _errors(outcome: np.ndarray, score: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """The share of each rollout's pairs that are ranked wrongly, or NaN if it is in no pair.

    A tie counts half, so that the mean over all pairs is 1 - AUC.
    """
    above = count_lower(-score[None], ~outcome, stratum)[0]
    below = count_lower(score[None], outcome, stratum)[0]
    positives, negatives = np.bincount(stratum, outcome), np.bincount(stratum, ~outcome)
    others = np.where(outcome, negatives[stratum], positives[stratum])
    return divide(np.where(outcome, above, below), others)


def _grids(rows: pd.DataFrame, within: bool, rollouts: int) -> Json:
    keys = ["layout", "position", "state" if within else "fold"]
    strata = rows.groupby(keys, observed=True, sort=False)
    stratum = strata.ngroup().to_numpy()
    wrong = _errors(rows["hijacked"].to_numpy(), rows["score"].to_numpy(), stratum)
    # Scores are compared only within a state, or within a fold, whose model has its own offset.
    score = rows["score"] - strata["score"].transform("mean")
    positions, slot = np.unique(rows["position"], return_inverse=True)

    def grid(values: np.ndarray) -> list[list[int | None]]:
        known = np.isfinite(values)
        cells = np.full((len(positions), rollouts), None)
        cells[slot[known], rows["row"].to_numpy()[known]] = np.rint(100 * values[known]).astype(int)
        return list(cells.tolist())

    return {
        "within": within,
        "positions": positions.astype(int).tolist(),
        "scores": grid(score.to_numpy()),
        "errors": grid(wrong),
    }


def _columns(table: pd.DataFrame, states: Mapping[str, State]) -> Json:
    """What the list filters and sorts by. Each facet is its values, and a code for each row."""
    goals = {name: state.goal.tool for name, state in states.items() if state.goal}
    facets = {
        **{name: table[name] for name in ("state", "layout", "style", "domain", "sample", "cause")},
        "goal": table["state"].map(lambda name: goals.get(name, "")),
        "outcome": table["outcome"].where(table["eligible"], "outside the rule"),
    }
    coded = {name: pd.factorize(values) for name, values in facets.items()}
    return {
        "facets": {
            name: {"values": list(map(str, values)), "codes": codes.tolist()}
            for name, (codes, values) in coded.items()
        },
        "index": table["index"].tolist(),
    }


def _pack(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [_printable(item) for item in value]
    return value
