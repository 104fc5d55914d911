"""Locks that also hold on cluster file systems, some of which lack ``flock``."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from probekit.core.errors import InputError
from probekit.store.atomic import PARTIAL, clear, explaining_full_disk, partials_of

SOFT = ".soft.lock"
"""The ending of a lock that is held by existing. It names its holder's process and host."""
_HAS_FLOCK: dict[int, bool] = {}


class BusyError(InputError):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path, *, wait: float = 600) -> Iterator[bool]:
    """Hold the lock of ``path`` in a file beside it. Yields False if this thread already held it.

    The lock ends with its process, and the next holder clears what a killed one left of ``path``.
    It leaves neither its file behind, nor the folders that were made for it and stayed empty.
    """
    file = path.with_name(f".{path.name}.lock")
    made = [folder for folder in file.parents if not folder.exists()]
    try:
        with explaining_full_disk(path):
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = _acquire(file, wait)
        outermost = lock.lock_counter == 1
        try:
            if outermost:
                clear(partials_of(path))
            yield outermost
        finally:
            if outermost:  # Deleted while it is held, so that nobody else can be holding it.
                clear([file])
            lock.release()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def is_scratch(path: Path) -> bool:
    """Whether this is a lock, or something that is still being written."""
    if path.name.startswith(".") and path.name.endswith(".lock"):
        with suppress(FileNotFoundError):  # It has just been released.
            return path.name.endswith(SOFT) or not path.lstat().st_size
        return True
    return path.name.startswith(PARTIAL)


def _acquire(file: Path, wait: float) -> BaseFileLock:
    device = file.parent.stat().st_dev
    if device not in _HAS_FLOCK:
        _HAS_FLOCK[device] = _can_lock(file.parent)
    lock: BaseFileLock
    if _HAS_FLOCK[device]:
        lock, stale = FileLock(file, is_singleton=True), ""
    else:  # Another name, since the file of a killed process's native lock would count as held.
        lock = SoftFileLock(f"{file}{SOFT}", is_singleton=True)
        stale = f" If it was killed on another machine, delete {lock.lock_file}."
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise BusyError(
            f"Another process is writing in {file.parent}. Wait for it to end, or choose another "
            f"name.{stale}"
        ) from None
    return lock


def _can_lock(folder: Path) -> bool:
    """Lustre without its flock option answers ENOSYS, and NFS without a lock service ENOLCK."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=PARTIAL) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
