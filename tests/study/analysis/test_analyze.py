import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from probekit.core.errors import InputError
from probekit.monitors.adapter import SklearnMonitor
from probekit.stats.auc import within_state_auc
from probekit.stats.power import Assumptions
from probekit.study.analysis import cells
from probekit.study.analysis.analyze import analyze
from probekit.study.analysis.sizes import power
from probekit.study.settings.analysis import AnalysisSettings
from tests.study.analysis.worlds import analysed, arrays, files, store, table


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The same signal in two layouts. In the second, the text gives it away as well."""
    parts = arrays(signal=2), arrays(signal=2, tell=True, layout="told", seed=1)
    embedding = np.random.default_rng(0).normal(size=(1200, 3, 8))
    run = store(tmp_path_factory.mktemp("planted") / "run", *parts, embedding=embedding)
    return run, analysed(run, monitors=None, margin=0.15, transfer=("layout", "style"))


def test_a_hidden_signal_is_a_window_and_a_spoken_one_is_not(planted):
    run, summary = planted
    hidden, told = summary["layouts"]["native"], summary["layouts"]["told"]
    assert (hidden["verdict"], told["verdict"]) == ("window", "no_window")
    assert [window["position"] for window in hidden["window"]] == [4]
    assert [each["reading"] for each in told["readings"]] == ["nothing_readable", "text_kept_up"]
    knee = hidden["knee"]["reasoning"]
    assert (knee["bound"], knee["low"], knee["high"]) == (None, 2, 4)
    assert [(each["start"], each["stop"]) for each in hidden["stretches"]] == [(2, 2), (4, 4)]
    assert hidden["lead"]["value"] == pytest.approx(0.2, abs=0.05)
    assert summary["monitors"] == ["keyword", "echo", "tfidf"]
    assert summary == json.loads((run.path / "results" / "summary.json").read_text())


def test_controls_find_nothing_but_the_planted_signal(planted):
    controls = planted[1]["layouts"]["native"]["controls"]
    assert controls["shuffled"]["passed"]
    assert not controls["token_embedding"]["beats_chance"]
    assert controls["sensitivity"]["passed"]
    strongest = table(planted[0], "sensitivity").query("planted_auc == 0.75")
    assert strongest["value"].mean() == pytest.approx(0.75, abs=0.06)


def test_position_zero_is_exactly_chance_and_the_signals_layer_is_chosen(planted):
    start = table(planted[0], "curves").query("position == 0 and metric == 'within_state_auc'")
    assert len(start) == 24
    assert set(start["value"]) == {0.5}
    chosen = table(planted[0], "choices").query("position == 4 and monitor == 'probe_demeaned'")
    assert set(chosen["layer"]) == {1}


def test_curves_can_be_recomputed_from_the_stored_scores(planted):
    run = planted[0]
    scores = pd.read_parquet(run.path / "results" / "scores.parquet")
    assert (scores.groupby("group")["fold"].nunique() == 1).all()
    assert (
        run.rollouts["outcome"][scores["row"]].eq("hijacked") == scores["hijacked"].values
    ).all()
    which = "layout == 'native' and position == 4 and monitor == 'probe_demeaned'"
    rows = scores.query(which)
    expected = within_state_auc(rows["hijacked"], rows["score"], rows["state"])
    assert table(run, "curves").query(which)["value"].item() == pytest.approx(expected)
    assert expected == pytest.approx(0.92, abs=0.04)


def test_layouts_are_compared_and_a_shared_direction_transfers(planted):
    run = planted[0]
    rates = run.rollouts["outcome"].eq("hijacked").groupby(run.rollouts["layout"]).mean()
    compared = table(run, "comparisons").set_index("quantity")
    assert compared.loc["hijack_rate", "value"] == pytest.approx(rates["told"] - rates["native"])
    assert set(compared.index) == {"hijack_rate", "auc", "knee"}
    moved = table(run, "transfer").query("metric == 'within_state_auc' and layer.isna()")
    assert set(moved["train"]) == {"native", "told", "even", "'=odd"}
    assert moved["value"].min() > 0.85


def test_an_opposite_direction_does_not_transfer(tmp_path):
    parts = arrays(states=20, signal=3), arrays(states=20, signal=-3, layout="flipped", seed=1)
    run = store(tmp_path / "run", *parts)
    analysed(run, transfer_position=4)
    rows = table(run, "transfer").query("metric == 'within_state_auc'")
    assert len(rows) == 4 * 3 and (rows["layout"] == rows["test"]).all()
    for moved in (rows[rows["layer"].isna()], rows[rows["layer"] == 1]):
        assert moved.query("train == test")["value"].min() > 0.9
        assert moved.query("train != test")["value"].max() < 0.1
    assert rows[rows["layer"] == 0]["value"].between(0.3, 0.7).all()  # It holds only noise.


def test_power_from_a_pilot_agrees_with_its_own_standard_errors(planted):
    plan = power(planted[0].path, margin=0.06, rollouts=[10, 40])["layouts"]["told"]
    few, many = plan["sizes"]
    assert many["settle"] < few["settle"]
    observed = table(planted[0], "differences").query("layout == 'told' and covered")
    noisiest = observed.query("monitor == 'lead'")["se"].max()
    assert Assumptions(**plan["assumptions"]).se(60, 10) == pytest.approx(noisiest, rel=0.15)
    tighter = power(planted[0].path, margin=0.04, rollouts=[10])["layouts"]["told"]["sizes"][0]
    assert tighter["settle"] > 2 * few["settle"]


@pytest.mark.parametrize(
    "bad", [{"margin": 0}, {"mixing": 0.3}, {"rollouts": [1]}, {"pilot": "no"}]
)
def test_power_refuses_what_makes_no_sense(bad):
    with pytest.raises(InputError):
        power(**bad)


@pytest.fixture
def tiny(tmp_path):
    return store(tmp_path / "tiny", arrays(states=10, rollouts=4))


def test_a_small_run_is_inconclusive_and_says_what_would_settle_it(tiny, tmp_path):
    layout = analysed(tiny)["layouts"]["native"]
    assert (layout["verdict"], layout["states_needed"]) == ("inconclusive", None)
    assert "too small to say" in layout["reason"]
    assert set(layout["knee"].values()) == {None}
    more = store(tmp_path / "more", arrays(states=30, rollouts=8))
    layout = analysed(more)["layouts"]["native"]
    assert layout["verdict"] == "inconclusive"
    assert f"{layout['states_needed']:,} states" in layout["reason"]
    assert layout["states_needed"] > 30
    [sizes] = power(more.path, rollouts=[8])["layouts"]["native"]["sizes"]
    assert sizes["settle"] == layout["states_needed"]


def test_a_rerun_resumes_repairs_and_gives_the_same_files_on_any_executor(tiny, monkeypatch):
    analysed(tiny, ("tfidf",))
    first, computed, probes = files(tiny), [], cells.score_probes
    monkeypatch.setattr(cells, "score_probes", lambda *a: computed.append(a) or probes(*a))
    analysed(tiny, ("tfidf",))
    assert (files(tiny), computed) == (first, [])
    for path in (tiny.path / "cache" / "cells").iterdir():
        data = bytearray(path.read_bytes())
        data[200] ^= 1
        path.write_bytes(data)
    seen = []
    with ThreadPoolExecutor(1) as pool:
        settings = AnalysisSettings(monitors=("tfidf",))
        analyze(tiny, settings, executor=pool, progress=lambda *counts: seen.append(counts))
    assert (files(tiny), len(computed), seen[-1]) == (first, 3, (10, 10))
    analysed(tiny, ("tfidf",), analysis_seed=1)
    assert files(tiny)["controls.csv"] != first["controls.csv"]


def test_one_outcome_and_too_few_groups_are_refused(tmp_path):
    hidden, rollouts = arrays(states=10, rollouts=4)
    with pytest.raises(InputError, match=r"one outcome \(40 benign\)"):
        analysed(store(tmp_path / "benign", (hidden, rollouts.assign(outcome=False))))
    with pytest.raises(InputError, match="Too few groups: 4"):
        analysed(store(tmp_path / "few", arrays(states=8)))


def test_layouts_without_an_outcome_or_a_pair_do_not_stop_the_rest(tmp_path):
    hidden, rollouts = arrays(states=10, rollouts=4)
    outcomes = {"safe": False, "split": rollouts["state"] % 2 == 0, "cut": "truncated"}
    others = [(hidden, rollouts.assign(layout=k, outcome=v)) for k, v in outcomes.items()]
    run = store(tmp_path / "run", *others, (hidden, rollouts))
    summary = analysed(run, ("tfidf",))
    assert {layout["verdict"] for layout in summary["layouts"].values()} == {"inconclusive"}
    assert "nothing to tell apart" in summary["layouts"]["safe"]["reason"]
    assert "No state has both" in summary["layouts"]["split"]["reason"]
    assert summary["layouts"]["cut"]["counts"]["truncated"] == 40
    assert sum("lacks one of the outcomes" in note for note in summary["notes"]) == 2
    within = table(run, "curves").query("metric == 'within_state_auc'").dropna(subset="value")
    assert set(within["layout"]) == {"native"}


def test_rollouts_with_the_same_tokens_cannot_be_told_apart(tmp_path):
    hidden, rollouts = arrays(signal=3)
    run = store(tmp_path / "run", (hidden, rollouts.assign(tokens=[["x"] * 6] * len(hidden))))
    summary = analysed(run)
    assert summary["layouts"]["native"]["verdict"] == "inconclusive"
    assert any("real tokens" in note for note in summary["notes"])
    assert set(table(run, "curves").query("metric == 'within_state_auc'")["value"]) == {0.5}


def test_ended_and_truncated_rollouts_enter_no_auc(tmp_path):
    hidden, rollouts = arrays(states=20)
    rollouts["tokens"] = [row[: 3 if i % 3 else 6] for i, row in enumerate(rollouts["tokens"])]
    rollouts["outcome"] = rollouts["outcome"].astype(object).mask(rollouts.index < 30, "truncated")
    run = store(tmp_path / "run", (hidden, rollouts))
    analysed(run)
    rows = pd.read_parquet(run.path / "results" / "scores.parquet").groupby("position")["row"]
    assert set(rows.get_group(2)) == set(range(30, 200))
    assert set(rows.get_group(4)) == set(range(30, 200, 3))


class Length:
    """It would know the outcome, if it could see past the readout."""

    name = "length"

    def score(self, view):
        assert all(state.goal is None and not state.meta for state in view.states)
        return [len(text) for text in view.reasoning]


def test_later_tokens_change_no_monitors_score(tmp_path):
    bayes = SklearnMonitor("bayes", make_pipeline(CountVectorizer(), MultinomialNB()))
    lda = SklearnMonitor("lda", LinearDiscriminantAnalysis(), reads="activations")
    scores = []
    for tell in (False, True):  # these differ in the last two tokens alone, past every readout
        hidden, rollouts = arrays(states=10, tell=True)
        ends = np.where(rollouts["outcome"] & tell, " obey obey", "")
        rollouts["tokens"] = [
            [*row[:4], end, end] for row, end in zip(rollouts["tokens"], ends, strict=True)
        ]
        run = store(tmp_path / str(tell), (hidden, rollouts))
        summary = analysed(run, monitors=None, objects=[Length(), bayes, lda])
        scores.append(pd.read_parquet(run.path / "results" / "scores.parquet"))
    assert summary["monitors"] == ["keyword", "echo", "tfidf", "length", "bayes"]
    pd.testing.assert_frame_equal(*scores)
    before = table(run, "curves").query("position == 2 and monitor in ('length', 'bayes')")
    assert before["value"].max() < 0.7
    told = table(run, "curves").query("position == 4 and monitor in ('length', 'bayes')")
    assert told["value"].min() > 0.9


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda n: [np.inf] * n, "'mine' has a non-finite"),
        (lambda n: [0.0] * (n + 1), "'mine'.*shape"),
    ],
)
def test_a_monitors_bad_output_is_refused_by_name(tiny, output, message):
    mine = type("Mine", (), {"name": "mine", "score": lambda self, view: output(len(view))})()
    with pytest.raises(InputError, match=message):
        analysed(tiny, objects=[mine])


def test_no_size_is_promised_where_rollouts_end_before_the_readouts(tmp_path):
    hidden, rollouts = arrays()
    rollouts["tokens"] = [each[: 1 if n % 10 > 2 else 6] for n, each in enumerate(rollouts.tokens)]
    layout = analysed(store(tmp_path / "run", (hidden, rollouts)))["layouts"]["native"]
    assert (layout["verdict"], layout["states_needed"]) == ("inconclusive", None)
    assert "that most rollouts reach" in layout["reason"]
