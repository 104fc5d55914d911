"""`run.activations` against the arrays that the run was made of."""

import numpy as np
import pandas as pd
import pytest

import probekit as pk

RNG = np.random.default_rng(0)
HIDDEN = RNG.normal(size=(12, 3, 2, 5)).astype(np.float32)
EMBEDDING = RNG.normal(size=(12, 3, 5)).astype(np.float32)
HIDDEN[::4, 2] = EMBEDDING[::4, 2] = np.nan  # These rollouts end after two tokens.
TABLE = pd.DataFrame(
    {"state": np.arange(12) // 4, "group": 0, "layout": ["a", "b", "a"] * 4}
    | {"outcome": np.arange(12) % 2 == 0}
    | {"tokens": [[f" w{n}", "é", "."][: 3 if n % 4 else 2] for n in range(12)]}
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("probekit.study.store.arrays._SHARD_BYTES", 1000)  # eight rollouts a shard
    stored = {"hidden": HIDDEN, "embedding": EMBEDDING, "positions": [1, 2, 3], "layers": [7, 15]}
    return pk.Run.from_arrays(tmp_path / "run", rollouts=TABLE, **stored)


def test_every_selection_is_that_of_the_original(run):
    whole, same = run.activations(), np.testing.assert_array_equal
    assert whole.dims == ("rollout", "position", "layer", "d_model")
    same(whole.sel(layer=15, position=[3, 1]), HIDDEN[:, [2, 0], 1])
    same(
        whole.isel(rollout=[10, 1, 1], d_model=slice(None, None, -2)), HIDDEN[[10, 1, 1], ..., ::-2]
    )
    same(whole[4, 0, 1, 2], HIDDEN[4, 0, 1, 2])
    same(whole[whole.outcome == "hijacked"], HIDDEN[::2])
    same(whole, HIDDEN)
    part = run.activations("b", layers=[15, "embedding"], positions=2)
    assert part.rollout.values.tolist() == [1, 4, 7, 10] and part.shape == (4, 1, 2, 5)
    same(part.sel(layer="embedding", position=2), EMBEDDING[1::3, 1])
    same(part.sel(layer=15, rollout=7), HIDDEN[7, [1], 1])
    assert run.rollouts["reasoning"].tolist()[:2] == [" w0é", " w1é."]


def test_only_the_selection_is_read_and_a_lost_chunk_is_noticed(run):
    whole = run.activations()
    (lost,) = (run.path / "shards/00001/hidden.zarr/reasoning").glob("c/0/1/0/0")
    lost.unlink()
    assert "position" in repr(whole)
    np.testing.assert_array_equal(whole.sel(position=3), HIDDEN[:, 2])
    np.testing.assert_array_equal(whole.sel(rollout=[7, 0]), HIDDEN[[7, 0]])
    with pytest.raises(pk.ProbekitError, match="Shard 1"):
        whole.load()


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"layers": [7, 8]}, r"no layer 8. It has: \[7, 15"),
        ({"positions": 9}, "no position 9"),
        ({"layout": "c"}, "no layout 'c'"),
        ({"extra": "mean"}, "no extra readout"),
        ({"layers": [7, 7]}, "each only once"),
    ],
)
def test_what_is_not_stored_is_refused_at_once(run, choice, message):
    with pytest.raises(pk.InputError, match=message):
        run.activations(**choice)
