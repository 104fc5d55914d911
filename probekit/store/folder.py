"""The resumable folder that every product writes: its manifest, format version and writer lock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from probekit.errors import DamagedRunError, InputError
from probekit.records import Json
from probekit.store import commits, outputs, transactions
from probekit.store.atomic import PARTIAL, clear
from probekit.store.commits import CONTENTS, RECORD
from probekit.store.commits import MANIFEST as MANIFEST

FORMAT_VERSION = 2
"""Version 2 added whole episodes and screening, which a reader of version 1 would mislabel."""
RUN_AGAIN = "To get them, run its experiment under another --name."


class Inspection(NamedTuple):
    """What `probekit status` and `probekit verify` say of a folder."""

    lines: list[str]
    sound: bool = True


def check_version(source: object, found: int, supported: int) -> None:
    """Refuse what a later probekit wrote. ``source`` names it in the message."""
    if found > supported:
        raise InputError(
            f"{source} has format version {found}, and this probekit reads up to {supported}. "
            "Upgrade probekit."
        )


def changed_settings(
    stored: Json, wanted: Json, settings: type[BaseModel], *, show_lists: bool = True
) -> list[str]:
    """Describe each value of ``wanted`` that is not the stored one.

    A manifest lacks the settings that were added after it was written. They count as having had
    their defaults in ``settings``, so a new setting must default to the behaviour before it.
    """
    defaults = to_jsonable_python(dict(settings.model_construct()))
    changes = []
    for name, now in wanted.items():
        was = stored.get(name, defaults.get(name))
        if was == now:
            continue
        if show_lists or not any(isinstance(value, dict | list) for value in (was, now)):
            changes.append(f"{name} was {was!r} and is {now!r}")
        else:
            changes.append(f"the {name} differ")
    return changes


@dataclass(frozen=True)
class Folder:
    """A run of any product, finished or not. Only growing a study replaces its manifest."""

    KIND: ClassVar[str | None] = None
    """The manifest's ``kind``, if a subclass takes only one."""

    path: Path
    manifest: Json

    @classmethod
    def create(cls, path: Path, manifest: Json) -> Self:
        """Start a run. The caller holds the lock."""
        versions = {name: _version(name) for name in _LIBRARIES}
        header = {"format_version": FORMAT_VERSION, "versions": versions, "kind": cls.KIND}
        cls.write_manifest(path, header | {"sealed": True} | manifest)
        return cls.open(path)

    @staticmethod
    def write_manifest(path: Path, manifest: Json) -> None:
        commits.write_sealed(path / MANIFEST, manifest)

    @classmethod
    def open(cls, path: Path) -> Self:
        transactions.recover(path)
        if not (path / MANIFEST).is_file():
            if (path / RECORD).is_file():
                raise InputError(f"{path} is an exported run, with no hidden states. {RUN_AGAIN}")
            if (path / CONTENTS).is_file():
                raise DamagedRunError(f"{path / MANIFEST} is missing. Restore it from a copy.")
            raise InputError(
                f"{path} is not a run folder: it has no {MANIFEST}. "
                "Runs stand in ROOT/activations/NAME."
            )
        try:
            manifest = commits.read_sealed(path / MANIFEST)
        except DamagedRunError as error:
            raise DamagedRunError(f"{error}. Restore it, or run under another name.") from None
        check_version(path, manifest["format_version"], FORMAT_VERSION)
        if cls.KIND and manifest.get("kind") != cls.KIND:
            raise InputError(
                f"{path} is a {manifest.get('kind')} folder, not a {cls.KIND} folder. Name another."
            )
        return cls(path, manifest)

    @property
    def is_sealed(self) -> bool:
        """Whether it must have a list of its files' checksums. Earlier folders may lack one."""
        return bool(self.manifest.get("sealed"))

    def require_unchanged(self, changes: Sequence[str]) -> None:
        """Refuse to resume if ``changes`` lists any way in which the run would now differ."""
        if changes:
            raise InputError(
                f"{self.path} was begun with other settings: {'; '.join(changes)}. "
                "Restore them to resume, or choose another --name."
            )


@dataclass(frozen=True)
class Health:
    """The state of a run's shards."""

    committed: dict[int, Json]
    missing: list[int]
    damaged: dict[int, str]


class RunFolder(Folder):
    """A study's folder, which is filled one shard of rollouts at a time."""

    @staticmethod
    def write_manifest(path: Path, manifest: Json) -> None:
        store_files(path, {MANIFEST: commits.sealed(manifest)})

    @cached_property
    def identity(self) -> str:
        return commits.digest(self.manifest)

    @property
    def shard_count(self) -> int:
        return len(self.manifest["plan"]["shards"])

    def shard(self, index: int) -> tuple[Path, str]:
        """A shard's folder, and the owner that its commit record must name."""
        earlier = self.manifest["plan"]["shards"][index].get("owner")
        return self.path / "shards" / f"{index:05d}", earlier or f"{self.identity}/{index}"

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
    """Be a run's one writer, and clear what a killed one left."""
    transactions.recover(path)
    if not (path / MANIFEST).exists():
        if not outputs.is_unused(path):
            raise InputError(f"{path} exists and is not a run folder. Choose another name.")
        outputs.check_folder(path)
    with transactions.holding(path) as outermost:
        if outermost:
            clear([*path.glob(f"{PARTIAL}*"), *path.glob(f"*/{PARTIAL}*")])
        yield


def listed_files(run: Path) -> Json | None:
    """A study's files with their entries, or None if it has no list. Parts have their own."""
    if not (run / CONTENTS).exists():
        return None
    files = commits.read_sealed(run / CONTENTS, exact=True)["files"]
    # Release 0.2.0 listed the parts too, which workers commit without touching this list.
    return {name: entry for name, entry in files.items() if not Path(name).match(f"*/*/{RECORD}")}


def store_files(run: Path, files: transactions.Files) -> None:
    """Replace files of a study, and their entries in its list, together.

    Every other file keeps its entry, so that no command can hide its damage.
    """
    with transactions.holding(run):
        try:
            listed = listed_files(run) or {}
        except DamagedRunError:
            listed = {}
        listed = {name: entry for name, entry in listed.items() if name not in files}
        listed |= commits.entries({name: data for name, data in files.items() if data is not None})
        contents = commits.sealed({"files": dict(sorted(listed.items()))})
        transactions.replace(run, {**files, CONTENTS: contents})


_LIBRARIES = ("probekit", "torch", "transformers", "tokenizers", "numpy", "zarr", "pandas")


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
