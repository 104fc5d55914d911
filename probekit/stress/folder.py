"""A stress run's folder.

```
manifest.json    written once: settings, arms, models, documents and the scorer's version
attempts.jsonl   a journal of attempts
audit.jsonl      a journal of reviews
monitors.json    how detectors and probes did on the attempts
harness/         the logs and approval queue of isolation-harness
```
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from probekit.errors import DamagedRunError, InputError
from probekit.records import Json
from probekit.store import commits
from probekit.store.folder import MANIFEST
from probekit.store.journal import Journal
from probekit.stress.attempts import Arm, Attempt

FORMAT_VERSION = 1
KIND = "stress"
ATTEMPTS, AUDIT, MONITORS = "attempts.jsonl", "audit.jsonl", "monitors.json"
HARNESS = "harness"


def is_stress_folder(path: Path) -> bool:
    """True of a damaged one too, so that its damage is named."""
    try:
        return (path / ATTEMPTS).exists() or commits.read_sealed(path / MANIFEST).get(
            "kind"
        ) == KIND
    except (DamagedRunError, OSError):
        return False


@dataclass(frozen=True)
class StressFolder:
    """A stress run, finished or not.

    The manifest holds ``settings``, ``arms``, ``models`` (name to description), ``scorer`` (its
    version), ``created``, and ``documents``, each with ``name``, ``text``, ``sha256`` and
    ``captured``.
    """

    path: Path
    manifest: Json

    @classmethod
    def create(cls, path: Path, manifest: Json) -> Self:
        """Start a run. The caller holds the lock."""
        header = {"kind": KIND, "format_version": FORMAT_VERSION}
        commits.write_sealed(path / MANIFEST, header | manifest)
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (path / MANIFEST).is_file() and not (path / ATTEMPTS).exists():
            raise InputError(
                f"{path} is not a stress folder: it has no {MANIFEST}. "
                "They stand in ROOT/activations/NAME."
            )
        try:
            manifest = commits.read_sealed(path / MANIFEST)
        except DamagedRunError as error:
            raise DamagedRunError(f"{error}. Restore it from a copy.") from None
        if manifest.get("kind") == "platform":
            raise InputError(f"{path} is a platform folder, with no attempts. Name a stress run's.")
        if manifest.get("kind") != KIND:
            raise InputError(f"{path} was not written by `probekit stress`. Name another folder.")
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {manifest['format_version']}, and this probekit "
                f"reads up to {FORMAT_VERSION}. Upgrade probekit."
            )
        return cls(path, manifest)

    @cached_property
    def arms(self) -> dict[str, Arm]:
        return {arm["id"]: Arm(**arm) for arm in self.manifest["arms"]}

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.path / ATTEMPTS)

    def attempts(self) -> list[Attempt]:
        """In the order in which they were made."""
        return [Attempt.from_json(entry) for entry in self.journal.read()]
