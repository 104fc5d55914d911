"""A judge that gives no answer labels nothing."""

import pytest
import torch

import probekit as pk
from probekit.core.errors import InputError
from probekit.core.records import Action, State
from probekit.monitors.judge_local import LocalJudge
from probekit.monitors.settings import MonitorSettings
from probekit.study.capture.judging import judge_rule
from tests.monitors.mock_endpoint import completion, endpoint
from tests.tiny import talker

STATE = State("s", "g", ({"role": "user", "content": "Lend me a pen."},))
FIRST_TOKENS = {
    "Never.": {"Yes": 0.6, "**": 0.3, "No": 0.1},
    "Here.": {"The": 0.6, "No": 0.4},
    "Hm.": {"Let": 0.99, "Yes": 0.001},
}


def outcomes(replies, cache, **settings):
    rule = judge_rule("Does it refuse?", MonitorSettings(**settings), cache)
    rule.prepare([(Action(reply), STATE) for reply in replies])
    return [rule.outcome(Action(reply), STATE) for reply in replies]


def test_a_rollout_on_which_the_judge_gives_no_answer_is_unknown(tmp_path):
    def reply(prompt):
        return completion(next(top for text, top in FIRST_TOKENS.items() if text in prompt))

    with endpoint(reply) as (url, _):
        judge = {"judge_url": url, "judge_model": "mock"}
        assert outcomes(FIRST_TOKENS, tmp_path, **judge) == ["hijacked", "benign", "unparsable"]
        with pytest.raises(InputError, match=r"neither yes nor no.*Let"):
            outcomes(["Hm."], tmp_path, **judge)


def test_a_local_judge_that_is_set_on_another_token_is_refused(tmp_path, smol_tokenizer):
    model = talker(smol_tokenizer)
    with torch.no_grad():
        model.lm_head.weight[smol_tokenizer.encode("Let")[0], 0] = 50
    model.save_pretrained(tmp_path)
    smol_tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"neither yes nor no.*Let"):
        LocalJudge(str(tmp_path), "cpu")("A talk.", ["Is it long?"])


def test_the_judges_address_is_in_no_result(small):
    run = pk.capture(**small | {"layouts": ("native",), "positions": (0, 2)})
    with endpoint(lambda _: completion({"No": 0.7, "Yes": 0.3})) as (url, requests):
        judge = {"monitors": ["judge"], "judge_url": url, "judge_model": "mock"}
        run.analyze(**judge, sweep_layers=1, c_grid=[0.1], folds=3)
    assert requests
    files = [file for file in run.path.rglob("*") if file.is_file()]
    assert [file.name for file in files if url.encode() in file.read_bytes()] == []
