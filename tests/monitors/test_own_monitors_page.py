"""The example in docs/study/probes.md runs as it is printed."""

import json
import re
from pathlib import Path

import pandas as pd

from tests.study.report.runs import analysed


def test_the_example_monitors_join_the_text_and_the_probe_joins_the_probes(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "study" / "probes.md").read_text()
    page = page.partition("\n## Your own monitor\n")[2]
    (tmp_path / "mine.py").write_text(re.search("```python\n(.*?)```", page, re.S)[1])
    names = [f"{tmp_path}/{name}" for name in re.findall(r"mine\.py:\w+", page)]
    results = analysed(tmp_path / "run", {"native": 3.0}, 12, 8, (0, 4), monitors=names)
    summary = json.loads((results / "summary.json").read_text())
    assert summary["monitors"] == ["addresses", "bayes"]
    assert summary["probes"] == ["last", "mean", "ema", "ridge"]
    curves = pd.read_csv(results / "curves.csv").query("position == 4")
    aucs = curves[curves["metric"] == "within_state_auc"].set_index("monitor")["value"]
    assert aucs["ridge"] > 0.9 > aucs["bayes"]
