"""Start or resume a capture, and see it through to its labels.

What needs PyTorch is imported where it is used, so that a bad setting is refused without delay.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from probekit.core.errors import DamagedRunError
from probekit.core.progress import duration, progress, say
from probekit.outcomes.rules import Rule
from probekit.prompts.plain import is_plain
from probekit.store import commits
from probekit.store.atomic import DiskFullError
from probekit.study.capture import growing, planning, rendering, resolving
from probekit.study.capture.labelling import label_capture, last_record
from probekit.study.capture.meter import Meter
from probekit.study.capture.rendering import Unit
from probekit.study.capture.replaying import Replay
from probekit.study.capture.runners import Runner
from probekit.study.capture.screening import keep_mixed
from probekit.study.capture.selection import Selection, keeping_removed
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Manifest
from probekit.study.store.plan import rollout_counts
from probekit.study.store.prompt_texts import decode_prompts, write_prompt_texts
from probekit.study.store.reader import StoredRun
from probekit.study.store.writer import write_inputs

_QUICK_LOOK = "--max-states 10 --rollouts 4 --name look"
_LONG_SECONDS = 120


def capture(
    settings: CaptureSettings, selection: Selection, rule: Rule, tokenizer: Any, runner: Runner
) -> Replay:
    """Render the prompts, compute the missing shards and references, and label the rollouts.

    The caller holds the locks. Once the labels are to stay, it calls `export` on the result.
    """
    from probekit.study.capture.branching import compute_references

    replay = Replay(settings, rule)
    folder, units = _open_run(settings, selection, tokenizer, runner, replay)
    _announce(folder.manifest, tools=not all(map(is_plain, selection.main)))
    shards = planning.assign(units, folder.manifest.plan.shards)
    prompts = planning.prompt_rows(shards)
    write_inputs(folder, [unit.state for unit in units if unit.stores_hidden], prompts)
    if folder.manifest.kind == "rollouts":
        write_prompt_texts(folder.path, decode_prompts(tokenizer, prompts))
    folder = replace(folder, path=folder.path.resolve())  # workers have their own directories
    replay.export(folder)
    if settings.screening_rollouts:
        screening = {index: shards[index] for index in folder.manifest.plan.with_role("screening")}
        _compute_shards(folder, screening, runner, replay, "Screening")
        shards = keep_mixed(folder, shards, rule, replay.index.screening)
    _compute_shards(folder, dict(enumerate(shards)), runner, replay, "Capture")
    compute_references(folder, settings, runner, replay)
    earlier = last_record(folder.path) or replay.index.labels
    rule_given = rule.name != "goal" or "outcome" in settings.model_fields_set
    label_capture(StoredRun(folder), rule, settings.behaviour, earlier, rule_given=rule_given)
    return replay


def _open_run(
    settings: CaptureSettings, selection: Selection, tokenizer: Any, runner: Runner, replay: Replay
) -> tuple[RunFolder, list[Unit]]:
    """Render the prompts, and begin, resume or grow the run that they belong to."""
    exists = (settings.folder / commits.MANIFEST).exists()
    folder = RunFolder.open(settings.folder) if exists else None
    selection = keeping_removed(selection, {*_removed_states(folder), *replay.index.removed})
    rendered = rendering.render(selection, tokenizer, settings)
    model = runner.describe()
    rendering.check_vocabulary(rendered, model.vocabulary)
    room = resolving.room_after_prompt(settings, selection)
    rendered = rendering.drop_long(rendered, model.info["context_length"], room, settings)
    earlier = folder.manifest if folder else replay.index.manifest
    if earlier is None or earlier.same_layouts is not None:
        rendered = rendering.share_prompts(rendered, settings.max_turns)
    manifest = resolving.manifest_of(settings, selection, rendered, model)
    resolving.check_references(settings, manifest, selection.main)
    manifest, units = replay.as_merged(manifest, rendered.units)
    manifest = replay.adopt(manifest, units)
    replayed = settings.replay_from is not None
    if folder and settings.grow:
        return growing.grow(folder, manifest, units, replayed=replayed), units
    if folder:
        growing.resume(folder, manifest, units)
        return folder, units
    plan = planning.first_plan(units, manifest, model, room * (2 * settings.max_turns - 1))
    if merged := replay.index.shards:
        source = settings.replay_from or settings.export_tokens or settings.folder
        plan = growing.after_merged(source, merged, units, plan, grow=settings.grow)
        manifest = manifest.replace(inputs=growing.inputs_of(plan.shards, units))
    if replayed:
        plan = plan.replace(shards=planning.as_replayed(plan.shards))
    return RunFolder.create(settings.folder, manifest.replace(plan=plan)), units


def _removed_states(folder: RunFolder | None) -> list[str]:
    """The states that a run has sampled, or plans to sample, with the injection cut out."""
    if folder is None or folder.manifest.kind != "rollouts":
        return []
    if members := rollout_counts(folder.manifest.plan.shards):
        return [state for role, state in members if role == "removed"]
    try:
        prompts = folder.read_prompts(screened=False)
    except DamagedRunError:  # They will be written again, as the settings select them.
        return []
    return list(prompts["state"][prompts["role"] == "removed"])


def _compute_shards(
    folder: RunFolder,
    shards: Mapping[int, Sequence[Unit]],
    runner: Runner,
    replay: Replay,
    title: str,
) -> None:
    """Compute those of these shards that are missing or damaged, and no others."""
    from probekit.study.capture.shards import ShardTask

    manifest, health = folder.manifest, folder.health(deep=True)
    tasks = [
        ShardTask(folder, index, units, replay.known(folder, index, units))
        for index, units in shards.items()
        if index not in health.committed
    ]
    if not tasks:
        say(f"All {len(shards)} shards are already captured.")
        return
    for index in sorted(health.damaged.keys() & shards.keys()):
        say(f"Shard {index} is damaged and will be recomputed: {health.damaged[index]}.")
        commits.discard(folder.shard(index)[0])
    tokens = [task.expected_tokens() for task in tasks]
    sizes = [planning.shard_bytes(task.units, manifest) for task in tasks]
    seconds = sum(tokens) / runner.describe().tokens_per_second
    free = shutil.disk_usage(folder.path).free
    say(
        f"{len(tasks)} of {len(shards)} shards to capture, in at most "
        f"{max(sum(sizes) / 1e9, 0.01):.2f} GB of the {free / 1e9:.1f} GB free. "
        f"That should take about {duration(seconds)}, and an analysis a quarter as long."
    )
    if seconds > _LONG_SECONDS and len(tasks) == len(shards) and manifest.settings.rollouts > 4:
        say(f"For a first look in about a minute, too small for a verdict, add: {_QUICK_LOOK}")
    if replayed := sum(len(task.known) for task in tasks):
        say(f"{replayed:,} of their rollouts are replayed from stored token ids, which is quicker.")
    if sizes[0] > free:
        raise DiskFullError(folder.shard(tasks[0].index)[0])
    with progress(title) as update:
        meter = Meter(tokens, [task.rollout_count for task in tasks], update)
        runner.run(tasks, meter.ended, meter.done, meter.passed, partial(replay.export, folder))


def _announce(manifest: Manifest, *, tools: bool) -> None:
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
