"""Results of earlier releases are brought into today's form as they are read."""

import json
import shutil

import pytest

from probekit.study.analysis.summary_types import LayoutSummary, Summary
from probekit.study.report.results import Results
from tests.released.freeze import HERE


@pytest.mark.parametrize("run", ["0.1.0/captured", "0.1.0/exported", "0.2.0/captured"])
def test_a_summary_gains_todays_keys_and_keeps_its_findings(run):
    folder, first = HERE / run / "results", run.startswith("0.1.0")
    summary, stored = Results(folder).summary, json.loads((folder / "summary.json").read_text())
    documented = {"probes", "pooled_over", "soft_labels", "has_messages"} if first else set()
    assert Summary.__required_keys__ - summary.keys() == documented
    for name, layout in summary["layouts"].items():
        lacking = LayoutSummary.__required_keys__ - layout.keys()
        assert lacking == ({"task_success"} if first else set())
        was = stored["layouts"][name]
        assert not any(layout[key] for key in layout.keys() - was.keys())
        assert all(
            layout[key] == was[key] for key in was.keys() - {"counts", "knee", "assumptions"}
        )
        assert layout["counts"].items() >= was["counts"].items()


def test_steering_without_episodes_left_nothing_unfinished(tmp_path):
    folder = shutil.copytree(HERE / "0.1.0" / "exported" / "results", tmp_path / "results")
    stored = {"fingerprint": Results(folder).summary["fingerprint"]}
    stored["layouts"] = {"native": {"arms": [{"arm": "none"}, {"arm": "add", "unfinished": 2}]}}
    (folder / "steering.json").write_text(json.dumps(stored))
    assert [arm["unfinished"] for arm in Results(folder).steering["layouts"]["native"]["arms"]] == [
        0,
        2,
    ]
