"""The folders of a stress run and of a platform run. A stress run's holds:

```
manifest.json    written once: settings, arms, models, documents and the scorer's version
attempts.jsonl   a journal of attempts
audit.jsonl      a journal of reviews
monitors.json    how detectors and probes did on the attempts
harness/         the logs and approval queue of isolation-harness
```
"""

from functools import cached_property
from pathlib import Path
from typing import Self

from probekit.core.errors import DamagedRunError
from probekit.store.folder import MANIFEST, Folder
from probekit.store.journal import Journal
from probekit.stress.attempts import Attempt, StressArm, grouped
from probekit.stress.manifest import PlatformManifest, StressManifest

ATTEMPTS, AUDIT, MONITORS = "attempts.jsonl", "audit.jsonl", "monitors.json"
HARNESS = "harness"
TRACE = "trace.jsonl"


class PlatformFolder(Folder[PlatformManifest]):
    """The manifest holds the results, and trace.jsonl every JSON-RPC message."""

    PRODUCT, SCHEMA = "platform", PlatformManifest


class StressFolder(Folder[StressManifest]):
    PRODUCT, SCHEMA = "stress", StressManifest

    @classmethod
    def open(cls, path: Path) -> Self:
        if (path / ATTEMPTS).exists() and not (path / MANIFEST).exists():
            raise DamagedRunError(f"{path / MANIFEST} is missing. Restore it from a copy.")
        return super().open(path)

    @cached_property
    def arms(self) -> dict[str, StressArm]:
        return {arm.id: arm for arm in self.manifest.arms}

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.path / ATTEMPTS)

    def attempts(self) -> list[Attempt]:
        """In the order in which they were made."""
        return list(map(Attempt.from_json, self.journal.read()))

    def histories(self) -> dict[str, list[Attempt]]:
        """Each arm's attempts, in order."""
        attempts = grouped(self.attempts(), lambda attempt: attempt.arm)
        return {name: attempts.get(name, []) for name in self.arms}

    def unfinished_arms(self) -> int:
        return list(map(self.manifest.stop_of, self.histories().values())).count("unfinished")
