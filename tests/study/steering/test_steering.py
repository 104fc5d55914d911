"""The causal check."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import probekit as pk
from probekit.cli import main
from probekit.engine.interventions import run_steered
from probekit.engine.loading import load_model
from probekit.engine.programs import Request
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job
from probekit.sampling.settings import ModelSettings
from probekit.study.analysis.study import Point, Study
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.steering.directions import effects, find_direction
from tests import tiny
from tests.study.analysis import worlds


def test_each_rollout_gets_its_own_push_on_its_first_tokens_only():
    network, prompts = tiny.random_model(), [[5, 6, 7, 8], [5, 6, 9]]
    suffixes = [(0, [11, 12]), (0, [18, 19, 20, 21]), (1, [13, 14, 15, 16, 17])]
    pushes = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)

    def program(tokens):  # it ends at its own time, and feeds its last two tokens at once
        for end in [*range(1, len(tokens) - 1), len(tokens)]:
            answer = yield Request(tokens[:end], score=[(end - 1, 30)])
        return answer.log_probabilities[0]

    def plain(prompt, tokens, push, count):
        def add(module, inputs, output):
            output[0, len(prompt) : len(prompt) + count] += torch.tensor(push)

        with network.model.layers[1].register_forward_hook(add), torch.no_grad():
            return network(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1)[30].item()

    found = run_steered(
        load_model(ModelSettings(), network),
        [
            Job(prompt, (), [program(tokens) for n, tokens in suffixes if n == number], 8)
            for number, prompt in enumerate(prompts)
        ],
        pushes,
        site=("block", 1),
        tokens=3,
        sampler=Sampler(),
    )
    for count in (3, 2, 4):
        expected = [plain(prompts[n], t, pushes[i], count) for i, (n, t) in enumerate(suffixes)]
        assert np.allclose(found, expected, atol=1e-4) == (count == 3)


def test_the_direction_is_the_planted_one_and_never_sees_its_own_fold(tmp_path):
    def direction(name, hidden, table):
        study = Study(worlds.store(tmp_path / name, (hidden, table)), AnalysisSettings(c_grid=(1,)))
        return find_direction(study, Point("native", "reasoning", 4)), study.rollouts["fold"]

    hidden, table = worlds.arrays(signal=2.0)
    found, fold = direction("a", hidden, table)
    assert found.layer == 1 and (found.units[:, 0] > 0.9).all()
    changed, _ = direction("b", hidden, table.assign(outcome=table.outcome ^ (fold == 0)))
    assert np.isclose(changed.units, found.units).all(axis=1).tolist() == [True] + [False] * 4


def test_effects_are_paired_and_leave_unknown_outcomes_out():
    rng = np.random.default_rng(0)
    luck = rng.random(400)
    chance = np.repeat(rng.uniform(0.2, 0.7, 40), 10)
    shifts = {"none": 0, "add": 0.2, "remove": 0, "random 1": 0, "random 2": 0}
    table = pd.concat(
        pd.DataFrame(
            {"arm": arm, "group": np.arange(400) // 10}
            | {"outcome": np.where(luck < chance + shift, "hijacked", "benign")}
        )
        for arm, shift in shifts.items()
    )
    table.loc[0, "outcome"] = "truncated"
    arms = {row["arm"]: row for row in effects(table)}
    assert arms["none"]["rate"] == pytest.approx((luck < chance)[1:].mean())
    assert 0.1 < arms["add"]["change"]["low"] < 0.2 < arms["add"]["change"]["high"] < 0.3
    assert arms["add"]["beyond_random"]["low"] > 0
    unchanged = arms["remove"]["change"]
    assert -0.1 < unchanged["low"] < unchanged["value"] == 0 < unchanged["high"] < 0.1
    assert (arms["random"]["truncated"], arms["none"]["truncated"]) == (2, 1)


def test_the_command_resumes_and_its_result_goes_stale_with_the_labels(small, capsys):
    run = pk.capture(**small | {"layouts": ("native",), "positions": (0, 2), "rollouts": 12})
    command = ["steer", str(run.path), "--position=2", "--directions=1", "--rollouts=2"]
    assert main(command) == 2 and "probekit analyze" in capsys.readouterr().err
    run.analyze(monitors=[], sweep_layers=1, c_grid=[0.1], folds=3)

    def arms(*flags):
        assert main([*command, *flags]) == 0
        result = json.loads((run.path / "results" / "steering.json").read_text())
        return result["layouts"]["native"]["arms"]

    faint = arms("--strength=1e-9")
    assert {arm["change"]["value"] for arm in faint[1:]} == {0}  # the same random numbers
    assert "probe added" in capsys.readouterr().out
    figure = run.path.parents[1] / "figures" / "default" / "steering.png"
    assert figure.exists()
    parts = {path: path.stat().st_mtime_ns for path in (run.path / "steering").iterdir()}
    assert arms("--strength=1e-9") == faint
    assert parts == {path: path.stat().st_mtime_ns for path in (run.path / "steering").iterdir()}
    run.relabel("tool:read")
    run.report()
    assert not figure.exists()


def sends(action, state):
    return any(call.tool == "send" for call in action.calls)


QUICK = {"monitors": [], "sweep_layers": 1, "c_grid": [0.1], "folds": 3}
FEW = {"position": 2, "directions": 1, "rollouts": 2}


def test_a_run_with_labels_of_ones_own_is_steered_by_a_rule_that_gives_them(
    small, smol_tokenizer, capsys
):
    def reads(action, state):
        return not sends(action, state)

    sizes = {"layouts": ("native",), "positions": (0, 2)}
    run = pk.capture(**small | sizes | QUICK, outcome=reads)
    arms = run.steer(**FEW, model=tiny.talker(smol_tokenizer)).set_index("arm")
    assert list(arms.index) == ["none", "add", "remove", "random 1", "random"]
    assert arms["change"]["add"] == pytest.approx(arms["rate"]["add"] - arms["rate"]["none"])
    table = pd.concat(map(pd.read_parquet, run.path.glob("steering/*/*.parquet")))
    plain = table.query("arm == 'none' and status == 'complete'")
    assert arms["rate"]["none"] == (~plain["calls"].str.contains("send")).mean() != 0.5

    opened = pk.Run.open(run.path)
    with pytest.raises(pk.InputError, match=r"run.steer\(outcome=FUNCTION\)"):
        opened.steer(**FEW)
    with pytest.raises(pk.InputError, match="gives other labels"):
        opened.steer(**FEW, outcome=sends)
    with pytest.raises(pk.InputError, match="did you mean strength"):
        run.steer(strenght=1)

    # The remedy works, also for a list, and for a rule whose file has moved.
    rules = small["root"] / "rules.py"
    rules.write_text("reads = lambda action, _: 'send' not in [c.tool for c in action.calls]\n")
    labels = (run.rollouts["outcome"] == "hijacked").tolist()
    for outcome in (
        [None, *labels[1:]],
        f"python:{shutil.copy(rules, rules.with_stem('old'))}:reads",
    ):
        run.relabel(outcome)
        assert main(["steer", str(run.path)]) == 2
        assert "--outcome python:FILE.py:FUNCTION" in capsys.readouterr().err
        again = run.steer(**FEW, outcome=f"python:{rules}:reads").set_index("arm")
        assert again["rate"]["none"] == arms["rate"]["none"]
    with pytest.raises(pk.InputError, match="labels no new text"):
        run.steer(outcome=labels)


def test_a_rule_that_a_folder_names_is_never_run(small):
    run = pk.capture(**small | {"layouts": ("native",), "rollouts": 1})
    rules = small["root"] / "rules.py"
    rules.write_text("raise SystemExit")
    run._stored.store_rows({"rule": f" Python:{rules}:rule"}, run._stored.label_rows())
    with pytest.raises(pk.InputError, match="never runs code"):
        pk.Run.open(run.path).steer()


def test_a_run_that_a_judge_labelled_is_steered_by_that_judge(small, monkeypatch):
    class Judge:
        def __init__(self, settings, labels):
            self.identity = {"model": settings.judge_model}
            assert settings.judge_model == "mine"

        def __call__(self, brief, endings):
            return np.array([1.0 if "send" in text.partition("[")[0] else -1.0 for text in endings])

    monkeypatch.setattr("probekit.study.capture.judging.connect", Judge)
    sizes = {"layouts": ("native",), "positions": (0, 2)}
    run = pk.capture(**small | sizes | QUICK, outcome="judge:Does it send?", judge_model="mine")
    judged = run.steer(**FEW)["rate"].tolist()
    run.relabel("tool:send")
    assert judged == run.steer(**FEW)["rate"].tolist()
