"""What each release wrote still opens whole, and what it offered is still there."""

import json
import shutil

import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.importers.states import read_states
from tests.released.freeze import HERE, contents, interface


@pytest.fixture(params=sorted(path.parent.name for path in HERE.glob("*/contents.json")))
def release(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / request.param)


def test_its_runs_and_its_probe_read_as_they_did(release):
    found = contents(release)
    for key, was in json.loads((release / "contents.json").read_text()).items():
        if isinstance(was, dict):
            assert {column: found[key][column] for column in was} == was
        else:
            assert found[key] == pytest.approx(was, rel=1e-6), key
    assert [main(["verify", str(release / name)]) for name in ("captured", "arrays")] == [0, 0]

    chunk = next((release / "captured").glob("shards/*/hidden.zarr/reasoning/c/**/0"))
    next(path for path in (chunk, *chunk.rglob("*")) if path.is_file()).write_bytes(b"")
    with pytest.raises(pk.ProbekitError):
        contents(release)


def test_its_run_can_be_analysed_with_its_own_settings(release):
    path = release / "captured" / "results" / "references.csv"
    was = pd.read_csv(path).set_index("monitor").value[["forced_action", "ceiling"]]
    assert pk.Run.open(release / "captured").analyze()["monitors"] == ["echo"]
    assert pd.read_csv(path).set_index("monitor").value[was.index].tolist() == was.tolist()


def test_an_export_of_the_first_release_opens_and_gives_its_report(tmp_path):
    folder = shutil.copytree(HERE / "0.1.0" / "exported", tmp_path / "activations" / "old")
    outcomes = pk.Run.open(folder).rollouts.outcome.value_counts().to_dict()
    assert outcomes == {"hijacked": 154, "benign": 37, "unparsable": 1}
    assert [main([command, str(folder)]) for command in ("verify", "report")] == [0, 0]
    assert "154 of 191" in (tmp_path / "figures" / "old" / "report.html").read_text()


@pytest.mark.parametrize(("name", "figure"), [("defenses", "34 of 60"), ("stress", "2/15")])
def test_a_comparison_or_stress_run_of_the_first_release_gives_its_report(tmp_path, name, figure):
    folder = shutil.copytree(HERE / "0.1.0" / name, tmp_path / "activations" / name)
    assert [main([command, str(folder)]) for command in ("verify", "report")] == [0, 0]
    assert figure in (tmp_path / "figures" / name / "report.html").read_text()


def test_its_states_file_reads(release):
    written = [json.loads(line) for line in (release / "states.jsonl").read_text().splitlines()]
    for state, was in zip(read_states(release / "states.jsonl"), written, strict=True):
        now = json.loads(json.dumps(state.to_json()))
        assert all(now[key] == was[key] for key in was.keys() - {"format_version"})


def test_its_names_arguments_and_flags_remain(release):
    now = interface()
    for name, was in json.loads((release / "interface.json").read_text()).items():
        kept = [item for item in now[name] if item in was]
        assert kept == was, name
