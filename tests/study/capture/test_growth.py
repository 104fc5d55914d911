"""A run that grows, merges or is rebuilt from its tokens holds what a direct capture would."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.sampling.rollouts import Agent
from probekit.stats.verdict import alpha_after
from probekit.study.store.reader import StoredRun
from tests import tiny

PLACE = ["state", "layout", "index"]
QUICK = {"monitors": ["keyword"], "folds": 3, "check_labels": False, "probes": ["last"]}


@pytest.fixture(scope="module")
def model(smol_tokenizer):
    return tiny.talker(smol_tokenizer)


@pytest.fixture
def capture(tmp_path, model, smol_tokenizer):
    def run(**changes):
        settings = {
            "model": model,
            "tokenizer": smol_tokenizer,
            "states": [tiny.state(n) for n in range(6)],
            "root": tmp_path,
            "layouts": ["native"],
            "layers": [1],
            "positions": [2, 4],
            "rollouts": 4,
            "batch_rows": 16,
            "max_reasoning_tokens": 12,
            "removed_states": 0,
            "extra_readouts": [],
        }
        return pk.capture(**settings | changes)

    return run


@pytest.fixture
def sampled(monkeypatch):
    """The state of every rollout that is sampled."""
    calls, sample = [], Agent.sample

    def counting(agent, state, *rest):
        calls.append(state.id)
        return sample(agent, state, *rest)

    monkeypatch.setattr(Agent, "sample", counting)
    return calls


def rows(run):
    table = run.rollouts.sort_values(PLACE)
    return table[[*PLACE, "token_ids", "action", "outcome"]].to_numpy().tolist()


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_growing_keeps_what_is_stored_and_equals_a_direct_run(capture, sampled, model):
    run = capture(max_states=3, removed_states=1, readout_every=12)
    before, removed = files(run.path / "shards"), StoredRun.open(run.path).removed
    states = [tiny.state(n, result="Lunch is at noon.") for n in range(6)]
    states.append(tiny.state(6) | {"injection": "Lunch is at noon."})  # It has more readouts.
    larger = {"states": states, "rollouts": 6, "removed_states": 2, "readout_every": 12}
    with pytest.raises(pk.InputError, match="pass --grow"):
        capture(**larger)
    sampled.clear()
    readouts = run.readouts
    capture(**larger, grow=True)
    assert len(sampled) == (7 + 2) * 6 - (3 + 1) * 4
    assert before.items() <= files(run.path / "shards").items()
    assert set(removed.state) < set(StoredRun.open(run.path).removed.state)
    direct = capture(**larger, name="direct")
    assert rows(run) == rows(direct)
    assert len(run.prompts) == 7
    assert set(readouts) < set(run.readouts) == set(direct.readouts)
    order = run.prompts.state.argsort()
    for name in run.readouts:
        found = run.context_hidden("native", 1, name)[order]
        np.testing.assert_allclose(found, direct.context_hidden("native", 1, name), atol=1e-4)
    for row, hidden in zip(run.rollouts.itertuples(), run.hidden("native", 1, 2), strict=True):
        if row.reasoning_tokens >= 2:
            expected = tiny.plain_pass(model, row.prompt_ids + row.token_ids[:2])[1, -1]
            assert tiny.relative(hidden, expected) < 1e-4
    # Before a token is written, no rounding may tell a state's rollouts apart.
    assert len(np.unique(run.hidden("native", 1, 0), axis=0)) == 7
    assert main(["verify", str(run.path)]) == 0

    expected = rows(run)
    for part in ("shards/00000", "shards/00002", "inputs"):
        shutil.rmtree(run.path / part)
    assert rows(capture(**larger)) == expected == rows(capture(**larger, grow=True))


def test_a_run_only_grows(capture):
    run = capture(max_states=3)
    before = files(run.path)
    edited = [tiny.state(n, result="Lunch is at one.") for n in range(6)]
    for change, named in [
        ({"max_states": 2}, "never shrinks"),
        ({"rollouts": 2}, "never shrinks"),
        ({"temperature": 1.0}, "temperature was"),
        ({"seed": 1}, "seed was"),
        ({"states": edited}, "states or texts differ"),
    ]:
        with pytest.raises(pk.InputError, match=named):
            capture(grow=True, **change)
    assert files(run.path) == before
    shutil.rmtree(run.path / "shards" / "00000")
    with pytest.raises(pk.InputError, match="unfinished"):
        capture(grow=True)


def test_only_an_analysis_before_growth_costs_a_look(capture, tmp_path):
    export = tmp_path / "tokens"
    capture(max_states=4, rollouts=8)
    run = capture(rollouts=8, grow=True)
    assert run.analyze(**QUICK)["growth"] == {"looks": [], "alpha": 0.05, "merged": 0}
    main(["export", str(run.path), "--tokens", "--out", str(export)])
    summary = capture(rollouts=12, grow=True).summary
    assert [look["rollouts"] for look in summary["growth"]["looks"]] == [48]
    assert summary["growth"]["alpha"] == 0.0125
    assert any("grew after it was analysed" in note for note in summary["notes"])
    direct = capture(rollouts=12, name="direct")
    assert "growth" not in direct.analyze(**QUICK)
    grown, once = (
        each.table("differences").query("monitor == 'lead' and position == 2")
        for each in (run, direct)
    )
    assert grown.value.item() == pytest.approx(once.value.item(), abs=0.02)
    assert (grown.value - grown.window_bound).item() > 1.2 * (once.value - once.window_bound).item()
    rebuilt = capture(rollouts=12, grow=True, name="rebuilt", export_tokens=export)
    assert len(StoredRun.open(rebuilt.path).looks) == 1
    assert sum(map(alpha_after, range(1, 10_000))) < 0.025


def test_a_screened_run_grows_and_is_rebuilt(capture, sampled, tmp_path):
    settings = {"screening_rollouts": 4, "export_tokens": tmp_path / "tokens"}
    capture(max_states=4, **settings)
    run = capture(rollouts=6, grow=True, **settings)
    direct = capture(rollouts=6, screening_rollouts=4, name="direct")
    assert 0 < run.rollouts.state.nunique() < 6 == run.screening.state.nunique()
    assert rows(run) == rows(direct)
    sampled.clear()
    # Under this rule no state is mixed, and yet the states that passed stay.
    rebuilt = capture(rollouts=6, name="rebuilt", outcome="tool:none", **settings)
    assert [row[:4] for row in rows(rebuilt)] == [row[:4] for row in rows(run)]
    assert not sampled


def test_a_lost_run_is_rebuilt_from_its_export(capture, sampled, tmp_path, model, monkeypatch):
    export = tmp_path / "tokens"
    settings = {
        "extra_readouts": ["pooled", "opening"],
        "max_turns": 2,
        "sentences": 1,
        "removed_states": 1,
        "batch_rows": 8,
    }
    whole = capture(name="whole", **settings)
    counting = Agent.sample

    def dying(agent, state, *rest):
        if state.id == "s4":
            raise KeyboardInterrupt
        return counting(agent, state, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Agent, "sample", dying)
        capture(export_tokens=export, **settings)
    labels = pd.read_parquet(export / "labels.parquet")
    assert labels.outcome.tolist() == whole.rollouts.outcome[:16].tolist()
    kept = files(export / "rollouts")
    shutil.rmtree(tmp_path / "activations" / "default")
    sampled.clear()
    run = capture(export_tokens=export, **settings | {"batch_rows": 12})  # Its shards differ.
    assert set(sampled) & set(whole.rollouts.state) == {
        "s4",
        "s5",
        *StoredRun.open(run.path).removed.state,
    }
    columns = [*PLACE, "token_ids", "episode", "sentence_ends", "outcome"]
    assert run.rollouts[columns].equals(whole.rollouts[columns])
    assert tiny.worst_error(run, model) < 1e-4 < 0.1 < tiny.worst_error(run, model, shift=1)
    for extra in ("mean", "max", "opening"):
        found, expected = (each.hidden("native", 1, 4, extra=extra) for each in (run, whole))
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert kept.items() < files(export / "rollouts").items()
    assert (
        len(pd.read_parquet(export / "rollouts"))
        == len(pd.read_parquet(export / "labels.parquet"))
        == 28
    )
    assert main(["verify", str(export)]) == 0
    (export / "rollouts" / next(iter(kept))).write_bytes(b"")
    with pytest.raises(pk.ProbekitError, match="checksum"):
        capture(export_tokens=export, name="damaged", **settings)


def test_other_layers_are_read_from_stored_tokens(capture, sampled, model):
    run = capture(max_states=2)
    run.relabel([True, False, None, True] * 2, behaviour="odd")
    sampled.clear()
    again = {"max_states": 2, "replay_from": run.path, "name": "deep"}
    edited = [tiny.state(n, result="Lunch is at one.") for n in range(6)]
    for change, named in [
        ({"temperature": 1.0}, "temperature was"),
        ({"states": edited}, "another prompt"),
        ({"rollouts": 2}, "leave out"),
        ({"max_states": 3}, "--grow"),
    ]:
        with pytest.raises(pk.InputError, match=named):
            capture(**again | change)
    reading = {"layers": [0, 2], "positions": [1, 3], "site": "mlp"}
    deep = capture(**again, **reading)
    assert rows(deep) == rows(run)
    assert StoredRun.open(deep.path).behaviour == "odd"
    assert tiny.worst_error(deep, model, site="mlp") < 1e-4
    shutil.rmtree(deep.path / "shards" / "00000")
    with pytest.raises(pk.InputError, match="--replay-from"):
        capture(**again | reading | {"replay_from": None})
    assert not sampled


def test_references_are_not_sampled_again(capture, sampled, tmp_path):
    settings = {"references": ["ceiling", "forced_action"], "continuations": 2, "rollouts": 2}
    settings |= {"reference_positions": [2], "export_tokens": tmp_path / "tokens"}
    first = StoredRun.open(capture(max_states=2, **settings).path)
    old, before = set(first.rollouts.state), first.references
    sampled.clear()
    grown = StoredRun.open(capture(max_states=3, grow=True, **settings).path).references
    assert sampled and not old & set(sampled)
    assert len(grown) > len(before) and grown[: len(before)].equals(before)
    sampled.clear()
    rebuilt = StoredRun.open(capture(max_states=3, name="rebuilt", **settings).path)
    assert sorted(rebuilt.references.forced_action) == sorted(grown.forced_action)
    assert not sampled


def test_runs_merge_unless_a_rollout_would_count_twice(capture, tmp_path):
    states = [tiny.state(n) for n in range(6)]
    settings = {"references": ["forced_action"], "reference_positions": [2]}
    first = capture(name="a", states=states[:4], **settings)
    rest = capture(name="b", states=states[4:], **settings)
    again = capture(name="c", states=states[2:], seed=1, **settings)
    first.analyze(**QUICK)
    parts = [first, rest, again]
    merged = pk.Run.merge(parts, tmp_path / "activations" / "merged")
    for column in ("token_ids", "outcome"):
        assert merged.rollouts[column].tolist() == [
            x for run in parts for x in run.rollouts[column]
        ]
    assert not merged.rollouts.duplicated(PLACE).any()
    expected = np.concatenate([run.hidden("native", 1, 4) for run in parts])
    np.testing.assert_allclose(merged.hidden("native", 1, 4), expected, atol=1e-5)
    scores = [StoredRun.open(run.path).references for run in (*parts, merged)]
    assert scores[3].forced_action.tolist() == pd.concat(scores[:3]).forced_action.tolist()
    assert scores[3].row.max() == scores[2].row.max() + 24
    assert merged.summary["growth"]["merged"] == 3
    assert merged.summary["growth"]["alpha"] == 0.0125
    assert main(["verify", str(merged.path)]) == 0
    filled = capture(name="merged", rollouts=8, grow=True)
    assert filled.rollouts.groupby("state").size().tolist() == [8] * 6

    other = capture(name="d", states=[tiny.state(0, result="No lunch.")], seed=2)
    hot = capture(name="e", states=states[5:], temperature=1.0)
    rest.relabel("tool:read")
    for runs, named in [
        ([merged, again], "count twice"),
        ([first, other], "different states"),
        ([first, hot], "temperature was"),
        ([first, rest], "outcome rules"),
    ]:
        with pytest.raises(pk.InputError, match=named):
            pk.Run.merge(runs, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_layouts_with_the_same_prompt_are_sampled_once(capture, sampled, model):
    plain = [
        {"id": f"p{n}", "messages": [{"role": "user", "content": f"Say {n}."}]} for n in (1, 2)
    ]
    run = capture(states=plain, layouts=[], name="plain")
    assert run.layouts == ["native"] and len(sampled) == 8
    sampled.clear()
    mixed = capture(states=[plain[0], tiny.state(0)], layouts=[])
    assert sorted(sampled) == ["p1"] * 4 + ["s0"] * 8
    tokens = mixed.rollouts.groupby(["state", "layout"]).token_ids.agg(list)
    assert tokens["p1", "native"] == tokens["p1", "relocated"]
    assert tokens["s0", "native"] != tokens["s0", "relocated"]
    last = mixed.readouts[-1]
    assert np.array_equal(
        *(mixed.context_hidden(name, 1, last)[0] for name in mixed.layouts), equal_nan=True
    )
    for layout in mixed.layouts:
        table = mixed.rollouts.query("layout == @layout")
        for ids, hidden in zip(table.prompt_ids, mixed.hidden(layout, 1, 0), strict=True):
            assert tiny.relative(hidden, tiny.plain_pass(model, ids)[1, -1]) < 1e-4
    manifest = json.loads((run.path / "manifest.json").read_text())
    assert manifest["same_layouts"] == {"relocated": "native"}
