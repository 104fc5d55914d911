"""Records: JSON that lists a folder's files with their checksums, and carries one of its own.

Every kind of folder has one, under one of the names below, and `problems` checks them all.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probekit.core.errors import DamagedRunError
from probekit.core.files import read_bytes
from probekit.core.records import Json
from probekit.store.atomic import building, clear, json_bytes, partial_name, write_bytes

RECORD = "commit.json"
"""Of an export, and of each part of a study, such as a shard."""
CONTENTS = "contents.json"
"""Of a study's other files."""
INDEX = "tokens.json"
"""Of a token export."""
SEAL = "evidence.json"
"""Of a folder of journals."""
MANIFEST = "manifest.json"

Entry = list[int | str]
"""A file's size and SHA-256."""


def digest(data: Any) -> str:
    """A checksum of JSON data that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def digest_of_files(path: Path) -> str:
    """A checksum of a file's or a folder's contents, which stays the same if it is moved."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return digest([hashlib.sha256(read_bytes(file)).hexdigest() for file in files])


def sealed(data: Json) -> bytes:
    """JSON that carries its own checksum."""
    return json_bytes(data | {"checksum": digest(data)})


def write_sealed(path: Path, data: Json) -> None:
    write_bytes(path, sealed(data))


def read_sealed(path: Path, *, exact: bool = False) -> Json:
    """With ``exact``, even a change of white space is refused."""
    try:
        raw = path.read_bytes()
        data = json.loads(raw)
        reformatted = exact and raw != json_bytes(data)
    except FileNotFoundError:
        raise DamagedRunError(f"{path} is missing") from None
    except (ValueError, RecursionError):
        raise DamagedRunError(f"{path} is not valid JSON") from None
    if reformatted or not isinstance(data, dict) or data.pop("checksum", None) != digest(data):
        raise DamagedRunError(f"{path} does not match its checksum")
    return data


def entries(files: Mapping[str, bytes]) -> dict[str, Entry]:
    return {name: [len(data), hashlib.sha256(data).hexdigest()] for name, data in files.items()}


def entry_of(path: Path, size: int | None = None) -> Entry:
    """The entry of a file, or of its first ``size`` bytes."""
    checksum, length = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(2**20 if size is None else min(2**20, size - length)):
            checksum.update(block)
            length += len(block)
    return [length, checksum.hexdigest()]


def problems(
    folder: Path, files: Json, *, growing: Collection[str] = (), unhashed: Collection[str] = ()
) -> dict[str, str]:
    """What is wrong with each of a record's ``files``, in words that follow its name.

    Those that are ``growing`` need only begin as recorded, and the ``unhashed`` have their size.
    """
    found = {}
    for name, (size, checksum) in files.items():
        path = folder / name
        if not path.is_file():
            found[name] = "is missing"
        elif (name not in growing and path.stat().st_size != size) or (
            name not in unhashed and entry_of(path, size) != [size, checksum]
        ):
            found[name] = "does not match its checksum"
    return found


def sentences(folder: Path, found: Mapping[str, str]) -> list[str]:
    return [f"{folder / name} {problem}" for name, problem in found.items()]


def record_of(files: Mapping[str, bytes], owner: str, notes: Json | None = None) -> bytes:
    """The record that `check` reads, for a folder of these files."""
    return sealed({"owner": owner, "files": entries(dict(sorted(files.items())))} | (notes or {}))


@contextmanager
def committing(folder: Path, owner: str, notes: Json | None = None) -> Iterator[Path]:
    """Yield a scratch folder, and on success give it a record and rename it to ``folder``.

    ``owner`` says what the content belongs to, so that a folder copied from elsewhere is refused.
    If another writer commits the same content first, theirs stands.
    """
    try:
        with building(folder) as scratch:
            yield scratch
            paths = sorted(filter(Path.is_file, scratch.rglob("*")))
            files = {path.relative_to(scratch).as_posix(): entry_of(path) for path in paths}
            write_sealed(scratch / RECORD, {"owner": owner, "files": files} | (notes or {}))
    except OSError:
        if not is_sound(folder, owner):
            raise


def check(folder: Path, owner: str, *, deep: bool = False) -> Json:
    """Return a folder's commit record, or raise `DamagedRunError` naming what is wrong.

    Zarr chunks carry checksums that every read tests, so they are hashed only if ``deep``.
    """
    record = read_sealed(folder / RECORD, exact=deep)
    if record["owner"] != owner:
        raise DamagedRunError(f"{folder} belongs to other data")
    chunks = set() if deep else {name for name in record["files"] if "/c/" in name}
    if found := problems(folder, record["files"], unhashed=chunks):
        raise DamagedRunError(sentences(folder, found)[0])
    return record


def is_sound(folder: Path, owner: str) -> bool:
    try:
        check(folder, owner, deep=True)
    except DamagedRunError:
        return False
    return True


def discard(folder: Path) -> None:
    """Remove a committed folder. It is renamed first, so that no half of it stays in view."""
    if folder.exists():
        clear([folder.rename(partial_name(folder))])
