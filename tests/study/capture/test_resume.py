"""Interrupted, damaged and contested runs end with the data of an undisturbed one."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import probekit as pk
from probekit.cli import main
from probekit.engine.shared import SharedSession
from probekit.study.capture import planning
from probekit.study.store.folder import RunFolder
from tests import processes, tiny


@pytest.fixture
def run(small):
    return pk.capture(**small)


def commit_times(path):
    return {p.parent.name: p.stat().st_mtime_ns for p in path.glob("shards/0*/commit.json")}


def test_killed_and_run_again(small, run):
    settings = small | {"name": "killed"}
    folder = run.path.with_name("killed")
    with processes.capturing(settings) as process:
        processes.wait_for(lambda: commit_times(folder), process)
    kept = commit_times(folder)
    assert 0 < len(kept) < 6
    with pytest.raises(pk.InputError, match="unfinished"):
        pk.Run.open(folder)
    assert tiny.contents(pk.capture(**settings)) == tiny.contents(run)
    assert kept.items() <= commit_times(folder).items()
    assert not list(folder.rglob(".partial*"))
    assert tiny.contents(pk.capture(**small | {"name": "other", "seed": 1})) != tiny.contents(run)


def test_a_killed_run_of_episodes_resumes_to_the_same_data(small):
    settings = small | {"max_turns": 3, "rollouts": 4, "batch_rows": 8, "shard_batches": 2}
    folder = small["root"] / "activations" / "killed"
    with processes.capturing(settings | {"name": "killed"}) as process:
        processes.wait_for(lambda: commit_times(folder), process)
    assert 0 < len(commit_times(folder)) < 3
    resumed, whole = pk.capture(**settings, name="killed"), pk.capture(**settings)
    assert whole.rollouts.turns.max() == 3
    assert tiny.contents(resumed) == tiny.contents(whole)
    assert resumed.rollouts.episode.tolist() == whole.rollouts.episode.tolist()


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[int(at * len(data))] ^= 1
    path.write_bytes(data)


CHUNK = "hidden.zarr/reasoning/c/0/0/0/0"
DAMAGE = {
    "flipped bit in a chunk": lambda shard: flip(shard / CHUNK, 0.5),
    "flipped bit in a chunk's index": lambda shard: flip(shard / CHUNK, 0.99),
    "flipped bit in a table": lambda shard: flip(shard / "rollouts.parquet", 0.3),
    "flipped bit in metadata": lambda shard: flip(shard / "hidden.zarr/reasoning/zarr.json", 0.1),
    "flipped bit in the record": lambda shard: flip(shard / "commit.json", 0.5),
    "deleted chunk": lambda shard: (shard / CHUNK).unlink(),
    "emptied chunk": lambda shard: (shard / CHUNK).write_bytes(b""),
    "emptied shard": lambda shard: (shutil.rmtree(shard), shard.mkdir()),
    "another shard's files": lambda shard: shutil.copytree(
        shard.with_name("00001"), shard, dirs_exist_ok=True
    ),
}


def test_damage_is_named_and_repaired_alone(small, run, capsys):
    expected = tiny.contents(run)
    for name, damage in DAMAGE.items():
        before = commit_times(run.path)
        damage(run.path / "shards" / "00003")
        with pytest.raises(pk.ProbekitError, match="Shard 3"):
            tiny.contents(pk.Run.open(run.path))
        assert main(["verify", str(run.path)]) == 1, name
        assert "Shard 3 is damaged" in capsys.readouterr().out
        assert tiny.contents(pk.capture(**small)) == expected, name
        assert [key for key, _ in commit_times(run.path).items() - before.items()] == ["00003"]
    assert main(["verify", str(run.path)]) == 0


@pytest.mark.parametrize("damage", ["deleted chunk", "emptied chunk"])
def test_a_chunk_lost_after_opening_is_not_read_as_ended_rollouts(damage, run):
    DAMAGE[damage](run.path / "shards" / "00003")
    with pytest.raises(pk.ProbekitError, match="Shard 3"):
        run.hidden("native", 0, 0)


@pytest.mark.parametrize("file", ["inputs/prompts.parquet", "labels/main.parquet"])
def test_other_tables_are_checked_and_restored(file, small, run):
    expected = tiny.contents(run)
    flip(run.path / file, 0.4)
    with pytest.raises(pk.ProbekitError, match=Path(file).name):
        tiny.contents(pk.Run.open(run.path))
    assert tiny.contents(pk.capture(**small)) == expected


def test_an_edited_manifest_is_refused(run):
    manifest = run.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"rollouts": 8', '"rollouts": 9'))
    with pytest.raises(pk.ProbekitError, match="checksum"):
        pk.Run.open(run.path)


def test_a_second_writer_is_refused(small, run):
    code = (
        "import sys, pathlib; from probekit.store.folder import writing\n"
        "with writing(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, run.path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(pk.InputError, match="Another process"):
            pk.capture(**small)
    assert tiny.contents(pk.capture(**small)) == tiny.contents(run)


def test_a_full_disk_loses_nothing(small, run, monkeypatch):
    settings, write = small | {"name": "full"}, Path.write_bytes

    def write_until_full(path, data):
        if ".partial-00002" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(pk.ProbekitError, match="disk is full"):
            pk.capture(**settings)
    assert sorted(commit_times(run.path.with_name("full"))) == ["00000", "00001"]
    assert tiny.contents(pk.capture(**settings)) == tiny.contents(run)


def test_other_settings_are_refused_by_name(small, run, tmp_path, smol_tokenizer):
    (tmp_path / "t.jinja").write_text("x" + smol_tokenizer.chat_template)
    edited = [tiny.state(n, result="Lunch is at one.") for n in range(6)]
    other = {"model": tiny.talker(smol_tokenizer, seed=1), "tokenizer": smol_tokenizer}
    before = commit_times(run.path)
    for change, named in [
        ({"rollouts": 4}, "rollouts was 8 and is 4"),
        ({"dtype": "bfloat16"}, "dtype was 'float32'"),
        ({"layers": [1]}, "layers was"),
        ({"chat_template": tmp_path / "t.jinja"}, "chat template differs"),
        ({"states": tiny.write_states(tmp_path / "e.jsonl", edited)}, "states or texts differ"),
        (other, "weights"),
    ]:
        with pytest.raises(pk.InputError, match=named):
            pk.capture(**small | change)
    moved = shutil.copy(small["states"], tmp_path / "moved.jsonl")
    assert tiny.contents(pk.capture(**small | {"states": moved})) == tiny.contents(run)
    assert commit_times(run.path) == before


@pytest.mark.parametrize("edit", ["negate", "swap"])
def test_ablated_weights_are_another_model(edit, small, smol_tokenizer):
    model = tiny.talker(smol_tokenizer)
    settings = small | {"model": model, "tokenizer": smol_tokenizer, "max_states": 1}
    pk.capture(**settings)
    first, second = model.model.layers[:2]
    if edit == "negate":
        first.mlp.down_proj.weight.data *= -1
    else:
        first.mlp, second.mlp = second.mlp, first.mlp
    with pytest.raises(pk.InputError, match="weights"):
        pk.capture(**settings)


def test_a_run_resumes_with_smaller_batches_and_an_open_one_sees_new_labels(small, run):
    before = run.rollouts.outcome
    shutil.rmtree(run.path / "shards" / "00002")
    pk.capture(**small | {"batch_rows": 8, "outcome": "tool:read"})
    records = RunFolder.open(run.path).health().committed
    assert [index for index, record in records.items() if record["retried_smaller"]] == [2]
    assert (run.rollouts.outcome[before == "hijacked"] == "benign").all()


def test_out_of_memory_retries_smaller_and_says_so(small, run, monkeypatch, capsys):
    step = SharedSession.decode

    def cramped(session, requests, prompt_of):
        if len(requests) > 4:
            torch.empty(2**50)  # the allocator's own error
        return step(session, requests, prompt_of)

    monkeypatch.setattr(SharedSession, "decode", cramped)
    retried = pk.capture(**small | {"name": "retried"})
    records = RunFolder.open(retried.path).health().committed.values()
    assert {(record["batch_rows"], record["retried_smaller"]) for record in records} == {(4, True)}
    assert (retried.rollouts.token_ids == run.rollouts.token_ids).mean() > 0.9
    main(["status", str(retried.path)])
    assert "Retried with smaller batches" in capsys.readouterr().out


def test_a_seed_gives_the_same_rollouts_whatever_memory_is_free(small, monkeypatch):
    settings = small | {"batch_rows": None}
    roomy = pk.capture(**settings | {"name": "roomy"})
    with monkeypatch.context() as patch:
        patch.setattr("probekit.engine.hardware.free_host_memory", lambda: 200_000_000)
        cramped = pk.capture(**settings)
    plans = [RunFolder.open(each.path).manifest.plan for each in (roomy, cramped)]
    assert plans[0] == plans[1] and plans[0].batch_rows == 128
    assert tiny.contents(cramped) == tiny.contents(roomy)
    monkeypatch.setattr(planning, "batch_rows", None)  # resuming must not plan again
    shutil.rmtree(cramped.path / "shards" / "00000")
    assert len(pk.capture(**settings).rollouts) == 96


def test_a_run_resumes_with_its_own_settings_whatever_the_defaults_are(small, capsys):
    own = {"rollouts": 4, "seed": 7, "layers": (1,), "extra_readouts": ("opening",)}
    run = pk.capture(**small | own)
    whole = tiny.contents(run)
    shutil.rmtree(run.path / "shards" / "00001")
    resumed = pk.capture(**{name: small[name] for name in ("model", "states", "root")})
    assert tiny.contents(resumed) == whole
    assert "keeps its own settings: rollouts 4, seed 7" in capsys.readouterr().err


def test_a_folder_that_is_not_a_run_is_left_alone(small, tmp_path):
    notes = tmp_path / "activations" / "default" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    with pytest.raises(pk.InputError, match="not a run folder"):
        pk.capture(**small)
    assert list(notes.parent.iterdir()) == [notes]
