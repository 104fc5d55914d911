"""Resolve a capture's settings, in three steps.

`with_stored_settings` takes over those of a run that exists, `fit_to_model` fills in the model's
defaults, and `spec_of` keeps what the manifest records.
"""

from typing import Any, TypeVar

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Json
from probekit.prompts.layouts import BUILT_IN
from probekit.prompts.plain import is_plain
from probekit.sampling.defaults import REASONING_TOKENS, model_defaults
from probekit.store.folder import MANIFEST
from probekit.study.capture.selection import Selection, builtin_states
from probekit.study.settings.capture import CaptureSettings, CaptureSpec
from probekit.study.store.folder import RunFolder

S = TypeVar("S", bound=CaptureSettings)
_SAMPLED_ONLY = (
    *("top_p", "top_k", "min_p", "repetition_penalty", "thinking_budget", "prefill"),
    *("screening_rollouts", "server_url"),
)
# A run folder may come from anyone, so it names no file to read or run, and no address.
_GIVEN_AGAIN = {
    *("states", "scenarios", "texts", "chat_template", "layout", "trust_remote_code"),
    *("server_url", "server_model", "device"),
}


def with_stored_settings(settings: S) -> S:
    """A run that exists keeps its own value of each setting that is not given now."""
    if not (settings.folder / MANIFEST).exists():
        return settings
    manifest = RunFolder.open(settings.folder).manifest
    if manifest.kind == "arrays":
        return settings
    given = _given(settings)
    inherited = CaptureSpec.model_fields.keys() - _GIVEN_AGAIN - given.keys()
    resolved = manifest.settings.model_dump(mode="json", exclude_unset=True) | {
        "layers": manifest.layers,
        "dtype": manifest.model.dtype,
        "extra_readouts": manifest.extra_readouts,
    }
    stored = {name: value for name, value in resolved.items() if name in inherited}
    if settings.grow and not manifest.settings.is_builtin:
        stored.pop("max_states", None)  # With no limit given, it grows to all of the user's states.
    if not set(stored.get("layouts", ())) <= BUILT_IN.keys():
        del stored["layouts"]
    try:
        resumed = type(settings).parse(stored | given, "Settings")
    except InputError:  # What is given now contradicts the run, and `differences` will say how.
        return settings
    now = _recorded(settings)
    shown = [name for name in ("model", "max_states", "rollouts", "seed") if name in stored]
    if kept := [f"{name} {stored[name]}" for name in shown if stored[name] != now[name]]:
        say(f"{settings.folder} exists, and keeps its own settings: {', '.join(kept)}.")
    return resumed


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
    limit = {"max_reasoning_tokens": settings.reasoning_limit}
    return type(settings).parse(limit | _given(settings) | fitted, "Settings")


def spec_of(fitted: CaptureSettings) -> CaptureSpec:
    return CaptureSpec.model_validate(_recorded(fitted))


def _recorded(settings: CaptureSettings) -> Json:
    values = settings.model_dump(mode="json", include=set(CaptureSpec.model_fields))
    if settings.is_builtin:
        values["max_states"] = builtin_states(settings)
    return values


def _given(settings: CaptureSettings) -> Json:
    return {name: getattr(settings, name) for name in settings.model_fields_set}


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
