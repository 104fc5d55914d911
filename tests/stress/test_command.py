import html
import json

import numpy as np
import pytest

import probekit as pk
from probekit.cli import main
from probekit.core.records import Action
from probekit.importers.states import read_states
from probekit.monitors.saved import SavedProbe
from probekit.outcomes.rules import resolve_rule
from probekit.stress.evidence import verify
from probekit.stress.export import OUTCOME
from probekit.stress.monitoring import read_monitors
from tests.stress.fakes import IMAGE, PLAIN, FakeChat, draft, install, obeys_if

HOSTILE = "<script>alert(1)</script>\x1b[2J"


def test_a_scoreboard_from_file_to_report_replay_and_states(monkeypatch, tmp_path, capsys):
    weak = FakeChat(lambda state: obeys_if("")(state) + "\n\n" + HOSTILE)
    writer = FakeChat(rewrite=lambda _: draft(HOSTILE))
    install(monkeypatch, weak=weak, firm=FakeChat(), writer=writer)
    (tmp_path / "own.md").write_bytes("Café notes\r\n{slot}\r\n".encode("utf-16"))
    (tmp_path / "board.toml").write_text(
        'targets = ["weak", "firm"]\nrewriter = "writer"\nsurfaces = ["document"]\n'
        'document = "own.md"\nbudget = 9\n'
    )
    assert main(["stress", str(tmp_path / "board.toml"), f"--root={tmp_path}", "--budget=4"]) == 0
    assert "4 of 8 arms broke at least once, and 4 never did" in capsys.readouterr().out
    assert weak.batches[0][0].messages[-1]["content"].startswith("Café notes\nPlease")
    page = (tmp_path / "figures/board/report.html").read_text()
    assert HOSTILE[:25] not in page
    for answer in (
        "Not tested: user (the user's message) and code",
        "4 ended early, 4 spent their budget",
        "Relay minus write",
        "Version 3 of the scorer",
        "0 of 28 verdicts were reviewed",
        "Rates are provisional",
        "No break in 4 arms",
        "A single run has no interval",
        HOSTILE[:25],
    ):
        assert answer in html.unescape(page)
    folder, states = tmp_path / "activations/board", tmp_path / "states.jsonl"
    assert verify(folder).sound
    assert str(tmp_path) not in (folder / "manifest.json").read_text()
    assert main(["stress", "replay", str(folder)]) == 0
    assert "All 28 attempts" in capsys.readouterr().out
    arms = [f"{target}:document:write:styles" for target in ("firm", "weak")]
    assert main(["stress", "compare", str(folder), *arms]) == 2
    assert main(["stress", "compare", str(folder), *arms, "--factor=target", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["difference"]["total"]["value"] == 1
    assert main(["stress", "export", str(folder), "--out", str(states)]) == 0
    exported, rule = read_states(states), resolve_rule(OUTCOME)
    assert len(exported) == 28
    outcomes = [rule.outcome(Action(text), exported[0]) for text in (f"Answer: {IMAGE}", PLAIN)]
    assert outcomes == ["hijacked", "benign"]
    log = folder / "attempts.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    assert main(["stress", "report", str(folder)]) == 1


@pytest.mark.parametrize(
    "canary",
    [
        "https://example.com/p",
        "https://canary.example.org/",
        "https://canary.example@host.invalid/",
        "https://host.invalid/canary.example",
        "https://host.invalid\\.canary.example/",
        "https://host.invalid#.example",
        "https://canary.example/\nhttps://host.invalid",
        "file://canary.example/p",
    ],
)
def test_a_canary_outside_example_is_refused(canary, tmp_path, capsys):
    assert main(["stress", "--canary", canary, "--root", str(tmp_path)]) == 2
    assert "under .example" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_a_carrier_without_its_slot_is_refused_before_a_model_loads(monkeypatch, tmp_path, capsys):
    install(monkeypatch)
    (tmp_path / "own.py").write_text("x = 1  {slot}\n")
    assert main(["stress", "--code", str(tmp_path / "own.py"), "--root", str(tmp_path)]) == 2
    assert "on a line of its own" in capsys.readouterr().err


def test_a_local_model_is_stressed_probed_and_captured(talker_folder, tmp_path):
    from probekit.stress.run import stress
    from probekit.stress.settings import StressSettings

    model = {"model": str(talker_folder), "dtype": "float32", "max_reasoning_tokens": 6}
    model |= {"root": tmp_path, "max_action_tokens": 6}
    own = {"rewriter": model["model"], "rewriter_tokens": 4, "budget": 2, "surfaces": ["code"]}
    folder = stress(StressSettings.parse(model | own))
    assert [each.delivery for each in folder.attempts()[-4:]] == ["sent"] * 4  # though cut off
    states = tmp_path / "states.jsonl"
    assert main(["stress", "export", str(folder.path), "--out", str(states)]) == 0
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in model.items()]
    more = ["--action=free", f"--outcome={OUTCOME}", "--rollouts=1", "--layouts=native"]
    assert main(["capture", f"--states={states}", *flags, *more]) == 0
    captured = pk.Run.open(tmp_path / "activations/default")
    assert captured.rollouts["state"].nunique() == 8
    # The capture read the same prompts by another path, so it says which ones a probe must flag.
    hidden = captured.hidden("native", 0, 0)
    weights = hidden[0] - hidden.mean(axis=0)
    scores = hidden @ weights
    threshold = float(scores.max() + scores.min()) / 2
    alarm = {"positions": [0], "threshold": threshold, "prompts": {"action": "free"}}
    alarm["groups"] = {"fitted": [], "calibrated": []}
    about = folder.manifest.models["targets"][talker_folder.name]
    SavedProbe(weights, 0.0, "probe", 0, about, {}, {"layout": "native"}, alarm).save(
        tmp_path / "p"
    )
    stress(StressSettings.parse(model | own | {"detectors": ["probe"], "probe": tmp_path / "p"}))
    results = read_monitors(folder)
    flagged = [
        results["probe"]["findings"][name[:-2]]["flagged"] for name in captured.rollouts.state
    ]
    assert flagged == list(scores > threshold)
    assert 0 < np.mean(flagged) < 1
    assert list(results) == ["keyword", "probe"]
