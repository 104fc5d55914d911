"""What a capture will store, for its manifest and for the terminal."""

from probekit.core.progress import duration, say
from probekit.core.records import Json
from probekit.prompts.readouts import default_positions
from probekit.sampling.defaults import sampling_advice
from probekit.store import commits
from probekit.study.capture.planning import Estimate
from probekit.study.capture.rendering import Rendered
from probekit.study.capture.resolving import spec_of
from probekit.study.capture.selection import Selection
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.hidden import EXTRA_AXES
from probekit.study.store.manifest import Inputs, Manifest, ModelRecord

QUICK_LOOK = "--max-states 10 --rollouts 4 --name look"
_LONG_SECONDS = 120


def extra_readouts(settings: CaptureSettings, selection: Selection) -> list[str]:
    if selection.labels:
        return []
    wanted = ("pooled",) if settings.extra_readouts is None else settings.extra_readouts
    return [name for name in EXTRA_AXES if name in wanted]


def room_after_prompt(settings: CaptureSettings, selection: Selection) -> int:
    """Tokens that may follow a prompt."""
    from probekit.sampling.rollouts import FORCED_TOKENS, OPENING_TOKENS

    if selection.labels:
        return 0
    opening = OPENING_TOKENS if "opening" in extra_readouts(settings, selection) else 0
    if selection.replay:
        return settings.reasoning_limit + opening
    forces = settings.references or settings.thinking_budget or settings.thinking == "on"
    forced = FORCED_TOKENS if forces or settings.action == "choice" else 0
    return settings.reasoning_limit + max(settings.max_action_tokens + forced, opening)


def describe_capture(
    settings: CaptureSettings, selection: Selection, rendered: Rendered, info: Json
) -> Manifest:
    """The manifest of this capture, without its plan. ``info`` describes the loaded model."""
    positions = sorted({0, *(settings.positions or default_positions(settings.reasoning_limit))})
    texts = selection.labels is not None
    units = rendered.units
    manifest = Manifest(
        kind="texts" if texts else "rollouts",
        replay=selection.replay,
        labels=selection.labels,
        settings=spec_of(settings),
        model=ModelRecord(**{key: value for key, value in info.items() if key != "layers"}),
        template=rendered.template,
        inputs=Inputs(
            states=commits.digest([commits.digest(unit.state.to_json()) for unit in units]),
            prompts=commits.digest([commits.digest(unit.prompts) for unit in units]),
        ),
        layouts=rendered.layouts,
        layers=info["layers"],
        has_embedding=True,
        positions=[1] if texts else positions,
        sentences=0 if texts else settings.sentences,
        readouts=rendered.readouts,
        skipped=rendered.skipped,
        extra_readouts=extra_readouts(settings, selection),
        same_layouts=rendered.same_layouts,
    )
    if manifest.is_sampled:
        return manifest.replace(advice=sampling_advice(settings, manifest.model.recommended))
    return manifest


def announce(manifest: Manifest, *, tools: bool) -> None:
    model, template = manifest.model, manifest.template
    say(f"{model.name} on {model.device} in {model.dtype}.")
    if model.path != "shared":
        say(f"This model takes the slower {model.path} path: {model.path_reason}.")
    if tools and template.get("tool_format") == "fallback":
        say(f"Tools are written in the fallback format: {template['tool_format_reason']}.")
    for note in template.get("notes", ()) if tools else ():
        say(note)
    if manifest.advice:
        say(manifest.advice)
    for name, same in (manifest.same_layouts or {}).items():
        if manifest.settings.layouts:
            say(f"Layout {name} gives the same prompts as {same}, so only {same} is sampled.")
    if manifest.replay:
        say("Replaying recorded rollouts. Pass --resample to sample afresh.")
    if skipped := manifest.skipped:
        more = ", and more listed in the manifest" if len(skipped) > 10 else ""
        say(f"Skipped {len(skipped)} state(s) as too long: {', '.join(skipped[:10])}{more}.")


def announce_cost(manifest: Manifest, cost: Estimate, todo: int, shards: int, free: int) -> None:
    say(
        f"{todo} of {shards} shards to capture, in at most "
        f"{max(sum(cost.shard_bytes) / 1e9, 0.01):.2f} GB of the {free / 1e9:.1f} GB free. "
        f"That should take about {duration(cost.seconds)}, and an analysis a quarter as long."
    )
    if cost.seconds > _LONG_SECONDS and todo == shards and manifest.settings.rollouts > 4:
        say(f"For a first look in about a minute, too small for a verdict, add: {QUICK_LOOK}")
