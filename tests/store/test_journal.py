import pytest

from probekit.core.errors import DamagedRunError
from probekit.store.journal import Journal

ENTRIES = [{"n": n, "text": "é\n\u2028\ud800"} for n in range(3)]


@pytest.fixture
def path(tmp_path):
    first, second = Journal(tmp_path / "log.jsonl"), Journal(tmp_path / "log.jsonl")
    for writer, entry in zip((first, second, first), ENTRIES, strict=True):
        writer.append(entry)
    return first.path


def test_two_writers_share_one_chain(path):
    assert Journal(path).read() == ENTRIES


def test_a_line_cut_short_is_skipped_and_then_replaced(path):
    path.write_bytes(path.read_bytes()[:-9])
    assert Journal(path).read() == ENTRIES[:2]
    Journal(path).append({"n": 9})
    assert Journal(path).read() == [*ENTRIES[:2], {"n": 9}]


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [lines[0], lines[1].replace(b'"n": 1', b'"n": 7'), lines[2]],
        lambda lines: [lines[0], lines[2]],
        lambda lines: [lines[0], b"[]\n"],
    ],
)
def test_a_changed_or_missing_line_is_named(path, damage):
    path.write_bytes(b"".join(damage(path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(DamagedRunError, match="line 2"):
        Journal(path).read()
