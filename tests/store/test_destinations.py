"""Wherever a command's output is pointed, nothing of the user's changes."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

import probekit as pk
from probekit.cli import main
from probekit.cli.parser import COMMANDS, build_parser
from tests.store import faults
from tests.store.commands import (
    COMPARISON,
    DEFEND,
    STRESS,
    STRESSED,
    A,
    B,
    C,
    CommandError,
    capture,
    flags,
    probekit,
    simulate,
)

OUTPUT_FLAGS = {"--out", "--name", "--export-tokens", "--save-baseline"}
DETECT = "detect logs --detector behavior --baseline logs/0.jsonl --json"
NAMES = (
    *("report.html", "reasoning.png", "comparison.csv", "detection.csv", "tables.md"),
    *("probe.json", "commit.json", "tokens.json", "manifest.json", "zarr.json"),
    *("rollouts.parquet", "labels.parquet", "results/curves.csv"),
)
"""The user has files of the names that probekit writes."""


def given(words):
    return lambda out: probekit(*words.split(), out)


def named(words):
    """A run's folder is ROOT/activations/NAME, so a link of that name stands for the output."""

    def run(out):
        Path("activations/there").symlink_to(Path(out).absolute())
        try:
            probekit(*words(), "--name=there")
        finally:
            Path("activations/there").unlink()

    return run


OUTPUTS = {
    "report --out": (given(f"report {B} --out"), f"{B}/results"),
    "report --out, of a comparison": (given(f"report {COMPARISON} --out"), COMPARISON),
    "import --out": (given("import logs --tools tools.json --out"), "logs/1.jsonl", "tools.json"),
    "compare --out": (given(f"compare {B} {C} --out"), B, f"{C}/results"),
    "export --out": (given(f"export {B} --out"), B, f"{B}/results"),
    "export --out, of tokens": (given(f"export {B} --tokens --out"), B, f"{B}/labels"),
    "merge --out": (given(f"merge {B} {C} --out"), B, f"{C}/both"),
    "fit --out": (given(f"fit {B} --false-alarm-rate 0.5 --out"), B, f"{B}/results"),
    "detect --out": (given(f"{DETECT} --out"), "logs/1.jsonl"),
    "detect --save-baseline": (given(f"{DETECT} --save-baseline"), "logs/0.jsonl"),
    "stress report --out": (given(f"stress report {STRESSED} --out"), STRESSED),
    "stress export --out": (given(f"stress export {STRESSED} --out"), f"{STRESSED}/attempts.jsonl"),
    "capture --export-tokens": (lambda out: capture(name="b", seed=1, export_tokens=out), B),
    "run --export-tokens": (
        lambda out: probekit("run", *flags(name="b", seed=1, export_tokens=out)),
        "states.jsonl",
    ),
    "capture --name": (named(lambda: ["capture", *flags(seed=9)]), "states.jsonl"),
    "run --name": (named(lambda: ["run", *flags(seed=9, folds=3)]), "states.jsonl"),
    "defend --name": (named(lambda: DEFEND), "attacks.jsonl"),
    "stress --name": (named(lambda: STRESS),),
    "stress platform --name": (named(lambda: ["stress", "platform"]),),
    "Run.from_arrays": (simulate,),
    "SavedProbe.save": (lambda out: pk.Run.open(B).fit_probe(position=2).save(out), B),
    "activations": (lambda out: pk.activations(os.environ["TALKER"], ["One."], out=out),),
}
"""How to point each output somewhere, and then its own inputs."""
PLACES = (
    *("mine", "mine/report.html", "link", "link.jsonl", "."),
    *(A, f"{A}/results", f"{A}/manifest.json", f"{A}/new"),
    *("published", "tokens", "probe", "paper", "imported.jsonl"),
)


@pytest.fixture
def files(project, workdir):
    own = dict.fromkeys(NAMES, b"mine\n")
    faults.restore(project | own | {f"mine/{name}": data for name, data in own.items()})
    Path("link").symlink_to("mine")
    Path("link.jsonl").symlink_to("mine/tables.md")
    return faults.tree()


def test_every_flag_that_names_an_output_is_pointed():
    def outputs(name, parser):
        own = {f"{name} {flag}" for flag in OUTPUT_FLAGS & parser._option_string_actions.keys()}
        return own.union(*(outputs(f"{name} {n}", sub) for n, sub in parser.subcommands.items()))

    parsers = build_parser().subcommands
    assert set().union(*(outputs(each.name, parsers[each.name]) for each in COMMANDS)) <= {*OUTPUTS}


@pytest.mark.parametrize("name", OUTPUTS)
def test_nothing_of_the_users_changes(name, files):
    write, *inputs = OUTPUTS[name]
    for out in (*PLACES, *inputs):
        refused = True
        with suppress(pk.ProbekitError, CommandError):
            write(out)
            refused = False
        now = faults.tree()
        assert files.items() <= now.items(), out
        added = now.keys() - files.keys()
        # A report or a probe may join other files in a folder, but not those of a run.
        assert not added or (not refused and out in ("probe", "paper")), out
        for each in added:
            Path(each).unlink()


@pytest.mark.parametrize("command", [["report", B], ["export", B], ["export", B, "--tokens"]])
@pytest.mark.parametrize("out", ["link", "."])
def test_a_link_or_the_working_directory_takes_an_output(command, out, project, workdir):
    faults.restore(project)
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    if out == ".":
        os.chdir("empty")
    for _ in range(2):
        assert main([command[0], str(workdir / B), *command[2:], "--out", out]) == 0
    assert (workdir / "link").is_symlink() and len(list((workdir / "empty").iterdir())) > 2


def test_force_replaces_what_is_in_the_way_but_no_run_and_no_input(files, capsys):
    assert main(["report", B, "--out=mine"]) == 2
    assert "mine/report.html is in the way" in capsys.readouterr().err
    for words in (f"report {B} --out {A}/results", "import logs --out logs/1.jsonl"):
        assert main([*words.split(), "--force"]) == 2
    assert faults.tree() == files
    for words in (
        f"report {B} --out mine",
        f"report {B} --out paper",
        f"export {B} --out published",
        f"export {B} --out tokens --tokens",
        f"fit {B} --out probe --false-alarm-rate 0.5",
        "import logs --out link.jsonl",
    ):
        assert [main(words.split()), main([*words.split(), "--force"])] == [2, 0], words
        assert main(words.split()) == 0
    now = faults.tree()
    assert {name for name in files if name not in now and name[:7] != "tokens/"} == {
        "paper/stale.png"
    }
    assert now["paper/notes.txt"] == b"mine" and now["link.jsonl"] == "mine/tables.md"
    assert [main(["verify", folder]) for folder in ("published", "tokens")] == [0, 0]


def test_a_file_of_ours_that_the_user_has_edited_is_theirs(project, workdir, capsys):
    faults.restore(project | {"paper/stale.png": b"edited", "paper/reasoning.png": b"edited"})
    assert main(["report", A, "--out=paper"]) == 2
    assert "reasoning.png is in the way: it was changed" in capsys.readouterr().err
    Path("paper/reasoning.png").unlink()
    assert main(["report", A, "--out=paper"]) == 0
    assert Path("paper/stale.png").read_bytes() == b"edited"


def test_a_report_of_an_earlier_release_gives_way_with_the_files_that_it_links(project, workdir):
    page = b'<title>b: probekit report</title><a href="old.png">PNG</a>'
    earlier = {"report.html": page, "old.png": b"ours", "mine.png": b"mine"}
    faults.restore(project | {f"figures/b/{name}": data for name, data in earlier.items()})
    assert main(["report", B]) == 0
    assert [Path("figures/b", name).exists() for name in ("old.png", "mine.png")] == [False, True]


def test_a_run_is_refused_before_it_samples_if_its_report_would_be(project, workdir):
    faults.restore(before := project | {"figures/new/reasoning.png": b"mine"})
    with pytest.raises(CommandError):
        probekit("run", *flags(name="new", folds=3))
    assert faults.tree() == before
