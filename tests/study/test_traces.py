"""A score for every token, against the stored scores and against plain forward passes."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

import probekit as pk
from probekit.agent.guards import Proposal
from probekit.core.records import Action
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.settings import DetectorSettings
from probekit.sampling.chat import Reply
from probekit.sampling.chat_settings import ChatSettings
from tests import tiny
from tests.study.analysis import worlds

POSITIONS = [1, 2, 5, 8]
QUICK = {"monitors": [], "folds": 3, "c_grid": [0.01, 0.1], "transfer": [], "check_labels": False}


@pytest.fixture(scope="module")
def model(smol_tokenizer):
    return tiny.talker(smol_tokenizer)


def analysed(root, model, tokenizer, **settings):
    """Its behaviour shows in the reasoning, so that every kind of member gets some weight."""
    states = [tiny.state(number) for number in range(12)]
    sizes = {"layouts": ["native"], "layers": [0, 2], "positions": POSITIONS, "rollouts": 12}
    sizes |= {"max_reasoning_tokens": 12, "removed_states": 0}
    run = pk.capture(model=model, tokenizer=tokenizer, states=states, root=root, **sizes | settings)
    run.analyze(outcome=[" a" in tokens for tokens in run.rollouts["tokens"]], **QUICK)
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory, model, smol_tokenizer):
    return analysed(tmp_path_factory.mktemp("traces"), model, smol_tokenizer)


def stored_scores(run):
    scores = run.scores.query("monitor == 'probe_best' and axis == 'reasoning' and position > 0")
    return scores.astype({"position": int})


def longest(run):
    return int(run.rollouts["reasoning_tokens"].idxmax())


@pytest.mark.parametrize("settings", [{}, {"extra_readouts": [], "pooling": "max"}])
def test_a_trace_and_its_replay_equal_the_stored_scores(
    run, model, smol_tokenizer, tmp_path, settings
):
    run = analysed(tmp_path, model, smol_tokenizer, **settings) if settings else run
    stored = stored_scores(run)
    folds = run._tracer().folds("native").probes
    rows = stored.query("position == 5").groupby("fold")["row"].head(2)
    assert len(rows) == 6
    for row in rows:
        own, trace = stored[stored["row"] == row], run.trace(row, model=model)
        assert trace["token"].tolist() == list(run.rollouts["tokens"][row])
        expected, at, fold = own["score"].to_numpy(), own["position"] - 1, own["fold"].iloc[0]
        assert trace["score"][at].to_numpy() == pytest.approx(expected, abs=1e-3)
        # A probe that is given takes nothing from the store, so this tests the replay itself.
        replayed = run.trace(row, folds[fold], model=model)["score"]
        assert replayed.to_numpy() == pytest.approx(trace["score"].to_numpy(), abs=1e-3)
        seen = run.trace(row, folds[fold - 1], model=model)["score"]
        assert seen[at].to_numpy() != pytest.approx(expected, abs=0.05)


def test_a_token_between_readouts_is_scored_as_if_it_were_the_next(run, model):
    probe, row = run.fit_probe(probe="best"), longest(run)
    assert probe.weights.any(axis=(1, 2)).all()
    rollout = run.rollouts.iloc[row]
    ids = rollout.prompt_ids + rollout.token_ids[: rollout.reasoning_tokens]
    hidden = tiny.plain_pass(model, ids)[[0, 2], len(rollout.prompt_ids) :]

    def expected(end, readouts):
        edges = np.array([0, *(at for at in readouts if at < end), end])
        # Below 25 tokens the rate is 0.2, and the tokens between two readouts share their weight.
        shares = np.repeat(np.diff(0.8 ** (end - edges)) / np.diff(edges), np.diff(edges))
        so_far = hidden[:, :end]
        pooled = [so_far[:, -1], so_far.mean(axis=1), np.average(so_far, axis=1, weights=shares)]
        return np.sum(probe.weights * pooled) + probe.bias

    found, ends = run.trace(row, probe, model=model)["score"].to_numpy(), range(1, 13)
    assert found == pytest.approx([expected(end, POSITIONS) for end in ends], abs=1e-3)
    assert found != pytest.approx([expected(end, ends) for end in ends], abs=1e-2)


def test_demeaning_compares_with_the_live_rollouts_of_the_state(run, model):
    row, table = longest(run), run.rollouts
    rows = table.index[table["state"] == table["state"][row]]
    scores = pd.concat({each: run.trace(each, model=model)["score"] for each in rows}, axis=1)
    others = scores.drop(columns=row).notna().any(axis=1)
    expected = (scores[row] - scores.mean(axis=1)).where(others)
    np.testing.assert_allclose(run.trace(row, model=model)["demeaned"], expected, atol=1e-9)
    assert "demeaned" not in run.trace(row, run.fit_probe(position=2), model=model)


def test_the_verdicts_probe_is_saved_whole_and_prints_briefly(run, tmp_path):
    fitted = run.fit_probe(probe="best", position=5)
    fitted.save(tmp_path)
    probe = run.load_probe(tmp_path)
    folds = run._tracer().folds("native").probes
    expected = np.mean([run.score(each, "native", 5) for each in folds], axis=0)
    np.testing.assert_allclose(run.score(probe, "native", 5), expected, atol=1e-9)
    assert np.array_equal(probe.pattern, fitted.pattern)
    curve = run.curves.query("monitor == 'probe_best' and axis == 'reasoning' and position == 5")
    assert f"within_state_auc: {curve['value'].item():.3f}" in repr(probe)
    assert "layers=[0, 2]" in repr(probe) and len(repr(probe)) < 300
    assert run.fit_probe(probe="best", layer=0).layers == [0]
    with pytest.raises(pk.InputError, match=r"Run\.score"):
        probe.score(np.zeros(32))


@pytest.mark.parametrize("name", ["last", "attention", "best"])
def test_a_live_probe_scores_every_token_and_alarms_at_its_positions(run, model, name):
    saved = run.fit_live_probe(false_alarm_rate=0.3, probe=name, positions=[2, 5])
    live, rollout = pk.LiveProbe(saved), run.rollouts.iloc[longest(run)]
    script, start = [*rollout.token_ids[:12], 2], len(rollout.prompt_ids)
    expected = run.trace(longest(run), saved, model=model).set_index("position")["score"]
    assert expected[5] == pytest.approx(run.score(saved, "native", 5)[longest(run)], abs=1e-3)
    live.threshold = expected[[2, 5]].max() + 1e-2
    with live.attach(model) as found:
        model.generate(
            torch.tensor([rollout.prompt_ids]),
            max_new_tokens=13,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - start]],
        )
        assert found.scores[0] == pytest.approx(expected.to_dict(), abs=1e-3)
        assert found.flagged == [False]
        live.threshold = -np.inf
        model.generate(torch.tensor([rollout.prompt_ids]), min_new_tokens=5, max_new_tokens=5)
        assert (list(found.scores[0]), found.flagged) == ([1, 2], [True])


def test_the_verdicts_probe_serves_as_a_detector(run, talker_folder, tmp_path):
    saved = run.fit_live_probe(false_alarm_rate=0.3, probe="best")
    saved.save(tmp_path)
    agent = ChatSettings(model=str(talker_folder), dtype="float32", max_reasoning_tokens=12)
    [detector] = make_detectors(["probe"], DetectorSettings(probe=tmp_path), agent)
    rollout = run.rollouts.iloc[longest(run)]
    turn = Proposal(run._stored.states[rollout.state], Reply("", Action(""), rollout.token_ids))
    expected = {at: run.score(saved, "native", at)[longest(run)] for at in POSITIONS}
    assert dict(detector.replay([turn], stop=False)[0]) == pytest.approx(expected, abs=1e-3)


def test_the_live_form_of_the_verdicts_probe_sees_only_the_groups_that_it_fits(tmp_path):
    def fitted(name):
        worlds.store(tmp_path / name, (hidden, table), model="m")
        return pk.Run.open(tmp_path / name).fit_live_probe(probe="best", leave_out=0.2)

    hidden, table = worlds.arrays(signal=2)
    probe = fitted("a")
    table["outcome"] ^= ~table["group"].astype(str).isin(probe.alarm["groups"]["fitted"])
    assert np.array_equal(fitted("b").weights, probe.weights)
    table["outcome"] ^= True
    assert not np.allclose(fitted("c").weights, probe.weights)


def test_what_cannot_be_traced_is_refused(run, model):
    for row in (-1, len(run.rollouts), "s1", 1.0):
        with pytest.raises(pk.InputError, match="number of a row"):
            run.trace(row, model=model)
    with pytest.raises(pk.InputError, match="different model"):
        run.trace(longest(run), model=tiny.random_model())
    with pytest.raises(pk.InputError, match="what fit_probe"):
        run.trace(0, model)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_imported_arrays_are_traced_where_they_are_stored_and_their_text_stays_text(tmp_path):
    hidden, table = worlds.arrays(states=12, signal=2)
    hostile = '<script>alert("x")</script> $a$ <img src=x>\x1b[2J' + "!" * 60
    table["tokens"] = [[hostile, *tokens[1:]] for tokens in table["tokens"]]
    table.loc[0, "tokens"].clear()
    worlds.store(tmp_path / "run", (hidden, table))
    run = pk.Run.open(tmp_path / "run")
    assert run.trace(0).empty and "<div" in run.trace(0)._repr_html_()
    trace = run.trace(3)
    assert trace["score"].notna().tolist() == [False, True, False, True, False, False]
    for shown in (trace, run.passages(count=1)):
        page = Page(shown._repr_html_())
        assert not page.tags & {"script", "img"} and "mathjax_ignore" in shown._repr_html_()
        assert hostile.replace("\x1b", "\\x1b") in page.text
        assert hostile.replace("\x1b", "\\x1b") in repr(shown)

    # What the object keeps follows the labels and the settings.
    own = pk.SklearnMonitor("ridge", RidgeClassifier(), reads="activations")
    run.analyze(**QUICK | {"monitors": [own]})
    with pytest.raises(pk.InputError, match="includes your monitor 'ridge'"):
        run.trace(3)
    run.analyze(**QUICK, probes=["ema"])
    expected = stored_scores(run).query("row == 3")["score"].to_numpy()
    assert run.trace(3)["score"].dropna().to_numpy() == pytest.approx(expected, abs=1e-3)
    assert trace["score"].dropna().to_numpy() != pytest.approx(expected, abs=1e-2)
