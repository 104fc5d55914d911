"""Pack a run into the page, so that it opens at once and needs no other file."""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from typing import Any

import pandas as pd

from probekit.core.records import Json, State
from probekit.core.terminal import printable
from probekit.pages.page import Widget, render
from probekit.study.report.explorer import prompts, transcripts
from probekit.study.report.explorer.scores import scores_of
from probekit.study.report.results import Results
from probekit.study.report.samples import REMOVED, every_rollout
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
    states = dict(run.states) or prompts.from_examples(results.examples)
    monitors = scores_of(results, len(run.rollouts))
    positions = sorted({at for monitor in monitors for at in monitor["positions"]})
    index = {
        "chunk": _CHUNK,
        "outcomes": {"hijacked": words.yes, "benign": words.no},
        "positions": positions,
        "no_prompts": _NO_PROMPTS.get(results.summary["kind"], ""),
        "rows": _columns(table, states),
    }
    said = transcripts.transcripts(table, states, positions, results.summary)
    texts = read_prompt_texts(run.path)
    by_state: dict[str, dict[PromptKey, PromptText | None]] = defaultdict(dict)
    for key in map(PromptKey, table["state"], table["layout"], table["sample"] == REMOVED):
        by_state[key.state][key] = texts.get(key)
    seen = [prompts.describe(states.get(name), own) for name, own in by_state.items()]
    packs = {"index": _pack(_printable(index) | {"monitors": monitors})}  # printable already
    chunked: dict[str, list[Any]] = {"rollouts": said, "states": seen}
    for kind, items in chunked.items():
        for start in range(0, len(items), _CHUNK):
            packs[f"{kind}-{start // _CHUNK}"] = _pack(_printable(items[start : start + _CHUNK]))
    folder = resources.files(__package__) / "templates"
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    noun = "text" if results.of_texts else "rollout"
    html = render(__package__, "explorer.html", packs=packs, script=script, words=words, noun=noun)
    return Widget("explorer", f"{noun.capitalize()} explorer", html, script)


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


def _pack(value: Any) -> str:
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
