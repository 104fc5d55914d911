"""Write one file, or one new folder, whole or not at all."""

import errno
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from probekit.core.errors import ProbekitError

PARTIAL = ".partial-"
"""The prefix of everything that is still being written. Readers never look at such names."""


class DiskFullError(ProbekitError):
    def __init__(self, path: Path) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return (
            f"The disk is full: cannot write {self.args[0]}. Everything committed so far is "
            "kept. Free some space and run the same command again to resume."
        )


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(path) from error
        raise


def partial_name(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex[:8]}")


def partials_of(path: Path) -> Iterator[Path]:
    return path.parent.glob(f"{PARTIAL}{glob.escape(path.name)}-{'[0-9a-f]' * 8}")


def sync(path: Path) -> None:
    """Flush a file or folder to the disk, so that a power cut cannot reorder a commit."""
    if os.name == "nt":  # Windows cannot flush a folder or a read-only handle
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, data: bytes) -> None:
    partial = partial_name(path)
    try:
        with explaining_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            sync(partial)
            partial.replace(path)
    finally:
        clear([partial])


def json_bytes(data: Any) -> bytes:
    return (json.dumps(data, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, data: Any) -> None:
    write_bytes(path, json_bytes(data))


def share(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where there are no hard links.

    Files are replaced and never changed in place, so the two names stay independent.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        write_bytes(target, source.read_bytes())


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield an empty scratch folder, and on success rename it to ``folder``."""
    scratch = partial_name(folder)
    try:
        with explaining_full_disk(folder):
            scratch.mkdir(parents=True)
            yield scratch
            for path in [*scratch.rglob("*"), scratch]:
                sync(path)
            scratch.rename(folder)
            sync(folder.parent)
    finally:
        clear([scratch])


def clear(scratch: Iterable[Path]) -> None:
    """Delete scratch files and folders. What cannot be deleted now is left to the next command."""
    for path in list(scratch):
        with suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif os.path.lexists(path):
                path.unlink()
