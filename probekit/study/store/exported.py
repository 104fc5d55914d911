"""A run without its hidden states: small enough to commit, and enough to redraw its report."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Json, State
from probekit.store import commits, outputs, transactions
from probekit.store.folder import MANIFEST
from probekit.store.migrate import check_version
from probekit.study.store import tables
from probekit.study.store.prompt_texts import PROMPT_TEXTS, read_prompt_texts
from probekit.study.store.reader import StoredRun

FORMAT_VERSION = 1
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
    states = [json.dumps(state.to_json()) for state in run.states.values()]
    files = {_STATES: compact(pa.table({"state": states}))}
    removed = run.removed if len(run.removed) else None
    samples = {_ROLLOUTS: run.rollouts, _SCREENING: run.screening, _REMOVED: removed}
    for name, rows in samples.items():
        if rows is not None:
            table = pa.Table.from_pandas(rows.drop(columns="shard"), preserve_index=False)
            files[name] = compact(table)
    files |= {f"results/{name}": data for name, data in results.items()}
    if read_prompt_texts(run.path):  # It refuses a damaged file.
        files[PROMPT_TEXTS] = (run.path / PROMPT_TEXTS).read_bytes()
    about = {name: getattr(run, name) for name in ("layouts", "layers", "positions", "readouts")}
    about |= {"format_version": FORMAT_VERSION, "run": outputs.run_id(run.path)}
    record = {commits.RECORD: commits.record_of(files, _OWNER, about)}
    with exporting_to(out, run.path, commits.RECORD, force=force):
        own = _earlier_files(run, out, force) if is_exported(out) else {}
        outputs.replace_own(out, files, record, own, force)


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


def _earlier_files(run: StoredRun, out: Path, force: bool) -> Json:
    try:
        record = commits.read_sealed(out / commits.RECORD)
    except DamagedRunError:
        record = {}
    if force or record.get("run") == outputs.run_id(run.path):
        return dict(record.get("files", {}))
    if record.get("owner") != _OWNER:
        raise InputError(f"{out / commits.RECORD} is no record of an export. {outputs.REMEDY}")
    # Up to release 0.2.0, only its summary says which run an export is of.
    summary = json.loads((out / "results" / "summary.json").read_bytes())
    if (summary["name"], summary["fingerprint"]) != (run.path.resolve().name, run.fingerprint):
        holder = record.get("run", summary["name"])
        raise InputError(f"{out} is the export of another run, {holder}. {outputs.REMEDY}")
    return dict(record["files"])


def compact(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", compression_level=19)
    return bytes(sink.getvalue())


class ExportedRun:
    """Every file is checked against its checksum when the folder is opened."""

    def __init__(self, path: Path) -> None:
        try:
            record: Json = commits.check(path, _OWNER, deep=True)
        except DamagedRunError as error:
            raise DamagedRunError(f"{error}. Restore it, or export the run again.") from None
        check_version(path, record["format_version"], FORMAT_VERSION)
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
        return tables.read_table(self.path / _SCREENING) if _SCREENING in self.files else None

    @cached_property
    def removed(self) -> pd.DataFrame | None:
        return tables.read_table(self.path / _REMOVED) if _REMOVED in self.files else None

    @cached_property
    def states(self) -> dict[str, State]:
        """An export of release 0.1.0 has none."""
        lines = tables.read_table(self.path / _STATES)["state"] if _STATES in self.files else ()
        return {state.id: state for state in map(State.from_json, map(json.loads, lines))}
