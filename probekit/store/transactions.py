"""Replace several files of one folder together, or not at all.

Before a file is replaced, the old one gets a second name in an undo folder. One rename of that
folder commits the change. While it stands, the change is undone: by the writer if it fails, or by
the next process to open the folder if the writer was killed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from probekit.core.errors import InputError
from probekit.store.atomic import PARTIAL, clear, explaining_full_disk, partial_name, share, sync
from probekit.store.locks import BusyError, locked

Files = Mapping[str, bytes | None]
"""Files by their path within a folder. None deletes one."""

WORK = f"{PARTIAL}probekit"
_UNDO, _NEW = f"{WORK}/undo", f"{WORK}/new"
_OLD, _ADDED = f"{_UNDO}/old", f"{_UNDO}/added"
_OPEN: set[Path] = set()
"""The folders that this process has a transaction on."""


@contextmanager
def holding(folder: Path) -> Iterator[bool]:
    """Be the folder's one writer, and undo what a killed one left. Yields as `locked` does."""
    with locked(folder.resolve() / "probekit", wait=0) as outermost:
        if outermost:
            _undo(folder.resolve())
        yield outermost


def recover(folder: Path) -> None:
    """Let a reader undo what a killed writer left. One that cannot write has its checksums."""
    if (folder / _UNDO).exists():
        with suppress(BusyError, OSError), holding(folder):
            pass


@contextmanager
def transaction(folder: Path) -> Iterator[None]:
    """Make one change of every `replace` inside. The caller is `holding` the folder."""
    folder = folder.resolve()
    if folder in _OPEN:
        yield
        return
    _OPEN.add(folder)
    try:
        yield
        if (undo := folder / _UNDO).exists():
            with explaining_full_disk(folder):
                undo.rename(partial_name(undo))
            sync(undo.parent)
    finally:
        _OPEN.remove(folder)
        with suppress(OSError):  # The next command tries again.
            _undo(folder)


def replace(folder: Path, files: Files) -> None:
    """Write and delete these files. The caller is `holding` the folder."""
    folder = folder.resolve()
    changes = {name: data for name, data in files.items() if _read(_within(folder, name)) != data}
    with transaction(folder), explaining_full_disk(folder):
        for name, data in changes.items():
            if data is not None:
                _stage(_within(folder, f"{_NEW}/{name}"), data)
            _keep_for_undo(folder, name)
        for path in (folder / WORK).glob("**/"):
            sync(path)
        for name, data in changes.items():
            if data is None:
                (folder / name).unlink()
            else:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / _NEW / name).replace(folder / name)
        for parent in {(folder / name).parent for name in changes}:
            sync(parent)


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _stage(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    sync(path)


def _keep_for_undo(folder: Path, name: str) -> None:
    old, added = folder / _OLD / name, folder / _ADDED / name
    if old.exists() or added.exists():  # This transaction has changed it before.
        return
    if (folder / name).exists():
        share(folder / name, old)
    else:
        _stage(added, b"")


def _undo(folder: Path) -> None:
    """It may be interrupted, and then run again."""
    for name in _names(folder / _OLD):
        _within(folder, f"{_OLD}/{name}").replace(_within(folder, name))
    for name in _names(folder / _ADDED):
        _within(folder, name).unlink(missing_ok=True)
        _within(folder, f"{_ADDED}/{name}").unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    clear([folder / WORK])


def _names(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.name.startswith(PARTIAL))
    return [path.relative_to(folder).as_posix() for path in paths if not path.is_dir()]


def _within(folder: Path, name: str) -> Path:
    """Names may come from a record, and a folder from anyone, so none may lead out of it."""
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder):
        raise InputError(f"{path.parent} leads out of {folder}. Put a real folder in its place.")
    return path
