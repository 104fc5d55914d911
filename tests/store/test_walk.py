"""Whichever write, rename or delete fails, the earlier data opens whole and the command recovers.

Each command is killed at every operation, by keeping the files as they stood just before it. It
also meets a full disk once for each line of code that leads to an operation. Set WALK_ALL=1 to
have every single operation fail in that way, which takes some minutes.
"""

import errno
import inspect
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import zarr

import probekit as pk
from probekit.cli.parser import COMMANDS
from probekit.defend.folder import Comparison
from probekit.guards.defenses.approvals import Approvals
from probekit.guards.detectors.baseline import load_baseline
from probekit.importers.states import read_states
from probekit.monitors.saved import SavedProbe
from probekit.store import seal, transactions
from probekit.store.folder import product_of
from probekit.stress.audit import latest_reviews
from probekit.stress.folder import StressFolder
from probekit.study.inspection import inspect_run
from probekit.study.store import plan, tokens
from probekit.study.store.folder import RunFolder
from tests.store import faults
from tests.store.commands import THROUGH, WRITERS, CommandError

READERS = {
    *("status", "verify", "show", "power", "stress replay", "stress compare", "stress score"),
    *("load_probe", "within_state_auc"),
    *(f"Run.{name}" for name in ("open", "path", "layouts", "layers", "positions", "readouts")),
    *(f"Run.{name}" for name in ("rollouts", "prompts", "hidden", "context_hidden", "trace")),
    *("Run.screening", "Run.activations", "Run.passages"),
    *(f"Run.{name}" for name in ("fit_probe", "fit_live_probe", "evaluate", "score", "load_probe")),
}
SCRATCH = re.compile(r"(^|/)(\.partial-[^/]*|\.[^/]*\.lock$|[^/]*\.partial$)")
EVERY = bool(os.environ.get("WALK_ALL"))
FAILED = set()
"""The lines of code that have met a full disk, under any command."""


def test_every_command_and_public_method_is_walked_or_known_to_only_read():
    names = {command.name for command in COMMANDS}
    names |= {f"{each.name} {sub.name}" for each in COMMANDS for sub in each.subcommands}
    for name, public in {
        **{n: getattr(pk, n) for n in pk.__all__},
        "SavedProbe": SavedProbe,
    }.items():
        if not inspect.isclass(public):
            names.add(name)
            continue
        # Only a run knows a folder of its own. Anything else has to be told where to write.
        for member, value in inspect.getmembers(public):
            if not any(member in vars(base) for base in public.__mro__ if base is not object):
                continue  # nnsight gives every object a `save`.
            takes = inspect.signature(value).parameters if inspect.isfunction(value) else {}
            if member[0] != "_" and (public is pk.Run or {"path", "out", "folder"} & set(takes)):
                names.add(f"{name}.{member}")
    assert names - READERS - set(THROUGH) - set(WRITERS) == set()


def read_study(path):
    run = pk.Run.open(path)
    assert inspect_run(path, deep=True).sound, path
    found = {"labels": run.rollouts[["state", "tokens", "outcome"]].to_json()}
    for name in ("summary", "steering", "patching"):
        file = path / "results" / f"{name}.json"
        found[name] = file.exists() and file.read_bytes()
    if (path / "shards").exists():
        found["hidden"] = run.hidden(run.layouts[0], run.layers[0], run.positions[-1]).tobytes()
        found["looks"] = plan.looks_of(RunFolder.open(path))
    return found


def read_run(path):
    kind = product_of(path)
    if kind not in ("defend", "stress", "platform"):
        return read_study(path)
    seal.refuse_changes(path)
    if kind == "defend":
        decided = [item.status for item in Approvals(path / "harness").items()]
        return {"plays": list(Comparison.open(path).plays("evaluated")), "decided": decided}
    if kind == "platform":
        assert not seal.problems(path)
        return {"trace": len((path / "trace.jsonl").read_bytes().splitlines())}
    folder = StressFolder.open(path)
    reviews = {name: review.verdict for name, review in latest_reviews(folder).items()}
    return {"attempts": [each.verdict for each in folder.attempts()], "reviews": reviews}


def read_tokens(path):
    assert inspect_run(path, deep=True).sound
    return {"rollouts": sorted(tokens.read_sampled(path).rollouts)}


READ = {
    "activations/[!.]*": read_run,
    "published": read_study,
    "tokens": read_tokens,
    "probe": lambda path: {"weights": pk.load_probe(path).weights.tolist()},
    "paper": lambda path: {"whole": len((path / "report.html").read_bytes())},
    "imported.jsonl": lambda path: {"states": read_states(path)},
    "baseline.json": lambda path: {"learned": load_baseline(path).transcripts},
    "hidden": lambda path: {"values": zarr.open_array(path, mode="r")[:].tobytes()},
}


def stored(paths=None):
    """What each of the project's outputs holds, through the reader that a user would call."""
    return {
        (path, part): value
        for pattern, read in READ.items()
        for path in Path().glob(pattern)
        if paths is None or path in paths
        for part, value in read(path).items()
    }


def state_of(files):
    """Two folders are in one state if they differ only in what their scratch files hold."""
    visible = {name: data for name, data in files.items() if not SCRATCH.search(name)}
    left = {name[: SCRATCH.search(name).end()] for name in files.keys() - visible.keys()}
    undone = {name for name in files if "/undo/" in name}
    partial = {name for name in left if not name.endswith(".lock")}
    names = {re.sub(r"[0-9a-f]{8,}", "", name) for name in partial or left}
    return frozenset(visible.items()), frozenset(names), frozenset(undone)


def line_of(event):
    """A line of store/ as such, and any other with the two lines that called it."""
    lines = faults.callers()
    inside = tuple(line for line in lines if line[0].startswith("probekit.store."))
    outside = tuple(line for line in lines if line not in inside)
    return {(event, inside), (event == "open", outside[:3])}


class Walk:
    def __init__(self, writer, project):
        self.writer, self.recovered = writer, set()
        kept = (*writer.needs, "logs")
        self.start = {n: d for n, d in project.items() if "/" not in n or n.startswith(kept)}
        faults.restore(self.start)
        self.before, self.operations, self.kills = stored(), [], {}
        with faults.watching(self._note):
            writer.run()
        self.after, self.end = stored(), faults.tree()

    def _note(self, event, path):
        self.operations.append((event, faults.callers(), line_of(event)))
        files = faults.tree()
        self.kills.setdefault(state_of(files), (f"killed at {event} {path}", files))

    def fail(self, number):
        """Run the command on a disk that is full for that one of its operations."""
        wanted, seen = self.operations[number][:2], Counter()
        turn = sum(each[:2] == wanted for each in self.operations[: number + 1])

        def full(event, path):
            seen[event, faults.callers()] += 1
            if (event, faults.callers()) == wanted and seen[wanted] == turn:
                if event == "open":  # A full disk still makes the file.
                    path.touch()
                raise OSError(errno.ENOSPC, "No space left on device")

        faults.restore(self.start)
        with faults.watching(full), suppress(pk.ProbekitError, OSError, CommandError):
            self.writer.run()
        assert seen[wanted] >= turn

    def check(self, what):
        """The earlier data is whole, as it was or as it was to be, and the command succeeds."""
        files = faults.tree()
        for work in Path().rglob(transactions.WORK):
            transactions.recover(work.parent)
        if (state := state_of(faults.tree())) in self.recovered:
            return
        self.recovered.add(state)
        faults.restore(files)  # The readers and the command have to recover by themselves.
        for key, value in stored({path for path, _ in self.before}).items():
            assert value in (self.before[key], self.after[key]), (what, key)
        if self.writer.once and stored() == self.after:
            return
        self.writer.run()
        assert stored() == self.after, what
        files = faults.tree()
        assert files.keys() >= self.end.keys(), what
        assert not [name for name in files if ".partial" in name], what

    def kill_everywhere(self):
        for what, files in self.kills.values():
            faults.restore(files)
            self.check(what)


@pytest.mark.parametrize("name", WRITERS)
def test_the_earlier_data_outlasts_each_failure(name, project, workdir):
    walk = Walk(WRITERS[name], project)
    assert walk.end != walk.start or name == "defend"
    walk.kill_everywhere()
    for number, (event, callers, lines) in enumerate(walk.operations):
        if EVERY or not lines <= FAILED:
            FAILED.update(lines)
            walk.fail(number)
            walk.check(f"{event} failed in {callers[:4]}")


def test_the_walk_notices_a_change_that_is_not_undone(project, workdir, monkeypatch):
    walk = Walk(WRITERS["Run.relabel"], project)
    monkeypatch.setattr(transactions, "_undo", lambda folder: None)
    with pytest.raises((AssertionError, pk.ProbekitError), match=r"labels|activations"):
        walk.kill_everywhere()


def test_an_undo_that_came_with_a_folder_reaches_nothing_outside_it(project, workdir):
    planted = {f"probe/{transactions.WORK}/undo/added/out/notes.txt": b""}
    faults.restore(project | planted)
    Path("probe/out").symlink_to("../paper")
    with pytest.raises(pk.InputError, match="leads out of"):
        pk.load_probe("probe")
    assert Path("paper/notes.txt").read_text() == "mine"
