"""The resumable folder that every product writes: its manifest, file list and writer lock."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Json
from probekit.store import commits, migrate, outputs, transactions
from probekit.store.atomic import PARTIAL, clear
from probekit.store.commits import CONTENTS, RECORD, RESTORE, Entries
from probekit.store.commits import MANIFEST as MANIFEST
from probekit.store.manifest import Header

M = TypeVar("M", bound=Header)
RUN_AGAIN = "To get them, run its experiment under another --name."


class Inspection(NamedTuple):
    """What `probekit status` and `probekit verify` say of a folder."""

    lines: list[str]
    sound: bool = True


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


def changed_in_model(stored: Json, wanted: Json, keys: Iterable[str]) -> list[str]:
    """Name those of the ``keys`` in which two descriptions of a chat model differ."""
    changed = [key for key in keys if stored.get(key) != wanted.get(key)]
    if "extras" not in stored:  # It was not recorded, so it cannot be compared.
        return [key for key in changed if key != "extras"]
    return ["adapter or buffers" if key == "extras" else key for key in changed]


def read_manifest(path: Path) -> Json:
    """A run's manifest as it is stored."""
    transactions.recover(path)
    if not (path / MANIFEST).is_file():
        if (path / RECORD).is_file():
            raise InputError(f"{path} is an exported run, with no hidden states. {RUN_AGAIN}")
        if (path / CONTENTS).is_file():
            raise DamagedRunError(f"{path / MANIFEST} is missing. {RESTORE}")
        raise InputError(
            f"{path} is not a run folder: it has no {MANIFEST}. "
            "Runs stand in ROOT/activations/NAME."
        )
    with commits.advising("Restore it, or run under another name."):
        return commits.read_sealed(path / MANIFEST)


def product_of(path: Path) -> str:
    """Which product wrote a run folder: study, defend, stress or platform."""
    return Header.model_validate(read_manifest(path)).product


@dataclass(frozen=True)
class Folder(Generic[M]):
    """A run of one product, finished or not. Only growing a study replaces its manifest."""

    PRODUCT: ClassVar[str]
    SCHEMA: ClassVar[type[Any]]
    """The class of its manifest."""

    path: Path
    manifest: M
    identity: str
    """A checksum of the manifest as it is stored."""

    @classmethod
    def create(cls, path: Path, manifest: M) -> Self:
        """Start a run. The caller holds the lock."""
        versions = {name: _version(name) for name in _LIBRARIES}
        header = Header(
            format_version=migrate.FORMAT_VERSION,
            versions=versions,
            kind=manifest.kind,
            sealed=True,
        )
        cls.write_manifest(path, header.to_json() | manifest.to_json())
        return cls.open(path)

    @staticmethod
    def write_manifest(path: Path, manifest: Json) -> None:
        commits.write_sealed(path / MANIFEST, manifest)

    @classmethod
    def open(cls, path: Path) -> Self:
        stored = read_manifest(path)
        current = migrate.manifest(path, stored)
        product = Header.model_validate(current).product
        if product != cls.PRODUCT:
            raise InputError(
                f"{path} is a {product} folder, not a {cls.PRODUCT} folder. Name another."
            )
        return cls(path, cls.SCHEMA.model_validate(current), commits.digest(stored))

    def require_unchanged(self, changes: Sequence[str]) -> None:
        """Refuse to resume if ``changes`` lists any way in which the run would now differ."""
        if changes:
            raise InputError(
                f"{self.path} was begun with other settings: {'; '.join(changes)}. "
                "Restore them to resume, or choose another --name."
            )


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


def listed_files(run: Path) -> Entries | None:
    """A study's files with their entries, or None if it has no list. Parts have their own."""
    if not (run / CONTENTS).exists():
        return None
    return migrate.listed_files(commits.read_record(run / CONTENTS, exact=True)["files"])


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
