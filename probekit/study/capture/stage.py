"""Start or resume a capture, and see it through to its labels."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from probekit.core.errors import DamagedRunError
from probekit.core.progress import progress, say
from probekit.core.records import Json
from probekit.outcomes.rules import Rule
from probekit.prompts.plain import is_plain
from probekit.store import commits
from probekit.store.atomic import DiskFullError
from probekit.store.folder import MANIFEST
from probekit.study.capture import growing, planning
from probekit.study.capture.branching import branch, check_references
from probekit.study.capture.describing import (
    announce,
    announce_cost,
    describe_capture,
    room_after_prompt,
)
from probekit.study.capture.labelling import label_capture, last_record
from probekit.study.capture.meter import Meter
from probekit.study.capture.rendering import (
    Unit,
    check_vocabulary,
    distinct_layouts,
    drop_long,
    render,
)
from probekit.study.capture.replaying import Known, Tokens
from probekit.study.capture.runners import Runner
from probekit.study.capture.screening import keep_mixed, shards_with_role
from probekit.study.capture.selection import Selection, keeping_removed
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.capture import read_inputs
from probekit.study.store.folder import RunFolder
from probekit.study.store.prompt_texts import decode_prompts, write_prompt_texts
from probekit.study.store.reader import StoredRun
from probekit.study.store.writer import write_inputs, write_shard

if TYPE_CHECKING:
    from probekit.study.capture.worker import Tick, Worker


def capture(
    settings: CaptureSettings, selection: Selection, rule: Rule, tokenizer: Any, runner: Runner
) -> Tokens:
    """The caller holds the locks, and exports the labels once they are to stay."""
    tokens = Tokens(settings, rule)
    folder, units, resources = _open(settings, selection, tokenizer, runner, tokens)
    announce(folder.manifest, tools=not all(map(is_plain, selection.main)))
    shards = planning.by_shard(units, folder.manifest.plan.shards)
    prompts = planning.prompt_rows(shards)
    write_inputs(folder, [u.state for u in units if u.is_read], prompts)
    if folder.manifest.kind == "rollouts":
        write_prompt_texts(folder.path, decode_prompts(tokenizer, prompts))
    folder = replace(folder, path=folder.path.resolve())  # workers have their own directories
    tokens.export(folder)
    if settings.screening_rollouts:
        first = {index: shards[index] for index in shards_with_role(folder, "screening")}
        _fill(folder, first, resources, runner, tokens, "Screening")
        shards = keep_mixed(folder, shards, rule, tokens.about.screening)
    _fill(folder, dict(enumerate(shards)), resources, runner, tokens, "Capture")
    branch(folder, settings, runner, tokens)
    was = last_record(folder.path) or tokens.about.labels
    chosen = rule.name != "goal" or "outcome" in settings.model_fields_set
    label_capture(StoredRun(folder), rule, settings.behaviour, was, chosen=chosen)
    return tokens


def _open(
    settings: CaptureSettings, selection: Selection, tokenizer: Any, runner: Runner, tokens: Tokens
) -> tuple[RunFolder, list[Unit], Json]:
    """The folder that is begun, resumed or grown, with its units and the machine's resources."""
    folder = RunFolder.open(settings.folder) if (settings.folder / MANIFEST).exists() else None
    earlier = folder.manifest if folder else tokens.about.manifest
    selection = keeping_removed(selection, {*_removed(folder), *tokens.about.removed})
    rendered = render(selection, tokenizer, settings)
    info, resources = runner.describe()
    check_vocabulary(rendered, resources["vocabulary"])
    room = room_after_prompt(settings, selection)
    rendered = drop_long(rendered, info["context_length"], room, settings)
    if earlier is None or earlier.same_layouts is not None:
        rendered = distinct_layouts(rendered, settings.max_turns)
    manifest = describe_capture(settings, selection, rendered, info)
    check_references(settings, manifest, selection.main)
    manifest, units = tokens.as_merged(manifest, rendered.units)
    manifest = tokens.adopt(manifest, units)
    replayed = settings.replay_from is not None
    if folder and settings.grow:
        folder = growing.grow(folder, manifest, units, replayed=replayed)
    elif folder:
        growing.resume(folder, manifest, units)
    else:
        plan = planning.plan(units, manifest, resources, room * (2 * settings.max_turns - 1))
        if merged := tokens.about.shards:
            source = settings.replay_from or settings.export_tokens or settings.folder
            plan = growing.after_merged(source, merged, units, plan, grow=settings.grow)
            manifest = manifest.replace(inputs=growing.inputs_of(plan.shards, units))
        if replayed:
            plan = plan.replace(shards=planning.as_replayed(plan.shards))
        folder = RunFolder.create(settings.folder, manifest.replace(plan=plan))
    return folder, units, resources


def _removed(folder: RunFolder | None) -> list[str]:
    """The states that a run has sampled, or plans to sample, with the injection cut out."""
    if folder is None or folder.manifest.kind != "rollouts":
        return []
    if folder.manifest.plan.names_members:
        shards = folder.manifest.plan.shards
        return [name for shard in shards if shard.role == "removed" for name in shard.members]
    try:
        prompts = read_inputs(folder, screened=False)[1]
    except DamagedRunError:  # They will be written again, as the settings select them.
        return []
    return list(prompts["state"][prompts["role"] == "removed"])


def _fill(
    folder: RunFolder,
    shards: Mapping[int, Sequence[Unit]],
    resources: Json,
    runner: Runner,
    tokens: Tokens,
    title: str,
) -> None:
    """Compute those of these shards that are missing or damaged, and no others."""
    health = folder.health(deep=True)
    todo = sorted(shards.keys() & {*health.missing, *health.damaged})
    known = {index: tokens.known(folder, index, shards[index]) for index in todo}
    for index in health.damaged.keys() & set(todo):
        say(f"Shard {index} is damaged and will be recomputed: {health.damaged[index]}.")
        commits.discard(folder.shard(index)[0])
    if not todo:
        say(f"All {len(shards)} shards are already captured.")
        return
    work = [_computed(shards[index], known[index]) for index in todo]
    cost = planning.estimate(work, folder.manifest, resources)
    free = shutil.disk_usage(folder.path).free
    announce_cost(folder.manifest, cost, len(todo), len(shards), free)
    if replayed := sum(map(len, known.values())):
        say(f"{replayed:,} of their rollouts are replayed from stored token ids, which is quicker.")
    if cost.shard_bytes[0] > free:
        raise DiskFullError(folder.shard(todo[0])[0])
    with progress(title) as update:
        meter = Meter(cost.shard_tokens, [_rollouts(shards[index]) for index in todo], update)
        tasks = [partial(shard_task, folder, index, known[index]) for index in todo]
        runner.run(tasks, meter.ended, meter.done, meter.passed, partial(tokens.export, folder))


def _rollouts(units: Sequence[Unit]) -> int:
    return sum(len(unit.prompts) * unit.rollouts for unit in units)


def _computed(units: Sequence[Unit], known: Known) -> Sequence[Unit]:
    """A shard needs no pass of the model if its rollouts are all stored, and none is read."""
    stored = len(known) == _rollouts(units) and not any(unit.is_read for unit in units)
    return () if stored else units


def shard_task(
    folder: RunFolder, index: int, known: Known, worker: "Worker", tick: "Tick"
) -> Callable[[], None]:
    return partial(write_shard, folder, index, worker.shard(folder, index, tick, known))
