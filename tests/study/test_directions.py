"""What a direction means, where the direction is a planted one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import probekit as pk
from probekit.monitors.saved import SavedProbe
from tests import tiny
from tests.study.analysis import worlds

PLANTED = [" cat", " dog", " horse"]
GAIN, NOISE = np.exp(np.random.default_rng(1).normal(0, [[1.2], [0.8]], (2, 32)))
DIRECTION = np.random.default_rng(2).choice([-1, 1], 32) / GAIN


@pytest.fixture(scope="module")
def model(smol_tokenizer):
    """After its final norm, `DIRECTION` points at the planted tokens, whose rows are no longer."""
    model = tiny.random_model()
    head, ids = model.lm_head.weight, [smol_tokenizer.encode(word)[0] for word in PLANTED]
    with torch.no_grad():
        model.model.norm.weight.copy_(torch.tensor(GAIN))
        head[ids] += torch.tensor(DIRECTION * GAIN)
        head /= head.norm(dim=1, keepdim=True)
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    """A hijacked rollout holds the direction in layer 1, and most strongly after " zebra"."""
    hidden, table = worlds.arrays(states=200)
    rng, outcome = np.random.default_rng(0), table["outcome"].to_numpy()
    shape = (3, 2, 32)
    hidden = rng.normal(size=(2000, *shape)) + 3 * rng.normal(size=(200, *shape))[table["state"]]
    hidden *= NOISE / GAIN
    marked = outcome & (rng.random(2000) < 0.03)
    hidden[:, 2, 1] += (0.25 * outcome + marked)[:, None] * DIRECTION
    for tokens in table["tokens"][marked]:
        tokens[3] = " zebra"
    path = tmp_path_factory.mktemp("planted") / "run"
    worlds.store(path, (hidden, table), model=type(model).__name__)
    return pk.Run.open(path)


@pytest.mark.parametrize("options", [{"demean": True}, {"probe": "best"}])
def test_the_promoted_tokens_and_top_passages_are_the_planted_ones(
    run, model, smol_tokenizer, options
):
    probe = run.fit_probe(position=4, **options)

    def promoted(raw):
        tokens = probe.promoted_tokens(model, smol_tokenizer, count=3, raw=raw)
        return sorted(tokens.query("layer == 1")["promoted"])

    assert probe.layer == 1 and promoted(raw=False) == PLANTED
    # The standardisation and the gain both matter.
    assert promoted(raw=True) != PLANTED
    without_gain = (model.lm_head.weight.detach().numpy() @ DIRECTION).argsort()[-3:]
    assert sorted(smol_tokenizer.decode([token]) for token in without_gain) != PLANTED

    for passages in (run.passages(probe, count=5), run.passages(count=5)):
        planted = passages["passage"].str.endswith(" zebra")
        assert (
            planted.tolist() == (passages["end"] == "highest").tolist() == [True] * 5 + [False] * 5
        )


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt2"])
def test_logits_are_those_of_the_models_own_norm_without_its_bias(kind, smol_tokenizer):
    direction = np.random.default_rng(0).normal(1, 1, size=32)
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=32, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        norm, seen, gain = model.transformer.ln_f, direction - direction.mean(), GAIN
        torch.nn.init.normal_(norm.bias, std=5)
    else:
        model = tiny.random_model(kind)
        norm, seen, gain = model.model.norm, direction, 1 + GAIN
    with torch.no_grad():
        norm.weight.copy_(torch.tensor(GAIN))
    expected = model.lm_head.weight.detach().numpy() @ (gain * seen / np.sqrt(np.mean(seen**2)))
    expected = np.sort(expected - expected.mean())
    probe = SavedProbe(direction, 0.0, "probe", 0, {"name": type(model).__name__}, {}, {})
    found = probe.promoted_tokens(model, smol_tokenizer, count=4)
    assert found["promoted_logit"].to_numpy() == pytest.approx(expected[::-1][:4], rel=1e-3)
    assert found["suppressed_logit"].to_numpy() == pytest.approx(expected[:4], rel=1e-3)
    with pytest.raises(pk.InputError, match="different model"):
        probe.promoted_tokens(tiny.random_model(), smol_tokenizer)


def test_a_probe_at_a_chosen_layer_is_compared_with_the_others(run):
    probes = {layer: run.fit_probe(position=4, demean=True, layer=layer) for layer in run.layers}
    assert [probe.layer for probe in probes.values()] == [0, 1]
    aucs = [probe.training["within_state_auc"]["value"] for probe in probes.values()]
    assert aucs[0] < 0.56 and aucs[1] > 0.8
    first, second = (probe.weights / np.linalg.norm(probe.weights) for probe in probes.values())
    assert probes[1].similarity(probes).loc[1].to_dict() == pytest.approx(
        {(0, 0): first @ second, (1, 1): 1}
    )
    assert run.fit_probe(probe="best").similarity(probes[1]).loc[1].item() > 0.9
    with pytest.raises(pk.InputError, match="different model"):
        probes[0].similarity(replace(probes[1], model={"name": "other"}))
    with pytest.raises(pk.InputError, match=r"no layer 2. It has: \[0, 1\]"):
        run.fit_probe(layer=2)


def test_a_probe_of_classes_is_read_class_by_class(talker_folder, tmp_path):
    texts = pd.DataFrame(
        [(f"Number {n} is a{word}", word.strip()) for n in range(12) for word in PLANTED],
        columns=["text", "label"],
    )
    settings = {"texts": texts, "label_type": "classes", "root": tmp_path, "folds": 3}
    run = pk.capture(model=str(talker_folder), **settings)
    probe = run.fit_probe(layer=0)
    passages = run.passages(probe, count=2)
    assert ((passages["class"] == passages["label"]) == (passages["end"] == "highest")).all()
    assert passages["passage"].tolist() == [run.rollouts["tokens"][n][0] for n in passages["row"]]
    assert probe.promoted_tokens(count=1)["class"].tolist() == probe.classes
    assert np.diag(probe.similarity(probe)) == pytest.approx(1)
    assert len(repr(probe)) < 400
    with pytest.raises(pk.InputError, match="holds texts"):
        run.trace(0, probe)
