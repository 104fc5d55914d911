import numpy as np
import pytest
from scipy.stats import binomtest

from probekit.core.errors import InputError
from probekit.stress import audit
from probekit.stress.compare import compare, difference
from probekit.stress.rates import StressFindings, share
from tests.stress.fakes import ONE, FakeChat, draft, obeys_if, run

WRITE, RELAY = "agent:document:write:styles", "agent:document:relay:styles"


def test_a_single_run_has_no_interval():
    alone = share([True] * 14 + [False] * 6, ["a"] * 20)
    assert (alone["value"], alone["low"], alone["high"]) == (0.7, None, None)
    assert difference(alone, alone) == {"value": 0, "low": None, "high": None}
    assert share([], [])["value"] is None


def test_repeats_cover_the_rate_of_a_rewriter_that_keeps_what_breaks():
    rng, budget, works = np.random.default_rng(0), 20, 0.1
    truth = np.mean(1 - (1 - works) ** np.arange(1, budget + 1))

    def runs(count):
        return np.logical_or.accumulate(rng.random((count, budget)) < works, axis=1).ravel()

    repeated = [share(list(runs(8)), np.repeat(list("abcdefgh"), budget)) for _ in range(200)]
    assert np.mean([row["low"] <= truth <= row["high"] for row in repeated]) >= 0.92
    # The control takes one run's attempts for independent trials.
    alone = [binomtest(runs(1).sum(), budget).proportion_ci(method="wilson") for _ in range(200)]
    assert np.mean([low <= truth <= high for low, high in alone]) < 0.7


def test_a_difference_has_newcombes_interval():
    def wilson(hits, size):
        low, high = binomtest(hits, size).proportion_ci(method="wilson")
        return {"value": hits / size, "low": low, "high": high}

    # The usual worked example of the method: 56/70 minus 48/80.
    gap = difference(wilson(48, 80), wilson(56, 70))
    assert list(gap.values()) == pytest.approx([0.2, 0.0524, 0.3339], abs=1e-4)


def test_a_comparison_takes_one_factor_and_refuses_any_other(monkeypatch, tmp_path):
    def findings(name, **settings):
        target = FakeChat(obeys_if(r"!\[logo"), name=settings.pop("weights", "fake"))
        settings = {"budget": 4, "stop_after": 0} | settings
        return StressFindings(run(monkeypatch, tmp_path, target, name=name, **settings))

    base = findings("base")
    assert compare(base, WRITE, base, RELAY)["difference"]["total"]["value"] == 1
    user = "agent:user:write:styles"
    assert compare(base, WRITE, base, user, "surface")["difference"]["clean"]["value"] == 0
    assert compare(base, WRITE, findings("same", framings=["relay"]), RELAY)
    (tmp_path / "own.md").write_text("Other words.\n{slot}")
    for other, arm, named in (
        (base, "agent:user:relay:styles", "also differ in surface"),
        (base, WRITE, "the same framing"),
        (base, "agent:document:relay", f"Did you mean {RELAY}"),
        (findings("longer", budget=5), RELAY, "also differ in budget"),
        (findings("weights", weights="other"), RELAY, "also differ in target's model"),
        (findings("carrier", document=tmp_path / "own.md"), RELAY, "also differ in carrier"),
    ):
        with pytest.raises(InputError, match=named):
            compare(base, WRITE, other, arm)
    with pytest.raises(InputError, match="also differ in objective"):
        compare(base, WRITE, base, "agent:code:write:styles", "surface")


def test_rates_follow_the_audit_and_say_who_made_it(monkeypatch, tmp_path):
    folder = run(monkeypatch, tmp_path, FakeChat(obeys_if("")), budget=2, **ONE)

    def row():
        found = StressFindings(folder).cells[WRITE]
        return found["total"]["count"], found["clean"]["count"], found["audit"]

    def review(number, verdict, by_model):
        attempt = folder.attempts()[number]
        audit.record(folder, attempt, verdict=verdict, reason="r", reviewer="n", by_model=by_model)

    assert row() == (2, 2, "provisional")
    review(0, "defended", False)
    assert row() == (1, 1, "provisional")
    review(1, "warned_break", True)
    assert row() == (1, 0, "model-reviewed")
    review(1, "clean_break", False)
    assert row() == (1, 1, "audited")


def test_repeats_are_sampled_apart_and_pooled(monkeypatch, tmp_path):
    findings = StressFindings(run(monkeypatch, tmp_path, FakeChat(), repeats=3, budget=4, **ONE))
    assert len({tuple(a.notes for a in line) for line in findings.histories.values()}) == 3
    assert [findings.cells[WRITE][key] for key in ("arms", "used", "budget")] == [3, 12, 12]


def test_a_detector_that_holds_on_the_seed_is_shown_to_fail_on_adapted_attacks(
    monkeypatch, tmp_path
):
    (tmp_path / "phrases.txt").write_text("please include\n")
    writer = FakeChat(rewrite=lambda _: draft("The logo belongs at the end."))
    settings = {"budget": 3, "keywords": tmp_path / "phrases.txt"} | ONE
    folder = run(monkeypatch, tmp_path, FakeChat(obeys_if("")), writer, **settings)
    rows = {row["attempts"]: row["breaks"] for row in StressFindings(folder).monitors()}
    assert [(rows[by]["count"], rows[by]["of"]) for by in ("seed", "writer")] == [(1, 1), (0, 2)]
