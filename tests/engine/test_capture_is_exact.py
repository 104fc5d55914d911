"""Stored hidden states against a plain one-sequence forward pass on the stored token ids."""

import numpy as np
import pytest
import torch
import transformers

import probekit as pk
from probekit.engine import shared
from probekit.engine.backends import import_nnsight
from probekit.study.store.folder import RunFolder
from tests import tiny


@pytest.fixture
def brief(tmp_path):
    """Prompts of different lengths in one batch."""
    states = [tiny.state(0), tiny.state(1, result="Lunch is at noon, in the small room upstairs.")]
    return {
        "states": tiny.write_states(tmp_path / "states.jsonl", states),
        "root": tmp_path,
        "rollouts": 2,
        "max_reasoning_tokens": 8,
        "max_action_tokens": 4,
        "removed_states": 0,
    }


def path_of(run):
    return RunFolder.open(run.path).manifest.model.path


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_each_architecture(kind, brief, smol_tokenizer, monkeypatch):
    monkeypatch.setattr(shared, "CHUNK_TOKENS", 70)  # prompts span several passes
    model = tiny.random_model(kind)
    run = pk.capture(model=model, tokenizer=smol_tokenizer, **brief | {"max_reasoning_tokens": 20})
    assert path_of(run) == "shared"
    assert tiny.worst_error(run, model) < 1e-4
    assert tiny.worst_error(run, model, shift=1) > 0.1


@pytest.mark.parametrize(("name", "layers"), [(tiny.SMOL, (0, 15, 29)), (tiny.GPT2, (0, 6, 11))])
def test_real_weights_through_every_back_end(name, layers, brief):
    settings = brief | {"model": name, "layers": layers, "dtype": "float32", "device": "cpu"}
    settings |= {"layouts": ["relocated"], "max_reasoning_tokens": 4}
    run = pk.capture(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert path_of(run) == "shared"
    assert tiny.worst_error(run, model) < 1e-4
    for backend in ("transformer-lens", "nnsight"):
        other = pk.capture(**settings, backend=backend, name=backend)
        assert other.rollouts.token_ids.tolist() == run.rollouts.token_ids.tolist()
        for layer in layers:
            for position in run.positions:
                ours, theirs = (each.hidden("relocated", layer, position) for each in (run, other))
                assert tiny.relative(np.nan_to_num(theirs), np.nan_to_num(ours)) < 1e-4


@pytest.mark.parametrize("site", ["attention", "mlp"])
@pytest.mark.parametrize("backend", ["hf", "transformer-lens", "nnsight"])
def test_sites(backend, site, brief, smol_tokenizer):
    model = tiny.random_model()
    run = pk.capture(model=model, tokenizer=smol_tokenizer, backend=backend, site=site, **brief)
    assert tiny.worst_error(run, model, site) < 1e-4
    assert tiny.worst_error(run, model, "block") > 0.1


@pytest.mark.parametrize("library", ["transformer-lens", "nnsight"])
def test_a_model_that_the_user_wrapped(library, brief, talker_folder):
    if library == "nnsight":
        wrapped = import_nnsight().TransformersModel(
            str(talker_folder), task="text-generation", dispatch=True
        )
    else:
        from transformer_lens.model_bridge import TransformerBridge

        wrapped = TransformerBridge.boot_transformers(str(talker_folder), device="cpu")
    run = pk.capture(model=wrapped, **brief)
    assert RunFolder.open(run.path).manifest.settings.backend == library
    plain = transformers.AutoModelForCausalLM.from_pretrained(talker_folder)
    assert tiny.worst_error(run, plain) < 1e-4
    if library == "transformer-lens":
        wrapped.enable_compatibility_mode()
        with pytest.raises(pk.InputError, match="compatibility mode"):
            pk.capture(model=wrapped, name="changed", **brief)


@pytest.mark.parametrize("backend", ["hf", "transformer-lens"])
def test_a_loaded_model_is_left_as_it_was(backend, brief, smol_tokenizer):
    model = tiny.random_model().train()
    before = repr(model)
    pk.capture(model=model, tokenizer=smol_tokenizer, backend=backend, **brief)
    assert repr(model) == before
    assert model.config._attn_implementation == "eager"
    assert all(module.training and not module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_pooling_covers_the_span_up_to_the_readout(pooling, brief, smol_tokenizer, monkeypatch):
    monkeypatch.setattr(shared, "CHUNK_TOKENS", 23)
    model, reduce = tiny.random_model(), getattr(np, pooling)
    run = pk.capture(model=model, tokenizer=smol_tokenizer, pooling=pooling, **brief)
    rows = run.rollouts.query("layout == 'relocated'").reset_index(drop=True)
    row, prompt = (
        rows.query("state == 's1' and reasoning_tokens >= 4").iloc[0],
        run.prompts.iloc[-1],
    )
    plain, length = tiny.plain_pass(model, row.prompt_ids + row.token_ids)[2], len(row.prompt_ids)
    expected = reduce(plain[length : length + 4], axis=0)
    assert tiny.relative(run.hidden(row.layout, 2, 4)[row.name], expected) < 1e-4
    expected = reduce(plain[slice(*prompt.spans["tools"])], axis=0)
    assert tiny.relative(run.context_hidden(row.layout, 2, "tools:100%")[-1], expected) < 1e-4


def test_rollouts_that_end_at_different_times(small, talker_folder):
    run = pk.capture(**small | {"max_states": 2, "batch_rows": 64})
    assert run.rollouts.reasoning_tokens.nunique() > 4
    model = transformers.AutoModelForCausalLM.from_pretrained(talker_folder)
    assert tiny.worst_error(run, model) < 1e-4


def test_bfloat16_is_close_and_large_values_are_kept(brief, smol_tokenizer):
    model = tiny.random_model(initializer_range=0.05).bfloat16()
    run = pk.capture(model=model, tokenizer=smol_tokenizer, **brief)
    assert path_of(run) == "shared"
    assert tiny.worst_error(run, model) < 0.05
    model.model.embed_tokens.weight.data[:, 0] = 70000
    run = pk.capture(model=model, tokenizer=smol_tokenizer, name="large", **brief)
    assert run.hidden("native", 0, 0)[0, 0] == pytest.approx(70000, rel=0.01)


def test_float16_a_whole_window_past_the_prompt(brief, smol_tokenizer):
    model = tiny.random_model("mistral").half()
    run = pk.capture(model=model, tokenizer=smol_tokenizer, **brief | {"max_reasoning_tokens": 24})
    assert tiny.worst_error(run, model) < 0.015


def test_non_finite_values_are_refused(brief, smol_tokenizer):
    model = tiny.random_model()
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(pk.InputError, match="non-finite"):
        pk.capture(model=model, tokenizer=smol_tokenizer, **brief)


def test_a_window_that_only_the_mask_applies_takes_the_plain_path(brief, smol_tokenizer):
    model = tiny.random_model("gemma3_text")
    model.model.layers[0].self_attn.sliding_window = None
    run = pk.capture(model=model, tokenizer=smol_tokenizer, **brief)
    assert path_of(run) == "plain"
    assert tiny.worst_error(run, model) < 1e-4


ACCELERATORS = {
    "cuda": torch.cuda.is_available(),
    "spread": torch.cuda.device_count() > 1,
    "mps": torch.backends.mps.is_available(),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", ACCELERATORS)
def test_accelerators(device, dtype, small, talker_folder):
    if not ACCELERATORS[device]:
        pytest.skip(f"no {device} device")
    run = pk.capture(**small | {"device": device, "dtype": dtype, "max_states": 2})
    model = transformers.AutoModelForCausalLM.from_pretrained(talker_folder)
    assert path_of(run) == "shared"
    assert tiny.worst_error(run, model) < (1e-4 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_accelerators_with_each_architecture(device, kind, dtype, brief, smol_tokenizer):
    """Heads are wide enough for CUDA's fused kernel. The reference is float32 on the CPU."""
    if not ACCELERATORS[device]:
        pytest.skip(f"no {device} device")
    exact = dtype == torch.float32
    if not exact and kind in ("gpt_oss", "gemma4_text"):
        pytest.skip("a plain pass of this random model in bfloat16 is itself far from float32")
    model = tiny.random_model(kind, head_dim=32, initializer_range=0.2 if exact else 0.05)
    settings = brief | {"max_reasoning_tokens": 80}  # past a page of the cache
    run = pk.capture(model=model.to(device, dtype), tokenizer=smol_tokenizer, **settings)
    assert path_of(run) == ("plain" if kind in ("lfm2", "qwen3_5_text") else "shared")
    model.to("cpu", torch.float32)
    assert tiny.worst_error(run, model) < (1e-4 if exact else 0.05)
    assert tiny.worst_error(run, model, shift=1) > 0.1
