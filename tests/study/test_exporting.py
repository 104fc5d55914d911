"""Exported runs, and runs side by side."""

import shutil

import pandas as pd
import pytest

import probekit as pk
from probekit.cli import main
from probekit.study.store.exported import ExportedRun
from probekit.study.store.reader import StoredRun
from tests.study.analysis import worlds


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run with a signal, its export, and a run with none."""
    root = tmp_path_factory.mktemp("runs")
    for name, signal, margin in (("signal", 3.0, 0.1), ("none", 0.0, 0.2)):
        worlds.store(root / name, worlds.arrays(signal=signal))
        pk.Run.open(root / name).analyze(monitors=["echo"], c_grid=[0.1], folds=3, margin=margin)
    assert main(["export", str(root / "signal"), "--out", str(root / "copy")]) == 0
    return root


def test_an_export_has_the_rollouts_and_results_and_no_hidden_states(runs):
    whole, copy = pk.Run.open(runs / "signal"), pk.Run.open(runs / "copy")
    pd.testing.assert_frame_equal(copy.rollouts, whole.rollouts, check_dtype=False)
    assert ExportedRun(copy.path).states == StoredRun.open(whole.path).states
    assert copy.positions == whole.positions and not list(copy.path.rglob("*.zarr"))
    scores = [pd.read_parquet(run.path / "results" / "scores.parquet") for run in (copy, whole)]
    pd.testing.assert_frame_equal(*scores, check_dtype=False, rtol=1e-6)
    for needs_them in (lambda: copy.hidden("native", 0, 0), copy.analyze):
        with pytest.raises(pk.InputError, match="no hidden states"):
            needs_them()


def test_an_export_replaces_only_an_export_and_notices_a_change(runs, tmp_path, capsys):
    out = shutil.copytree(runs / "copy", tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    for kept in (out, runs / "signal"):
        assert main(["export", str(runs / "none"), f"--out={kept}"]) == 2
    assert main(["export", str(runs / "signal"), f"--out={out}"]) == 0
    assert main(["export", str(runs / "none"), f"--out={out}", "--force"]) == 0
    assert pk.Run.open(out).summary["name"] == "none"
    assert main(["verify", str(out)]) == 0
    assert (out / "notes.txt").exists() and pk.Run.open(runs / "signal").layers
    curves = out / "results" / "curves.csv"
    curves.write_text(curves.read_text().replace("0.5", "0.9", 1))
    capsys.readouterr()
    assert main(["report", str(out)]) == 1
    assert "curves.csv" in capsys.readouterr().err


def test_compare_gives_each_verdict_and_the_settings_that_differ(runs, tmp_path, capsys):
    assert main(["compare", str(runs / "copy"), str(runs / "none"), f"--out={tmp_path}"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Verdict", "window", "no", "window"] in lines
    assert ["margin", "0.1", "0.2"] in lines
    assert not any(line[:1] == ["folds"] for line in lines)
    assert (tmp_path / "comparison.pdf").exists()
    assert main(["compare", str(runs / "copy"), str(runs / "copy")]) == 2
