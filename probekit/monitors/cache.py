"""Scores and features of text prefixes, computed once and kept on disk."""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import DTypeLike

from probekit.core.errors import ProbekitError

FORMAT = 1
CHUNK = 256  # This many texts are committed at a time, so an interruption loses no more.

Compute = Callable[[list[str]], Float[np.ndarray, "text feature"]]


class ValueCache:
    """One model's values, keyed by all the text that the model saw.

    The first value stored for a text is the one that everybody reads, so identical prefixes get
    identical scores even from an endpoint that is not deterministic, or from two workers at once.
    """

    def __init__(
        self, folder: Path, identity: Mapping[str, Any], dtype: DTypeLike = np.float64
    ) -> None:
        self._dtype = np.dtype(dtype)
        name = _digest(json.dumps([self._dtype.str, identity], sort_keys=True)).hex()
        self.path = folder / f"prefixes-v{FORMAT}-{name}.sqlite"

    def lookup(
        self, texts: Sequence[str], compute: Compute, context: str = ""
    ) -> Float[np.ndarray, "text feature"]:
        """The values of ``texts`` after ``context``; ``compute`` gets each unknown text once."""
        scope = _digest(context).hex()
        keys = {text: _digest(scope + text) for text in texts}
        with self._open() as db:
            values = {text: self._read(db, key) for text, key in keys.items()}
            # Sorting by length puts texts that need the same padding in one batch.
            missing = sorted((text for text in keys if values[text] is None), key=len)
            for start in range(0, len(missing), CHUNK):
                chunk = missing[start : start + CHUNK]
                self._write(db, [keys[text] for text in chunk], compute(chunk))
                values |= {text: self._read(db, keys[text]) for text in chunk}
        return np.array([values[text] for text in texts], dtype=self._dtype)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as db:
                db.execute("CREATE TABLE IF NOT EXISTS prefix (key BLOB PRIMARY KEY, value, crc)")
                yield db
        except sqlite3.Error as error:
            raise ProbekitError(
                f"Cannot use the monitors' cache {self.path}: {error}. "
                "If the disk has room, delete that file: it is computed again."
            ) from error

    def _read(self, db: sqlite3.Connection, key: bytes) -> np.ndarray | None:
        row = db.execute("SELECT value, crc FROM prefix WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        value, crc = row
        if isinstance(value, bytes) and zlib.crc32(key + value) == crc:
            return np.frombuffer(value, dtype=self._dtype)
        with db:  # A damaged value is dropped, so that it is computed again.
            db.execute("DELETE FROM prefix WHERE key = ?", (key,))
        return None

    def _write(self, db: sqlite3.Connection, keys: list[bytes], values: np.ndarray) -> None:
        values = np.asarray(values, dtype=self._dtype)
        if not np.isfinite(values).all():
            raise ProbekitError("A monitor's model gave a non-finite value. Check its weights.")
        pairs = zip(keys, (value.tobytes() for value in values), strict=True)
        rows = [(key, value, zlib.crc32(key + value)) for key, value in pairs]
        with db:
            db.executemany("INSERT OR IGNORE INTO prefix VALUES (?, ?, ?)", rows)


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
