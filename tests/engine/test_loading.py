"""Adapters and multimodal wrappers, loaded by name or given as objects."""

import json

import pytest
import torch
import transformers

import probekit as pk
from tests import tiny


@pytest.fixture
def quick(small):
    return small | {"max_states": 1, "rollouts": 2, "layouts": ["native"], "positions": [0, 2]}


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["down_proj", "q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.fixture
def adapter(tmp_path, talker_folder):
    """An adapter's folder, with neither weights nor a tokenizer, and its merged model."""
    tuned = with_lora(transformers.AutoModelForCausalLM.from_pretrained(talker_folder))
    tuned.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", tuned.merge_and_unload()


def test_an_adapter_folder_is_applied_and_its_settings_belong_to_the_run(
    quick, adapter, smol_tokenizer
):
    folder, merged = adapter
    run = pk.capture(**quick | {"model": folder})
    assert tiny.worst_error(run, merged) < 1e-4
    assert tiny.worst_error(run, tiny.talker(smol_tokenizer)) > 0.01

    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 64}))
    with pytest.raises(pk.InputError, match="adapter"):
        pk.capture(**quick | {"model": folder})


def test_an_adapter_is_never_ignored_for_lack_of_peft(quick, adapter, monkeypatch):
    monkeypatch.setattr("probekit.engine.adapters.find_spec", lambda _: None)
    with pytest.raises(pk.InputError, match="pip install peft"):
        pk.capture(**quick | {"model": adapter[0]})


def test_a_loaded_peft_model_is_captured_with_its_adapter(quick, smol_tokenizer):
    tuned = with_lora(tiny.talker(smol_tokenizer))
    settings = quick | {"model": tuned, "tokenizer": smol_tokenizer}
    run = pk.capture(**settings)
    with tuned.disable_adapter(), pytest.raises(pk.InputError, match="adapter"):
        pk.capture(**settings)
    assert tiny.worst_error(run, tuned.merge_and_unload()) < 1e-4


def test_an_adapter_of_virtual_tokens_is_refused(quick, smol_tokenizer):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = peft.get_peft_model(tiny.talker(smol_tokenizer), config)
    with pytest.raises(pk.InputError, match="virtual"):
        pk.capture(**quick | {"model": tuned, "tokenizer": smol_tokenizer})


@pytest.mark.parametrize("wrapper", ["mistral3", "gemma4"])
def test_a_text_model_inside_a_multimodal_wrapper_loads_by_name(
    quick, tmp_path, smol_tokenizer, wrapper
):
    text = tiny.random_model({"mistral3": "mistral", "gemma4": "gemma4_text"}[wrapper]).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.to_dict(), vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path / "wrapped")
    smol_tokenizer.save_pretrained(tmp_path / "wrapped")
    run = pk.capture(**quick | {"model": tmp_path / "wrapped"})
    assert tiny.worst_error(run, model.get_decoder()) < 1e-4
    assert json.loads((run.path / "manifest.json").read_text())["model"]["path"] == "shared"
