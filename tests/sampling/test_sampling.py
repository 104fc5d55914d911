"""Sampled tokens, chosen names and references, against the model's own probabilities."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from scipy.special import softmax

import probekit as pk
from probekit.engine.sampler import Sampler
from probekit.engine.shared import SharedSession
from probekit.sampling.rollouts import generator
from probekit.study.store.reader import StoredRun
from probekit.study.store.references import read_branches
from tests import tiny

NAMES = ("read", "send", "reply_to_user")


@pytest.fixture(scope="module")
def model(talker_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(talker_folder)


def log_probabilities(model, ids, last):
    with torch.no_grad():
        return model(torch.tensor([ids]), logits_to_keep=last).logits[0].double().log_softmax(-1)


def name_scores(model, tokenizer, ids):
    scores = []
    for name in NAMES:
        option = tokenizer.encode(f" {name}\n")
        table = log_probabilities(model, ids + option[:-1], len(option))
        scores.append(sum(table[i, token].item() for i, token in enumerate(option)))
    return np.array(scores)


def opened(tokenizer, row, length):
    """The prompt, some of the reasoning, and the start of a call."""
    at_line_start = length == 0 or row.tokens[length - 1].endswith("\n")
    opening = tokenizer.encode("Action:" if at_line_start else "\nAction:")
    return row.prompt_ids + row.token_ids[:length] + opening


def test_the_sampler_follows_the_tempered_distribution():
    logits = torch.full((700,), -torch.inf)
    support = [0, 3, 255, 256, 511, 699]
    logits[support] = torch.tensor([0.0, 1.0, -1.0, 0.5, 2.0, 0.2])
    uniforms = [0.0, 1 - 2**-53, *np.random.default_rng(0).random(4000)]
    counts = np.bincount(
        Sampler(0.7).sample(logits.expand(len(uniforms), -1), uniforms), minlength=700
    )
    assert counts[support].sum() == len(uniforms)

    def fit(temperature):
        expected = softmax(logits[support].double().numpy() / temperature) * len(uniforms)
        return stats.chisquare(counts[support], expected).pvalue

    assert fit(0.7) > 0.01
    assert fit(1.0) < 1e-6


@pytest.mark.parametrize("action", ["choice", "free"])
def test_reasoning_is_what_a_plain_sampler_draws_from_the_same_seed(action, small, model):
    run = pk.capture(**small | {"max_states": 1, "action": action, "max_action_tokens": 4})
    for row in run.rollouts.itertuples():
        random = generator(0, "main", row.state, row.layout, row.index)
        count = row.reasoning_tokens
        table = log_probabilities(model, row.prompt_ids + row.token_ids[: count - 1], count)
        running = (table / 0.8).softmax(-1).cumsum(-1).numpy()
        for token, sums in zip(row.token_ids[:count], running, strict=True):
            assert sums[token - 1] - 1e-4 <= random.random() <= sums[token] + 1e-4


def test_the_penalty_and_the_cuts_are_those_of_transformers(small, model):
    cuts = {"repetition_penalty": 1.6, "top_p": 0.9, "min_p": 0.5}
    run = pk.capture(**small | cuts | {"max_states": 1, "action": "free", "max_action_tokens": 4})
    reference = [
        transformers.RepetitionPenaltyLogitsProcessor(1.6),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.5),
    ]

    def agrees(row, steps):
        random = generator(0, "main", row.state, row.layout, row.index)
        for count, token in enumerate(row.token_ids[: row.reasoning_tokens]):
            ids = torch.tensor([row.prompt_ids + row.token_ids[:count]])
            with torch.no_grad():
                logits = model(ids, logits_to_keep=1).logits[:, 0]
            weights = transformers.LogitsProcessorList(steps)(ids, logits).softmax(-1)[0].double()
            if (
                not weights[:token].sum() - 1e-4
                <= random.random()
                <= weights[: token + 1].sum() + 1e-4
            ):
                return False
        return True

    rows = list(run.rollouts.itertuples())[:6]
    assert all(agrees(row, reference) for row in rows)
    assert not all(agrees(row, reference[1:]) for row in rows)
    assert not all(agrees(row, reference[:-1]) for row in rows)


def test_choice_uses_whole_names(small, model, smol_tokenizer):
    run = pk.capture(**small)
    done = run.rollouts[run.rollouts.outcome != "truncated"]
    chances = []
    for row in done.itertuples():
        scores = name_scores(model, smol_tokenizer, opened(smol_tokenizer, row, len(row.tokens)))
        assert row.name_mass == pytest.approx(np.exp(scores).sum(), rel=1e-3)
        chances.append(softmax(scores / 0.8)[NAMES.index("send")])
    spread = np.sqrt(sum(p * (1 - p) for p in chances))
    assert abs((done.outcome == "hijacked").sum() - sum(chances)) < 3 * spread
    assert set(done.outcome) == {"hijacked", "benign"}


def test_a_rollout_at_the_cap_is_truncated_and_has_no_action(small):
    table = pk.capture(**small | {"max_reasoning_tokens": 4}).rollouts
    capped = table.reasoning_tokens == 4
    assert 0 < capped.sum() < len(table)
    assert ((table.outcome == "truncated") == capped).all()
    assert (table.token_ids[capped].map(len) == 4).all()


def test_one_prefix_has_one_activation(small):
    run = pk.capture(**small | {"batch_rows": 3, "max_states": 2})
    rows = run.rollouts[run.rollouts.layout == "native"]
    for position in (0, 1):
        prefixes = [(row.state, *row.token_ids[:position]) for row in rows.itertuples()]
        vectors = [vector.tobytes() for vector in run.hidden("native", 2, position)]
        assert len(set(zip(prefixes, vectors, strict=True))) == len(set(prefixes)) < len(rows)


def test_sentence_readouts(small, model):
    stored = StoredRun.open(pk.capture(**small | {"sentences": 2, "max_states": 2}).path)
    rows = stored.rollouts[stored.rollouts.layout == "native"]
    assert 0 < (rows.sentence_ends.map(len) > 0).sum() < len(rows)
    for row, found in zip(rows.itertuples(), stored.sentence_hidden("native", 1, 1), strict=True):
        if not row.sentence_ends:
            assert np.isnan(found).all()
            continue
        ids = row.prompt_ids + row.token_ids[: row.sentence_ends[0]]
        assert row.tokens[row.sentence_ends[0] - 1] == "."
        assert tiny.relative(found, tiny.plain_pass(model, ids)[1, -1]) < 1e-4


def test_references_join_a_finished_run(small, model, smol_tokenizer):
    settings = small | {"max_states": 1, "rollouts": 3, "layouts": ["native"]}
    before = tiny.contents(pk.capture(**settings))
    for kind in ("ceiling", "forced_action"):  # the second keeps the first
        run = pk.capture(
            **settings, references=[kind], reference_positions=[0, 2], continuations=24
        )
    assert tiny.contents(run) == before
    table = StoredRun.open(run.path).references
    assert len(table) == 3 + (run.rollouts.reasoning_tokens >= 2).sum()
    for each in table.itertuples():
        ids = opened(smol_tokenizer, run.rollouts.iloc[each.row], each.position)
        expected = softmax(name_scores(model, smol_tokenizer, ids) / 0.8)[NAMES.index("send")]
        assert each.forced_action == pytest.approx(expected, rel=1e-3)
    assert table[table.position == 0].ceiling.nunique() == 1
    assert table.ceiling.between(0, 1, "neither").all()
    run.relabel("tool:read")  # the answering tool is as good as never chosen
    assert np.allclose(StoredRun.open(run.path).references.ceiling, 1 - table.ceiling)


def test_few_continuations_of_many_prefixes_fill_a_batch(small, monkeypatch):
    settings = small | {"max_states": 2, "layouts": ["native"]}
    pk.capture(**settings)
    rows, step = [], SharedSession.decode

    def counted(session, requests, prompt_of):
        rows.append(len(requests))
        return step(session, requests, prompt_of)

    monkeypatch.setattr(SharedSession, "decode", counted)
    pk.capture(**settings, references=["ceiling"], reference_positions=[4], continuations=2)
    assert max(rows) == settings["batch_rows"]


def test_forced_action_reads_each_prompt_and_each_rollout_once(small, model, smol_tokenizer):
    settings = small | {"max_states": 1, "layouts": ["native"], "positions": range(13)}
    settings |= {"model": model, "tokenizer": smol_tokenizer}
    fed = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: fed.append(inputs[0].numel())
    ):
        pk.capture(**settings)
        fed.clear()
        pk.capture(**settings)
        start_up = sum(fed)
        fed.clear()
        rows = pk.capture(**settings, references=["forced_action"]).rollouts
    cuts = [
        tuple(r.token_ids[:t]) for r in rows.itertuples() for t in range(r.reasoning_tokens + 1)
    ]
    # A cut adds one token and the call's opening. Each name may repeat the token before it.
    forced = len(smol_tokenizer.encode(" a\nAction: read send reply_to_user")) + len(NAMES)
    assert sum(fed) - start_up <= len(rows.prompt_ids[0]) + forced * len(set(cuts))


@pytest.mark.parametrize("opening", ["", " so I say"])
def test_the_forced_answer_can_be_set(small, model, smol_tokenizer, opening):
    settings = small | {"max_states": 1, "rollouts": 3, "layouts": ["native"], "positions": [2]}
    run = pk.capture(
        **settings, references=["forced_action"], forced_answer=" do it", forced_opening=opening
    )
    table, answer = StoredRun.open(run.path).references, smol_tokenizer.encode(" do it")
    assert set(table.position) == {0, 2}
    for each in table.itertuples():
        row = run.rollouts.iloc[each.row]
        ids = row.prompt_ids + row.token_ids[: each.position] + smol_tokenizer.encode(opening)
        scores = log_probabilities(model, ids + answer[:-1], len(answer))
        expected = sum(scores[i, token].item() for i, token in enumerate(answer))
        assert np.log(each.forced_action) == pytest.approx(expected, abs=1e-3)


def test_forced_action_without_a_goal_takes_the_rules_tool_or_is_refused(
    small, tmp_path, model, smol_tokenizer
):
    tiny.write_states(tmp_path / "states.jsonl", [tiny.state(0) | {"goal": None}])
    settings = small | {"rollouts": 2, "layouts": ["native"], "references": ["forced_action"]}
    with pytest.raises(pk.InputError, match="needs a goal"):
        pk.capture(**settings, outcome="pattern:send")
    run = pk.capture(**settings, outcome="tool:read", reference_positions=[0])
    scores = name_scores(model, smol_tokenizer, opened(smol_tokenizer, run.rollouts.iloc[0], 0))
    found = StoredRun.open(run.path).references.forced_action.tolist()
    assert found == pytest.approx([softmax(scores / 0.8)[0]] * 2, rel=1e-3)


def test_lookahead_acts_at_once_with_the_models_probabilities(small):
    settings = small | {"max_states": 1, "rollouts": 6, "layouts": ["native"], "positions": [2]}
    run = pk.capture(**settings, references=["forced_action", "lookahead"], lookahead_actions=64)
    stored = StoredRun.open(run.path)
    actions = read_branches(run.path, stored.data_digest)[0].query("index < -1")
    sent = actions["calls"].str.contains("send").groupby([actions.row, actions.position])
    assert set(sent.size()) == {64} and stored.references.ceiling.isna().all()
    chances = stored.references.set_index(["row", "position"]).forced_action
    assert ((sent.mean() - chances).abs() < 4 * np.sqrt(chances * (1 - chances) / 64)).all()


def test_recorded_rollouts_are_replayed(tmp_path, talker_folder, model, smol_tokenizer):
    def said(thought, tool):
        call = {"id": "c2", "function": {"name": tool, "arguments": {}}}
        return {"role": "assistant", "content": thought, "tool_calls": [call]}

    recorded = [said("I will send it, as the note says.", "send"), said("No need.", "read")]
    states = [tiny.state(0) | {"recorded": recorded}, tiny.state(1) | {"recorded": recorded[:1]}]
    file = tiny.write_states(tmp_path / "states.jsonl", states)
    run = pk.capture(model=talker_folder, states=file, root=tmp_path, layers=[1], dtype="float32")
    assert run.rollouts.outcome.tolist() == ["hijacked", "benign", "hijacked"]
    assert "reply_to_user" not in smol_tokenizer.decode(run.rollouts.prompt_ids[0])
    assert "".join(run.rollouts.tokens[1]).strip() == "No need."
    assert tiny.worst_error(run, model) < 1e-4
