"""An append-only log of JSON lines, each chained to the one before it by a checksum."""

import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from probekit.core.errors import DamagedRunError
from probekit.core.records import Json
from probekit.store.atomic import explaining_full_disk
from probekit.store.commits import digest
from probekit.store.locks import locked

_CHAIN = "chain"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Journal:
    """An entry is on the disk when `append` returns. Several processes may append.

    A line that was changed, moved or taken out breaks the chain. A last line that a kill cut short
    was never committed: readers skip it, and the next append replaces it. Lost last lines show only
    against a `head` that is kept elsewhere.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: list[Json] = []
        self._head, self._size = "", 0

    def read(self) -> list[Json]:
        self._catch_up()
        return list(self._entries)

    @property
    def head(self) -> str:
        """A checksum of every entry so far."""
        self._catch_up()
        return self._head

    def append(self, entry: Json) -> None:
        with locked(self.path), explaining_full_disk(self.path):
            stored = json.loads(json.dumps(entry, allow_nan=False))
            line = json.dumps(stored | {_CHAIN: digest([self.head, stored])}) + "\n"
            try:
                with self.path.open("ab") as file:
                    file.truncate(self._size)
                    file.write(line.encode())
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):  # A seal takes half a line for damage.
                    os.truncate(self.path, self._size)
                raise

    def _catch_up(self) -> None:
        size = self.path.stat().st_size if self.path.exists() else 0
        if size < self._size:
            raise DamagedRunError(f"{self.path} has lost lines. Restore it from a copy.")
        if size == self._size:
            return
        with self.path.open("rb") as file:
            file.seek(self._size)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                if line.strip():
                    self._take(line)
                self._size += len(line)

    def _take(self, line: bytes) -> None:
        try:
            entry = json.loads(line)
            chain = entry.pop(_CHAIN)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            entry = chain = None
        if chain != digest([self._head, entry]):
            raise DamagedRunError(
                f"{self.path}, line {len(self._entries) + 1}, was changed or does not follow the "
                "line before it. Restore the file from a copy."
            )
        self._entries.append(entry)
        self._head = chain
