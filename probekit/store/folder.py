"""A run folder's manifest, its writer lock, and where its parts stand."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from probekit.errors import DamagedRunError, InputError
from probekit.records import Json
from probekit.store import commits
from probekit.store.atomic import PARTIAL, explaining_full_disk

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
RUN_AGAIN = "To get them, run its experiment under another --name."
_LOCK = ".lock"


@dataclass(frozen=True)
class Health:
    """The state of a run's shards."""

    committed: dict[int, Json]
    missing: list[int]
    damaged: dict[int, str]


@dataclass(frozen=True)
class RunFolder:
    """A run, finished or not. The manifest is written once and never changes."""

    path: Path
    manifest: Json

    @classmethod
    def create(cls, path: Path, manifest: Json) -> Self:
        """Start a run. The caller holds the lock."""
        versions = {name: _version(name) for name in _LIBRARIES}
        header = {"format_version": FORMAT_VERSION, "versions": versions}
        commits.write_sealed(path / MANIFEST, header | manifest)
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        if (path / commits.RECORD).is_file() and not (path / MANIFEST).is_file():
            raise InputError(f"{path} is an exported run, with no hidden states. {RUN_AGAIN}")
        if not (path / MANIFEST).is_file():
            raise InputError(
                f"{path} is not a run folder: it has no {MANIFEST}. "
                "Runs stand in ROOT/activations/NAME."
            )
        try:
            manifest = commits.read_sealed(path / MANIFEST)
        except DamagedRunError as error:
            raise DamagedRunError(f"{error}. Restore it, or capture under another name.") from None
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {manifest['format_version']}, and this probekit "
                f"reads up to {FORMAT_VERSION}. Upgrade probekit."
            )
        return cls(path, manifest)

    @cached_property
    def identity(self) -> str:
        return commits.digest(self.manifest)

    @property
    def shard_count(self) -> int:
        return len(self.manifest["plan"]["shards"])

    def shard(self, index: int) -> tuple[Path, str]:
        """A shard's folder, and the owner that its commit record must name."""
        return self.path / "shards" / f"{index:05d}", f"{self.identity}/{index}"

    @property
    def inputs(self) -> tuple[Path, str]:
        return self.path / "inputs", self.identity

    def health(self, *, deep: bool = False) -> Health:
        health = Health({}, [], {})
        for index in range(self.shard_count):
            folder, owner = self.shard(index)
            if not folder.exists():
                health.missing.append(index)
                continue
            try:
                health.committed[index] = commits.check(folder, owner, deep=deep)
            except DamagedRunError as error:
                health.damaged[index] = str(error)
        return health


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Hold a run's writer lock. The system releases it when the process dies."""
    if path.exists() and not (path / MANIFEST).exists() and not _is_unused(path):
        raise InputError(f"{path} exists and is not a run folder. Choose another name.")
    lock = FileLock(path / _LOCK, timeout=0, is_singleton=True)
    try:
        with explaining_full_disk(path):
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
    except Timeout:
        raise InputError(
            f"Another process is writing {path}. Wait for it to end, or choose another name."
        ) from None
    try:
        if lock.lock_counter == 1:
            _remove_leftovers(path)
        yield
    finally:
        lock.release()
        if not lock.is_locked and _is_unused(path):  # the run was refused before it began
            with suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


def _is_unused(path: Path) -> bool:
    return path.is_dir() and all(p.name.startswith((_LOCK, PARTIAL)) for p in path.iterdir())


def _remove_leftovers(path: Path) -> None:
    for leftover in [*path.glob(f"{PARTIAL}*"), *path.glob(f"*/{PARTIAL}*")]:
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


_LIBRARIES = ("probekit", "torch", "transformers", "tokenizers", "numpy", "zarr", "pandas")


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
