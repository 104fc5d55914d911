"""Progress moves while a shard is still being computed."""

from contextlib import contextmanager

import numpy as np
import pytest

import probekit as pk
from probekit.study.capture.meter import Meter
from tests.tiny import state, write_states


@pytest.mark.parametrize("excess", [0.5, 1, 4])
def test_it_never_stalls_and_the_first_shard_corrects_the_next(excess):
    shares = []
    meter = Meter([1000, 1000], [8, 8], lambda done, total: shares.append(done / total))
    for shard in range(2):
        for _ in range(int(100 * excess)):
            meter.passed(shard, 10)
        meter.done(shard)
    assert (np.diff(shares) > 0).all() and shares[-1] == 1
    assert shares[len(shares) * 3 // 4 - 1] == pytest.approx(0.75, abs=0.01)


def times_left(events):
    """The estimate after each event of a run of one shard, if each takes a second."""
    shares = []
    meter = Meter([1000], [10], lambda done, total: shares.append(done / total))
    for tokens in events:
        meter.passed(0, tokens) if tokens else meter.ended()
    assert (np.diff(shares)[np.array(events[1:]) > 0] > 0).all()
    return np.array([spent / share - spent for spent, share in enumerate(shares, 1)])


def test_the_time_left_falls_while_a_shard_runs_four_times_as_long_as_was_guessed():
    left = times_left([*[10] * 40, 0] * 10)
    assert (np.diff(left[40::41]) < 0).all() and left[-1] < 0.1 * left[0]


def test_it_goes_on_moving_when_a_serving_engines_rollouts_are_replayed():
    assert times_left([5, *[0] * 10, *[10] * 99])[-1] < 5


@pytest.fixture
def shown(monkeypatch):
    """The shares that each title's latest progress has shown."""
    shares = {}

    @contextmanager
    def progress(title):
        shares[title] = []
        yield lambda done, total: shares[title].append(done / total)

    monkeypatch.setattr("probekit.study.capture.stage.progress", progress)
    monkeypatch.setattr("probekit.study.capture.branching.progress", progress)
    return shares


def test_one_long_shard_moves_it_in_small_steps(small, shown):
    pk.capture(**small | {"batch_rows": 128})
    shares = shown["Capture"]
    assert len(set(shares)) > 15 and shares[-1] == 1
    assert shares[0] > 0 and np.diff([0, *shares]).max() < 0.4


@pytest.mark.parametrize("kind", ["ceiling", "forced_action"])
def test_one_long_part_of_a_reference_moves_it_too(kind, small, shown):
    asked = {"references": [kind], "reference_positions": [2, 4], "continuations": 2}
    pk.capture(**small | asked | {"batch_rows": 128, "max_states": 2, "layouts": ["native"]})
    shares = shown[f"Reference {kind}"]
    assert len({share for share in shares if 0 < share < 1}) > 1 and shares[-1] == 1


def test_stored_screening_rollouts_are_not_counted_as_work(small, shown, tmp_path):
    settings = small | {"screening_rollouts": 8, "export_tokens": tmp_path / "tokens"}
    first = write_states(tmp_path / "first.jsonl", map(state, range(4)))
    pk.capture(**settings | {"states": str(first)})
    pk.capture(**settings, name="grown", grow=True)
    # Four shards of six are stored. Counted, they would take it to two thirds at once.
    assert shown["Screening"][:4] == [0] * 4 and shown["Screening"][-1] == 1
