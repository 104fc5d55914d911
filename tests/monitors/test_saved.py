import json

import numpy as np
import pytest

import probekit as pk
from probekit.core.errors import InputError
from probekit.monitors.saved import SavedProbe
from probekit.stats.auc import within_state_auc
from probekit.study.analysis.saved_probes import fit_probe
from probekit.study.settings.analysis import AnalysisSettings
from tests.study.analysis.worlds import arrays, store

MANIFEST = {"model": {"name": "m", "fingerprint": "abc"}, "settings": {"site": "block"}}


@pytest.fixture
def folder(tmp_path):
    SavedProbe(np.ones(3), 1.0, "probe", 2, MANIFEST["model"], {"site": "block"}, {}).save(tmp_path)
    return tmp_path


@pytest.mark.parametrize("demean", [False, True])
def test_a_saved_probe_reads_the_signal_in_fresh_data(tmp_path, demean):
    run = store(tmp_path / "run", arrays(states=20, signal=2), model="m")
    fitted = fit_probe(run, AnalysisSettings(), position=4, demean=demean)
    fitted.save(tmp_path / "probe")
    probe, (hidden, table) = pk.load_probe(tmp_path / "probe"), arrays(signal=2, seed=5)
    scores = probe.score(hidden[:, 2, probe.layer])
    assert (scores == fitted.score(hidden[:, 2, 1])).all()
    assert within_state_auc(table["outcome"], scores, table["state"]) > 0.85


def test_the_same_weights_are_accepted_under_another_name(folder):
    probe = pk.load_probe(folder)
    probe.check(MANIFEST | {"model": {"name": "moved", "fingerprint": "abc"}})
    assert probe.score([1, 2, 3]) == 7
    with pytest.raises(InputError, match="reads 3 dimensions"):
        probe.score([[1, 2]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"name": "m", "fingerprint": "tuned"}}, "different model"),
        ({"model": {"name": "other"}}, "different model"),
        ({"model": {}}, "an unnamed model"),
        ({"settings": {"site": "mlp"}}, "site = 'block'"),
    ],
)
def test_other_activations_are_refused(folder, change, message):
    with pytest.raises(InputError, match=message):
        pk.load_probe(folder).check(MANIFEST | change)


@pytest.mark.parametrize(
    ("change", "message"), [({"layer": 3}, "checksum"), ({"format_version": 2}, "version is 2")]
)
def test_a_changed_file_is_refused(folder, change, message):
    path = folder / "probe.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        pk.load_probe(folder)


@pytest.mark.parametrize(
    ("labels", "measure"), [({}, "concordance"), ({"classes": ["no", "yes"]}, "pooled_auc")]
)
def test_an_earlier_probe_of_numbers_names_its_concordance(tmp_path, labels, measure):
    training = {"layout": "text", "pooled_auc": {"value": 0.75}} | labels
    SavedProbe(np.ones(3), 1.0, "probe", 2, {"name": "m"}, {}, training, seen=[]).save(tmp_path)
    assert f"cross-validated {measure}: 0.750" in repr(pk.load_probe(tmp_path))
