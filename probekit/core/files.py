"""The one place that decodes users' files."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError

MAX_BYTES = 2**30
MAX_TOML_BYTES = 2**20
MAX_DEPTH = 100
MAX_VALUES = 30_000_000
"""In a JSON file. In memory a value takes up to 30 times the bytes that it has on disk."""

_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"\x28\xb5\x2f\xfd": "zstd"}
# Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
_NOT_BLANK = re.compile("[^ \t\n\ufeff\x1a]")
# Python's TOML parser takes memory by the square of the number of parts in a dotted key.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+)"""
    f"{{{MAX_DEPTH + 1}}}",
    re.MULTILINE,
)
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
    try:
        # Detectors that go by the look of a text misread one that holds invisible characters,
        # as injections do. This call looks only at the first four bytes.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}. Save the file with the UTF-8 encoding."
        ) from None
    # UTF-16 without a mark can pass for UTF-8, but has a zero byte by the end of its first line.
    if re.match(r"[^\n\0]*+\n?\0", text):
        raise InputError(f"{name} holds zero bytes. Save the file with the UTF-8 encoding.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _parsing(language: str) -> Iterator[None]:
    """Turn a parser's errors, which give the line and column, into input errors."""
    try:
        yield
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except MemoryError:
        raise InputError("too large for this machine's memory. Split it.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not valid {language} ({error}). Correct it.") from None


def read_toml(path: str | Path) -> dict[str, Any]:
    """Read a TOML file."""
    text = read_text(path, MAX_TOML_BYTES)
    if not _NOT_BLANK.search(text):  # A failed copy must not pass for "use every default".
        raise InputError(f"{path} is empty. Restore it, or leave it out.")
    with located(str(path)), _parsing("TOML"):
        if _LONG_KEY.search(text):
            raise InputError(_TOO_DEEP)
        return dict(_check_depth(tomllib.loads(text)))


def read_records(path: str | Path) -> Iterator[tuple[int, Any]]:
    """Yield (line, value) from JSON Lines, a JSON array or a single JSON value."""
    return parse_records(read_text(path), str(path))


def parse_records(text: str, name: str, split_arrays: bool = True) -> Iterator[tuple[int, Any]]:
    """As `read_records`, for decoded text. A record may span lines, as `jq` writes it."""
    with located(name):
        _check_count(text)
    line, start, end = 1, 0, 0
    in_array = comma_due = False
    while token := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, token.start())
        start, end = token.span()
        if split_arrays and token[0] == ("]" if in_array else "["):
            in_array, comma_due = not in_array, False
        elif comma_due and token[0] == ",":
            comma_due = False
        else:
            with located(f"{name}, line {line}"), _parsing("JSON"):
                if comma_due:
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, start)
                value, end = _DECODER.raw_decode(text, start)
                _check_depth(value)
            yield line, value
            comma_due = in_array
    if in_array:
        raise InputError(f"{name}, line {line}: the end of the file comes before ']'. Add it.")


def parse_json(text: str) -> Any:
    """Parse one JSON value under the limits that files have."""
    _check_count(text)
    with _parsing("JSON"):
        return _check_depth(_DECODER.decode(text))


def parse_if_json(value: Any) -> Any:
    """The list or object that a string holds, or else ``value`` itself.

    Some call syntaxes carry every argument as a string, lists and objects too.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(InputError):
            return parse_json(value)
    return value


def count_values(text: str) -> int:
    """At least as many as the values in a JSON text, without parsing it."""
    return sum(map(text.count, ",[{"))


def _check_count(text: str) -> None:
    if len(text) > MAX_VALUES and count_values(text) > MAX_VALUES:
        raise InputError(f"too large, with over {MAX_VALUES:,} JSON values. Split it.")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {key!r:.60} appears twice in one object. Keep one.")
    return result


def _check_depth(value: Any) -> Any:
    """Return ``value``, unless it is so deep that code which recurses over it could fail."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    raise InputError(_TOO_DEEP)


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
