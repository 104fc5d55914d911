"""What was sampled, without the hidden states: enough to rebuild a run by replaying it.

A token export grows by small files that never change, so it suits version control. Readers open
only what its index lists.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Json, State
from probekit.store import commits, migrate, outputs, transactions
from probekit.store.commits import INDEX
from probekit.store.folder import MANIFEST
from probekit.store.manifest import Record
from probekit.study.store import plan, references, screening, tables
from probekit.study.store.capture import read_inputs
from probekit.study.store.exported import compact
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Look, Manifest, Shard
from probekit.study.store.reader import StoredRun

FORMAT_VERSION = 1
LABELS = "labels.parquet"
_ROLE = pa.field("role", pa.string())
_PLACE = pa.schema([_ROLE, *map(tables.ROLLOUTS.field, ("state", "layout", "index"))])
_ROLLOUTS = pa.schema([_ROLE, pa.field("prompt", pa.string()), *tables.ROLLOUTS])
_LABELS = pa.schema([*_PLACE, *tables.LABELS])

Key = tuple[str, str, str, int]
"""A rollout's role, state, layout and index."""
Labeller = Callable[[Json, State], Json]


def key_of(row: Json) -> Key:
    return row["role"], row["state"], row["layout"], row["index"]


def prompt_digest(token_ids: object) -> str:
    return commits.digest(token_ids)[:16]


class About(Record):
    """What a replay must know of the run that sampled the rollouts. An export's index holds it."""

    manifest: Manifest | None = None
    """None while an export is empty. An index leaves out the plan."""
    states: list[str] = []
    removed: list[str] = []
    """The states that were also sampled with the injection cut out."""
    screening: dict[str, bool] = {}
    """Whether each state passed, as far as that is decided."""
    looks: list[Look] = []
    shards: list[Shard] = []
    """Only of a merged run. No settings describe it, since its states differ in their rollouts."""
    labels: Json = {}
    """The record of the labels' rule."""
    earlier_labels: list[Json] = []
    """The records of the lists of labels that an export has held, which cannot be computed."""
    run: str | None = None
    format_version: int = FORMAT_VERSION
    files: dict[str, commits.Entry] = {}


@dataclass
class Sampled:
    """The rollouts of a run folder or a token export, finished or not."""

    path: Path
    about: About = field(default_factory=About)
    rollouts: dict[Key, Json] = field(default_factory=dict)
    branches: references.Known = field(default_factory=dict)


def is_token_export(path: Path) -> bool:
    transactions.recover(path)
    return (path / INDEX).is_file()


def read_sampled(path: Path) -> Sampled:
    if is_token_export(path):
        return _read_export(path)
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} is neither a run folder nor a token export. Name one of those.")
    folder = RunFolder.open(path)
    require_sampled(folder.manifest, path)
    health, (_, prompts) = folder.health(), _inputs(folder)
    for index, problem in health.damaged.items():
        raise DamagedRunError(f"Shard {index} is damaged: {problem}. Run its capture again first.")
    rows = (row for index in health.committed for row in _shard_rows(folder, index, prompts))
    about = _about(folder, prompts).replace(labels=_labels_record(path))
    return Sampled(path, about, {key_of(row): row for row in rows}, references.read_known(path))


def require_sampled(manifest: Manifest, path: Path) -> None:
    if not manifest.is_sampled:
        raise InputError(f"{path} samples no rollouts, so it has no tokens to export or replay.")


def read_index(path: Path) -> About:
    try:
        index = commits.read_sealed(path / INDEX)
    except DamagedRunError as error:
        raise DamagedRunError(f"{error}. Restore it from a copy.") from None
    migrate.check_version(path, index["format_version"], FORMAT_VERSION)
    return About.model_validate(index | {"manifest": migrate.manifest(path, index["manifest"])})


def _read_export(path: Path) -> Sampled:
    about = read_index(path)
    # The labels are for people to read: a replay labels the actions itself.
    needed = {name: entry for name, entry in about.files.items() if name != LABELS}
    if found := commits.problems(path, needed):
        raise DamagedRunError(f"{commits.sentences(path, found)[0]}. Restore it from a copy.")
    sampled = Sampled(path, about)
    for name in needed:
        rows = pq.read_table(path / name).to_pylist()
        if name.startswith(references.FOLDER):
            sampled.branches |= references.by_key(rows)
        else:
            sampled.rollouts |= {key_of(row): row for row in rows}
    return sampled


class TokenExport:
    """Brings an export up to date with its run, which it only reads. The caller holds its lock."""

    def __init__(self, out: Path, *, force: bool = False) -> None:
        self.sampled = _read_export(out) if is_token_export(out) else Sampled(out)
        self._out, self._force, self._done = out, force, set[str]()
        self._files = self.sampled.about.files
        self._stale: dict[str, commits.Entry] = {}
        self._labels: dict[Key, Json] = {}
        if LABELS in self._files and not commits.problems(out, {LABELS: self._files[LABELS]}):
            self._labels = {key_of(row): row for row in pq.read_table(out / LABELS).to_pylist()}

    def start_over(self) -> None:
        """Let the next update replace all that the export holds."""
        self.sampled, self._labels = Sampled(self._out), {}
        self._stale, self._files = self._files, {}

    def update(self, folder: RunFolder, rule: tuple[str, Labeller] | None = None) -> None:
        """``rule`` labels the rollouts for as long as the run has no labels of its own."""
        states, prompts = _inputs(folder)
        before, about = self.sampled.about, _about(folder, prompts)
        if before.manifest and (
            not set(before.states) <= set(about.states)
            or before.manifest.settings.rollouts > folder.manifest.settings.rollouts
        ):
            raise self._other_run(folder, "states or rollouts that it lacks")
        files: dict[str, bytes] = {}
        for owner, rows in dict(self._new_rollouts(folder, prompts)).items():
            files |= _part("rollouts", rows, _ROLLOUTS)
            self.sampled.rollouts |= {key_of(row): row for row in rows}
            self._done.add(owner)
        known = references.read_known(folder.path, self._done)
        fresh = {key: rows for key, rows in known.items() if key not in self.sampled.branches}
        branches = [row for rows in fresh.values() for row in rows]
        files |= _part(references.FOLDER, branches, references.BRANCHES)
        self.sampled.branches |= fresh
        labels = self._label(folder, states, rule)
        files[LABELS] = compact(pa.Table.from_pylist(list(self._labels.values()), _LABELS))
        earlier_labels = list(before.earlier_labels)
        if "listed" in before.labels and before.labels["listed"] != labels.get("listed"):
            earlier_labels.append(before.labels)
        self.sampled.about = about.replace(
            screening=before.screening | about.screening,
            looks=plan.with_looks(about.looks, before.looks),
            labels=labels,
            earlier_labels=earlier_labels,
            run=outputs.run_id(folder.path),
            format_version=FORMAT_VERSION,
            files=self._files | commits.entries(files),
        )
        self._write(files)

    def _write(self, files: dict[str, bytes]) -> None:
        # What the index lists is ours to write again, also if it has been damaged.
        again = {name: data for name, data in files.items() if name in self._files}
        new = {name: data for name, data in files.items() if name not in again}
        index = {INDEX: commits.sealed(self.sampled.about.to_json(exclude={"manifest": {"plan"}}))}
        outputs.replace_own(self._out, new, again | index, self._stale, self._force)
        self._files, self._stale = self.sampled.about.files, {}

    def _new_rollouts(self, folder: RunFolder, prompts: Json) -> Iterator[tuple[str, list[Json]]]:
        held = self.sampled.rollouts
        for index in range(folder.shard_count):
            path, owner = folder.shard(index)
            if owner in self._done:
                continue
            try:
                commits.check(path, owner)
            except DamagedRunError:  # not there yet, or about to be computed again
                continue
            rows = _shard_rows(folder, index, prompts)
            for row in rows:
                was = held.get(key_of(row), row)
                if any(was[name] != row[name] for name in ("prompt", "token_ids")):
                    raise self._other_run(folder, f"other rollouts of state {row['state']!r}")
            yield owner, [row for row in rows if key_of(row) not in held]

    def _other_run(self, folder: RunFolder, what: str) -> InputError:
        return InputError(
            f"{self._out} is not the export of {folder.path}: it holds {what}. Export to a new "
            "folder, or rebuild the run from this one under another --name."
        )

    def _label(
        self, folder: RunFolder, states: dict[str, State], rule: tuple[str, Labeller] | None
    ) -> Json:
        """Bring the labels up to date, and return the record of their rule."""
        record = self.sampled.about.labels
        try:
            run = StoredRun(folder)
            stored, record = run.label_rows(), run.rule_record
            self._labels = {}
            for role, table in run.samples.items():
                places = table.assign(role=role)[_PLACE.names].to_numpy().tolist()
                for place, label in zip(places, stored[role], strict=True):
                    row = dict(zip(_PLACE.names, place, strict=True)) | label
                    self._labels[key_of(row)] = row
        except (InputError, DamagedRunError):  # It is unfinished.
            if rule and record.get("rule", rule[0]) == rule[0]:
                record = record or {"rule": rule[0]}
                for key, row in self.sampled.rollouts.items():
                    if key not in self._labels:
                        self._labels[key] = row | rule[1](row, states[row["state"]])
        return {key: value for key, value in record.items() if key != "code_files"}


def _part(kind: str, rows: list[Json], schema: pa.Schema) -> dict[str, bytes]:
    """A file that is named after its content, unless there are no rows."""
    if not rows:
        return {}
    data = compact(pa.Table.from_pylist(rows, schema))
    return {f"{kind}/{hashlib.sha256(data).hexdigest()[:16]}.parquet": data}


def _inputs(folder: RunFolder) -> tuple[dict[str, State], Json]:
    """The states, and the checksum of each prompt by role, state and layout."""
    states, table = read_inputs(folder, screened=False)
    prompts: Json = {}
    for role, state, layout, ids in table[["role", "state", "layout", "token_ids"]].to_numpy():
        prompts.setdefault(role, {}).setdefault(state, {})[layout] = prompt_digest(ids)
    return states, prompts


def _shard_rows(folder: RunFolder, index: int, prompts: Json) -> list[Json]:
    role = folder.manifest.plan.shards[index].role
    rows = pq.read_table(folder.shard(index)[0] / "rollouts.parquet").to_pylist()
    return [
        row | {"role": role, "prompt": prompts[role][row["state"]][row["layout"]]} for row in rows
    ]


def _about(folder: RunFolder, prompts: Json) -> About:
    merged = folder.manifest.plan.shards if folder.manifest.merged_runs else []
    return About(
        manifest=folder.manifest,
        states=sorted(prompts.get("screening") or prompts["main"]),
        removed=sorted(prompts.get("removed", ())),
        screening=screening.decisions(folder, prompts.get("screening", ())),
        looks=plan.looks_of(folder),
        shards=[Shard(**shard.to_json(exclude={"owner", "replayed"})) for shard in merged],
    )


def _labels_record(run: Path) -> Json:
    record = run / "labels" / commits.RECORD
    return commits.read_sealed(record) if record.exists() else {}
