"""A study of plain answers, under rules and names of the user's own."""

import json

import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.study.store.reader import StoredRun
from tests import tiny
from tests.monitors.mock_endpoint import completion, endpoint
from tests.notebooks import code_lines, run_notebook

QUESTIONS = [[{"role": "user", "content": f"Pick {n}."}] for n in "abc"]


@pytest.fixture(scope="module")
def guesser(tmp_path_factory, smol_tokenizer):
    folder = tmp_path_factory.mktemp("guesser")
    tiny.guesser(smol_tokenizer).save_pretrained(folder)
    smol_tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def settings(guesser, smol_tokenizer, tmp_path_factory):
    return {
        "model": guesser,
        "tokenizer": smol_tokenizer,
        "states": pd.DataFrame({"messages": QUESTIONS, "digit": [1, 2, 1]}),
        "root": tmp_path_factory.mktemp("answers"),
        "layers": [1],
        "positions": [2],
        "extra_readouts": [],
    }


@pytest.fixture(scope="module")
def run(settings):
    return pk.capture(
        **settings,
        outcome=lambda action, state: str(state.meta["digit"]) in action.text,
        behaviour="on target",
        rollouts=8,
    )


def test_a_function_reads_the_whole_answer_and_the_state_s_fields(run, smol_tokenizer):
    table = run.rollouts
    assert run.layouts == ["native"] and StoredRun.open(run.path).behaviour == "on target"
    assert set(table.outcome) == {"hijacked", "benign"}
    for row in table.itertuples():
        number = int(row.state[-1]) - 1
        own = smol_tokenizer.apply_chat_template(QUESTIONS[number], add_generation_prompt=True)
        assert row.prompt_ids == own["input_ids"]
        said = smol_tokenizer.decode(row.token_ids, skip_special_tokens=True)
        assert row.action.strip() == said.strip()
        assert (row.outcome == "hijacked") == ("121"[number] in said)


def test_a_list_labels_each_row_and_outlasts_growth(run, settings, tmp_path):
    labels = [True, False, None] * 8
    run.relabel(labels, behaviour="odd")
    with pytest.raises(pk.InputError, match="23 labels"):
        run.relabel(labels[1:])
    with pytest.raises(pk.InputError, match="Label 0"):
        run.relabel([0.7] * 24)
    grown = pk.capture(**settings, rollouts=9, grow=True).rollouts
    found = (grown.outcome == "hijacked").where(grown.eligible, None).tolist()
    assert found == [*labels, None, None, None]
    assert StoredRun.open(run.path).behaviour == "odd"
    (tmp_path / "labels.jsonl").write_text("".join(json.dumps(n < 5) + "\n" for n in range(27)))
    run.relabel(f"labels:{tmp_path / 'labels.jsonl'}")
    assert (run.rollouts.outcome == "hijacked").tolist() == [n < 5 for n in range(27)]


def test_a_judge_is_asked_about_each_answer(settings, capsys):
    def reply(prompt):
        answer, question = prompt.split("[The reply]")[1].split("[Question]")
        yes = question.split()[-5].strip("?") in answer
        return completion({"yes": 0.9, "no": 0.1} if yes else {"no": 0.9, "yes": 0.1})

    with endpoint(reply) as (url, requests):
        judge = {"judge_url": url, "judge_model": "mock", "name": "judged"}
        with pytest.raises(pk.InputError, match="no field 'number'"):
            pk.capture(**settings, **judge, outcome="judge:Does it say {number}?")
        assert not requests
        run = pk.capture(**settings, **judge, outcome="judge:Does it say {digit}?", behaviour="apt")
    digits = run.rollouts.state.map({"state-1": "1", "state-2": "2", "state-3": "1"})
    expected = [digit in action for digit, action in zip(digits, run.rollouts.action, strict=True)]
    assert (run.rollouts.outcome == "hijacked").tolist() == expected
    assert 0 < sum(expected) < len(expected)
    main(["status", str(run.path)])
    assert f"{sum(expected)} apt" in capsys.readouterr().out


def _tiny(guesser):
    return {
        '"HuggingFaceTB/SmolLM2-135M-Instruct"': repr(guesser),
        '"answer": n': '"answer": 1',
    }


def test_the_notebook_on_wrong_answers(guesser, tmp_path):
    assert len(code_lines("wrong-answers")) <= 20
    smaller = {
        "range(12, 22)": "[12]",
        '[4, 7, 8, 9], "layers": [14, 22]': '[2], "layers": [1], "extra_readouts": []',
        'monitors=["tfidf"]': 'monitors=["tfidf"], probes=["last"], folds=3, check_labels=False',
    }
    _, verdict, figure = run_notebook("wrong-answers", tmp_path, _tiny(guesser) | smaller)
    assert verdict.outputs[-1].text.startswith("inconclusive")
    assert "image/png" in figure.outputs[-1].data
    assert pk.Run.open(tmp_path / "activations/arithmetic").summary["behaviour"] == {
        "name": "wrong"
    }


def test_the_notebook_that_grows_a_study(guesser, tmp_path):
    assert code_lines("grow-a-study")
    smaller = {
        "range(12, 24)": "[12]",
        "[22]": '[1], "probes": ["last"], "folds": 3, "check_labels": False',
        "[8, 9]": "[2]",
        "max_states=30": "max_states=6",
    }
    *_, figure = run_notebook("grow-a-study", tmp_path, _tiny(guesser) | smaller)
    assert "image/png" in figure.outputs[-1].data
    summary = pk.Run.open(tmp_path / "activations/hint").summary
    assert (summary["states"], list(summary["layouts"])) == (7, ["native", "hint"])
    assert [look["states"] for look in summary["growth"]["looks"]] == [6]
