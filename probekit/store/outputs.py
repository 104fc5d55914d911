"""Write where the user says, and touch nothing there but our own earlier output."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from probekit.core.errors import DamagedRunError, InputError
from probekit.store import commits, migrate, transactions
from probekit.store.atomic import building
from probekit.store.commits import CONTENTS, INDEX, MANIFEST, RECORD, SEAL, Entries
from probekit.store.locks import is_scratch, locked

REMEDY = "Move it, choose another path, or pass --force (in Python, force=True) to replace it."
_OWN_DATA = (
    *("inputs", "shards", "labels", "results", "references", "steering", "patching", "cache"),
    *("harness", "rollouts"),
)
"""The subfolders in which runs and exports keep their data."""


def run_id(folder: Path) -> str | None:
    """Which run a folder holds or was exported from, or None if it is no such folder.

    It is the run's name and a checksum of its first manifest, so it stays as the run is labelled,
    analysed, grown or moved under the same name.
    """
    for name in (MANIFEST, RECORD, INDEX, CONTENTS, SEAL):
        with suppress(DamagedRunError, OSError):
            record = commits.read_sealed(folder / name)
            if "run" in record:
                return str(record["run"])
            return f"{folder.resolve().name} ({migrate.first_checksum(record)})"
    return None


def check_folder(out: Path, run: str | None = None, *, replaces: str | None = None) -> None:
    """Refuse a folder for the output of ``run`` that is, or lies in, the data of any run.

    ``out`` itself may be an export if it has the record that the output ``replaces``.
    """
    place = out.resolve()
    for folder in (place, *place.parents):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Name a folder.")
        if folder == place and replaces and (place / replaces).is_file():
            continue
        if holder := run_id(folder):
            if holder != run:
                raise InputError(
                    f"{out} is in {folder}, which belongs to the run {holder}. Choose a path "
                    "outside it."
                )
            if folder == place or place.relative_to(folder).parts[0] in _OWN_DATA:
                raise InputError(
                    f"{out} is among the run's own data and result files. Name another folder."
                )


def check_file(out: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse a file that lies in a run, or is one of the command's inputs. No flag allows it."""
    check_folder(out.resolve().parent)
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f"Cannot write {out}: it is a folder or a device. Name a file.")
    if any(given and given.exists() and out.samefile(given) for given in inputs):
        raise InputError(f"{out} is one of the files that this command reads. Name a new file.")


def is_unused(folder: Path) -> bool:
    """Whether a folder is missing, or holds nothing but what a killed command has left."""
    if not folder.is_dir():
        return not folder.exists()
    return all(is_scratch(path) or (path.is_dir() and is_unused(path)) for path in folder.iterdir())


def _refuse_others(out: Path, files: transactions.Files, ours: Entries, force: bool) -> None:
    """Refuse to write ``files`` over anything but the files that are ``ours``, unchanged.

    None stands for a file whose content is not yet known.
    """
    for name, data in files.items():
        path = out / name
        if not os.path.lexists(path):
            continue
        if path.is_symlink() or not path.is_file():
            raise InputError(f"{path} is in the way, and is no plain file. Move it.")
        if force or commits.entry_of(path) == ours.get(name) or path.read_bytes() == data:
            continue
        why = "was changed after it was written" if name in ours else "is no output of this run"
        raise InputError(f"{path} is in the way: it {why}. {REMEDY}")


def replace_own(
    out: Path, files: Mapping[str, bytes], record: Mapping[str, bytes], ours: Entries, force: bool
) -> None:
    """Put ``files`` and their ``record`` in the place of ``ours``, the files of an earlier output.

    The caller is `holding` the folder, and has checked whose record it has.
    """
    _refuse_others(out, files, ours, force)
    stale = {name: entry for name, entry in ours.items() if name not in files}
    edited = commits.problems(out, stale)
    deleted = dict.fromkeys(name for name in stale if name not in edited)
    transactions.replace(out, {**deleted, **files, **record})


@dataclass(frozen=True)
class ReportFolder:
    """A folder for a report, which may also hold the user's own files."""

    RECORD = ".probekit-report"

    path: Path
    owner: str
    """What the report is of. It replaces only an earlier report of the same."""
    force: bool = False
    run: str | None = None
    """The run in whose folder it may stand."""
    unrecorded: tuple[str, ...] = ()
    """The files of an earlier report from a release that kept no record."""

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuse, ahead of any work, to write these files."""
        check_folder(self.path, self.run)
        transactions.recover(self.path)
        _refuse_others(self.path, dict.fromkeys(names), self._earlier(), self.force)

    def write(self, files: Mapping[str, bytes]) -> None:
        self.check()
        record = commits.sealed({"owner": self.owner, "files": commits.entries(files)})
        with transactions.holding(self.path):
            replace_own(self.path, files, {self.RECORD: record}, self._earlier(), self.force)

    def _earlier(self) -> Entries:
        """The files of the report that this one replaces."""
        file = self.path / self.RECORD
        if not file.exists():
            paths = {name: self.path / name for name in self.unrecorded}
            return {name: commits.entry_of(path) for name, path in paths.items() if path.is_file()}
        try:
            record = commits.read_record(file)
        except DamagedRunError:  # Its files then count as the user's.
            return {}
        if record["owner"] != self.owner and not self.force:
            raise InputError(f"{self.path} holds the report of {record['owner']}. {REMEDY}")
        return dict(record["files"])


@contextmanager
def claiming(path: Path, *, wait: float = 0) -> Iterator[Path]:
    """Be the one writer of a file or a new folder. Yields its path, with any link followed."""
    path = path.resolve()
    check_folder(path.parent)
    with locked(path, wait=wait):
        yield path


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes ``out`` when it is complete."""
    with claiming(out) as path:
        if path.exists():
            raise InputError(f"{out} exists already. Name a new folder.")
        with building(path) as scratch:
            yield scratch
