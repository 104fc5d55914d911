"""A run without its hidden states: small enough to commit, and enough to redraw its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import State
from probekit.store import commits, migrate, outputs, transactions
from probekit.store.folder import MANIFEST
from probekit.study.store import tables
from probekit.study.store.prompt_texts import PROMPT_TEXTS, read_prompt_texts
from probekit.study.store.reader import StoredRun

_OWNER = "exported run"
_ROLLOUTS = "rollouts.parquet"
_SCREENING = "screening.parquet"
_REMOVED = "removed.parquet"
_STATES = "states.parquet"


def is_exported(path: Path) -> bool:
    transactions.recover(path)
    return (path / commits.RECORD).is_file() and not (path / MANIFEST).exists()


def export(run: StoredRun, out: Path, results: dict[str, bytes], *, force: bool) -> None:
    """Write ``out`` whole, with these result files, in the place of the run's earlier export."""
    files = {_STATES: tables.compact(pa.table({"state": tables.state_lines(run.states.values())}))}
    removed = run.removed if len(run.removed) else None
    samples = {_ROLLOUTS: run.rollouts, _SCREENING: run.screening, _REMOVED: removed}
    for name, rows in samples.items():
        if rows is not None:
            table = pa.Table.from_pandas(rows.drop(columns="shard"), preserve_index=False)
            files[name] = tables.compact(table)
    files |= {f"results/{name}": data for name, data in results.items()}
    if read_prompt_texts(run.path):  # It refuses a damaged file.
        files[PROMPT_TEXTS] = (run.path / PROMPT_TEXTS).read_bytes()
    about = {name: getattr(run, name) for name in ("layouts", "layers", "positions", "readouts")}
    about |= {"format_version": migrate.RECORD_VERSION, "run": outputs.run_id(run.path)}
    record = {commits.RECORD: commits.record_of(files, _OWNER, about)}
    with exporting_to(out, run.path, commits.RECORD, force=force):
        earlier = _earlier_files(run, out, force) if is_exported(out) else {}
        outputs.replace_own(out, files, record, earlier, force)


@contextmanager
def exporting_to(out: Path, run: Path, record: str, *, force: bool = False) -> Iterator[None]:
    """Be the one writer of an export, whose folder is new, empty or has this ``record``."""
    if run.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} holds the run itself. Export to a new folder.")
    transactions.recover(out)
    outputs.check_folder(out, outputs.run_id(run), replaces=record)
    if not (force or (out / record).is_file() or outputs.is_unused(out)):
        raise InputError(f"{out} exists and is not such an export. Name a new folder.")
    with transactions.holding(out):
        yield


def _earlier_files(run: StoredRun, out: Path, force: bool) -> commits.Entries:
    """The files of the export in ``out``. Without ``force``, that of another run is refused."""
    try:
        record = commits.read_record(out / commits.RECORD)
    except DamagedRunError:
        record = {"files": {}}
    if not force and record.get("run") != outputs.run_id(run.path):
        summary = migrate.summary_as_record(out) if record.get("owner") == _OWNER else None
        if summary is None:
            raise InputError(f"{out / commits.RECORD} is no record of an export. {outputs.REMEDY}")
        if (summary["name"], summary["fingerprint"]) != (run.path.resolve().name, run.fingerprint):
            holder = record.get("run", summary["name"])
            raise InputError(f"{out} is the export of another run, {holder}. {outputs.REMEDY}")
    return dict(record["files"])


class ExportedRun:
    """Every file is checked against its checksum when the folder is opened."""

    def __init__(self, path: Path) -> None:
        with commits.advising("Restore it, or export the run again."):
            record = migrate.record(path, dict(commits.check(path, _OWNER, deep=True)))
        self.path = path
        self.files: list[str] = list(record["files"])
        self.layouts: list[str] = record["layouts"]
        self.layers: list[int] = record["layers"]
        self.positions: list[int] = record["positions"]
        self.readouts: list[str] = record["readouts"]

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        return tables.read_table(self.path / _ROLLOUTS)

    @cached_property
    def screening(self) -> pd.DataFrame | None:
        return self._optional_table(_SCREENING)

    @cached_property
    def removed(self) -> pd.DataFrame | None:
        return self._optional_table(_REMOVED)

    @cached_property
    def states(self) -> dict[str, State]:
        table = self._optional_table(_STATES)
        return {} if table is None else tables.states_of(table["state"])

    def _optional_table(self, name: str) -> pd.DataFrame | None:
        return tables.read_table(self.path / name) if name in self.files else None
