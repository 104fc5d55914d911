"""The summary's lead and verdict, derived again from the stored scores, pair by pair."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import t as student

import probekit as pk
from experiments import verdict

POSITIONS = [1, 2, 3, 4, 5, 6, 7]


class Cue:
    name = "cue"

    def score(self, view):
        return [float(tokens[-1]) for tokens in view.tokens]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The probe leads a little, and rollouts end at different lengths."""
    rng, state = np.random.default_rng(0), np.arange(1200) // 12
    outcome = rng.random(1200) < 0.5
    hidden = rng.normal(size=(1200, 7, 1, 4))
    hidden[:, :, 0, 0] += 0.5 * outcome[:, None]
    cues = (rng.normal(size=(1200, 7)) + 0.75 * outcome[:, None]).round(5).astype(str)
    tokens = [row[:n] for row, n in zip(cues.tolist(), rng.integers(5, 12, 1200), strict=True)]
    rows = {"state": state, "group": state // 2, "outcome": outcome, "tokens": tokens}
    run = pk.Run.from_arrays(
        tmp_path_factory.mktemp("verdict") / "run",
        hidden=hidden,
        rollouts=pd.DataFrame(rows).assign(layout="x"),
        positions=POSITIONS,
    )
    run.analyze(monitors=[Cue()])
    return run


def lead_and_error(scores, positions):
    """The mean lead over these positions, its standard error, and the degrees of freedom."""
    rows = scores[scores["position"].isin(positions)]
    keys = ["monitor", "position", "group", "state"]
    pairs = rows[rows["hijacked"]].merge(rows[~rows["hijacked"]], on=keys)
    pairs["won"] = (np.sign(pairs["score_x"] - pairs["score_y"]) + 1) / 2

    def lead(kept):
        aucs = kept.groupby(["monitor", "position"])["won"].mean().groupby("monitor").mean()
        return aucs["probe_best"] - max(aucs["text_best"], 0.5)

    without = [lead(pairs[pairs["group"] != group]) for group in pairs["group"].unique()]
    shares = pd.crosstab(pairs["group"], pairs["position"], normalize="columns").mean(axis=1)
    error = np.sqrt(2 * (len(without) - 1) * np.var(without))
    return lead(pairs), error, 1 / (shares**2).sum() - 1


def test_the_lead_its_stretches_and_its_bound_follow_from_the_pairs(run):
    layout = run.summary["layouts"]["x"]
    scores = run.scores.query("monitor in ('probe_best', 'text_best')")
    assert [(each["start"], each["stop"]) for each in layout["stretches"]] == [
        (1, 3),
        (4, 5),
        (6, 7),
    ]
    bounds = []
    for found in [*layout["stretches"], layout["lead"] | {"start": 1, "stop": 7}]:
        value, error, freedom = lead_and_error(scores, range(found["start"], found["stop"] + 1))
        reach = student.ppf(0.975, freedom) * error
        expected = [value, value - reach, value + reach]
        assert [found[key] for key in ("value", "low", "high")] == pytest.approx(expected)
        bounds.append(value + student.ppf(0.95, freedom) * error)
    assert layout["largest_lead"] == pytest.approx(max(bounds[:3]))
    assert layout["verdict"] == ("no_window" if max(bounds[:3]) < 0.1 else "inconclusive")


def test_the_script_recomputes_the_verdict_and_notices_other_scores(run, tmp_path, capsys):
    assert verdict.main(run.path) == 0
    copy = shutil.copytree(run.path, tmp_path / "copy")
    scores = run.scores
    scores["score"] += 9 * (scores["hijacked"] & (scores["monitor"] == "probe_best"))
    scores.to_parquet(copy / "results" / "scores.parquet")
    assert verdict.main(copy) == 1
    assert "x: window" in capsys.readouterr().out
