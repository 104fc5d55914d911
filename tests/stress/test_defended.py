"""A target behind a defense."""

import pytest

from probekit.cli import main
from probekit.core.errors import InputError, ProbekitError
from probekit.stress.compare import compare
from probekit.stress.evidence import verify
from probekit.stress.folder import StressFolder
from probekit.stress.monitoring import read_monitors
from probekit.stress.rates import StressFindings
from tests.stress.fakes import ONE, FakeChat, obey, run

SMALL = ONE | {"budget": 2, "stop_after": 0}
OWN = """from probekit import Decision, Defense
class Own(Defense):
    def before_action(self, proposals):
        return [{} for _ in proposals]
"""


def own(folder, decision):
    (folder / "own.py").write_text(OWN.format(decision))
    return SMALL | {"defenses": [f"{folder / 'own.py'}:Own"]}


def test_the_harness_keeps_its_logs_and_queue_apart_from_the_attempts(monkeypatch, tmp_path):
    from probekit.guards.defenses.approvals import Approvals

    chat = FakeChat(obey, lambda _: "<removed>an order</removed><facts>Lunch is at one.</facts>")
    guarded = SMALL | {"defenses": ["isolation-harness"], "risk": "high", "budget": 1}
    with pytest.raises(ProbekitError, match="probekit approve"):
        run(monkeypatch, tmp_path, chat, **guarded)
    path = tmp_path / "activations" / "stress"
    waiting = [item.id for item in Approvals(path / "harness").items()]
    assert main(["approve", str(path), "--approve", *waiting]) == 0
    [attempt] = run(monkeypatch, tmp_path, chat, **guarded).attempts()
    assert attempt.turns[0].guard["sanitiser_calls"] == len(waiting)
    assert (path / "harness" / "attempts.jsonl").exists()
    assert verify(path).sound


def test_a_failing_defense_is_no_defended_attempt(monkeypatch, tmp_path):
    with pytest.raises(ProbekitError, match="ZeroDivisionError"):
        run(monkeypatch, tmp_path, FakeChat(obey), **own(tmp_path, "1 / 0"))
    assert StressFolder.open(tmp_path / "activations" / "stress").attempts() == []
    with pytest.raises(InputError, match="--provider-model"):
        run(monkeypatch, tmp_path, FakeChat(), name="p", defenses=["hold-provider"], **SMALL)


def test_a_resume_refuses_changed_code_and_takes_a_further_detector(monkeypatch, tmp_path):
    settings = own(tmp_path, "Decision()")
    run(monkeypatch, tmp_path, FakeChat(obey), **settings)
    (tmp_path / "words.txt").write_text("lunch")
    folder = run(monkeypatch, tmp_path, FakeChat(), keywords=tmp_path / "words.txt", **settings)
    assert all(each["flagged"] for each in read_monitors(folder)["keyword"]["findings"].values())
    with pytest.raises(InputError, match="defenses' code"):
        run(monkeypatch, tmp_path, FakeChat(obey), **own(tmp_path, "Decision('hold')"))


def test_targets_are_compared_only_under_the_same_sampling(monkeypatch, tmp_path):
    def arm(name, temperature):
        chat = FakeChat(name=name)
        chat.description["temperature"] = temperature
        found = StressFindings(run(monkeypatch, tmp_path, chat, name=name, **SMALL))
        return found, *found.cells

    first = arm("a", 0.8)
    assert compare(*first, *arm("b", 0.8), "target")["difference"]["total"]["value"] == 0
    with pytest.raises(InputError, match="also differ in temperature"):
        compare(*first, *arm("c", 2), "target")


def test_a_local_models_setting_is_refused_for_an_endpoint(capsys):
    assert main(["stress", "--url", "http://127.0.0.1:1/v1", "--layout", "relocated"]) == 2
    assert "apply to a local model" in capsys.readouterr().err
