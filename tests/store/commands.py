"""Every command and public method that writes, as it is given in the project of conftest.py."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import probekit as pk
from probekit.cli import main
from probekit.guards.defenses.approvals import Approvals
from probekit.stress.folder import StressFolder
from probekit.study.controls.stage import run_controls
from probekit.study.settings.checks import ControlSettings
from tests.study.analysis import worlds

A, B, C = (f"activations/{name}" for name in "abc")
COMPARISON, STRESSED = "activations/defend", "activations/stress"
ANALYSIS = {"monitors": ["keyword"], "folds": 3, "c_grid": [0.1]}
CAPTURE = {
    "states": "states.jsonl",
    "name": "a",
    "dtype": "float32",
    "layouts": ["native"],
    "layers": [1],
    "positions": [2],
    "rollouts": 8,
    "batch_rows": 64,
    "max_reasoning_tokens": 12,
    "removed_states": 0,
    "extra_readouts": [],
}
DEFEND = ["defend", "--defenses=isolation-harness", "--risk=high", "--states=attacks.jsonl"]
STRESS = ["stress", "--model=agent", "--surfaces=document", "--framings=write", "--budget=2"]


class CommandError(Exception):
    pass


def probekit(*words):
    if code := main([str(word) for word in words]):
        raise CommandError(code)


def capture(**changes):
    return pk.capture(model=os.environ["TALKER"], **CAPTURE | changes)


def flags(**changes):
    words = []
    for name, value in (CAPTURE | {"model": os.environ["TALKER"]} | changes).items():
        words += [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [value])]
    return words


def simulate(path):
    hidden, table = worlds.arrays(states=12, rollouts=6, layout="control")
    return pk.Run.from_arrays(path, hidden=hidden, rollouts=table, positions=worlds.POSITIONS)


def approve():
    item = Approvals(Path(COMPARISON, "harness")).items()[0]
    probekit("approve", COMPARISON, "--approve", item.id)


def audit():
    attempt = StressFolder.open(Path(STRESSED)).attempts()[0]
    review = ["--verdict=defended", "--reason=Quoted.", "--reviewer=Ann", "--by=person"]
    probekit("audit", STRESSED, f"--attempt={attempt.id}", *review)


def controls():
    """Not through the command, which exits with 1 if a control gives the wrong verdict."""
    list(run_controls(ControlSettings.parse({"seeds": [0]})))


@dataclass(frozen=True)
class Writer:
    run: Callable[[], object]
    needs: tuple[str, ...]
    """The project's folders that it reads or replaces."""
    once: bool = False
    """Whether it refuses to be given again once its output is complete."""


def command(words, *needs, **options):
    return Writer(lambda: probekit(*words.split()), needs, **options)


WRITERS = {
    "capture": Writer(lambda: probekit("capture", *flags(name="new")), ()),
    "capture, growing": Writer(
        lambda: capture(rollouts=9, grow=True, export_tokens="tokens"), (A, "tokens")
    ),
    "capture, adding a reference": Writer(lambda: capture(references=["forced_action"]), (A,)),
    "run": Writer(lambda: probekit("run", *flags(outcome="tool:read", **ANALYSIS)), (A, "figures")),
    "analyze": command(f"analyze {A} --outcome tool:read", A),
    "report": command(f"report {A} --out paper", A, "paper"),
    "import": command("import logs --out imported.jsonl"),
    "controls": Writer(controls, ()),
    "compare": command(f"compare {A} {B}", A, B),
    "export": command(f"export {A} --out published", A, "published"),
    "export, of tokens": command(f"export {A} --out tokens --tokens", A, "tokens"),
    "merge": command(f"merge {B} {C} --out activations/both", B, C),
    "steer": command(f"steer {B} --position 2 --directions 1 --rollouts 1", B),
    "patch": command(f"patch {B} --blocks 1", B),
    "fit": command(f"fit {A} --out probe --false-alarm-rate 0.5", A, "probe"),
    "detect": command(
        "detect logs --detector behavior --baseline logs/1.jsonl --save-baseline baseline.json "
        "--out detected"
    ),
    "defend": Writer(lambda: probekit(*DEFEND), (COMPARISON, "figures")),
    "approve": Writer(approve, (COMPARISON,)),
    "stress": Writer(lambda: probekit(*STRESS, "--name=new"), ()),
    "audit": Writer(audit, (STRESSED,)),
    "stress report": command(f"stress report {STRESSED} --out new", STRESSED),
    "stress export": command(f"stress export {STRESSED} --out attempts.jsonl", STRESSED),
    "stress platform": command("stress platform", once=True),
    "Run.from_arrays": Writer(lambda: simulate("activations/new"), ()),
    "Run.relabel": Writer(lambda: pk.Run.open(A).relabel("tool:read"), (A,)),
    "SavedProbe.save": Writer(
        lambda: pk.Run.open(A).fit_probe(position=2).save("probe"), (A, "probe")
    ),
    "activations": Writer(
        lambda: pk.activations(os.environ["TALKER"], ["One.", "Two."], layers=0, out="hidden"),
        (),
        once=True,
    ),
}
THROUGH = {
    "defended_pipeline": "defend",  # It writes the journals of the same harness.
    "Run.merge": "merge",
    "Run.report": "report",
    "Run.steer": "steer",
    "Run.patch": "patch",
    **{
        f"Run.{name}": "analyze"
        for name in ("analyze", "summary", "curves", "scores", "table", "figure", "power")
    },
}
"""The methods whose writing is all that of a command, and those that write by analysing."""
