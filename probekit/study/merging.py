"""Join finished runs of one experiment into a new run. No model is needed."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, combinations
from pathlib import Path
from typing import NamedTuple

from probekit.core.errors import InputError, ProbekitError
from probekit.core.progress import say
from probekit.core.records import State
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, LISTED
from probekit.store import commits
from probekit.store.atomic import share
from probekit.store.folder import writing
from probekit.store.outputs import claiming, new_folder
from probekit.study.analysis.stage import copy_settings
from probekit.study.capture.differences import differences
from probekit.study.store import plan, references, tables
from probekit.study.store.folder import ROLLOUTS, RunFolder
from probekit.study.store.hidden import STORE
from probekit.study.store.manifest import Growth, Manifest, Shard
from probekit.study.store.prompt_texts import read_prompt_texts, write_prompt_texts
from probekit.study.store.reader import StoredRun
from probekit.study.store.writer import write_inputs


class _Origin(NamedTuple):
    """Where a shard of the merged run comes from."""

    path: Path
    owner: str
    shift: dict[str, int]
    """By how much each state's rollouts are renumbered."""


def merge(paths: Sequence[Path], out: Path) -> None:
    """The sources stay as they are, and ``out`` appears whole or not at all."""
    if len(paths) < 2 or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Give two or more different run folders.")
    runs = [StoredRun.open(path) for path in paths]
    for first, second in combinations(runs, 2):
        _check(first, second)
    states = {name: state for run in runs for name, state in run.states.items()}
    manifest, prompts, origins = _plan([run.folder for run in runs], states)
    with claiming(out):
        if _is_merge(out, manifest, runs):
            with writing(out):  # This clears what the earlier command could not.
                return
    with new_folder(out) as scratch, writing(scratch):
        folder = RunFolder.create(scratch, manifest)
        write_inputs(folder, states.values(), prompts)
        texts = {key: text for path in paths for key, text in read_prompt_texts(path).items()}
        write_prompt_texts(scratch, texts)
        for index, origin in enumerate(origins):
            _copy_shard(origin, *folder.shard(index))
        merged = StoredRun(folder)
        starts = list(accumulate((len(run.rollouts) for run in runs[:-1]), initial=0))
        _join_references(runs, starts, merged)
        _join_labels(runs, starts, merged)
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
            and not merged.folder.health(deep=True).damaged
        )
    except ProbekitError:
        return False


def _check(first: StoredRun, second: StoredRun) -> None:
    both = f"{first.path} and {second.path}"
    if "arrays" in (first.kind, second.kind):
        raise InputError(f"{both}: join imported arrays before you call Run.from_arrays.")
    one, other = first.manifest, second.manifest
    if changes := differences(one, other, "merge"):
        raise InputError(f"{both} are not one experiment: {'; '.join(changes)}.")
    _check_labels(first, second)
    first_prompts, second_prompts = _prompt_ids(first), _prompt_ids(second)
    read_in_both = first_prompts.keys() & second_prompts.keys()
    for name in first.states.keys() & second.states.keys():
        prompts_differ = name in read_in_both and first_prompts[name] != second_prompts[name]
        if first.states[name] != second.states[name] or prompts_differ:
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
    comparable = first.rule_record.get("meaning") and second.rule_record.get("meaning")
    if first.rule.startswith("function:") and not comparable:
        raise InputError(
            f"{both} are labelled by functions that cannot be compared. Label both by a rule in "
            "a file, as --outcome python:FILE.py:FUNCTION."
        )
    if _meaning(first) != _meaning(second):
        raise InputError(
            f"{both} have different outcome rules under the one name {first.rule}: its code, the "
            "values that it reads, or its judge differ. Label both by the same rule first."
        )


def _meaning(run: StoredRun) -> commits.Notes:
    """All that the record of a run's labels says of what they mean."""
    incidental = ("listed", "code_files", "captured_with")
    return {key: value for key, value in run.rule_record.items() if key not in incidental}


def _prompt_ids(run: StoredRun) -> dict[str, list[list[int]]]:
    return {str(name): list(rows["token_ids"]) for name, rows in run.prompts.groupby("state")}


def _plan(
    folders: Sequence[RunFolder], states: dict[str, State]
) -> tuple[Manifest, list[tables.PromptRow], list[_Origin]]:
    """The merged run's manifest and prompts, and where each of its shards comes from."""
    shards: list[Shard] = []
    prompts, origins = [], []
    for folder in folders:
        rows, held = plan.stored_prompts(folder), plan.rollout_counts(shards)
        prompts += [row | {"shard": row["shard"] + len(shards)} for row in rows]
        for index, shard in enumerate(plan.settled_shards(folder, rows)):
            role, members = shard.role, shard.members
            shift = {state: held[role, state] for state in members}
            named = {state: (first + shift[state], n) for state, (first, n) in members.items()}
            shards.append(
                Shard(role=role, states=len(named), members=named, settled=True, replayed=True)
            )
            origins.append(_Origin(*folder.shard(index), shift))
    sources = [folder.manifest for folder in folders]
    first = sources[0]
    sizes: dict[str, int | None] = {"max_states": None}
    if first.is_sampled:
        held = plan.rollout_counts(shard for shard in shards if shard.role == "main")
        sizes["rollouts"] = max(held.values())
    manifest = first.replace(
        sealed=True,
        settings=first.settings.model_copy(update=sizes),
        labels=reduce(plan.joined_labels, (source.labels for source in sources)),
        seeds=sorted({seed for source in sources for seed in source.all_seeds}),
        skipped=sorted({name for source in sources for name in source.skipped}),
        readouts=list(dict.fromkeys(name for source in sources for name in source.readouts)),
        inputs=plan.inputs_digest(states, prompts),
        plan=first.plan.replace(shards=shards),
        growth=Growth(merged=sum(source.merged_runs or 1 for source in sources)),
        looks=[look for folder in folders for look in plan.looks_of(folder)],
    )
    return manifest, prompts, origins


def _copy_shard(origin: _Origin, path: Path, owner: str) -> None:
    # New checksums must not hide old damage.
    record = commits.check(origin.path, origin.owner, deep=True)
    notes = {key: value for key, value in record.items() if key not in ("owner", "files")}
    with commits.committing(path, owner, notes) as scratch:
        rows = tables.read_rows(origin.path / ROLLOUTS, tables.ROLLOUTS)
        for row in rows:
            row["index"] += origin.shift[row["state"]]
        tables.write_table(scratch / ROLLOUTS, rows, tables.ROLLOUTS)
        for name in record["files"]:
            if name.startswith(STORE):
                share(origin.path / name, scratch / name)


def _join_references(runs: Sequence[StoredRun], starts: Sequence[int], merged: StoredRun) -> None:
    """A reference is kept if every run has it with the same settings.

    ``starts`` has each run's first row among the merged rollouts.
    """
    by_run, joined = [references.current_plans(run.path, run.data_digest) for run in runs], {}
    for kind in sorted(set().union(*by_run)):
        plans = [planned[kind] for planned in by_run if kind in planned]
        if len(plans) < len(runs) or any(other.request != plans[0].request for other in plans):
            say(f"The reference {kind} is left out, since the runs do not all have it alike.")
            continue
        rows = []
        for run, reference, start in zip(runs, plans, starts, strict=True):
            for part, _ in reference.folders(run.path):
                stored = tables.read_rows(part / references.TABLE, references.BRANCHES)
                rows += [row | {"row": row["row"] + start} for row in stored]
        joined[kind] = plans[0].request.replace(data=merged.data_digest, parts=1)
        references.write_part(*joined[kind].folders(merged.path)[0], rows)
    if joined:
        references.write_plans(merged.path, joined)


def _join_labels(runs: Sequence[StoredRun], starts: Sequence[int], merged: StoredRun) -> None:
    """The labels are copied, since a rule may be code or a list that is not at hand."""
    labels: dict[str, list[tables.LabelRow]] = {role: [] for role in merged.samples}
    of_branches: dict[tuple[int, int, int], tables.LabelRow] = {}
    for run, start in zip(runs, starts, strict=True):
        stored = run.label_rows()
        for role in labels:
            labels[role] += stored[role]
        of_branches |= dict(zip(_branch_places(run, start), stored["branches"], strict=True))
    labels["branches"] = [of_branches[place] for place in _branch_places(merged, 0)]
    record = runs[0].rule_record
    if "listed" in record:
        values = [run.rule_record["listed"].get(key) for run in runs for key in run.keys("main")]
        pairs = zip(merged.keys("main"), values, strict=True)
        record["listed"] = {key: value for key, value in pairs if value is not None}
    merged.store_rows(record, labels)


def _branch_places(run: StoredRun, start: int) -> list[tuple[int, int, int]]:
    table = run.branches
    return list(zip(table["row"] + start, table["position"], table["index"], strict=True))
