"""The one place that decodes users' files."""

import codecs
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probekit.errors import InputError

MAX_BYTES = 2**30
MAX_TOML_BYTES = 2**20
MAX_DEPTH = 100

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}
# Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
_BLANK = re.compile("[ \t\n\ufeff\x1a]*")
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten it."


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put ``where`` in front of any input error raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def read_bytes(path: str | Path, limit: int = MAX_BYTES) -> bytes:
    """Read a file or a pipe of at most ``limit`` bytes."""
    data = bytearray()
    try:
        size = Path(path).stat().st_size
        with Path(path).open("rb") as file:
            while size <= limit and (block := file.read(2**20)):
                data += block
                size = max(size, len(data))  # a pipe reports no size
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if size > limit:
        raise InputError(f"{path} is over the limit of {limit / 2**20:g} MiB. Use a smaller file.")
    return bytes(data)


def read_text(path: str | Path, limit: int = MAX_BYTES) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Lines end in ``\\n``."""
    return decode(read_bytes(path, limit), str(path))


def decode(data: bytes, name: str) -> str:
    """Decode a file's bytes as `read_text` does. ``name`` is for messages."""
    for magic, kind in _ARCHIVES.items():
        if data.startswith(magic):
            raise InputError(f"{name} is a {kind} file, not text. Unpack it or export it as text.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not valid "
            f"{encoding.upper()}. Save the file with the UTF-8 encoding."
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, the zero bytes of the file's ASCII punctuation give the width and order.
    head = data[:4096]
    if head[:2] == b"\0\0" or head[2:4] == b"\0\0":
        return "utf-32-be" if head[:2] == b"\0\0" else "utf-32-le"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if 0 in head[:2] or max(even, odd) > len(head) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_toml(path: str | Path) -> dict[str, Any]:
    """Read a TOML file."""
    text = read_text(path, MAX_TOML_BYTES)
    with located(str(path)):
        try:
            return dict(_shallow(tomllib.loads(text)))
        except RecursionError:
            raise InputError(_TOO_DEEP) from None
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"not valid TOML: {error}. Correct that line.") from None


def read_records(path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yield (line, value) from JSON Lines, a JSON array or a single JSON value."""
    return parse_records(read_text(path), str(path))


def parse_records(text: str, name: str, split_arrays: bool = True) -> Iterator[tuple[int, Any]]:
    """As `read_records`, for text that is already decoded."""
    scanner = _Scanner(text, name)
    while not scanner.done:
        if not (split_arrays and scanner.take("[")):
            yield scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.value()
            if not scanner.take(",") and not text.startswith("]", scanner.at):
                raise scanner.invalid("Expecting ',' or ']'", scanner.at)


def parse_json(text: str) -> Any:
    """Parse one JSON value under the limits that files have."""
    try:
        return _shallow(_DECODER.decode(text))
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not valid JSON ({error}). Correct it.") from None


class _Scanner:
    """Walks JSON text a value at a time, so that each value has a line number."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name, self.at, self.line = text, name, 0, 1
        self._advance(0)

    @property
    def done(self) -> bool:
        return self.at == len(self.text)

    def take(self, mark: str) -> bool:
        found = self.text.startswith(mark, self.at)
        if found:
            self._advance(self.at + 1)
        return found

    def value(self) -> tuple[int, Any]:
        line = self.line
        try:
            value, end = _DECODER.raw_decode(self.text, self.at)
            _shallow(value)
        except json.JSONDecodeError as error:
            raise self.invalid(error.msg, error.pos) from None
        except (RecursionError, ValueError) as error:
            problem = _TOO_DEEP if isinstance(error, RecursionError) else error
            raise InputError(f"{self.name}, line {line}: {problem}") from None
        self._advance(end)
        return line, value

    def invalid(self, problem: str, at: int) -> InputError:
        line = self.line + self.text.count("\n", self.at, at)
        column = at - self.text.rfind("\n", 0, at)
        found = repr(self.text[at : at + 20]) if at < len(self.text) else "the end of the file"
        start = f", in the record that starts on line {self.line}" if line > self.line else ""
        return InputError(
            f"{self.name}, line {line}, column {column}: not valid JSON "
            f"({problem.removesuffix(' at')} at {found}{start}). Correct or remove that record."
        )

    def _advance(self, to: int) -> None:
        blank = _BLANK.match(self.text, to)
        end = blank.end() if blank else to
        self.line += self.text.count("\n", self.at, end)
        self.at = end


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r:.60} appears twice in one object. Keep one.")
    return result


def _shallow(value: Any) -> Any:
    """Return ``value``, unless it is so deep that code which recurses over it could fail."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise InputError(_TOO_DEEP)


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)
