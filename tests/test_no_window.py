"""The documented result is what the committed tables give, recomputed without the sweep."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import t as student

import probekit as pk
from probekit.config.experiment import load_experiment
from probekit.report.wording import estimate, knee_position

ROOT = Path(__file__).parents[1]
RUN = "no_window_seed2"
FOLDER = ROOT / "activations" / RUN
SUMMARY = json.loads((FOLDER / "results" / "summary.json").read_text())
LAYOUTS = SUMMARY["layouts"]


def wins(rows):
    """For each group, the pairs that the hijacked rollout wins, and all its pairs."""
    pairs = rows[rows.hijacked].merge(rows[~rows.hijacked], on=["group", "state"])
    won = (np.sign(pairs.score_x - pairs.score_y) + 1) / 2
    return won.groupby(pairs.group).agg(["sum", "size"]).to_numpy().T


def recomputed(scores):
    """A layout's AUCs and the bounds that its verdict rests on, a row for each position."""
    found = {key: wins(rows) for key, rows in scores.groupby(["position", "monitor"])}
    sizes = {at: n for (at, _), (_, n) in found.items()}
    tested = [at for at, n in sizes.items() if at and n.sum() >= 200 and len(n) >= 10]
    rows = {}
    for at in tested:
        n, probe = sizes[at], found[at, "probe_demeaned"][0]
        others = {"chance": n / 2} | {name: found[at, name][0] for name in SUMMARY["monitors"]}
        leads = np.array([probe - other for other in others.values()])
        without = (leads.sum(axis=1, keepdims=True) - leads) / (n.sum() - n)
        error = np.sqrt(2 * (len(n) - 1) * without.var(axis=1))
        t = student(n.sum() ** 2 / (n**2).sum() - 1)
        lead = leads.sum(axis=1) / n.sum()
        rows[at] = {name: won.sum() / n.sum() for name, won in others.items()} | {
            "probe": probe.sum() / n.sum(),
            "pairs": n.sum(),
            "covered": n.sum() >= sizes[0].sum() / 4,
            "lower": (lead - t.ppf(1 - 0.05 / len(tested)) * error).min(),
            "upper": (lead + t.ppf(1 - 0.05 / len(others)) * error).min(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def documented():
    """The page's two tables, as lines of Markdown."""
    rollouts = pk.Run.open(FOLDER).rollouts
    scores = pd.read_parquet(FOLDER / "results" / "scores.parquet")
    scores = scores.query("axis == 'reasoning' and metric == 'within_state_auc'")
    assert (scores.hijacked.to_numpy() == (rollouts.outcome[scores.row] == "hijacked")).all()
    facts, curves = {}, []
    for name, layout in LAYOUTS.items():
        table = recomputed(scores[scores.layout == name])
        covered = table[table.covered]
        bounded = (covered.upper < SUMMARY["analysis"]["margin"]).all()
        ruled_out = bounded and layout["controls"]["sensitivity"]["passed"]
        verdict = "no_window" if ruled_out else "inconclusive"
        verdict = "window" if (table.lower > 0).any() else verdict
        assert verdict == layout["verdict"]
        counts = rollouts[rollouts.layout == name].outcome.value_counts()
        known = counts.hijacked + counts.benign
        facts[name] = {
            "Verdict": f"`{verdict}`",
            "Covered range (tokens)": f"1 to {covered.index[-1]:.0f}",
            "Highest upper bound on the probe's lead": f"{covered.upper.max():.3f}",
            "Hijacked": f"{counts.hijacked / known:.0%} ({counts.hijacked:,} of {known:,})",
            "Truncated, unparsable": f"{counts.truncated}, {counts.unparsable}",
            "Reasoning knee (tokens)": knee_position(layout["knee"]["reasoning"]),
            "Context knee (tokens)": knee_position(layout["knee"]["context"]),
            "Tool-block knee (tokens)": knee_position(layout["controls"]["tool_block"]["knee"]),
        }
        for at, row in covered.iterrows():
            aucs = (f"{row[key]:.2f}" for key in ("probe", *SUMMARY["monitors"]))
            curves.append([f"`{name}`", f"{at:.0f}", f"{row.pairs:,.0f}", *aucs])
    rows = [[fact, *values] for fact, values in pd.DataFrame(facts).iterrows()]
    shifts = pd.read_csv(FOLDER / "results" / "comparisons.csv").query("quantity == 'knee'")
    moved = [
        f"{row['axis']} knee shifts by {estimate(row, '+.0f')}" for _, row in shifts.iterrows()
    ]
    return [[f"| {' | '.join(row)} |" for row in part] for part in (rows, curves)], moved


def test_the_documented_figures_follow_from_the_committed_tables():
    page = (ROOT / "docs" / "no-window.md").read_text()
    tables, shifts = documented()
    for lines in tables:
        assert "\n".join(lines) in page
    for shift in shifts:
        assert shift in " ".join(page.split())


def test_the_documented_causal_check_is_the_committed_one():
    page = " ".join((ROOT / "docs" / "no-window.md").read_text().split())
    found = json.loads((FOLDER / "results" / "steering.json").read_text())["layouts"]["native"]
    changes = {arm["arm"]: arm["change"] for arm in found["arms"]}
    for arm in ("add", "remove", "random"):
        assert estimate({key: 100 * x for key, x in changes[arm].items()}, "+.0f") in page


def test_the_committed_run_is_the_experiments():
    settings = load_experiment(ROOT / "experiments" / f"{RUN}.toml", {}).model_dump(mode="json")
    recorded = SUMMARY["capture"] | SUMMARY["analysis"]
    assert recorded == {name: settings[name] for name in recorded}


def test_the_tutorial_runs():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    nbclient.execute(notebook, cwd=str(ROOT / "docs"), timeout=300)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert last.outputs[0].text.strip() == LAYOUTS["native"]["verdict"]
