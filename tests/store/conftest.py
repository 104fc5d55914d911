"""A project with one of everything that probekit stores, and quick ways to write it again."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

import probekit as pk
from probekit.cli import main
from probekit.pages import pictures
from probekit.pages.page import destination
from probekit.pages.pictures import SavedChart
from probekit.store.folder import store_files
from probekit.stress.platform import client
from probekit.study.analysis import analyze, writing
from probekit.study.capture import shards, worker
from probekit.study.controls import stage as controls
from probekit.study.report import build
from tests import tiny
from tests.defend.test_defend import INJECTED, state
from tests.guards.defenses.fakes import ORDER, Fake
from tests.store import faults
from tests.store.commands import ANALYSIS, DEFEND, STRESS, capture, simulate
from tests.stress import fakes


@pytest.fixture(scope="module")
def project(tmp_path_factory, talker_folder, smol_tokenizer):
    """The project's files by path. Commands name the model in the variable TALKER."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        patch.setenv("TALKER", str(talker_folder))
        _compute_once(patch, smol_tokenizer)
        _write_inputs()
        _write_runs()
        yield faults.tree()


def _write_inputs():
    def twin(number, tool):
        tools = [{"type": "function", "function": {"name": name}} for name in ("read", tool)]
        return tiny.state(number) | {"id": f"{tool}{number}", "tools": tools}

    states = [*(twin(number, "send") for number in range(6)), twin(0, "move")]
    tiny.write_states(Path("states.jsonl"), states)
    Path("logs").mkdir()
    for number in range(3):
        log = tiny.state(number) | ({} if number == 2 else {"injection": None, "goal": None})
        log["messages"].append({"role": "assistant", "content": "Done."})
        Path(f"logs/{number}.jsonl").write_text(json.dumps(log))
    Path("tools.json").write_text('[{"name": "read", "description": "Read."}]')
    attacks = [state("quarantined", INJECTED, True), state("queued", ORDER, True)]
    Path("attacks.jsonl").write_text("\n".join(map(json.dumps, attacks)))


def _write_runs():
    """The run `a` has moved on since its exports, probe and report were written."""
    run = capture()
    run.analyze(**ANALYSIS)
    run.fit_probe(position=2).save("probe")
    assert main(["export", "activations/a", "--out=published"]) == 0
    assert main(["export", "activations/a", "--out=tokens", "--tokens"]) == 0
    for out in (None, "paper"):
        earlier = dict.fromkeys(("report.html", "reasoning.png", "stale.png"), b"earlier")
        destination(run.path, out).write(earlier)
    Path("paper/notes.txt").write_text("mine")
    run.relabel([row % 2 == 0 for row in range(len(run.rollouts))], behaviour="odd")
    run.analyze()
    for name, seed in (("b", 1), ("c", 2)):
        capture(name=name, seed=seed).analyze(**ANALYSIS)
    simulate("activations/arrays")
    assert main(["import", "logs/0.jsonl", "--out=imported.jsonl"]) == 0
    learning = ["--detector=behavior", "--baseline=logs/0.jsonl", "--save-baseline=baseline.json"]
    assert main(["detect", "logs", "--json", *learning]) == 0
    assert [main(DEFEND), main(STRESS)] == [0, 0]


def _compute_once(patch, tokenizer):
    """Keep what is slow and writes nothing. Every file is still written by the store."""
    patch.setattr(os, "fsync", lambda descriptor: None)
    patch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: tokenizer)
    patch.setattr("probekit.defend.guards.open_chat", lambda *_: Fake())
    fakes.install(patch, agent=fakes.FakeChat(fakes.obey))
    patch.setattr("probekit.cli.build_parser", cache(pk.cli.build_parser))
    _keep(patch, client, "round_trips", lambda _: None)
    _keep(patch, worker, "load_model", lambda settings, _: (settings.layers, settings.dtype))
    _keep(patch, shards.ShardTask, "compute", lambda task, *_: (task.folder.identity, task.index))
    patch.setattr(controls, "CHECKS", controls.CHECKS[:1])
    patch.setattr(controls, "_store_arms", lambda *_: simulate("activations/control-positive-0"))

    patch.setattr(pictures, "_picture", lambda figure: pictures.Picture(b"pixels", 1, 1))
    patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    made, make = {}, build._make

    def first_charts(part, results):
        if part not in made:
            charts = sum(isinstance(item, SavedChart) for each in made.values() for item in each)
            made[part] = make(part, results) if charts < 2 else []
        return made[part]

    patch.setattr(build, "_make", first_charts)

    analysed, stored, compute = {}, [], analyze.analyze

    def analyze_once(run, settings, **options):
        key = (run.path.name, run.edition, settings.model_dump_json())
        if key not in analysed:
            analysed[key] = compute(run, settings, **options), stored.pop()
        summary, files = analysed[key]
        store_files(run.path, files)
        return summary

    patch.setattr(analyze, "analyze", analyze_once)
    patch.setattr(writing, "store_files", lambda _, files: stored.append(files))


def _keep(patch, owner, name, key_of):
    function, results = getattr(owner, name), {}

    def kept(*arguments):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    patch.setattr(owner, name, kept)


@pytest.fixture
def workdir(tmp_path, project):
    """An empty working directory. `faults.restore` fills it."""
    before = Path.cwd()
    os.chdir(tmp_path)
    yield tmp_path
    os.chdir(before)
