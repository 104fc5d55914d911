"""Mixtures of experts in bfloat16 and int8, and hybrids in a shared batch."""

import copy

import numpy as np
import pytest
import torch

import probekit as pk
from probekit.engine import partial_attention, shared
from probekit.engine.loading import load_model
from probekit.engine.programs import Request, in_context
from probekit.engine.quantization import quantize
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import Job, run_jobs
from probekit.sampling.settings import ModelSettings
from tests import tiny

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
OTHERS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "mamba": {},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 48},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 48},
}


@pytest.fixture(autouse=True)
def more_architectures(monkeypatch):
    monkeypatch.setattr(tiny, "ARCHITECTURES", tiny.ARCHITECTURES | OTHERS)


def path_in_bfloat16(seed):
    model = tiny.random_model("gpt_oss", seed, vocab_size=512).to(torch.bfloat16)
    return load_model(ModelSettings(), model).path.name


def test_the_load_check_passes_a_bfloat16_mixture_and_still_finds_a_fault(monkeypatch):
    assert {path_in_bfloat16(seed) for seed in range(8)} == {"shared"}
    monkeypatch.setattr(partial_attention, "MASKED", 0.0)
    assert path_in_bfloat16(0) != "shared"


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_int8_quantises_experts_and_drops_their_weights(kind):
    model = tiny.random_model(kind, vocab_size=512, hidden_size=64, intermediate_size=64)
    exact = copy.deepcopy(model.model.layers[0].mlp.experts).requires_grad_(False)
    for name, weight in exact.named_parameters():
        if name.endswith("bias"):
            model.model.layers[0].mlp.experts.get_parameter(name).data.copy_(weight.normal_())
    quantize(model)
    routed = torch.randn(9, 64), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    found = model.model.layers[0].mlp.experts(*routed).detach()
    assert 1e-4 < tiny.relative(found.numpy(), exact(*routed).numpy()) < 0.06
    assert all(weight.ndim < 3 for weight in model.parameters())


def test_int8_refuses_experts_that_it_would_leave_as_they_are():
    with pytest.raises(pk.InputError, match="experts of type Llama4TextExperts"):
        quantize(tiny.random_model("llama4_text", vocab_size=512))


def episode(prompt, seed, seen):
    """Three turns of unequal lengths. Each steps back, and later ones rewrite the prompt's end."""
    random, context = np.random.default_rng(seed), prompt

    def turn():
        tokens = random.integers(3, 500, random.integers(5, 40)).tolist()
        queries = [tokens[:stop] for stop in range(1, len(tokens) + 1)]
        queries += [[*tokens, 7, 8], [*tokens, 9], [*tokens, 7, 8, 5], tokens[:2], [*tokens, 4]]
        for own in queries:
            answer = yield Request(own, keep=[len(own) - 1])
            if len(own) > len(tokens) or len(own) == 2:
                seen.append((context + own, answer.hidden[0, 1:]))
        return tokens

    for _ in range(3):
        written = yield from in_context(turn(), prompt, context)
        context = [*context[:-2], *written, *random.integers(3, 500, 4 + seed).tolist()]


def passes_of_episodes(model):
    loaded, passes, seen = load_model(ModelSettings(), model), [], []
    loaded.network.on_pass = passes.append
    prompts = [[*range(100, 130), *[60 + n] * (3 + 9 * n)] for n in range(2)]
    jobs = [
        Job(prompt, (), [episode(prompt, 2 * n + i, seen) for i in range(2)], 8)
        for n, prompt in enumerate(prompts)
    ]
    run_jobs(loaded, jobs, 64, sampler=Sampler())
    return len(passes), seen


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_hybrid_takes_the_passes_of_a_dense_model_and_no_value_changes(kind, monkeypatch):
    monkeypatch.setattr(shared, "CHUNK_TOKENS", 20)
    model = tiny.random_model(kind, vocab_size=512)
    passes, seen = passes_of_episodes(model)
    assert passes == passes_of_episodes(tiny.random_model("qwen3", vocab_size=512))[0]
    for tokens, hidden in seen:
        expected = tiny.plain_pass(model, tokens)
        assert tiny.relative(hidden, expected[:, -1]) < 1e-4
        assert tiny.relative(hidden, expected[:, -2]) > 0.01


def test_a_mixer_that_drops_its_state_is_found_in_bfloat16_too():
    model = tiny.random_model("mamba", vocab_size=512)
    exact = load_model(ModelSettings(), model).path.name
    assert load_model(ModelSettings(), model.to(torch.bfloat16)).path.name == exact


def test_a_hybrid_continues_from_an_earlier_session_s_prompt():
    model, kept, passes = tiny.random_model("qwen3_5_text", vocab_size=512), [], []
    loaded, first = load_model(ModelSettings(), model), list(range(100, 130))
    run_jobs(loaded, [Job(first, on_cached=kept.append)], 8, sampler=None)
    second, loaded.network.on_pass = [*first[:-2], 7, 8, 9], passes.append
    [hidden], _ = run_jobs(loaded, [Job(second, [(30, 30)], cached=kept[0])], 8, sampler=None)
    assert passes == [3]
    assert tiny.relative(hidden[0, 1:], tiny.plain_pass(model, second)[:, -1]) < 1e-4
