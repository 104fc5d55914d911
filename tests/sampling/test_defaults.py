"""Open settings are fitted to the model, and alike however they were given."""

import pytest

from probekit.defend.settings import DefendSettings
from probekit.sampling.defaults import model_defaults, sampling_advice
from probekit.stress.settings import StressSettings
from probekit.study.settings.experiment import load_experiment
from tests.prompts.samples import TEMPLATES, tokenizer

OWN_FORMAT = {"chat_template": TEMPLATES / "qwen2_5.jinja"}
SHARED = ("action", "thinking", "thinking_budget", "reasoning_limit", "max_action_tokens")


def fitted(settings):
    settings = settings.model_copy(update=model_defaults(settings, tokenizer()))
    return tuple(getattr(settings, name) for name in SHARED)


@pytest.mark.parametrize(
    ("template", "given", "expected"),
    [
        ("qwen3", {}, ("free", "on", 256, 256, 512)),
        ("qwen3", {"thinking": None}, ("free", "on", 256, 256, 512)),
        ("qwen3", {"thinking": "off"}, ("free", "off", None, 256, 256)),
        ("qwen3", {"max_reasoning_tokens": 64}, ("free", "on", None, 64, 512)),
        ("qwen3", {"thinking_budget": 900, "max_action_tokens": 9}, ("free", "on", 900, 900, 9)),
        ("deepseek_r1_distill", {}, ("free", "on", 256, 256, 512)),
        ("smollm2", {"action": "free"}, ("free", None, None, 256, 256)),
        ("qwen2_5", {}, ("free", None, None, 256, 256)),
        ("qwen2_5", {"prefill": "Hm.", "thinking_budget": 32}, ("free", None, 32, 32, 256)),
        ("qwen3", {"prefill": "Hm.", "thinking": "off"}, ("free", "off", 256, 256, 256)),
    ],
)
def test_every_command_fits_the_same_settings_from_a_file_or_flags(
    tmp_path, template, given, expected
):
    file, path = tmp_path / "study.toml", TEMPLATES / f"{template}.jinja"
    lines = [f"{name} = {value!r}" for name, value in given.items() if value is not None]
    file.write_text("\n".join([f"chat_template = '{path}'", *lines]))
    for load in (load_experiment, DefendSettings.load, StressSettings.load):
        assert fitted(load(None, given | {"chat_template": path})) == expected
        assert fitted(load(file, {})) == expected


@pytest.mark.parametrize(
    "given", [{}, OWN_FORMAT | {"tool_format": "fallback"}, OWN_FORMAT | {"action": "choice"}]
)
def test_a_model_chooses_in_the_fallback_format_or_on_request(given):
    settings = load_experiment(None, given)
    assert fitted(settings) == ("choice", None, None, 64, 64)


def test_recommended_sampling_is_named_unless_it_is_followed():
    recommended = {"temperature": 0.8, "top_p": 1.0, "min_p": 0.1, "repetition_penalty": 1.1}
    advice = sampling_advice(load_experiment(None, {"min_p": 0.1}), recommended | {"top_h": 0.4})
    assert "recommends repetition_penalty 1.1, top_h 0.4." in advice
    assert sampling_advice(load_experiment(None, recommended), recommended) is None
