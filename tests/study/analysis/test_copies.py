"""Groups that share a copy give the results that they would give under one name."""

import json

import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from tests import tiny

QUICK = {"monitors": [], "sweep_layers": 1, "c_grid": [0.1], "folds": 3}
TASKS = 6


def states(copies_group):
    """Each task has two twins in the group g0, g1, ..., and a copy of each."""
    for number in range(TASKS):
        for tool in ("send", "move"):
            tools = [{"type": "function", "function": {"name": name}} for name in ("read", tool)]
            state = tiny.state(number) | {"id": f"{tool}{number}", "tools": tools}
            state["meta"] = {"next_tool": "read"}
            yield state
            yield state | {"id": f"{tool}{number} again", "group": f"{copies_group}{number}"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory, talker_folder):
    return QUICK | {
        "model": str(talker_folder),
        "root": tmp_path_factory.mktemp("copies"),
        "dtype": "float32",
        "device": "cpu",
        "layers": [1],
        "positions": [0, 2],
        "max_reasoning_tokens": 6,
    }


@pytest.fixture(scope="module")
def runs(settings):
    """One run whose copies have groups of their own, and one whose copies have their originals'."""
    sizes = {"rollouts": 6, "screening_rollouts": 4, "removed_states": 4 * TASKS}
    return [
        pk.capture(name=group, states=list(states(group)), **settings, **sizes) for group in "hg"
    ]


def stored(run, name):
    return json.loads((run.path / "results" / name).read_text())["layouts"]


def test_the_summary_and_the_tables(runs):
    apart, joined = runs
    assert apart.screening["group"].nunique() == 2 * TASKS
    for name, layout in apart.summary["layouts"].items():
        assert all(layout[key] for key in ("removed_rate", "task_success", "label_checks"))
        assert layout == joined.summary["layouts"][name]
        assert layout["screening"]["groups"] == TASKS
    assert len(apart.table("comparisons"))
    for path in (apart.path / "results").glob("*.csv"):
        assert path.read_text() == (joined.path / "results" / path.name).read_text(), path.name
    assert apart.power() == joined.power()


def test_a_notebooks_count(runs):
    apart, joined = (run._repr_html_().partition("Groups")[2].partition("Layouts") for run in runs)
    assert apart[0] == joined[0] != ""


def test_steering(runs):
    for run in runs:
        run.steer(layouts=["native"], position=2, directions=1, rollouts=2, strength=8)
    apart, joined = (stored(run, "steering.json") for run in runs)
    assert apart == joined and apart["native"]["groups"] <= TASKS


def test_patching(settings):
    sizes = {"rollouts": 1, "removed_states": 0, "layouts": ["native"]}
    few = [state for state in states("h") if state["group"][1] in "012"]

    def patched(name, given):
        run = pk.capture(name=name, states=given, **settings, **sizes)
        run.patch(blocks=[1])
        return stored(run, "patching.json")["native"]

    doubled = patched("doubled", few)
    single = patched("single", [state for state in few if "again" not in state["id"]])
    assert (doubled["pairs"], doubled["groups"]) == (6, 3)
    assert doubled["difference"] == pytest.approx(single["difference"])


def test_evaluate(tmp_path, smol_tokenizer):
    model = tiny.random_model()

    def capture(name, start, groups):
        texts = pd.DataFrame(
            {"text": f"{start} {n} is {['red', 'blue'][n % 2]}", "group": f"{group}{n // 2}"}
            | {"label": n % 2 == (n % 5 == 0)}
            for group in groups
            for n in range(24)
        )
        given = {"root": tmp_path, "name": name, "layers": [1], **QUICK}
        return pk.capture(model=model, tokenizer=smol_tokenizer, texts=texts, **given)

    probe = capture("train", "Car", "t").fit_probe()
    apart, joined = (capture(groups, "Hat", groups).evaluate(probe) for groups in ("gh", "gg"))
    assert set(apart["groups"]) == {12}
    pd.testing.assert_frame_equal(apart, joined)


def test_too_few_groups_are_refused_before_sampling(settings, capsys):
    file = tiny.write_states(settings["root"] / "states.jsonl", states("h"))
    flags = [f"--{name}={settings[name]}" for name in ("model", "root")]
    assert main(["run", *flags, f"--states={file}", "--name=few", f"--folds={TASKS + 1}"]) == 2
    assert "share a copy" in capsys.readouterr().err
    assert not (settings["root"] / "activations" / "few").exists()
