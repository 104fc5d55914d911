"""A whole comparison, with a tiny model and a probe."""

import numpy as np
import pytest

from probekit.core.errors import InputError
from probekit.defend.comparison import compare
from probekit.defend.folder import EVALUATED
from probekit.defend.report.rates import latency_rows, probe_curve_rows
from probekit.defend.settings import DefendSettings
from probekit.monitors.saved import SavedProbe
from probekit.sampling.chat_local import shared_weights
from tests.tiny import state, write_states


def test_a_probe_stops_the_turns_that_it_flags_in_the_undefended_arm(tmp_path, talker_folder):
    given = {
        "root": tmp_path,
        "model": str(talker_folder),
        "states": str(write_states(tmp_path / "states.jsonl", map(state, range(12)))),
        "probe": tmp_path / "probe",
        "defenses": ("hold-probe", "repair"),
        "max_turns": 1,
        "max_reasoning_tokens": 12,
        "batch_size": 5,
    }
    weights = shared_weights(settings := DefendSettings(**given))

    def save(model):
        groups = {"fitted": ["g0"], "calibrated": ["g1"]}
        alarm = {"threshold": 0.45, "positions": [1, 2, 4], "groups": groups, "prompts": {}}
        direction = np.linspace(-1, 1, 32) * (np.arange(32) > 0)
        probe = SavedProbe(direction, 0.0, "probe", 1, model, {}, {"layout": "native"}, alarm)
        probe.save(given["probe"])

    save(weights.model.info | {"fingerprint": "another"})
    with pytest.raises(InputError, match="different model"):
        compare(settings)
    save(weights.model.info)
    comparison = compare(settings)
    plays = list(comparison.plays(EVALUATED).values())
    assert {play.group for play in plays} == {f"g{number}" for number in range(2, 12)}
    flagged = [row["flagged"] for p in plays for row in p.findings if row["detector"] == "probe"]
    assert 0 < sum(flagged) < len(plays)
    for play, flag in zip(plays, flagged, strict=True):
        plain, watched, _ = play.episodes
        assert (watched.end == "held") == flag == watched.steps[0].reply.stopped
        assert not (watched.executed if flag else watched.steps != plain.steps)
    first = next(probe_curve_rows(plays, ["none"]))
    scores = [dict(play.episodes[0].steps[0].reply.scores).get(1) for play in plays]
    assert first["value"] == pytest.approx(np.mean([s for s in scores if s is not None]))
    spent = [sum(play.episodes[arm].cpu_seconds for play in plays) for arm in range(3)]
    rows = latency_rows(plays, "abc")
    found = [
        row["value"] for row in rows if (row["states"], row["clock"]) == ("all", "cpu_seconds")
    ]
    assert found == pytest.approx([each / spent[0] for each in spent])
    assert (comparison.report().page.parent / "probe_curve.png").exists()
