import sqlite3
from contextlib import closing

import numpy as np
import pytest

from probekit.core.errors import ProbekitError
from probekit.monitors import cache as module
from probekit.monitors.cache import ValueCache


class Noisy:
    """Never gives the same value twice."""

    def __init__(self):
        self.seen = []

    def __call__(self, texts):
        self.seen += texts
        return np.arange(len(self.seen) - len(texts), len(self.seen))[:, None]


def test_a_prefix_is_computed_once_across_calls_and_instances(tmp_path):
    compute = Noisy()
    first = ValueCache(tmp_path, {"model": "m"}).lookup(["bb", "a", "bb"], compute)
    second = ValueCache(tmp_path, {"model": "m"}).lookup(["a", "\ud800", "bb"], compute)
    assert compute.seen == ["a", "bb", "\ud800"]
    assert (first.ravel().tolist(), second.ravel().tolist()) == ([1, 0, 1], [0, 2, 1])


def test_another_model_or_context_shares_nothing(tmp_path):
    compute = Noisy()
    for model, context, text in [("m", "a", "bc"), ("m", "ab", "c"), ("n", "a", "bc")]:
        ValueCache(tmp_path, {"model": model}).lookup([text], compute, context)
    assert len(compute.seen) == 3


def test_the_first_of_two_writers_wins(tmp_path):
    def overtaken(texts):
        ValueCache(tmp_path, {}).lookup(texts, lambda _: [[1.0]])
        return [[2.0]]

    assert ValueCache(tmp_path, {}).lookup(["a"], overtaken).item() == 1


def test_a_failure_keeps_earlier_chunks_and_stores_no_bad_value(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "CHUNK", 1)
    cache, compute = ValueCache(tmp_path, {}), Noisy()
    with pytest.raises(ProbekitError, match="non-finite"):
        cache.lookup(["a", "bb"], lambda texts: [[7.0 if texts == ["a"] else np.nan]])
    assert cache.lookup(["a", "bb"], compute).ravel().tolist() == [7, 0]


def test_a_damaged_value_is_recomputed_and_a_damaged_file_is_named(tmp_path):
    cache = ValueCache(tmp_path, {})
    cache.lookup(["a"], lambda _: [[1.0]])
    with closing(sqlite3.connect(cache.path)) as db, db:
        db.execute("UPDATE prefix SET value = ?", (np.float64(5).tobytes(),))
    assert cache.lookup(["a"], lambda _: [[1.0]]).item() == 1
    cache.path.write_bytes(b"not a database" * 100)
    with pytest.raises(ProbekitError, match=cache.path.name):
        cache.lookup(["a"], Noisy())
