"""Add states or rollouts to a finished run, and resume one that has grown."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.study.capture import planning
from probekit.study.capture.differences import differences, input_differences
from probekit.study.capture.rendering import Unit
from probekit.study.store import plan
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Growth, Inputs, Manifest, Plan, Shard
from probekit.study.store.reader import StoredRun

_GROW = "To add to a finished run, pass --grow."


def resume(folder: RunFolder, wanted: Manifest, units: Sequence[Unit]) -> None:
    """Refuse to go on unless ``wanted`` is the run that the folder holds."""
    stored, inputs = folder.manifest, wanted.inputs
    changes = differences(stored, wanted, "resume")
    if changes and not differences(stored, wanted, "grow"):
        raise InputError(
            f"{folder.path} was begun with other settings: {'; '.join(changes)}. Restore them to "
            f"resume, or choose another --name. {_GROW}"
        )
    folder.require_unchanged(changes)
    if stored.plan.names_members:
        shards = stored.plan.shards
        _refuse_losses(folder.path, shards, units)
        if any(unit.first == 0 for unit in _missing(shards, units)):
            raise InputError(f"{folder.path} lacks some of these states. {_GROW}")
        inputs = inputs_of(shards, units)
    folder.require_unchanged(input_differences(stored.inputs, inputs))


def grow(
    folder: RunFolder, wanted: Manifest, units: Sequence[Unit], *, replayed: bool
) -> RunFolder:
    """Extend the plan by what the folder lacks of ``units``, in shards that may be ``replayed``."""
    stored = folder.manifest
    folder.require_unchanged(differences(stored, wanted, "grow"))
    if _is_planned(stored, wanted, units):
        resume(folder, wanted, units)
        return folder
    run, prompts = StoredRun(folder), plan.stored_prompts(folder)
    shards = plan.settled_shards(folder, prompts)
    _refuse_losses(folder.path, shards, units)
    held = plan.inputs_digest(run.states, prompts)
    folder.require_unchanged(input_differences(held, inputs_of(shards, units)))
    missing = _missing(shards, units)
    if not missing:
        raise InputError(
            f"{folder.path} already holds all that these settings select. Raise --max-states or "
            "--rollouts, or add states to the file."
        )
    further = _further_shards(missing, stored.plan)
    shards += planning.as_replayed(further) if replayed else further
    grown = stored.replace(
        settings=wanted.settings,
        labels=plan.joined_labels(stored.labels, wanted.labels),
        skipped=wanted.skipped,
        readouts=list(dict.fromkeys([*stored.readouts, *wanted.readouts])),
        inputs=inputs_of(shards, units),
        plan=stored.plan.replace(shards=shards),
        growth=Growth(merged=stored.merged_runs),
        looks=plan.with_looks(plan.looks_of(folder), wanted.looks),
    )
    RunFolder.write_manifest(folder.path, grown.to_json())
    new = sum(unit.role == "main" and unit.first == 0 for unit in missing)
    longer = sum(unit.role == "main" and unit.first > 0 for unit in missing)
    say(f"Growing the run. New states: {new}. States that get more rollouts: {longer}.")
    if grown.looks:
        say("It was analysed before, so its verdict will allow for the extra look.")
    return RunFolder.open(folder.path)


def after_merged(
    source: Path, merged: list[Shard], units: Sequence[Unit], sizes: Plan, *, grow: bool
) -> Plan:
    """The plan that replays the ``merged`` shards of ``source``, in batches of these ``sizes``."""
    _refuse_losses(source, merged, units)
    further = _further_shards(_missing(merged, units), sizes) if grow else []
    return sizes.replace(shards=merged + further)


def _further_shards(missing: Sequence[Unit], sizes: Plan) -> list[Shard]:
    shards = []
    for settled in (True, False):  # Further rollouts of old states wait for no screening.
        units = [unit for unit in missing if (unit.first > 0) == settled]
        for part in planning.cut(units, sizes.batch_rows * sizes.shard_batches):
            named = {unit.state.id: (unit.first, unit.rollouts) for unit in part}
            shards.append(
                Shard(role=part[0].role, states=len(part), members=named, settled=settled)
            )
    return shards


def _is_planned(stored: Manifest, wanted: Manifest, units: Sequence[Unit]) -> bool:
    """Whether this is the command that made the present plan, given again."""
    if differences(stored, wanted, "resume"):
        return False
    if stored.plan.names_members:
        return not _missing(stored.plan.shards, units)
    return stored.inputs == wanted.inputs


def _missing(shards: Sequence[Shard], units: Sequence[Unit]) -> list[Unit]:
    """What the shards lack of these units. A state that failed its screening is not missing."""
    held, missing = plan.rollout_counts(shards), []
    for unit in units:
        count = held.get((unit.role, unit.state.id))
        if count is None:
            if unit.role != "main" or ("screening", unit.state.id) not in held:
                missing.append(unit)
        elif unit.rollouts > count:
            missing.append(replace(unit, first=count, rollouts=unit.rollouts - count))
    return missing


def _refuse_losses(run: Path, shards: Sequence[Shard], units: Sequence[Unit]) -> None:
    wanted = {(unit.role, unit.state.id): unit.rollouts for unit in units}
    for (role, state), count in plan.rollout_counts(shards).items():
        if (role, state) not in wanted:
            raise InputError(
                f"{run} holds state {state!r}, which these settings leave out, and a run "
                "never shrinks. Select all of its states, or choose another --name."
            )
        # A merged run can hold more rollouts of a control than any of its sources asked for.
        if role == "main" and wanted[role, state] < count:
            raise InputError(
                f"{run} holds {count} rollouts of state {state!r}, and a run never "
                "shrinks. Ask for at least as many, or choose another --name."
            )


def inputs_of(shards: Sequence[Shard], units: Sequence[Unit]) -> Inputs:
    """The checksums of the inputs, for shards that name their members."""
    states = {unit.state.id: unit.state for unit in units if unit.stores_hidden}
    return plan.inputs_digest(states, planning.prompt_rows(planning.assign(units, shards)))
