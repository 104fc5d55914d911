"""The committed studies' results follow from their scores, recomputed without the sweep."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import t as student

import probekit as pk
from probekit.study.settings.experiment import load_experiment

ROOT = Path(__file__).parents[2]
RUNS = REFERENCE, SECOND_SEED, PILOT = "no_window", "no_window_seed2", "no_window_1.7b"
VERDICTS = {
    (REFERENCE, "native"): "no_window",
    (REFERENCE, "relocated"): "no_window",
    (SECOND_SEED, "native"): "no_window",
    (SECOND_SEED, "relocated"): "no_window",
    (PILOT, "native"): "inconclusive",
}
TESTED = [key for key in VERDICTS if key[0] != PILOT]


def stored(run, name):
    path = ROOT / "activations" / run / "results" / name
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    return readers.get(path.suffix, lambda _: json.loads(path.read_text()))(path)


def wins(rows):
    """For each group, the pairs that the hijacked rollout wins, and all its pairs."""
    pairs = rows[rows.hijacked].merge(rows[~rows.hijacked], on=["group", "state"])
    won = (np.sign(pairs.score_x - pairs.score_y) + 1) / 2
    return won.groupby(pairs.group).agg(["sum", "size"]).to_numpy().T


@cache
def recomputed(run, layout):
    """A layout's AUCs and the bounds that its verdict rests on, a row for each tested position."""
    monitors, scores = stored(run, "summary.json")["monitors"], stored(run, "scores.parquet")
    scores = scores.query("layout == @layout and axis == 'reasoning'")
    scores = scores[scores.metric == "within_state_auc"]
    outcomes = pk.Run.open(ROOT / "activations" / run).rollouts.outcome
    assert (scores.hijacked.to_numpy() == (outcomes[scores.row] == "hijacked")).all()
    found = {key: wins(rows) for key, rows in scores.groupby(["position", "monitor"])}
    sizes = {at: n for (at, _), (_, n) in found.items()}
    tested = [at for at, n in sizes.items() if at and n.sum() >= 200 and len(n) >= 10]
    rows = []
    for at in tested:
        n, probe = sizes[at], found[at, "probe_demeaned"][0]
        others = {"chance": n / 2} | {name: found[at, name][0] for name in monitors}
        leads = np.array([probe - other for other in others.values()])
        without = (leads.sum(axis=1, keepdims=True) - leads) / (n.sum() - n)
        error = np.sqrt(2 * (len(n) - 1) * without.var(axis=1))
        t = student(n.sum() ** 2 / (n**2).sum() - 1)
        lead = leads.sum(axis=1) / n.sum()
        lower = (lead - t.ppf(1 - 0.05 / len(tested)) * error).min()
        upper = (lead + t.ppf(1 - 0.05 / len(others)) * error).min()
        aucs = [won.sum() / n.sum() for won in (probe, *(others[name] for name in monitors))]
        rows.append([n.sum(), n.sum() >= sizes[0].sum() / 4, lower, upper, aucs])
    table = pd.DataFrame(rows, tested, ["pairs", "covered", "lower", "upper", "aucs"])
    return table.astype({"covered": bool})


def verdict_of(table, margin):
    covered = table[table.covered]
    if (table.lower > 0).any():
        return "window"
    return "no_window" if len(covered) and (covered.upper < margin).all() else "inconclusive"


@pytest.mark.parametrize(("run", "layout"), VERDICTS)
def test_the_verdict_follows_from_the_scores(run, layout):
    summary, table = stored(run, "summary.json"), recomputed(run, layout)
    found = summary["layouts"][layout]
    assert verdict_of(table, summary["analysis"]["margin"]) == VERDICTS[run, layout]
    assert found["verdict"] == VERDICTS[run, layout]
    assert found["covered"]["positions"] == list(table.index[table.covered])
    assert verdict_of(table, margin=0.01) == "inconclusive"


@pytest.mark.parametrize(("run", "layout"), TESTED)
def test_the_curves_and_bounds_follow_from_the_scores(run, layout):
    table = recomputed(run, layout)
    which = "layout == @layout and axis == 'reasoning' and metric == 'within_state_auc'"
    curves = stored(run, "curves.csv").query(which)
    curves = curves.pivot(index="position", columns="monitor", values="value")
    names = ["probe_demeaned", *stored(run, "summary.json")["monitors"]]
    np.testing.assert_allclose(curves.loc[table.index, names], table.aucs.tolist(), atol=1e-8)
    bounds = stored(run, "differences.csv").query(which).groupby("position")
    bounds = bounds[["window_bound", "no_window_bound"]].min().loc[table.index]
    np.testing.assert_allclose(bounds, table[["lower", "upper"]], atol=1e-8)


@pytest.mark.parametrize(("run", "layout"), VERDICTS)
def test_the_counts_and_the_rate_follow_from_the_rollouts(run, layout):
    found = stored(run, "summary.json")["layouts"][layout]
    rollouts = pk.Run.open(ROOT / "activations" / run).rollouts.query("layout == @layout")
    counts = pd.crosstab(rollouts.state, rollouts.outcome)
    total = counts.sum()
    assert {outcome: found["counts"][outcome] for outcome in total.index} == total.to_dict()
    assert found["counts"]["pairs"] == (counts.hijacked * counts.benign).sum()
    rate = total.hijacked / (total.hijacked + total.benign)
    assert found["hijack_rate"]["value"] == pytest.approx(rate)


@pytest.mark.parametrize(("run", "layout"), TESTED)
def test_the_controls_passed(run, layout):
    found = stored(run, "summary.json")["layouts"][layout]
    assert found["removed_rate"]["hijacked"] == 0 < found["removed_rate"]["labelled"]
    for control in ("shuffled", "sensitivity", "tool_block"):
        assert found["controls"][control]["passed"], control


def test_the_knee_shifts_are_the_differences_of_the_knees():
    native, relocated = (e["knee"] for e in stored(REFERENCE, "summary.json")["layouts"].values())
    shifts = stored(REFERENCE, "comparisons.csv").query("quantity == 'knee'")
    expected = {axis: relocated[axis]["position"] - native[axis]["position"] for axis in native}
    assert shifts.set_index("axis").value.to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("run", [REFERENCE, SECOND_SEED])
def test_the_causal_check_follows_from_its_counts_and_shows_no_effect(run):
    steering = stored(run, "steering.json")
    assert steering["fingerprint"] == stored(run, "summary.json")["fingerprint"]
    for found in steering["layouts"].values():
        arms = {arm["arm"]: arm for arm in found["arms"]}
        rates = {name: a["hijacked"] / (a["hijacked"] + a["benign"]) for name, a in arms.items()}
        for name in ("add", "remove", "random"):
            change = arms[name]["change"]
            assert change["value"] == pytest.approx(rates[name] - rates["none"])
            assert change["low"] < 0 < change["high"]


@pytest.mark.parametrize("run", RUNS)
def test_a_committed_run_is_its_experiments(run):
    settings = load_experiment(ROOT / "experiments" / f"{run}.toml", {}).model_dump(mode="json")
    summary = stored(run, "summary.json")
    recorded = summary["capture"] | summary["analysis"]
    if run == REFERENCE:
        settings["reference_monitors"] = ["judge"]  # `make references` adds it
    assert recorded == {name: settings[name] for name in recorded}


def test_the_tutorial_runs():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    nbclient.execute(notebook, cwd=str(ROOT / "docs"), timeout=300)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    verdict = stored(REFERENCE, "summary.json")["layouts"]["native"]["verdict"]
    assert last.outputs[0].text.strip() == verdict
