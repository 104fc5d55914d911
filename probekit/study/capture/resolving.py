"""Resolve a capture's settings into its manifest, in three steps.

`with_stored_settings` takes over those of a run that exists, `fit_to_model` fills in the model's
defaults, and `manifest_of` records them with what the capture will store.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Json, State
from probekit.prompts.layouts import BUILT_IN
from probekit.prompts.plain import is_plain
from probekit.prompts.readouts import default_positions
from probekit.sampling.defaults import REASONING_TOKENS, Defaults, model_defaults, sampling_advice
from probekit.store.commits import MANIFEST, digest
from probekit.study.capture.planning import ModelProfile
from probekit.study.capture.rendering import Rendered
from probekit.study.capture.selection import Selection, builtin_states
from probekit.study.settings.capture import CaptureSettings, CaptureSpec
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import EXTRA_AXES
from probekit.study.store.manifest import Inputs, Manifest, ModelRecord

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
    _refuse_unused_settings(settings, selection)
    given = _given(settings)
    fitted: Defaults = {}
    if selection.is_recorded:
        fitted = {"action": "free"}  # the recorded agent was offered no answering tool
    elif not selection.is_texts:
        fitted = model_defaults(settings, tokenizer)
        if fitted:
            flags = (f"--{name.replace('_', '-')} {value}" for name, value in fitted.items())
            say(f"Defaults for this model: {' '.join(flags)}.")
        if all(map(is_plain, selection.main)) and "max_reasoning_tokens" not in given:
            given["max_reasoning_tokens"] = REASONING_TOKENS
    if settings.server_url and "action" not in given:
        fitted["action"] = "free"
    elif settings.server_url and settings.action == "choice":
        raise InputError("A server cannot score the offered names. Use --action free.")
    limit = {"max_reasoning_tokens": settings.reasoning_limit}
    return type(settings).parse(limit | given | fitted, "Settings")


def room_after_prompt(settings: CaptureSettings, selection: Selection) -> int:
    """Tokens that may follow a prompt in one turn."""
    from probekit.sampling.rollouts import FORCED_TOKENS, OPENING_TOKENS

    if selection.is_texts:
        return 0
    opening = OPENING_TOKENS if "opening" in (settings.extra_readouts or ()) else 0
    if selection.is_recorded:
        return settings.reasoning_limit + opening
    forces = settings.references or settings.thinking_budget or settings.thinking == "on"
    forced = FORCED_TOKENS if forces or settings.action == "choice" else 0
    return settings.reasoning_limit + max(settings.max_action_tokens + forced, opening)


def manifest_of(
    settings: CaptureSettings, selection: Selection, rendered: Rendered, model: ModelProfile
) -> Manifest:
    """The manifest of this capture, without its plan."""
    positions = settings.positions or default_positions(settings.reasoning_limit)
    extras = ("pooled",) if settings.extra_readouts is None else settings.extra_readouts
    manifest = Manifest(
        kind="rollouts",
        replay=selection.is_recorded,
        labels=selection.labels,
        settings=CaptureSpec.model_validate(_recorded(settings)),
        model=ModelRecord(**{key: value for key, value in model.info.items() if key != "layers"}),
        template=rendered.template,
        inputs=Inputs(
            states=digest([digest(unit.state.to_json()) for unit in rendered.units]),
            prompts=digest([digest(unit.rows()) for unit in rendered.units]),
        ),
        layouts=rendered.layouts,
        layers=model.info["layers"],
        has_embedding=True,
        positions=sorted({0, *positions}),
        sentences=settings.sentences,
        readouts=rendered.readouts,
        skipped=rendered.skipped,
        extra_readouts=[name for name in EXTRA_AXES if name in extras],
        same_layouts=rendered.same_layouts,
    )
    if selection.is_texts:
        return manifest.replace(kind="texts", positions=[1], sentences=0, extra_readouts=[])
    if selection.is_recorded:
        return manifest
    return manifest.replace(advice=sampling_advice(settings, manifest.model.recommended))


def check_references(
    settings: CaptureSettings, manifest: Manifest, states: Sequence[State]
) -> None:
    if settings.references and not manifest.is_sampled:
        raise InputError("references need sampled rollouts, not replayed ones or plain texts.")
    if unknown := sorted(set(settings.reference_positions) - set(manifest.positions)):
        raise InputError(
            f"reference_positions includes {unknown[0]}, which is not among the run's positions: "
            f"{manifest.positions}."
        )
    if "forced_action" in settings.references and not settings.forced_answer:
        tool = named_tool(settings)
        if not tool and not any(state.goal for state in states):
            raise InputError(
                "forced_action needs a goal, and no state has one. Give the states a goal, name "
                "the tool with --outcome tool:NAME, or give --forced-answer."
            )
        offered = any(tool in state.tool_names for state in states)
        if tool and settings.action == "choice" and not offered:
            raise InputError(f"forced_action reads the tool {tool!r}, which no state offers.")


def named_tool(settings: CaptureSettings) -> str | None:
    """The tool of an outcome rule `tool:NAME`."""
    kind, _, tool = settings.outcome.partition(":")
    return tool.strip() if kind.strip().lower() == "tool" else None


def _recorded(settings: CaptureSettings) -> Json:
    values = settings.model_dump(mode="json", include=set(CaptureSpec.model_fields))
    if settings.is_builtin:
        values["max_states"] = builtin_states(settings)
    return values


def _given(settings: CaptureSettings) -> Json:
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def _refuse_unused_settings(settings: CaptureSettings, selection: Selection) -> None:
    if not (selection.is_recorded or selection.is_texts):
        return
    unused = [name for name in _SAMPLED_ONLY if getattr(settings, name)]
    if settings.max_turns > 1:
        unused.append("max_turns")
    if selection.is_texts:
        unused += [name for name in ("thinking", "template_args") if getattr(settings, name)]
    if unused and selection.is_texts:
        raise InputError(f"{unused[0]} has no effect on plain texts. Leave it out.")
    if unused:
        raise InputError(
            f"{unused[0]} has no effect on a replay. Leave it out, or pass --resample."
        )
