"""Locks where the file system has no flock."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from probekit.core.errors import InputError
from probekit.store import locks, seal
from probekit.store.folder import Folder, writing
from probekit.store.journal import Journal
from probekit.store.manifest import Header

fcntl = pytest.importorskip("fcntl")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_one_writer_at_a_time_without_flock(code, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(code, "no flock here")

    def second_writer():
        with writing(tmp_path):
            return "wrote"

    (tmp_path / ".lock").touch()  # left by a run on another file system
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "_HAS_FLOCK", {})
    with ThreadPoolExecutor(1) as other:
        with writing(tmp_path), writing(tmp_path), seal.sealing(tmp_path):
            Folder.write_manifest(tmp_path, Header(kind="stress", sealed=True).to_json())
            Journal(tmp_path / "log.jsonl").append({"n": 1})
            with pytest.raises(InputError, match="If it was killed on another machine, delete"):
                other.submit(second_writer).result()
        assert other.submit(second_writer).result() == "wrote"
    assert not seal.problems(tmp_path)
