"""Records: JSON that lists a folder's files with their checksums, and carries one of its own.

Every kind of folder has one, under one of the names below. `read_record` reads any of them, and
`problems` compares a folder with the list.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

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
RESTORE = "Restore it from a copy."

Notes = Mapping[str, object]
"""What a record says besides its list of files. Each kind of folder types its own."""


class Entry(NamedTuple):
    """What a record lists for one file."""

    size: int
    sha256: str


Entries = dict[str, Entry]
"""By the file's path within its folder."""


class Commit(TypedDict):
    """The record of a folder that is written whole."""

    owner: str
    """What the content belongs to, so that a folder copied from elsewhere is refused."""
    files: Entries


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    """Add a remedy to the message of any damage that is found inside."""
    try:
        yield
    except DamagedRunError as error:
        raise DamagedRunError(f"{error}. {remedy}") from None


def digest(data: Any) -> str:
    """A checksum of JSON data that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def digest_of_files(path: Path) -> str:
    """A checksum of a file's or a folder's contents, which stays the same if it is moved."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return digest([hashlib.sha256(read_bytes(file)).hexdigest() for file in files])


def sealed(data: Notes) -> bytes:
    """JSON that carries its own checksum."""
    return json_bytes({**data, "checksum": digest(data)})


def write_sealed(path: Path, data: Notes) -> None:
    write_bytes(path, sealed(data))


def read_sealed(path: Path, *, exact: bool = False) -> Json:
    """Read what `sealed` wrote. With ``exact``, even a change of white space is refused."""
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


def read_record(path: Path, *, exact: bool = False) -> Json:
    """Read sealed JSON whose ``files`` lists the files of its folder."""
    record = read_sealed(path, exact=exact)
    files = {name: Entry(*entry) for name, entry in record.get("files", {}).items()}
    return record | {"files": files}


def entries(files: Mapping[str, bytes]) -> Entries:
    return {
        name: Entry(len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items()
    }


def entry_of(path: Path, size: int | None = None) -> Entry:
    """The entry of a file, or of its first ``size`` bytes."""
    checksum, length = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(2**20 if size is None else min(2**20, size - length)):
            checksum.update(block)
            length += len(block)
    return Entry(length, checksum.hexdigest())


def problems(
    folder: Path, files: Entries, *, growing: Collection[str] = (), unhashed: Collection[str] = ()
) -> dict[str, str]:
    """What is wrong with each of a record's ``files``, in words that follow its name.

    Those that are ``growing`` need only begin as recorded, and the ``unhashed`` have their size.
    """
    faults = {}
    for name, entry in files.items():
        path = folder / name
        if not path.is_file():
            faults[name] = "is missing"
            continue
        resized = name not in growing and path.stat().st_size != entry.size
        if resized or (name not in unhashed and entry_of(path, entry.size) != entry):
            faults[name] = "does not match its checksum"
    return faults


def sentences(folder: Path, faults: Mapping[str, str]) -> list[str]:
    return [f"{folder / name} {problem}" for name, problem in faults.items()]


def require_intact(folder: Path, files: Entries, *, unhashed: Collection[str] = ()) -> None:
    """Raise `DamagedRunError` for the first of the folder's `problems`."""
    if faults := problems(folder, files, unhashed=unhashed):
        raise DamagedRunError(sentences(folder, faults)[0])


def record_of(files: Mapping[str, bytes], owner: str, notes: Notes | None = None) -> bytes:
    """The commit record of a folder of these files."""
    return sealed({"owner": owner, "files": entries(dict(sorted(files.items()))), **(notes or {})})


@contextmanager
def committing(folder: Path, owner: str, notes: Notes | None = None) -> Iterator[Path]:
    """Yield a scratch folder, and on success give it a commit record and rename it to ``folder``.

    If another writer commits the same content first, theirs stands.
    """
    try:
        with building(folder) as scratch:
            yield scratch
            paths = sorted(filter(Path.is_file, scratch.rglob("*")))
            files = {path.relative_to(scratch).as_posix(): entry_of(path) for path in paths}
            write_sealed(scratch / RECORD, {"owner": owner, "files": files, **(notes or {})})
    except OSError:
        if not is_sound(folder, owner):
            raise


def check(folder: Path, owner: str | None, *, deep: bool = False) -> Commit:
    """Return a folder's commit record, or raise `DamagedRunError` naming what is wrong.

    An ``owner`` of None accepts any. Zarr chunks carry checksums that every read tests, so they
    are hashed only if ``deep``.
    """
    record = cast(Commit, read_record(folder / RECORD, exact=deep))
    if owner not in (None, record["owner"]):
        raise DamagedRunError(f"{folder} belongs to other data")
    chunks = set() if deep else {name for name in record["files"] if "/c/" in name}
    require_intact(folder, record["files"], unhashed=chunks)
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
