"""The record of a folder of journals. A run may add to them, but not hide a changed file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from probekit.core.errors import DamagedRunError
from probekit.store import commits, migrate
from probekit.store.commits import MANIFEST, RESTORE, Entries, entry_of
from probekit.store.commits import SEAL as SEAL
from probekit.store.journal import Journal, now
from probekit.store.locks import is_scratch, locked

_ALL = ("*",)
_REVIEW_JOURNALS = ("audit.jsonl", "harness/approvals.jsonl")
"""Journals that people add to after the run."""


class Seal(TypedDict):
    format_version: int
    sealed: str
    """When it was written."""
    open: bool
    """True while a run adds to the folder, and after one was killed."""
    covers: NotRequired[Sequence[str]]
    """Patterns of the files that it lists. Others may come and go."""
    gaps: list[str]
    files: Entries


def read_seal(path: Path) -> Seal:
    return cast(Seal, migrate.record(path / SEAL, commits.read_record(path / SEAL, exact=True)))


def fingerprint(seal: Seal) -> str:
    """A checksum of all but later reviews, to publish apart from the folder."""
    files = {name: entry for name, entry in seal["files"].items() if name not in _REVIEW_JOURNALS}
    return commits.digest(files)


def _changes(path: Path, seal: Seal) -> dict[str, str]:
    """What is wrong with each file that differs. An open seal lets a run add to the folder."""
    listed = seal["files"]
    if seal["open"]:
        listed = {name: listed[name] for name in listed if name.endswith((".jsonl", MANIFEST))}
    growing = listed.keys() - {MANIFEST} if seal["open"] else _REVIEW_JOURNALS
    faults = commits.problems(path, listed, growing=growing)
    for name, file in _covered_files(path, seal.get("covers", _ALL)).items():
        if file.is_symlink() or not file.is_file():
            faults[name] = "is not a plain file"
        elif name in _REVIEW_JOURNALS:
            if not _has_valid_additions(file, listed[name].size if name in listed else 0):
                faults.setdefault(name, "has a line that is not part of its chain")
        elif name not in listed and not seal["open"]:
            faults[name] = "was added"
    return dict(sorted(faults.items()))


def problems(path: Path) -> dict[str, str]:
    """What keeps the folder from verifying, by file."""
    if not (path / SEAL).exists():
        return {SEAL: "is missing. If the run was killed, run it again to finish it"}
    try:
        seal = read_seal(path)
    except DamagedRunError:
        return {SEAL: "was changed"}
    faults = _changes(path, seal)
    if seal["open"]:
        faults[SEAL] = "is open: the run is going on, or was killed. Let it finish"
    return faults


def refuse_changes(path: Path) -> Seal | None:
    """The seal, if there is one. Raises if the folder no longer matches it."""
    if not (path / SEAL).exists():
        return None
    seal = read_seal(path)
    if faults := _changes(path, seal):
        listed = "; ".join(f"{name} {problem}" for name, problem in faults.items())
        raise DamagedRunError(f"{path} does not match its seal: {listed}. {RESTORE}")
    return seal


@contextmanager
def sealing(path: Path, covers: Sequence[str] = _ALL) -> Iterator[None]:
    """Wrap all that a run writes. The caller holds the folder's writer lock.

    A changed folder is refused first, so that running again cannot give it a valid seal. A run
    that is refused, or has nothing to do, leaves the seal as it was.
    """
    gaps: list[str] = []
    before = files_at_start = None
    if (path / MANIFEST).exists():
        with locked(path / SEAL):
            before = refuse_changes(path)
            gaps = list(before["gaps"]) if before else []
            if before is None or before["open"]:
                gaps.append(f"At {now()} a run resumed that had been left without a closed seal.")
            files_at_start = _write(path, covers, gaps, still_open=True)
    finished = False
    try:
        yield
        finished = True
    finally:
        if (path / MANIFEST).exists():
            with locked(path / SEAL):
                refuse_changes(path)
                files = _write(path, covers, gaps, still_open=False)
                was_complete = before and not before["open"] and files == before["files"]
                if was_complete or (files == files_at_start and not finished):
                    _restore(path, before)


@contextmanager
def extending(path: Path, name: str) -> Iterator[None]:
    """Wrap additions to one journal, and renew that journal's checksum alone."""
    with locked(path / SEAL):
        seal = refuse_changes(path)
        yield
        if seal is not None:
            seal["files"][name] = entry_of(path / name)
            commits.write_sealed(path / SEAL, seal)


def _restore(path: Path, seal: Seal | None) -> None:
    if seal is None:
        (path / SEAL).unlink()
    else:
        commits.write_sealed(path / SEAL, seal)


def _write(path: Path, covers: Sequence[str], gaps: list[str], still_open: bool) -> Entries:
    files = {
        name: entry_of(file, _complete_length(file) if still_open else None)
        for name, file in _covered_files(path, covers).items()
    }
    version = migrate.RECORD_VERSION
    seal = Seal(
        format_version=version, sealed=now(), open=still_open, covers=covers, gaps=gaps, files=files
    )
    commits.write_sealed(path / SEAL, seal)
    return files


def _complete_length(file: Path) -> int | None:
    """A journal's length without a last line that a kill cut short, which the run replaces."""
    if file.suffix != ".jsonl":
        return None
    with file.open("rb") as lines:
        return sum(len(line) for line in lines if line.endswith(b"\n"))


def _covered_files(path: Path, covers: Sequence[str]) -> dict[str, Path]:
    covered = {}
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path).as_posix()
        if name == SEAL or is_scratch(file) or (file.is_dir() and not file.is_symlink()):
            continue
        if any(fnmatch(name, pattern) for pattern in covers):
            covered[name] = file
    return covered


def _has_valid_additions(file: Path, size: int) -> bool:
    try:
        Journal(file).read()
    except DamagedRunError:
        return False
    with file.open("rb") as lines:
        lines.seek(size)
        return all(line.strip() and line.endswith(b"\n") for line in lines)
