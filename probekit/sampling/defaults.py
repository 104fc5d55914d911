"""Fit the settings that the user left open to the model, in the same way for every command."""

from typing import Any, TypeVar

from probekit.prompts.render import Renderer, template_source
from probekit.prompts.settings import FormatSettings
from probekit.prompts.template import Template
from probekit.prompts.thinking import configure, thinks
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.settings import DecodingSettings

S = TypeVar("S", bound=ChatSettings)
Defaults = dict[str, str | int]
"""Values of settings, by their names."""

REASONING_TOKENS = 256
"""For a reasoning block, or for an answer that no marker sets apart from the reasoning."""
ACTION_TOKENS = 256
THINKING_ACTION_TOKENS = 512
"""A model whose thinking was cut short often reasons on before it acts."""
_NO_EFFECT = {"top_p": 1.0, "repetition_penalty": 1.0, "typical_p": 1.0}


def asks_for_thinking(settings: Any) -> bool:
    return settings.thinking is not None or settings.thinking_budget is not None


def fit_agent(settings: S, tokenizer: Any = None) -> S:
    """The settings of a chat model. One at an endpoint has no ``tokenizer``."""
    if tokenizer is None:
        limits: Defaults = {
            "max_reasoning_tokens": REASONING_TOKENS,
            "max_action_tokens": THINKING_ACTION_TOKENS,
        }
        return settings.model_copy(update=_left_open(settings, limits))
    return settings.model_copy(update=model_defaults(settings, tokenizer))


def model_defaults(settings: Any, tokenizer: Any) -> Defaults:
    """The settings to add, for `DecodingSettings` that are `FormatSettings` too.

    The classes' own defaults suit a model without a tool format, which reasons for one line and
    is then made to choose a tool. Any other model acts by itself, and needs room for that.
    """
    assert isinstance(settings, FormatSettings) and isinstance(settings, DecodingSettings)
    thinking = settings.thinking
    if settings.thinking_budget and not settings.prefill:
        thinking = "on"
    plain = Template(tokenizer, template_source(settings))
    fitted: Defaults = {}
    if thinks(configure(plain, thinking, settings.template_args)):
        fitted["thinking"] = "on"
    reasons = bool(fitted or settings.prefill)
    if reasons and "max_reasoning_tokens" not in settings.model_fields_set:
        fitted["thinking_budget"] = REASONING_TOKENS
    if "action" not in settings.model_fields_set and (
        reasons or _has_tool_format(settings, tokenizer)
    ):
        fitted["action"] = "free"
    if reasons or fitted.get("action", settings.action) == "free":
        fitted["max_reasoning_tokens"] = settings.thinking_budget or REASONING_TOKENS
        fitted["max_action_tokens"] = (
            THINKING_ACTION_TOKENS if "thinking" in fitted else ACTION_TOKENS
        )
    return _left_open(settings, fitted)


def sampling_advice(settings: DecodingSettings, recommended: dict[str, float]) -> str | None:
    """A sentence, if the model's generation config recommends other sampling than the run's."""
    used = {name: getattr(settings, name, None) for name in recommended}
    other = [name for name in used if recommended[name] != (used[name] or _NO_EFFECT.get(name))]
    if not other:
        return None
    theirs = ", ".join(f"{name} {recommended[name]}" for name in other)
    ours = ", ".join(f"{name} {used[name] or 'off'}" for name in other)
    return f"The model's generation config recommends {theirs}. This run uses {ours}."


def _has_tool_format(settings: FormatSettings, tokenizer: Any) -> bool:
    renderer = Renderer.from_settings(tokenizer, settings.model_copy(update={"action": "free"}))
    return bool(renderer.info["tool_format"] == "template")


def _left_open(settings: Any, defaults: Defaults) -> Defaults:
    given = {name for name in settings.model_fields_set if getattr(settings, name) is not None}
    return {name: value for name, value in defaults.items() if name not in given}
