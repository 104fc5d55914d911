"""Cached cells are served only to the code that computed them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import probekit
from probekit.core.errors import ProbekitError
from probekit.study.analysis import cells
from probekit.study.analysis.study import Point
from tests.study.analysis.worlds import analysed, arrays, store, table

ANALYSE = "import probekit; probekit.Run.open('run').analyze()"


@pytest.fixture
def package(tmp_path):
    source = Path(probekit.__file__).parent
    return shutil.copytree(source, tmp_path / "probekit", ignore=shutil.ignore_patterns("*.pyc"))


def test_changed_fitting_code_recomputes_cells_and_unchanged_code_does_not(tmp_path, package):
    run = store(tmp_path / "run", arrays(states=10, rollouts=6, signal=5))
    probekit.Run.open(run.path).analyze(monitors=[], folds=3, c_grid=[0.1])

    def written():
        return {path: path.stat().st_mtime_ns for path in (run.path / "cache/cells").iterdir()}

    def auc_from_the_copy():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        subprocess.run([sys.executable, "-c", ANALYSE], cwd=tmp_path, env=environment, check=True)
        curves = table(run, "curves").query("position == 4 and monitor == 'probe_demeaned'")
        return curves["value"].item()

    before = written()
    assert auc_from_the_copy() > 0.9
    assert written() == before

    with (package / "stats" / "design.py").open("a") as file:
        file.write("\nDenseDesign.score = lambda self, weights: -weights @ self._raw.T\n")
    assert auc_from_the_copy() < 0.5
    assert len(written()) == 2 * len(before)


@pytest.mark.parametrize(
    "name", ["study/store/reader.py", "records.py", "new/folder/fit.py", "monitors/phrases.txt"]
)
def test_every_file_of_the_package_is_in_the_key(package, name):
    assert cells.source_digest(package) == cells.SOURCE_DIGEST
    (package / name).parent.mkdir(parents=True, exist_ok=True)
    with (package / name).open("a") as file:
        file.write("\n")
    assert cells.source_digest(package) != cells.SOURCE_DIGEST


def test_another_version_of_numpy_recomputes_cells(tmp_path, monkeypatch):
    run = store(tmp_path / "run", arrays(states=10, rollouts=4))
    analysed(run, folds=3)
    count = len(list((run.path / "cache/cells").iterdir()))
    monkeypatch.setattr("numpy.__version__", "2.99.0")
    analysed(run, folds=3)
    assert len(list((run.path / "cache/cells").iterdir())) == 2 * count


def test_a_worker_with_other_code_computes_nothing(tmp_path):
    run = store(tmp_path / "run", arrays(states=10, rollouts=4))
    task = run.path, run.fingerprint, {}, {}, cells.Cell("probes", Point("native", "reasoning", 2))
    assert cells.compute_on_worker(cells.SOURCE_DIGEST, *task).results
    with pytest.raises(ProbekitError, match="Install the same"):
        cells.compute_on_worker("another digest", *task)
