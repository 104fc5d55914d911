"""What was sampled, without the hidden states: enough to rebuild a run by replaying it.

A token export grows by small files that never change, so it suits version control. Readers open
only what its index lists.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import NamedTuple, cast

import pyarrow as pa

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Rollout, State
from probekit.store import commits, migrate, outputs, transactions
from probekit.store.commits import INDEX, MANIFEST, RESTORE
from probekit.store.manifest import Record
from probekit.study.store import plan, references, tables
from probekit.study.store.folder import ROLLOUTS, RunFolder
from probekit.study.store.manifest import Look, Manifest, Shard
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import LabelRow, LabelsRecord, RolloutKey

LABELS = "labels.parquet"
_ROLE = pa.field("role", pa.string())
_KEY = pa.schema([_ROLE, *map(tables.ROLLOUTS.field, ("state", "layout", "index"))])
_ROLLOUTS = pa.schema([_ROLE, pa.field("prompt", pa.string()), *tables.ROLLOUTS])
_LABELS = pa.schema([*_KEY, *tables.LABELS])

PromptDigests = dict[tuple[str, str, str], str]
"""The digest of each prompt, by role, state and layout."""


class SampledRow(tables.RolloutRow):
    role: str
    prompt: str
    """The digest of the prompt that it followed."""


class InterimRule(NamedTuple):
    """Labels an export's rollouts for as long as the run has no labels of its own."""

    name: str
    label: Callable[[Rollout, State], LabelRow]


class TokenIndex(Record):
    """What a replay must know of the run that sampled the rollouts."""

    manifest: Manifest | None = None
    """None while an export is empty. The stored index leaves out the plan."""
    states: list[str] = []
    removed: list[str] = []
    """The states that were also sampled with the injection cut out."""
    screening: dict[str, bool] = {}
    """Whether each state passed, as far as that is decided."""
    looks: list[Look] = []
    shards: list[Shard] = []
    """Only of a merged run. No settings describe it, since its states differ in their rollouts."""
    labels: LabelsRecord = {}
    earlier_labels: list[LabelsRecord] = []
    """The records of the lists of labels that an export has held, which cannot be computed."""
    run: str | None = None
    format_version: int = migrate.RECORD_VERSION
    files: commits.Entries = {}


@dataclass
class Sampled:
    """The rollouts of a run folder or a token export, finished or not."""

    path: Path
    index: TokenIndex = field(default_factory=TokenIndex)
    rollouts: dict[RolloutKey, SampledRow] = field(default_factory=dict)
    branches: references.Known = field(default_factory=dict)


def prompt_digest(token_ids: Sequence[int]) -> str:
    return commits.digest(token_ids)[:16]


def is_token_export(path: Path) -> bool:
    transactions.recover(path)
    return (path / INDEX).is_file()


def require_sampled(manifest: Manifest, path: Path) -> None:
    if not manifest.is_sampled:
        raise InputError(f"{path} samples no rollouts, so it has no tokens to export or replay.")


def read_index(path: Path) -> TokenIndex:
    with commits.advising(RESTORE):
        return TokenIndex(**migrate.record(path, commits.read_sealed(path / INDEX)))


def read_sampled(path: Path) -> Sampled:
    if is_token_export(path):
        return _read_export(path)
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is neither a run folder nor a token export. Name one of those.")
    folder = RunFolder.open(path)
    require_sampled(folder.manifest, path)
    health, prompts = folder.health(), _prompt_digests(folder)
    if health.damaged:
        shard, problem = min(health.damaged.items())
        raise DamagedRunError(f"Shard {shard} is damaged: {problem}. Run its capture again first.")
    record = path / "labels" / commits.RECORD
    labels = cast(LabelsRecord, commits.read_record(record)) if record.exists() else {}
    sampled = Sampled(path, _index_of(folder, prompts).replace(labels=labels))
    for shard in health.committed:
        sampled.rollouts |= _read_shard(folder, shard, prompts)
    sampled.branches = references.read_known(path)
    return sampled


def _read_export(path: Path) -> Sampled:
    sampled = Sampled(path, read_index(path))
    # The labels are for people to read: a replay labels the actions itself.
    needed = {name: entry for name, entry in sampled.index.files.items() if name != LABELS}
    with commits.advising(RESTORE):
        commits.require_intact(path, needed)
    for name in needed:
        if name.startswith(references.FOLDER):
            rows = tables.read_rows(path / name, references.BRANCHES)
            sampled.branches |= references.by_key(rows)
        else:
            sampled.rollouts |= {_key(row): row for row in tables.read_rows(path / name, _ROLLOUTS)}
    return sampled


class TokenExport:
    """Brings an export up to date with its run, which it only reads. The caller holds its lock."""

    def __init__(self, out: Path, *, force: bool = False) -> None:
        self.sampled = _read_export(out) if is_token_export(out) else Sampled(out)
        self._out, self._force = out, force
        self._seen: set[str] = set()
        """The shards, and the parts of references, that an earlier update has read."""
        self._stale: commits.Entries = {}
        self._labels: dict[RolloutKey, LabelRow] = {}
        files = self.sampled.index.files
        if LABELS in files and not commits.problems(out, {LABELS: files[LABELS]}):
            self._labels = {_key(row): row for row in tables.read_rows(out / LABELS, _LABELS)}

    def start_over(self) -> None:
        """Let the next update replace all that the export holds."""
        self._stale = self.sampled.index.files
        self.sampled, self._labels = Sampled(self._out), {}

    def update(self, folder: RunFolder, interim: InterimRule | None = None) -> None:
        prompts = _prompt_digests(folder)
        before, index = self.sampled.index, _index_of(folder, prompts)
        if before.manifest and (
            not set(before.states) <= set(index.states)
            or before.manifest.settings.rollouts > folder.manifest.settings.rollouts
        ):
            raise self._other_run(folder, "states or rollouts that it lacks")
        files = self._add_rollouts(folder, prompts) | self._add_branches(folder)
        labels = self._update_labels(folder, interim)
        rows = [dict(zip(_KEY.names, key, strict=True), **row) for key, row in self._labels.items()]
        files[LABELS] = tables.compact(pa.Table.from_pylist(rows, _LABELS))
        earlier_labels = list(before.earlier_labels)
        if "listed" in before.labels and before.labels["listed"] != labels.get("listed"):
            earlier_labels.append(before.labels)
        index = index.replace(
            screening=before.screening | index.screening,
            looks=plan.with_looks(index.looks, before.looks),
            labels=labels,
            earlier_labels=earlier_labels,
            run=outputs.run_id(folder.path),
            format_version=migrate.RECORD_VERSION,
            files=before.files | commits.entries(files),
        )
        # What the index lists is ours to write again, also if it has been damaged.
        ours = {name: files.pop(name) for name in list(files) if name in before.files}
        ours[INDEX] = commits.sealed(index.to_json(exclude={"manifest": {"plan"}}))
        outputs.replace_own(self._out, files, ours, self._stale, self._force)
        self.sampled.index, self._stale = index, {}

    def _add_rollouts(self, folder: RunFolder, prompts: PromptDigests) -> dict[str, bytes]:
        """Take in the rollouts that the export lacks. Returns a file for each shard with any."""
        held = self.sampled.rollouts
        files: dict[str, bytes] = {}
        for shard in range(folder.shard_count):
            path, owner = folder.shard(shard)
            if owner in self._seen:
                continue
            try:
                commits.check(path, owner)
            except DamagedRunError:  # not there yet, or about to be computed again
                continue
            new = []
            for key, row in _read_shard(folder, shard, prompts).items():
                if key not in held:
                    new.append(row)
                was = held.setdefault(key, row)
                if was["prompt"] != row["prompt"] or was["token_ids"] != row["token_ids"]:
                    raise self._other_run(folder, f"other rollouts of state {key.state!r}")
            files |= _file_of("rollouts", pa.Table.from_pylist(new, _ROLLOUTS))
            self._seen.add(owner)
        return files

    def _add_branches(self, folder: RunFolder) -> dict[str, bytes]:
        known = references.read_known(folder.path, self._seen)
        new = {key: rows for key, rows in known.items() if key not in self.sampled.branches}
        self.sampled.branches |= new
        rows = [row for rows in new.values() for row in rows]
        return _file_of(references.FOLDER, pa.Table.from_pylist(rows, references.BRANCHES))

    def _update_labels(self, folder: RunFolder, interim: InterimRule | None) -> LabelsRecord:
        """Bring the labels up to date, and return the record of their rule."""
        try:
            run = StoredRun(folder)
            stored, record = run.label_rows(), run.rule_record
        except (InputError, DamagedRunError):  # It is unfinished.
            return self._label_meanwhile(folder, interim)
        self._labels = {}
        for role, table in run.samples.items():
            keys = map(RolloutKey, repeat(role), table["state"], table["layout"], table["index"])
            self._labels.update(zip(keys, stored[role], strict=True))
        record.pop("code_files", None)
        return record

    def _label_meanwhile(self, folder: RunFolder, rule: InterimRule | None) -> LabelsRecord:
        """Label the new rollouts, unless the export's labels are those of another rule."""
        record = self.sampled.index.labels
        if rule is None or record.get("rule", rule.name) != rule.name:
            return record
        states = folder.read_states()
        for key, row in self.sampled.rollouts.items():
            if key not in self._labels:
                self._labels[key] = rule.label(tables.rollout_of(row), states[key.state])
        return record or {"rule": rule.name}

    def _other_run(self, folder: RunFolder, what: str) -> InputError:
        return InputError(
            f"{self._out} is not the export of {folder.path}: it holds {what}. Export to a new "
            "folder, or rebuild the run from this one under another --name."
        )


def _key(row: SampledRow) -> RolloutKey:
    return RolloutKey(row["role"], row["state"], row["layout"], row["index"])


def _file_of(kind: str, table: pa.Table) -> dict[str, bytes]:
    """A file that is named after its content, unless the table is empty."""
    if not len(table):
        return {}
    data = tables.compact(table)
    return {f"{kind}/{hashlib.sha256(data).hexdigest()[:16]}.parquet": data}


def _prompt_digests(folder: RunFolder) -> PromptDigests:
    table = folder.read_prompts(screened=False)[["role", "state", "layout", "token_ids"]]
    return {(role, state, layout): prompt_digest(ids) for role, state, layout, ids in table.values}


def _read_shard(
    folder: RunFolder, shard: int, prompts: PromptDigests
) -> dict[RolloutKey, SampledRow]:
    role = folder.manifest.plan.shards[shard].role
    rows = tables.read_rows(folder.shard(shard)[0] / ROLLOUTS, tables.ROLLOUTS)
    for row in rows:
        row.update(role=role, prompt=prompts[role, row["state"], row["layout"]])
    return {_key(row): row for row in rows}


def _index_of(folder: RunFolder, prompts: PromptDigests) -> TokenIndex:
    def states_with(wanted: str) -> list[str]:
        return list(dict.fromkeys(state for role, state, _ in prompts if role == wanted))

    merged = folder.manifest.plan.shards if folder.manifest.merged_runs else []
    return TokenIndex(
        manifest=folder.manifest,
        states=sorted(states_with("screening") or states_with("main")),
        removed=sorted(states_with("removed")),
        screening=_screening_decisions(folder, states_with("screening")),
        looks=plan.looks_of(folder),
        shards=[Shard(**shard.to_json(exclude={"owner", "replayed"})) for shard in merged],
    )


def _screening_decisions(folder: RunFolder, screened: list[str]) -> dict[str, bool]:
    """Whether each of the ``screened`` states passed, as far as that is decided."""
    shards, open_shards = folder.manifest.plan.shards, folder.manifest.open_shards
    settled = (shard for shard in shards if shard.role == "main" and shard.settled)
    passed = {state for shard in settled for state in shard.members}
    try:
        passed.update(folder.read_passed() if open_shards else ())
    except DamagedRunError:
        waiting = {state for index in open_shards for state in shards[index].members or screened}
        screened = [state for state in screened if state not in waiting]
    return {state: state in passed for state in screened}
