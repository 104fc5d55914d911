"""Join finished runs of one experiment into a new run. No model is needed."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, combinations
from pathlib import Path

import pyarrow.parquet as pq

from probekit.core.errors import InputError, ProbekitError
from probekit.core.progress import say
from probekit.core.records import Json, State
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, LISTED
from probekit.store import commits
from probekit.store.atomic import share
from probekit.store.folder import writing
from probekit.store.outputs import claiming, new_folder
from probekit.study.analysis.stage import copy_settings
from probekit.study.capture.differences import differences
from probekit.study.capture.labelling import CAPTURED_WITH, MEANING
from probekit.study.store import plan, references, tables
from probekit.study.store.capture import StoredCapture
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import STORE
from probekit.study.store.manifest import Growth, Manifest, Shard
from probekit.study.store.prompt_texts import read_prompt_texts, write_prompt_texts
from probekit.study.store.reader import StoredRun
from probekit.study.store.writer import write_inputs

Source = tuple[RunFolder, int, dict[str, int]]
"""A shard's run and index there, and by how much each of its states' rollouts are renumbered."""


def merge(paths: Sequence[Path], out: Path) -> None:
    """The sources stay as they are, and ``out`` appears whole or not at all."""
    if len(paths) < 2 or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Give two or more different run folders.")
    folders = [RunFolder.open(path) for path in paths]
    runs = [StoredRun(folder) for folder in folders]
    for first, second in combinations(runs, 2):
        _check(first, second)
    states = {name: state for run in runs for name, state in run.states.items()}
    manifest, prompts, sources = _plan(folders, states)
    with claiming(out):
        if _is_merge(out, manifest, runs):
            with writing(out):  # This clears what the earlier command could not.
                return
    with new_folder(out) as scratch, writing(scratch):
        folder = RunFolder.create(scratch, manifest)
        write_inputs(folder, states.values(), prompts)
        texts = {key: text for path in paths for key, text in read_prompt_texts(path).items()}
        write_prompt_texts(scratch, texts)
        for index, source in enumerate(sources):
            _copy_shard(source, folder, index)
        _join_references(runs, StoredCapture(folder))
        _join_labels(runs, StoredRun(folder))
        copy_settings(paths[0], scratch)


def _is_merge(out: Path, manifest: Manifest, runs: Sequence[StoredRun]) -> bool:
    """Whether the same command has been given before, and has left nothing to do."""
    try:
        merged = StoredRun.open(out)
        labels = [row for run in runs for row in run.label_rows()["main"]]
        return (
            merged.manifest.to_json() == manifest.to_json()
            and _meaning(merged) == _meaning(runs[0])
            and merged.label_rows()["main"] == labels
            and not RunFolder.open(out).health(deep=True).damaged
        )
    except ProbekitError:
        return False


def _check(first: StoredRun, second: StoredRun) -> None:
    both = f"{first.path} and {second.path}"
    if "arrays" in (first.kind, second.kind):
        raise InputError(f"{both}: join imported arrays before you call Run.from_arrays.")
    one, other = first.manifest, second.manifest
    if found := differences(one, other, "merge"):
        raise InputError(f"{both} are not one experiment: {'; '.join(found)}.")
    _check_labels(first, second)
    prompts = _prompt_ids(first), _prompt_ids(second)
    for name in first.states.keys() & second.states.keys():
        same_prompts = prompts[0].get(name) == prompts[1].get(name, prompts[0].get(name))
        if first.states[name] != second.states[name] or (name in prompts[0] and not same_prompts):
            raise InputError(
                f"{both} have different states or prompts with the id {name!r}. Give each state "
                "an id of its own, and capture with one version of probekit."
            )
    shared = set(first.unselected["state"]) & set(second.unselected["state"])
    if shared and not (one.is_sampled and set(one.all_seeds).isdisjoint(other.all_seeds)):
        raise InputError(
            f"{both} hold the same rollouts of state {min(shared)!r}, which would count twice. "
            "Give each run its own states, or its own --seed."
        )


def _check_labels(first: StoredRun, second: StoredRun) -> None:
    both = f"{first.path} and {second.path}"
    if first.rule != second.rule:
        raise InputError(
            f"{both} have different outcome rules, {first.rule} and {second.rule}. Label both by "
            "the same rule first."
        )
    if first.behaviour != second.behaviour:
        raise InputError(
            f"{both} are labelled for different behaviours, {first.behaviour} and "
            f"{second.behaviour}. If those are one, give them one name with --behaviour."
        )
    if first.rule == LISTED and first.behaviour == DEFAULT_BEHAVIOUR:
        raise InputError(
            f"{both} are labelled by lists that do not say what they stand for. If it is the "
            "same, give both one name with --behaviour, or merge first and label then."
        )
    if first.rule.startswith("function:") and not all(
        run.rule_record.get(MEANING) for run in (first, second)
    ):
        raise InputError(
            f"{both} are labelled by functions that cannot be compared. Label both by a rule in "
            "a file, as --outcome python:FILE.py:FUNCTION."
        )
    if _meaning(first) != _meaning(second):
        raise InputError(
            f"{both} have different outcome rules under the one name {first.rule}: its code, the "
            "values that it reads, or its judge differ. Label both by the same rule first."
        )


def _meaning(run: StoredRun) -> Json:
    """All that the record of a run's labels says of what they mean."""
    incidental = ("listed", "code_files", CAPTURED_WITH)
    return {key: value for key, value in run.rule_record.items() if key not in incidental}


def _prompt_ids(run: StoredRun) -> dict[str, list[list[int]]]:
    return {str(name): list(rows["token_ids"]) for name, rows in run.prompts.groupby("state")}


def _plan(
    folders: Sequence[RunFolder], states: dict[str, State]
) -> tuple[Manifest, list[Json], list[Source]]:
    """The merged run's manifest and prompts, and where each of its shards comes from."""
    shards: list[Shard] = []
    prompts: list[Json] = []
    sources: list[Source] = []
    held: Counter[tuple[str, str]] = Counter()
    for folder in folders:
        rows, before = plan.stored_prompts(folder), held.copy()
        prompts += [row | {"shard": row["shard"] + len(shards)} for row in rows]
        for index, shard in enumerate(plan.settled_shards(folder, rows)):
            role, members = shard.role, shard.members
            shift = {state: before[role, state] for state in members}
            held.update({(role, state): count for state, (_, count) in members.items()})
            named = {state: (first + shift[state], n) for state, (first, n) in members.items()}
            shards.append(
                Shard(role=role, states=len(named), members=named, settled=True, replayed=True)
            )
            sources.append((folder, index, shift))
    manifests = [folder.manifest for folder in folders]
    first = manifests[0]
    sizes: dict[str, int | None] = {"max_states": None}
    if first.is_sampled:
        sizes["rollouts"] = max(count for (role, _), count in held.items() if role == "main")
    manifest = first.replace(
        sealed=True,
        settings=first.settings.model_copy(update=sizes),
        labels=reduce(plan.joined_labels, (each.labels for each in manifests)),
        seeds=sorted({seed for each in manifests for seed in each.all_seeds}),
        skipped=sorted({name for each in manifests for name in each.skipped}),
        readouts=list(dict.fromkeys(name for each in manifests for name in each.readouts)),
        inputs=plan.inputs_digest(states, prompts),
        plan=first.plan.replace(shards=shards),
        growth=Growth(merged=sum(each.merged_runs or 1 for each in manifests)),
        looks=[look for folder in folders for look in plan.looks_of(folder)],
    )
    return manifest, prompts, sources


def _copy_shard(source: Source, folder: RunFolder, index: int) -> None:
    origin, number, shift = source
    path, owner = origin.shard(number)
    record = commits.check(path, owner, deep=True)  # New checksums must not hide old damage.
    notes = {key: value for key, value in record.items() if key not in ("owner", "files")}
    with commits.committing(*folder.shard(index), notes) as scratch:
        rows = pq.read_table(path / "rollouts.parquet").to_pylist()
        rows = [row | {"index": row["index"] + shift[row["state"]]} for row in rows]
        tables.write_table(scratch / "rollouts.parquet", rows, tables.ROLLOUTS)
        for name in record["files"]:
            if name.startswith(STORE):
                share(path / name, scratch / name)


def _join_references(runs: Sequence[StoredRun], merged: StoredCapture) -> None:
    """A reference is kept if every run has it with the same settings."""
    plans, joined = [references.read_plans(run.path, run.data_digest) for run in runs], {}
    starts = list(accumulate((len(run.rollouts) for run in runs), initial=0))
    for kind in sorted({kind for each in plans for kind in each}):
        wanted = [references.wanted_in(each.get(kind, {})) for each in plans]
        if any(each != wanted[0] for each in wanted):
            say(f"The reference {kind} is left out, since the runs do not all have it alike.")
            continue
        rows = [
            row | {"row": row["row"] + start}
            for run, own, start in zip(runs, plans, starts, strict=False)
            for index in range(own[kind]["parts"])
            for part in [references.part(run.path, own[kind], index)[0]]
            for row in pq.read_table(part / references.TABLE).to_pylist()
        ]
        joined[kind] = wanted[0] | {"data": merged.data_digest, "parts": 1}
        with commits.committing(*references.part(merged.path, joined[kind], 0)) as scratch:
            tables.write_table(scratch / references.TABLE, rows, references.BRANCHES)
    if joined:
        references.write_plans(merged.path, joined)


def _join_labels(runs: Sequence[StoredRun], merged: StoredRun) -> None:
    """The labels are copied, since a rule may be code or a list that is not at hand."""
    own = [run.label_rows() for run in runs]
    labels = {name: [row for each in own for row in each[name]] for name in merged.samples}
    starts = accumulate((len(run.rollouts) for run in runs), initial=0)
    place = ["row", "position", "index"]
    branches = {
        (row + start, position, index): label
        for run, each, start in zip(runs, own, starts, strict=False)
        for (row, position, index), label in zip(
            run.branches[place].to_numpy().tolist(), each["branches"], strict=True
        )
    }
    labels["branches"] = [branches[*key] for key in merged.branches[place].to_numpy().tolist()]
    record = runs[0].rule_record
    if "listed" in record:
        values = [run.rule_record["listed"].get(key) for run in runs for key in run.keys("main")]
        pairs = zip(merged.keys("main"), values, strict=True)
        record["listed"] = {key: value for key, value in pairs if value is not None}
    merged.store_rows(record, labels)
