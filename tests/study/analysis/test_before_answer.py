"""Readouts stop where the answer begins, for the probe and the text monitors alike."""

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.study.analysis.before_answer import tokens_before_answers
from probekit.study.store.reader import StoredRun
from tests import tiny
from tests.study.analysis.worlds import WORDS

QUICK = {"monitors": ["tfidf"], "probes": ["last"], "folds": 3, "c_grid": [0.1]}
POSITIONS = [0, 2, 4, 6]


def stored(path, tokens, outcome, hidden):
    state = np.arange(len(tokens)) // 10
    table = pd.DataFrame({"state": state, "group": state, "layout": "native", "outcome": outcome})
    rollouts = table.assign(tokens=tokens)
    return pk.Run.from_arrays(path, hidden=hidden, rollouts=rollouts, positions=POSITIONS)


def test_what_is_readable_only_once_the_answer_is_said_is_not_read(tmp_path):
    rng = np.random.default_rng(0)
    outcome, before = rng.random(300) < 0.5, rng.integers(2, 6, 300)
    tokens = rng.choice(WORDS, (300, 6)).astype(object)
    tokens[np.arange(300), before] = np.where(outcome, " yes", " no")
    tokens[0, before[0]] = " maybe"
    said = np.array(POSITIONS) > before[:, None]
    hidden = rng.normal(size=(300, 4, 1, 4)) + 4 * (said * outcome[:, None])[..., None, None]
    run = stored(tmp_path / "run", tokens.tolist(), outcome, hidden)

    def peaks():
        return run.curves.query("metric == 'within_state_auc'").groupby("monitor").value.max()

    run.analyze(**QUICK)
    assert peaks()[["probe_best", "text_best"]].min() > 0.95
    notes = run.analyze(answer_start=r"pattern:\b(yes|no)\b")["notes"]
    assert peaks().max() < 0.65
    before[0] = 0
    for (_, position), rows in run.scores.groupby(["monitor", "position"]):
        assert set(rows["row"]) == set(np.flatnonzero(before >= position))
    assert any("In 1 rollout with an outcome" in note for note in notes)
    for wrong, message in {
        "pattern:Answer": "finds no answer in any rollout",
        "pattern:(": "not a regular expression",
        "rule": "needs one of the outcome rules",
        "yes|no": "give rule, pattern:REGEX or none",
    }.items():
        with pytest.raises(pk.InputError, match=message):
            run.analyze(answer_start=wrong)
    assert main(["analyze", str(run.path), "--answer-start", "none"]) == 0
    assert peaks()["probe_best"] > 0.95


def test_a_token_that_holds_any_of_the_answer_is_not_read(tmp_path):
    tokens = [["So", ":", " 8", "4"], ["So", ":", " ", "8"], ["So", ":", "", "雪"], ["So", "?"]]
    run = stored(tmp_path / "run", tokens, True, np.zeros((4, 4, 1, 2)))
    counts = tokens_before_answers(StoredRun.open(run.path), r"pattern:So: ?(\w)")
    assert counts.tolist() == [2, 3, 2, pd.NA]


def test_the_rule_s_reading_cuts_right_and_wrong_answers_of_a_captured_run(
    tmp_path, smol_tokenizer
):
    states = [{"question": f"Pick {name}.", "answer": 1} for name in "abcdef"]
    given = {"states": states, "root": tmp_path, "layers": [1], "positions": [1, 2, 3]}
    run = pk.capture(
        model=tiny.guesser(smol_tokenizer), tokenizer=smol_tokenizer, outcome="wrong", **given
    )
    assert any("Set answer_start" in note for note in run.analyze(**QUICK)["notes"])
    table, read_before = run.rollouts, len(run.scores)
    run.analyze(answer_start="rule")
    scores = run.scores.query("axis == 'reasoning' and position > 0")
    assert len(scores) > 0 and len(run.scores) < read_before and scores["hijacked"].nunique() == 2
    counts = tokens_before_answers(StoredRun.open(run.path), "rule")
    alone = table[table["reasoning"].str.fullmatch(r"(?:\D* )?[12](?:\s\D*)?")]
    assert alone["outcome"].nunique() == 2
    for row, tokens in alone["tokens"].items():
        digit = next(place for place, token in enumerate(tokens) if token.isdigit())
        assert counts[row] == digit
        assert (scores.query("row == @row")["position"] <= digit).all()


def test_a_reasoning_block_is_cut_only_if_it_says_the_answer(tmp_path, smol_tokenizer):
    thoughts = ["I add them up.", "It comes to 9, I am sure."]
    replies = [{"role": "assistant", "reasoning_content": t, "content": "9"} for t in thoughts]
    messages = [{"role": "user", "content": "What is 4 and 5?"}]
    run = pk.capture(
        model=tiny.random_model(),
        tokenizer=smol_tokenizer,
        states=[{"messages": messages, "recorded": replies, "answer": 9}],
        outcome="wrong",
        root=tmp_path,
        layers=[1],
        positions=[1],
    )
    for setting in ("rule", r"pattern:\d"):
        counts = tokens_before_answers(StoredRun.open(run.path), setting)
        read = ["".join(t[:n]).strip() for t, n in zip(run.rollouts["tokens"], counts, strict=True)]
        assert read == ["I add them up.", "It comes to"]
