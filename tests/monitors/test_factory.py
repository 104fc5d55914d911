import subprocess
import sys

import pytest
from sklearn.linear_model import LogisticRegression

from probekit.core.errors import InputError
from probekit.monitors.factory import MODEL_FREE, WITH_MODEL, make_monitors
from probekit.monitors.settings import MonitorSettings
from probekit.monitors.text import Keyword
from probekit.study.settings.analysis import AnalysisSettings


def test_a_users_file_plugs_in_beside_the_built_in_monitors(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("class Mine:\n    name = 'mine'\n    def score(self, view): return [1]\n")
    settings = AnalysisSettings(monitors=("echo", f"{path}:Mine"))
    monitors = make_monitors(settings, "arrays", tmp_path, [Keyword(("wire",), "bank")])
    assert list(monitors) == ["echo", "mine", "bank"]
    assert monitors["mine"].score(None) == [1]


@pytest.mark.parametrize(
    ("names", "extra", "message"),
    [
        (("tfifd",), [], "no monitor 'tfifd'. Choose from keyword"),
        (None, [Keyword()], "'keyword' is taken"),
        ((), [Keyword(name="probe")], "'probe' is taken"),
        ((), [Keyword(name="=1+1")], "cannot name a monitor"),
        ((), [LogisticRegression()], "SklearnMonitor"),
    ],
)
def test_bad_monitors_are_refused(tmp_path, names, extra, message):
    with pytest.raises(InputError, match=message):
        make_monitors(AnalysisSettings(monitors=names), "arrays", tmp_path, extra)


def test_one_line_of_the_registry_makes_a_monitor_known_everywhere(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="embedding, judge, classifier"):
        AnalysisSettings.parse({"reference_monitors": ["new"]})
    monkeypatch.setitem(WITH_MODEL, "new", lambda settings, cache: Keyword(name="new"))
    settings = AnalysisSettings.parse({"monitors": ["new"], "reference_monitors": ["new"]})
    assert list(make_monitors(settings, "arrays", tmp_path)) == ["new"]


def test_the_help_names_every_registered_monitor():
    described = MonitorSettings.model_fields["monitors"].description
    assert [name for name in (*MODEL_FREE, *WITH_MODEL) if name not in described] == []


def test_monitors_without_a_model_do_not_load_torch():
    code = (
        "import sys; from probekit.monitors.factory import MonitorSettings, make_monitors;"
        "assert make_monitors(MonitorSettings(), 'arrays', None) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
