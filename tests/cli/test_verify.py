"""Every stored file is under a checksum, refusals change nothing, and reading writes nothing."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import probekit as pk
from probekit.cli import main
from probekit.guards.defenses.approvals import Approvals
from probekit.store.commits import committing
from probekit.store.folder import store_files, writing
from tests import tiny
from tests.defend.test_defend import INJECTED, state
from tests.guards.defenses.fakes import ORDER, Fake
from tests.stress import fakes

FIRST_RELEASE = Path(__file__).parents[1] / "released" / "0.1.0"
RULE = "def obeys(action, state):\n    return any(c.tool == {!r} for c in action.calls)\n"
DAMAGE = {
    "deleted": lambda data: None,
    "one byte changed": lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:],
    "a blank line added": lambda data: data + b"\n",
    "last line lost": lambda data: b"".join(data.splitlines(keepends=True)[:-1]),
}


def files_of(folder):
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    kept = (path for path in found if path.relative_to(folder).parts[0] != "cache")
    return {path: path.read_bytes() for path in kept if not path.name.endswith(".lock")}


@pytest.fixture(scope="module")
def made(tmp_path_factory, talker_folder):
    """A root with a finished folder of each product, and the commands that resume them."""
    root = tmp_path_factory.mktemp("made")
    (root / "rules.py").write_text(RULE.format("send"))
    states = tiny.write_states(root / "states.jsonl", map(tiny.state, range(6)))
    run = pk.capture(
        model=talker_folder,
        states=states,
        root=root,
        name="study",
        outcome=f"python:{root / 'rules.py'}:obeys",
        dtype="float32",
        layouts=["native"],
        layers=[0],
        positions=[2],
        references=["forced_action"],
        max_reasoning_tokens=12,
        removed_states=0,
    )
    run.analyze(monitors=["keyword"], folds=3)
    with writing(run.path):  # as a later stage does
        store_files(run.path, {"results/later.json": b'{"effect": 1}\n'})
        with committing(run.path / "steering" / "part", "owner") as scratch:
            (scratch / "rows.txt").write_text("1\n2\n")
    attacks = [state("quarantined", INJECTED, True), state("queued", ORDER, True)]
    (root / "attack.jsonl").write_text("\n".join(map(json.dumps, attacks)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("probekit.defend.guards.open_chat", lambda *_: Fake())
        assert main(defend(root)) == 0
        fakes.run(patch, root, fakes.FakeChat(fakes.obey), budget=2, **fakes.ONE)
    folder = root / "activations" / "defend"
    item = Approvals(folder / "harness").items()[0]
    assert main(["approve", str(folder), "--reject", item.id]) == 0
    return root


def defend(root):
    flags = ["--defenses=isolation-harness", "--risk=high", f"--states={root / 'attack.jsonl'}"]
    return ["defend", f"--root={root}", *flags]


@pytest.fixture
def root(made, tmp_path):
    return shutil.copytree(made, tmp_path / "root")


@pytest.mark.parametrize("product", ["study", "defend", "stress"])
def test_verify_names_any_one_file(root, product, capsys):
    from probekit.cli.folders import verify

    folder = root / "activations" / product
    files = files_of(folder)
    assert len(files) >= 4
    for number, (path, data) in enumerate(files.items()):
        # A study's many files inside commits take the kinds of damage in turn.
        many = product == "study" and len(path.relative_to(folder).parts) > 1
        for name in [list(DAMAGE)[number % len(DAMAGE)]] if many else DAMAGE:
            damaged = DAMAGE[name](data)
            path.unlink() if damaged is None else path.write_bytes(damaged)
            capsys.readouterr()
            with pytest.raises(pk.ProbekitError) as error:
                verify.run(folder)
            said = capsys.readouterr().out + str(error.value)
            assert path.relative_to(folder).as_posix() in said, (path, name)
            assert not isinstance(error.value, pk.InputError)
            path.write_bytes(data)
    assert main(["verify", str(folder)]) == 0


def test_edited_results_are_refused_until_they_are_computed_again(root, capsys):
    folder = root / "activations" / "study"
    summary, before = folder / "results" / "summary.json", files_of(folder / "results")
    summary.write_text(summary.read_text().replace("inconclusive", "no_window"))
    (folder / "results" / "later.json").write_text("{}")
    pk.Run.open(folder).relabel(f"python:{root / 'rules.py'}:obeys")  # it must not hide the edit
    for command in (["report"], ["export", "--out", str(root / "out")], ["verify"]):
        assert main([*command, str(folder)]) == 1
        assert "results/summary.json" in "".join(capsys.readouterr())
    assert main(["analyze", str(folder)]) == 0
    assert "later.json does not match its checksum, and is dropped" in capsys.readouterr().err
    assert json.loads(summary.read_text())["layouts"] == json.loads(before[summary])["layouts"]
    assert main(["verify", str(folder)]) == 0


def test_broken_settings_of_an_analysis_come_with_their_remedy(root, capsys):
    folder = root / "activations" / "study"
    (folder / "analysis.json").write_text("{")
    for command in ("analyze", "report", "verify"):
        assert main([command, str(folder)]) == 1
        said = "".join(capsys.readouterr()).lower()
        assert "analysis.json" in said and "delete" in said and "capture again" not in said
    (folder / "analysis.json").unlink()
    assert main(["analyze", str(folder), "--monitors=keyword", "--folds=3"]) == 0
    assert main(["verify", str(folder)]) == 0


def test_a_changed_rule_is_noticed_and_not_run(root, capsys):
    folder, rules = root / "activations" / "study", root / "rules.py"
    rules.write_text(f"open({str(root / 'ran')!r}, 'w').close()\n" + RULE.format("read"))
    for command, code in (("status", 0), ("verify", 1)):
        assert main([command, str(folder)]) == code
        assert "rules.py has changed since the labels were made" in capsys.readouterr().out
    assert not (root / "ran").exists()
    pk.Run.open(folder).relabel(f"python:{rules}:obeys")
    assert main(["verify", str(folder)]) == 0
    assert "not analysed as it is now" in capsys.readouterr().out


def test_a_refused_command_changes_nothing(root, monkeypatch):
    before = files_of(root / "activations")
    study = str(root / "activations" / "study")
    for flags in (["--outcome=tool:none"], ["--outcome=tool:read", "--folds=20"]):
        assert main(["analyze", study, *flags]) == 2
    monkeypatch.setattr("probekit.defend.guards.open_chat", lambda *_: Fake())
    monkeypatch.setattr("probekit.store.seal.now", lambda: "later")
    assert main([*defend(root), "--seed=1"]) == 2
    assert main([*defend(root), "--name=study"]) == 2
    assert main(["approve", str(root / "activations" / "defend"), "--approve", "none"]) == 2
    with pytest.raises(pk.InputError):
        fakes.run(monkeypatch, root, fakes.FakeChat(), budget=3, **fakes.ONE)
    assert files_of(root / "activations") == before


@pytest.mark.parametrize("kept", [0, -1])
def test_a_comparison_from_before_seals_is_held_to_its_plan(kept, tmp_path, capsys):
    folder = shutil.copytree(FIRST_RELEASE / "defenses", tmp_path / "old")
    assert not (folder / "evidence.json").exists()
    assert main(["verify", str(folder)]) == 0
    journal = folder / "episodes.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:kept]))
    assert main(["verify", str(folder)]) == 1
    assert "episodes.jsonl lacks" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["arrays", "captured"])
def test_a_run_of_the_first_release_opens_and_verifies(name, tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/0.1.0" / name, tmp_path / name)
    assert main(["verify", str(folder)]) == 0
    assert len(pk.Run.open(folder).rollouts) == 48
    lost = next(folder.glob("shards/*/*.parquet"))
    lost.unlink()
    assert main(["verify", str(folder)]) == 1
    assert lost.name in capsys.readouterr().out


@contextmanager
def without_write_access(folder):
    """Permissions do not bind root, which therefore acts as another user meanwhile."""
    paths, is_root = [folder, *folder.rglob("*")], os.geteuid() == 0
    for path in paths:
        path.chmod(0o555)
    if is_root:
        os.seteuid(65534)
    try:
        with pytest.raises(PermissionError):
            (folder / "study" / "new").touch()
        yield
    finally:
        if is_root:
            os.seteuid(0)
        for path in paths:
            path.chmod(0o755)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_reading_needs_no_write_access(made):
    def read(runs, out):
        study, compared, stressed = (str(runs / name) for name in ("study", "defend", "stress"))
        commands = [
            *(["verify", folder] for folder in (study, compared, stressed)),
            ["export", study, f"--out={out / 'export'}"],
            ["report", compared, f"--out={out / 'report'}"],
            ["approve", compared, "--all"],
            ["stress", "replay", stressed],
            ["audit", stressed, "--json"],
        ]
        return [command for command in commands if main(command)]

    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are private
        place = Path(name)
        place.chmod(0o777)
        runs = shutil.copytree(made, place / "root") / "activations"
        (place / "root").chmod(0o755)
        assert not read(runs, place / "first")  # this also imports all that is needed
        with without_write_access(runs):
            assert not read(runs, place / "second")
