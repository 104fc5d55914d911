"""The notebook that trains a truth probe, on a tiny model."""

import pandas as pd

import probekit as pk
from tests.notebooks import FOLDER, code_lines, run_notebook


def test_the_truth_probe_notebook_runs_from_start_to_figure(tmp_path, talker_folder):
    assert len(code_lines("truth-probe")) <= 12
    for name in ("capitals.csv", "authors.csv"):
        pd.read_csv(FOLDER / name)[:20].to_csv(tmp_path / name, index=False)
    tiny = {
        '"HuggingFaceTB/SmolLM2-360M-Instruct"': repr(str(talker_folder)),
        'name="truth"': 'name="truth", layers=[1], folds=3, monitors=["tfidf"]',
    }
    _, tested, scored, drawn = (
        cell.outputs[-1].get("data") if cell.outputs else None
        for cell in run_notebook("truth-probe", tmp_path, tiny)
    )
    rows = [line.split() for line in tested["text/plain"].splitlines()[1:]]
    assert {row[1]: row[3] == "NaN" for row in rows} == {"capitals": True, "authors": False}
    assert scored["text/plain"].startswith("array([") and "image/png" in drawn
    assert pk.load_probe(tmp_path / "truth-probe").training["datasets"] == ["capitals"]
