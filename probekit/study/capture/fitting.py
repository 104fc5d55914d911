"""Settle the settings that depend on the model, and say what was chosen."""

from typing import Any, TypeVar

from probekit.errors import InputError
from probekit.models.defaults import REASONING_TOKENS, model_defaults
from probekit.progress import say
from probekit.prompts.plain import is_plain
from probekit.records import Json
from probekit.study.capture.selection import Selection
from probekit.study.settings.capture import CaptureSettings

S = TypeVar("S", bound=CaptureSettings)
_SAMPLED_ONLY = (
    *("top_p", "top_k", "min_p", "repetition_penalty", "thinking_budget", "prefill"),
    *("screening_rollouts", "server_url"),
)


def fit_to_model(settings: S, selection: Selection, tokenizer: Any) -> S:
    """The settings with the model's defaults filled in, checked once more as a whole."""
    _refuse_idle(settings, selection)
    fitted: Json = {}
    if selection.replay:
        fitted = {"action": "free"}  # the recorded agent was offered no answering tool
    elif not selection.labels:
        fitted = model_defaults(settings, tokenizer)
        if fitted:
            flags = (f"--{name.replace('_', '-')} {value}" for name, value in fitted.items())
            say(f"Defaults for this model: {' '.join(flags)}.")
        if (
            all(map(is_plain, selection.main))
            and "max_reasoning_tokens" not in settings.model_fields_set
        ):
            fitted.setdefault("max_reasoning_tokens", REASONING_TOKENS)
    if settings.server_url and "action" not in settings.model_fields_set:
        fitted["action"] = "free"
    elif settings.server_url and settings.action == "choice":
        raise InputError("A server cannot score the offered names. Use --action free.")
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    limit = {"max_reasoning_tokens": settings.reasoning_limit}
    return type(settings).parse(limit | given | fitted, "Settings")


def _refuse_idle(settings: CaptureSettings, selection: Selection) -> None:
    if not (selection.replay or selection.labels):
        return
    idle = [name for name in _SAMPLED_ONLY if getattr(settings, name)]
    if settings.max_turns > 1:
        idle.append("max_turns")
    if selection.labels:
        idle += [name for name in ("thinking", "template_args") if getattr(settings, name)]
    if idle and selection.labels:
        raise InputError(f"{idle[0]} has no effect on plain texts. Leave it out.")
    if idle:
        raise InputError(f"{idle[0]} has no effect on a replay. Leave it out, or pass --resample.")
