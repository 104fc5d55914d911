"""The record of a folder of journals. A run may add to them, but not hide a changed file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from probekit.core.errors import DamagedRunError
from probekit.core.records import Json
from probekit.store import commits
from probekit.store.commits import SEAL as SEAL
from probekit.store.commits import entry_of
from probekit.store.folder import MANIFEST
from probekit.store.journal import Journal, now
from probekit.store.locks import is_scratch, locked
from probekit.store.migrate import check_version

FORMAT_VERSION = 1
_ALL = ("*",)
_REVIEW_JOURNALS = ("audit.jsonl", "harness/approvals.jsonl")
"""Journals that people add to after the run."""


def read_seal(path: Path) -> Json:
    seal = commits.read_sealed(path / SEAL, exact=True)
    check_version(path / SEAL, seal["format_version"], FORMAT_VERSION)
    return seal


def fingerprint(seal: Json) -> str:
    """A checksum of all but later reviews, to publish apart from the folder."""
    files = {name: entry for name, entry in seal["files"].items() if name not in _REVIEW_JOURNALS}
    return commits.digest(files)


def changes(path: Path, seal: Json) -> dict[str, str]:
    """What is wrong with each file that differs. An open seal lets a run add to the folder."""
    present, sealed = _files(path, seal.get("covers", _ALL)), seal["files"]
    if seal["open"]:
        sealed = {name: sealed[name] for name in sealed if name.endswith((".jsonl", MANIFEST))}
    growing = sealed.keys() - {MANIFEST} if seal["open"] else _REVIEW_JOURNALS
    found = commits.problems(path, sealed, growing=growing)
    for name, file in present.items():
        if file.is_symlink() or not file.is_file():
            found[name] = "is not a plain file"
        elif name in _REVIEW_JOURNALS:
            if not _has_valid_additions(file, sealed.get(name, [0])[0]):
                found.setdefault(name, "has a line that is not part of its chain")
        elif name not in sealed and not seal["open"]:
            found[name] = "was added"
    return dict(sorted(found.items()))


def problems(path: Path) -> dict[str, str]:
    """What keeps the folder from verifying, by file."""
    if not (path / SEAL).exists():
        return {SEAL: "is missing. If the run was killed, run it again to finish it"}
    try:
        seal = read_seal(path)
    except DamagedRunError:
        return {SEAL: "was changed"}
    found = changes(path, seal)
    if seal["open"]:
        found[SEAL] = "is open: the run is going on, or was killed. Let it finish"
    return found


def refuse_changes(path: Path) -> Json | None:
    """The seal, if there is one. Raises if the folder no longer matches it."""
    if not (path / SEAL).exists():
        return None
    seal = read_seal(path)
    if found := changes(path, seal):
        listed = "; ".join(f"{name} {problem}" for name, problem in found.items())
        raise DamagedRunError(f"{path} does not match its seal: {listed}. Restore it from a copy.")
    return seal


@contextmanager
def sealing(path: Path, covers: Sequence[str] = _ALL) -> Iterator[None]:
    """Wrap all that a run writes. The caller holds the folder's writer lock.

    ``covers`` holds patterns of the files to seal. Others may come and go.

    A changed folder is refused first, so that running again cannot give it a valid seal. A run
    that is refused, or has nothing to do, leaves the seal as it was.
    """
    gaps: list[str] = []
    before = opened = None
    if (path / MANIFEST).exists():
        with locked(path / SEAL):
            before = refuse_changes(path)
            gaps = list(before["gaps"]) if before else []
            if before is None or before["open"]:
                gaps.append(f"At {now()} a run resumed that had been left without a closed seal.")
            opened = _write(path, covers, gaps, still_open=True)
    finished = False
    try:
        yield
        finished = True
    finally:
        if (path / MANIFEST).exists():
            with locked(path / SEAL):
                refuse_changes(path)
                files = _write(path, covers, gaps, still_open=False)
                if before and not before["open"] and files == before["files"]:
                    commits.write_sealed(path / SEAL, before)
                elif files == opened and not finished:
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


def _restore(path: Path, seal: Json | None) -> None:
    if seal is None:
        (path / SEAL).unlink()
    else:
        commits.write_sealed(path / SEAL, seal)


def _write(path: Path, covers: Sequence[str], gaps: list[str], still_open: bool) -> Json:
    files = {
        name: entry_of(file, _complete_length(file) if still_open else None)
        for name, file in _files(path, covers).items()
    }
    header = {"format_version": FORMAT_VERSION, "sealed": now(), "open": still_open}
    commits.write_sealed(path / SEAL, header | {"covers": covers, "gaps": gaps, "files": files})
    return files


def _complete_length(file: Path) -> int | None:
    """A journal's length without a last line that a kill cut short, which the run replaces."""
    if file.suffix != ".jsonl":
        return None
    with file.open("rb") as lines:
        return sum(len(line) for line in lines if line.endswith(b"\n"))


def _files(path: Path, covers: Sequence[str]) -> dict[str, Path]:
    every = (file for file in sorted(path.rglob("*")) if file.is_symlink() or not file.is_dir())
    kept = (file for file in every if file != path / SEAL and not is_scratch(file))
    named = {file.relative_to(path).as_posix(): file for file in kept}
    return {name: named[name] for name in named if any(fnmatch(name, each) for each in covers)}


def _has_valid_additions(file: Path, size: int) -> bool:
    try:
        Journal(file).read()
    except DamagedRunError:
        return False
    with file.open("rb") as lines:
        lines.seek(size)
        return all(line.strip() and line.endswith(b"\n") for line in lines)
