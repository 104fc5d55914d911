"""Add states or rollouts to a finished run, and resume one that has grown."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from probekit.errors import InputError
from probekit.progress import say
from probekit.records import Json
from probekit.store.folder import FORMAT_VERSION, RunFolder
from probekit.study.capture import planning
from probekit.study.capture.rendering import Unit
from probekit.study.capture.resuming import differences
from probekit.study.store import plan
from probekit.study.store.capture import StoredCapture

_GROW = "To add to a finished run, pass --grow."


def resume(folder: RunFolder, wanted: Json, units: Sequence[Unit]) -> None:
    """Refuse to go on unless ``wanted`` is the run that the folder holds."""
    stored = folder.manifest
    found = differences(stored, wanted, inputs=False)
    if not found and plan.names_members(stored):
        shards = stored["plan"]["shards"]
        _refuse_losses(folder.path, shards, units)
        if any(unit.first == 0 for unit in _missing(shards, units)):
            raise InputError(f"{folder.path} lacks some of these states. {_GROW}")
        wanted = wanted | {"inputs": _inputs(shards, units)}
    elif found and not differences(stored, wanted, plan.SIZES, inputs=False):
        raise InputError(
            f"{folder.path} was begun with other settings: {'; '.join(found)}. Restore them to "
            f"resume, or choose another --name. {_GROW}"
        )
    folder.require_unchanged(found or differences(stored, wanted))


def grow(
    folder: RunFolder, wanted: Json, units: Sequence[Unit], looks: list[Json], mark: Json
) -> RunFolder:
    """Extend the plan by what the folder lacks of ``units``. The new shards get ``mark``.

    ``looks`` are those taken on other copies of the run.
    """
    stored = folder.manifest
    folder.require_unchanged(differences(stored, wanted, plan.SIZES, inputs=False))
    if _is_planned(stored, wanted, units):
        resume(folder, wanted, units)
        return folder
    run, prompts = StoredCapture(folder), plan.stored_prompts(folder)
    shards = plan.settled_shards(folder, prompts)
    _refuse_losses(folder.path, shards, units)
    held = {"inputs": plan.inputs_digest(run.states, prompts)}
    now = {"inputs": _inputs(shards, units)}
    folder.require_unchanged(differences(stored | held, wanted | now, plan.SIZES))
    missing = _missing(shards, units)
    if not missing:
        raise InputError(
            f"{folder.path} already holds all that these settings select. Raise --max-states or "
            "--rollouts, or add states to the file."
        )
    shards += _further_shards(missing, stored["plan"], mark)
    looks = plan.with_looks(plan.looks_of(folder), looks)
    manifest = stored | {
        "format_version": FORMAT_VERSION,
        "settings": wanted["settings"],
        "labels": plan.joined_labels(stored["labels"], wanted["labels"]),
        "skipped": wanted["skipped"],
        "readouts": list(dict.fromkeys([*stored["readouts"], *wanted["readouts"]])),
        "inputs": _inputs(shards, units),
        "plan": stored["plan"] | {"shards": shards},
        "growth": stored.get("growth", {"merged": 0}),
        "looks": looks,
    }
    RunFolder.write_manifest(folder.path, manifest)
    new = sum(unit.role == "main" and unit.first == 0 for unit in missing)
    longer = sum(unit.role == "main" and unit.first > 0 for unit in missing)
    say(f"Growing the run. New states: {new}. States that get more rollouts: {longer}.")
    if looks:
        say("It was analysed before, so its verdict will allow for the extra look.")
    return RunFolder.open(folder.path)


def after_merged(
    source: Path, merged: list[Json], units: Sequence[Unit], sizes: Json, mark: Json, *, grow: bool
) -> Json:
    """What a replay's manifest takes from the ``merged`` shards. ``sizes`` is its own plan."""
    _refuse_losses(source, merged, units)
    shards = [shard | mark for shard in merged]
    if grow:
        shards += _further_shards(_missing(merged, units), sizes, mark)
    return {"plan": sizes | {"shards": shards}, "inputs": _inputs(shards, units)}


def _further_shards(missing: Sequence[Unit], sizes: Json, mark: Json) -> list[Json]:
    rows, shards = sizes["batch_rows"] * sizes.get("shard_batches", 1), []
    for more in (True, False):  # Further rollouts of old states wait for no screening.
        own = [unit for unit in missing if (unit.first > 0) == more]
        cut = planning.shard_sizes(own, rows)
        for size, members in zip(cut, planning.by_shard(own, {"shards": cut}), strict=True):
            named = {unit.state.id: [unit.first, unit.rollouts] for unit in members}
            shards.append(size | {"members": named, "settled": more} | mark)
    return shards


def _is_planned(stored: Json, wanted: Json, units: Sequence[Unit]) -> bool:
    """Whether this is the command that made the present plan, given again."""
    if differences(stored, wanted, inputs=False):
        return False
    if plan.names_members(stored):
        return not _missing(stored["plan"]["shards"], units)
    return bool(stored["inputs"] == wanted["inputs"])


def _held(shards: Sequence[Json]) -> Counter[tuple[str, str]]:
    """The rollouts of each role and state. Twins stand in it with none."""
    held: Counter[tuple[str, str]] = Counter()
    for shard in shards:
        for state, (_, count) in shard["members"].items():
            held[shard["role"], state] += count
    return held


def _missing(shards: Sequence[Json], units: Sequence[Unit]) -> list[Unit]:
    held, missing = _held(shards), []
    for unit in units:
        key = unit.role, unit.state.id
        if key in held and unit.rollouts > held[key]:
            missing.append(replace(unit, first=held[key], rollouts=unit.rollouts - held[key]))
        elif key not in held and not (unit.role == "main" and ("screening", key[1]) in held):
            missing.append(unit)
    return missing


def _refuse_losses(run: Path, shards: Sequence[Json], units: Sequence[Unit]) -> None:
    wanted = {(unit.role, unit.state.id): unit.rollouts for unit in units}
    for (role, state), count in _held(shards).items():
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


def _inputs(shards: Sequence[Json], units: Sequence[Unit]) -> Json:
    states = {unit.state.id: unit.state for unit in units if unit.is_read}
    return plan.inputs_digest(
        states, planning.prompt_rows(planning.by_shard(units, {"shards": shards}))
    )
