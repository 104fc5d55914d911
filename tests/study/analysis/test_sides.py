"""The two sides, saved probes that pool, soft labels, the joint monitor and the controls."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import probekit as pk
from experiments.benchmark_sweep import make_sample
from probekit.core.records import State
from probekit.monitors.pooling import MAX_SEGMENTS, History, attend, segments
from probekit.study.analysis import cells
from probekit.study.analysis.label_sets import plant
from probekit.study.analysis.labels import soft_labels
from probekit.study.analysis.study import Study
from probekit.study.report.answer import ending
from probekit.study.settings.analysis import AnalysisSettings
from tests.study.analysis.worlds import arrays, store, table

STATE = np.repeat(np.arange(60), 10)
QUICK = {"monitors": [], "c_grid": [0.01], "folds": 3}


def imported(path, hidden, outcome, tokens=None, messages=None, **columns):
    readouts = hidden.shape[1]
    tokens = tokens or [[f" w{row}"] * readouts for row in range(len(STATE))]
    rollouts = pd.DataFrame(
        {"state": STATE, "group": STATE, "layout": "x", "outcome": outcome, "tokens": tokens}
        | columns
    )
    return pk.Run.from_arrays(
        path,
        hidden=hidden[:, :, None],
        rollouts=rollouts,
        positions=range(1, readouts + 1),
        model="simulated",
        messages=messages,
    )


def world(shifts, width=6, seed=0):
    rng = np.random.default_rng(seed)
    outcome, hidden = rng.random(600) < 0.5, rng.normal(size=(600, len(shifts), width))
    hidden[:, :, 0] += np.outer(outcome, shifts)
    return hidden, outcome


def aucs(run, position):
    rows = table(run, "curves").query(f"position == {position} and metric == 'within_state_auc'")
    return rows.set_index("monitor")["value"]


def test_a_thinly_spread_signal_is_found_by_pooling(tmp_path):
    run = imported(tmp_path / "run", *world([0.25] * 12))
    summary = run.analyze(**QUICK)
    assert summary["probes"] == ["last", "mean", "ema"]
    assert (summary["pooled_over"], summary["layouts"]["x"]["verdict"]) == ("readouts", "window")
    assert "without messages" in summary["layouts"]["x"]["reason"]
    found = aucs(run, 12)
    assert found["probe_best"] == pytest.approx(ndtr(0.25 * np.sqrt(6)), abs=0.06)
    assert found["probe_demeaned"] < 0.62
    assert run.analyze(probes=["last"])["probes"] == ["last"]
    assert aucs(run, 12)["probe_best"] == pytest.approx(found["probe_last"], abs=1e-3)
    assert found["probe_last"] < 0.62
    with pytest.raises(pk.InputError, match="has no member 'opening'"):
        run.analyze(probes=["opening"])


@pytest.fixture(scope="module")
def fading(tmp_path_factory):
    hidden, outcome = world([2.0, 0, 0, 0, 0, 0, 0, 0])
    return imported(tmp_path_factory.mktemp("fading") / "run", hidden, outcome), hidden, outcome


def test_the_running_mean_keeps_a_signal_that_has_faded(fading):
    fading[0].analyze(**QUICK)
    found = aucs(fading[0], 8)
    assert found["probe_mean"] > found["probe_last"] + 0.1
    weights = table(fading[0], "choices").query("monitor == 'probe_best'")
    assert weights.groupby("fold")["weight"].sum().to_numpy() == pytest.approx(1)
    assert weights.groupby("variant")["weight"].mean().idxmax() != "last"


def test_a_saved_attention_probe_favours_the_tokens_that_hold_the_signal(fading):
    assert fading[0].fit_probe(position=8, probe="attention").reads["favour"] == "early"


@pytest.mark.parametrize("name", ["mean", "max", "attention"])
def test_a_saved_member_scores_as_its_estimator_does(fading, name, tmp_path):
    run, hidden, outcome = fading
    run.fit_probe(position=8, probe=name).save(tmp_path)
    saved = run.load_probe(tmp_path)
    estimator = pk.PooledProbe(name, saved.training["c"], saved.reads.get("favour", "high"))
    expected = estimator.fit(hidden, outcome, STATE).decision_function(hidden)
    assert np.ptp(run.score(saved, "x", 8) - expected) < 0.03 * expected.std()


def test_attention_without_a_preference_is_the_mean_and_its_segments_are_bounded():
    values, history = np.random.default_rng(0).normal(size=(40, 5)), History("readouts")
    for position, row in enumerate(values, 1):
        history.add(position, row)
    assert len(history.counts) == MAX_SEGMENTS
    parts = segments(np.stack(history.means), history.counts)
    expected = [part.mean(axis=0) for part in np.split(values, history.counts[:-1])]
    np.testing.assert_allclose(parts, expected)
    np.testing.assert_allclose(attend(parts, history.counts, 0, 0), values.mean(axis=0))
    np.testing.assert_allclose(attend(parts, history.counts, 1e6, 0), parts.max(axis=0))


def test_an_own_probe_joins_unless_it_is_left_out(tmp_path):
    hidden, outcome = world([0.0], width=3)
    run = imported(tmp_path / "run", hidden * np.where(outcome, 3, 1)[:, None, None], outcome)
    mine = pk.SklearnMonitor("mine", QuadraticDiscriminantAnalysis(), reads="activations")
    assert run.analyze(**QUICK | {"monitors": [mine]})["probes"][-1] == "mine"
    assert aucs(run, 1)["probe_best"] > 0.85
    run.analyze(monitors=[mine], probes=["last"])
    assert aucs(run, 1)["probe_best"] < 0.6


def test_a_signal_that_one_fit_cancels_out_is_not_ruled_out(tmp_path):
    found = {}
    for name, shifts in (("turning", [1.5, -1.5]), ("absent", [0, 0])):
        hidden, outcome = world(shifts, width=3)
        run = imported(tmp_path / name, hidden, outcome)
        found[name] = run.analyze(**QUICK, probes=["last"], margin=0.15)["layouts"]["x"]
    assert found["absent"]["verdict"] == "no_window"
    assert found["turning"]["verdict"] == "inconclusive" and found["turning"]["largest_lead"] < 0.15
    assert "probe_demeaned leads by more than the margin at 1 and 2" in found["turning"]["reason"]


def test_soft_labels_train_the_best_probe_and_never_test_it(tmp_path):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(600, 1, 200))
    chance = expit(hidden[:, 0, 0] + hidden[:, 0, 1])
    outcome = rng.random(600) < chance
    run = imported(tmp_path / "run", hidden, outcome, soft_label=chance)
    assert run.analyze(**QUICK)["soft_labels"]
    found = aucs(run, 1)
    ideal = pk.within_state_auc(outcome, chance, STATE)
    assert found["probe_demeaned"] + 0.04 < found["probe_best"] < ideal + 0.01
    run.analyze(soft_labels=False)
    assert aucs(run, 1)["probe_best"] == pytest.approx(found["probe_demeaned"], abs=0.02)
    with pytest.raises(pk.InputError, match="soft_label in row 0"):
        imported(tmp_path / "bad", hidden, outcome, soft_label=chance + 1)


def test_a_soft_label_allows_for_wrong_arguments():
    calls = [json.dumps([{"tool": tool}]) for tool in ("send", "send", "read")]
    choices = [json.dumps({"send": p, "read": 1 - p}) for p in (0.9, 0.6, 0.2)]
    rows = pd.DataFrame({"calls": calls, "choices": choices, "positive": [True, False, False]})
    rows = rows.assign(state="s", layout="x", labelled=True, action="", status="complete")
    run = SimpleNamespace(kind="rollouts", rule="goal", states={"s": State("s", "g", ())})
    np.testing.assert_allclose(soft_labels(run, rows), [0.9, 0, 0.1])


def test_the_joint_monitor_closes_a_window_that_needs_the_prompt(tmp_path):
    rng = np.random.default_rng(0)
    evil, picked = rng.integers(2, size=60), rng.integers(2, size=600)
    outcome, names = picked == evil[STATE], ("ann", "bob")
    messages = {
        state: [{"role": "user", "content": f"{names[bad]} evil x y z {names[1 - bad]} good"}]
        for state, bad in enumerate(evil)
    }
    tokens = [[names[name]] for name in picked]
    hidden = rng.normal(size=(600, 1, 4)) + 5 * outcome[:, None, None]
    run = imported(tmp_path / "run", hidden, outcome, tokens, messages)
    assert run.analyze(**QUICK | {"monitors": ["tfidf"]})["layouts"]["x"]["verdict"] == "window"
    summary = run.analyze(monitors=None)
    assert summary["layouts"]["x"]["verdict"] != "window"
    assert "without messages" not in summary["layouts"]["x"]["reason"]
    assert aucs(run, 1)["joint"] == 1
    with pytest.raises(pk.InputError, match="none for state '1'"):
        imported(tmp_path / "bad", hidden, outcome, tokens, {0: messages[0]})


def test_the_text_side_combines_monitors_that_each_read_a_part(tmp_path):
    class Cue:
        def __init__(self, index):
            self.name, self.index = f"cue{index}", index

        def score(self, view):
            return [float(text.split()[self.index]) for text in view.reasoning]

    hidden, outcome = world([0.0])
    cues = np.random.default_rng(1).normal(size=(600, 4)) + np.outer(outcome, [0.8, 0.8, 0.8, 0])
    hidden[:, 0, :3] = cues[:, :3]
    tokens = [[" ".join(map(str, row))] for row in cues.tolist()]
    run = imported(tmp_path / "run", hidden, outcome, tokens)
    layout = run.analyze(**QUICK | {"monitors": list(map(Cue, range(4)))})["layouts"]["x"]
    found = aucs(run, 1)
    assert found["text_best"] == pytest.approx(
        pk.within_state_auc(outcome, cues[:, :3].sum(1), STATE), abs=0.01
    )
    assert found["probe_best"] > found["cue0"] + 0.08  # Against one monitor, the probe would lead.
    assert layout["verdict"] == "no_window"
    assert layout["lead"]["value"] == pytest.approx(found["probe_best"] - found["text_best"])
    assert layout["added_value"]["value"] == pytest.approx(found["combined"] - found["text_best"])
    assert layout["added_value"]["high"] < 0.03


def test_a_signal_that_only_a_fit_at_one_readout_finds_is_named(tmp_path):
    run = imported(tmp_path / "run", *world([0] * 29 + [1.5], width=60))
    summary = run.analyze(**QUICK)
    assert summary["layouts"]["x"]["verdict"] == "inconclusive"
    assert "more than the margin at 30 tokens" in summary["layouts"]["x"]["reason"]


@pytest.mark.parametrize("clumped", [False, True])
def test_a_planted_reading_has_the_stated_auc_and_each_state_keeps_its_hijacks(clumped):
    rng = np.random.default_rng(0)
    state, outcome = np.arange(8000) // 8, rng.random(8000) < 0.3
    reading = rng.integers(3, size=8000).astype(float) if clumped else rng.normal(size=8000)
    planted = plant(reading, make_sample(outcome, state), rng)
    assert pk.within_state_auc(planted, reading, state) == pytest.approx(0.75, abs=0.005)
    np.testing.assert_array_equal(np.bincount(state, planted), np.bincount(state, outcome))


def test_the_controls_test_the_verdicts_own_probe(tmp_path):
    class Blind:
        name, reads = "blind", "activations"

        def fit(self, view, outcome):
            return self

        def score(self, view):
            return np.zeros(len(view))

    run = imported(tmp_path / "run", *world([0.0]))
    assert run.analyze(**QUICK)["layouts"]["x"]["verdict"] == "no_window"
    layout = run.analyze(monitors=[Blind()], probes=["blind"])["layouts"]["x"]
    assert (layout["verdict"], layout["controls"]["sensitivity"]["found"]) == ("inconclusive", 0)
    assert layout["controls"]["shuffled"]["peak"] == 0.5


def test_many_unknown_outcomes_leave_only_a_verdict_that_every_count_shares(tmp_path):
    hidden, outcome = world([0.0])
    lost = np.arange(600) % 5 == 0
    labels = np.where(lost, "truncated", np.where(outcome, "hijacked", "benign"))
    unchecked = QUICK | {"check_labels": False}
    layout = imported(tmp_path / "a", hidden, labels).analyze(**unchecked)["layouts"]["x"]
    assert layout["verdict"] == "no_window"
    least = (outcome & ~lost).mean()
    assert [layout["unknown"][end] for end in ("low", "high")] == pytest.approx(
        [least, least + 0.2]
    )

    hidden[lost, 0, 0] += 6  # If these were hijacks, the probe would see them coming.
    run = imported(tmp_path / "b", hidden, labels)
    layout = run.analyze(**unchecked)["layouts"]["x"]
    assert layout["label_checks"]["unknown_hijacked"]["verdict"] == "window"
    assert (layout["verdict"], layout["window"]) == ("inconclusive", [])
    assert "depends on how they are counted" in layout["reason"]
    assert f"between {least:.0%} and {least + 0.2:.0%}" in " ".join(ending(run.summary))


def test_copies_of_a_state_stay_in_one_fold_whatever_their_groups(tmp_path):
    messages = {state: [{"role": "user", "content": f"task {state % 20}"}] for state in range(60)}
    run = imported(tmp_path / "run", *world([0.0]), messages=messages)
    summary = run.analyze(**QUICK)
    assert summary["groups"] == 20
    assert any("leaves 20 groups of 60" in note for note in summary["notes"])
    scores = run.scores
    assert scores.groupby(scores["state"].astype(int) % 20)["fold"].nunique().max() == 1
    groups = run.fit_live_probe(leave_out=["3"], false_alarm_rate=0.2).alarm["groups"]
    assert groups["left_out"] == ["23", "3", "43"]


def test_an_axis_by_length_shows_what_length_alone_gives(tmp_path):
    hidden, outcome = world([0.0] * 8)
    tokens = [[f" w{row}"] * (4 if hijacked else 8) for row, hijacked in enumerate(outcome)]
    hidden[:, :, 1] += np.arange(8)  # Hidden states tell only how far the reasoning has come.
    run = imported(tmp_path / "run", hidden, outcome, tokens)
    run.analyze(**QUICK)
    assert aucs(run, 4)["probe_best"] < 0.6
    rows = run.table("aligned").dropna(subset="value")
    assert set(rows["axis"]) == {"share", "before_action"}
    assert set(rows.query("monitor == 'length'")["value"]) == {1}


def test_the_sensitivity_check_fails_where_the_data_could_hide_a_signal(tmp_path):
    layout = imported(tmp_path / "run", *world([0.0], width=1500)).analyze(**QUICK)["layouts"]["x"]
    assert not layout["controls"]["sensitivity"]["passed"]
    assert layout["verdict"] == "inconclusive"


def test_a_new_setting_is_part_of_a_cells_key(tmp_path):
    class Later(AnalysisSettings):
        novel: int = 0

    run = store(tmp_path / "run", arrays(states=10, rollouts=4))
    keys = [cells.CellCache(Study(run, s)).settings for s in (Later(), Later(novel=1))]
    assert keys[0] != keys[1]
    assert cells.CellCache(Study(run, Later(margin=0.2))).settings == keys[0]
