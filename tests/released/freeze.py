"""Record what a release promises: `python -m tests.released.freeze`, once for each version.

A folder that a released version wrote is never written again. Later versions must open it as it is.
"""

import argparse
import contextlib
import inspect
import json
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

import probekit as pk
from probekit.cli import main
from probekit.cli.parser import build_parser

HERE = Path(__file__).parent
UNPROMISED = {
    "watch",
    "follow_tokens",
    "check",
    "score",
    "stops",
    "set_fit_request",
    "set_score_request",
}
"""Members that the docs do not describe."""
QUICK = {"monitors": ["echo"], "folds": 3, "c_grid": [0.1], "transfer": []}


def commands(parser):
    """Every command's full name and parser, the nested ones too."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for own in action.choices.values():
                yield own.prog, own
                yield from commands(own)


def interface():
    """Every command's flags and their choices, and every public callable's arguments, in order."""
    found = {
        name: sorted(
            f"{flag} {choice}".strip()
            for action in parser._actions
            for flag in action.option_strings
            for choice in action.choices or [""]
        )
        for name, parser in commands(build_parser())
    }
    for name in pk.__all__:
        item = getattr(pk, name)
        bases = [c for c in getattr(item, "__mro__", ()) if c.__module__.startswith("probekit")]
        own = {key: value for base in reversed(bases) for key, value in vars(base).items()}
        keys = (key for key in own if not key.startswith("_") and key not in UNPROMISED)
        members = {f"{name}.{key}": getattr(item, key) for key in keys}
        for key, member in ({name: item} | members).items():
            found[key] = []
            with contextlib.suppress(TypeError, ValueError):
                found[key] = list(inspect.signature(member).parameters)
    return dict(sorted(found.items()))


def contents(folder):
    """What the public interface reads from a release's files."""
    found = {}
    for name in ("captured", "arrays"):
        run = pk.Run.open(folder / name)
        found[name] = json.loads(run.rollouts.to_json(orient="columns"))
        for layout in run.layouts:
            for layer in run.layers:
                for at in run.positions:
                    found[f"{name} {layout} {layer} {at}"] = _sum(run.hidden(layout, layer, at))
                for at in run.readouts:
                    hidden = run.context_hidden(layout, layer, at)
                    found[f"{name} {layout} {layer} {at}"] = _sum(hidden)
    run = pk.Run.open(folder / "captured")
    probe = run.load_probe(folder / "probe")
    found["probe"] = _sum(probe.score(run.hidden("native", probe.layer, 0)))
    if (folder / "best_probe").exists():  # Releases from 0.3.0 on have these too.
        found["best_probe"] = _sum(run.score(run.load_probe(folder / "best_probe"), "native", 2))
        exported = pk.Run.open(folder / "exported")
        found["exported"] = json.loads(exported.rollouts.to_json(orient="columns"))
        found["exported curves"] = _sum(exported.table("curves")["value"].to_numpy())
    return found


def _sum(values):
    """Weighted by place, so that a change of order shows."""
    return float(np.nansum(values.ravel() * np.sqrt(np.arange(1, values.size + 1))))


def freeze(out):
    from transformers import AutoTokenizer

    from tests.tiny import SMOL, state, talker, write_states

    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        write_states(Path("logs.jsonl"), map(state, range(6)))
        assert main(["import", "logs.jsonl", "--out", "states.jsonl"]) == 0
        run = pk.capture(
            model=talker(tokenizer),
            tokenizer=tokenizer,
            states="states.jsonl",
            layouts=["native"],
            layers=[1],
            positions=[0, 2],
            sentences=1,
            max_reasoning_tokens=12,
            references=["forced_action", "ceiling"],
            reference_positions=[2],
            continuations=2,
        )
        run.analyze(**QUICK)
        run.fit_probe(position=2).save(out / "probe")
        run.fit_probe(position=2, probe="best").save(out / "best_probe")
        assert main(["export", str(run.path), "--out", str(out / "exported")]) == 0
        shutil.copy("states.jsonl", out)
        shutil.copytree(run.path, out / "captured", ignore=shutil.ignore_patterns("cache", ".lock"))
        table = run.rollouts[["state", "group", "layout", "outcome", "tokens"]]
        hidden = np.stack([run.hidden("native", 1, at)[:, None, :4] for at in (0, 2)], axis=1)
        pk.Run.from_arrays(out / "arrays", hidden=hidden, rollouts=table, positions=[0, 2])
    (out / "contents.json").write_text(json.dumps(contents(out)) + "\n")
    (out / "interface.json").write_text(json.dumps(interface(), indent=0) + "\n")


if __name__ == "__main__":
    freeze(HERE.resolve() / metadata.version("probekit"))
