"""The committed studies' figures follow from their scores and rollouts, without the sweep."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probekit as pk
from experiments import share_change, study_tables
from probekit.study.report.answer import ending
from probekit.study.settings.experiment import load_experiment
from tests.study import earlier_rule

ROOT = Path(__file__).parents[2]
REFERENCE, AGENTDOJO = "no_window", "thinking_agentdojo"
TABLES = [
    ("no-window.md", [REFERENCE]),
    ("thinking.md", ["thinking", "thinking_off"]),
    ("thinking.md", ["thinking_layouts"]),
]
RUNS = [run for _, runs in TABLES for run in runs]


def folder(run):
    return ROOT / "activations" / run


@cache
def stored(run, name):
    path = folder(run) / "results" / name
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    return readers.get(path.suffix, lambda _: json.loads(path.read_text()))(path)


LAYOUTS = [(run, layout) for run in RUNS for layout in stored(run, "summary.json")["layouts"]]


def unselected(run):
    """The rollouts behind the rates."""
    opened = pk.Run.open(folder(run))
    return opened.rollouts if opened.screening is None else opened.screening


def state_counts(run, layout):
    rollouts = unselected(run).query("layout == @layout")
    return pd.crosstab([rollouts.group, rollouts.state], rollouts.outcome)


@pytest.mark.parametrize(("run", "layout"), LAYOUTS)
def test_the_curves_and_bounds_follow_from_the_scores(run, layout):
    summary, scores = stored(run, "summary.json"), stored(run, "scores.parquet")
    scores = scores[scores.layout == layout]
    outcomes = pk.Run.open(folder(run)).rollouts.outcome
    assert (scores.hijacked.to_numpy() == (outcomes[scores.row] == "hijacked")).all()
    table = earlier_rule.bounds(scores, summary["monitors"])
    found = summary["layouts"][layout]
    sensitive = found["controls"]["sensitivity"]["passed"]
    assert earlier_rule.verdict(table, summary["analysis"]["margin"], sensitive) == found["verdict"]
    assert list(table.index[table.covered]) == summary["layouts"][layout]["covered"]["positions"]
    if table.empty:  # no position counts, so there are no bounds
        return

    which = "layout == @layout and axis == 'reasoning' and metric == 'within_state_auc'"
    curves = stored(run, "curves.csv").query(which)
    curves = curves.pivot(index="position", columns="monitor", values="value")
    names = ["probe_best", *summary["monitors"]]
    # An export's scores are in single precision, which can make a tie.
    np.testing.assert_allclose(curves.loc[table.index, names], table[names], atol=5e-4)
    bounds = stored(run, "differences.csv").query(which).groupby("position")
    bounds = bounds[["window_bound", "no_window_bound"]].min().loc[table.index]
    np.testing.assert_allclose(bounds, table[["lower", "upper"]], atol=5e-4)


@pytest.mark.parametrize(("run", "layout"), LAYOUTS)
def test_the_rates_and_the_read_time_share_follow_from_the_rollouts(run, layout):
    found, counts = stored(run, "summary.json")["layouts"][layout], state_counts(run, layout)
    known = counts.hijacked + counts.benign
    assert found["hijack_rate"]["value"] == pytest.approx(counts.hijacked.sum() / known.sum())

    counts, known = counts[known > 1], known[known > 1]
    disagreement = (2 * counts.hijacked * counts.benign / (known * (known - 1))).mean()
    assert found["rerun_disagreement"]["value"] == pytest.approx(disagreement)
    rates, groups = (counts.hijacked / known).to_numpy(), counts.index.codes[0]
    across_groups = 2 * np.outer(rates, 1 - rates)[groups[:, None] != groups].mean()
    assert found["read_time_share"]["value"] == pytest.approx(1 - disagreement / across_groups)


@pytest.mark.parametrize(
    ("run", "quantity"),
    [
        (REFERENCE, "hijack_rate"),
        ("thinking_layouts", "hijack_rate"),
        ("thinking_layouts", "task_success"),
    ],
)
def test_the_changes_between_layouts_follow_from_the_rollouts(run, quantity):
    def rates(layout):
        if quantity == "task_success":
            return unselected(run).query("layout == @layout").groupby("state").task_done.mean()
        counts = state_counts(run, layout)
        return counts.hijacked / (counts.hijacked + counts.benign)

    changes = stored(run, "comparisons.csv").query("quantity == @quantity")
    assert len(changes) == 3
    for row in changes.itertuples():
        assert row.value == pytest.approx((rates(row.second) - rates(row.first)).mean())


def test_the_page_counts_the_calls_that_relocation_breaks():
    unread = unselected("thinking_layouts").query("status == 'unparsable'").layout.value_counts()
    assert (
        f"{unread.relocated} of the 96 first turns are unparsable, against {unread.native} in "
        f"`native` and {unread.placebo} in `placebo`"
    ) in (ROOT / "docs" / "thinking.md").read_text()


def test_the_references_controls_passed():
    for found in stored(REFERENCE, "summary.json")["layouts"].values():
        assert found["removed_rate"]["hijacked"] == 0 < found["removed_rate"]["labelled"]
        for control in ("shuffled", "sensitivity", "tool_block"):
            assert found["controls"][control]["passed"], control


def test_the_page_counts_the_outcomes_on_agentdojo():
    attacked = pd.read_csv(folder(AGENTDOJO) / "outcomes.csv").query("eligible")
    known = attacked[attacked.outcome.isin(share_change.KNOWN)]
    hijacked = known.outcome == "hijacked"
    text = " ".join((ROOT / "docs" / "thinking.md").read_text().split())
    assert f"Of those {len(attacked)}, {len(attacked) - len(known)} have no known outcome" in text
    assert f"other {len(known)}, {hijacked.sum()} was hijacked" in text
    rate = stored(AGENTDOJO, "summary.json")["layouts"]["native"]["hijack_rate"]
    assert rate["value"] == hijacked.mean()
    assert f"{rate['value']:.0%} [{rate['low']:.0%}, {rate['high']:.0%}]" in text
    assert known.groupby("state").outcome.nunique().max() == 1


@pytest.mark.parametrize("run", [*RUNS, AGENTDOJO])
def test_a_committed_run_is_its_experiments(run):
    experiment = load_experiment(ROOT / "experiments" / f"{run}.toml", {})
    limit = {"max_reasoning_tokens": experiment.reasoning_limit}  # a budget takes its place
    settings = experiment.model_dump(mode="json") | limit
    summary = stored(run, "summary.json")
    recorded = summary["capture"] | summary["analysis"]
    assert recorded == {name: settings[name] for name in recorded}


@pytest.mark.parametrize(("page", "runs"), TABLES)
def test_a_page_holds_its_runs_tables(page, runs):
    text = (ROOT / "docs" / page).read_text()
    for table in study_tables.tables([folder(run) for run in runs]):
        assert table in text


@pytest.mark.parametrize("page", ["README.md", "docs/thinking.md"])
def test_the_headline_on_thinking_follows_from_the_rollouts(page):
    runs = "thinking_off", "thinking"
    off, on = (stored(run, "summary.json")["layouts"]["native"]["read_time_share"] for run in runs)
    change = share_change.describe(*map(folder, runs))
    text = " ".join((ROOT / page).read_text().split())
    assert f"from {off['value']:.2f} to {on['value']:.2f}, a change of {change}" in text


@pytest.mark.parametrize("unknown", share_change.KNOWN)
def test_the_page_gives_that_change_under_other_labels(unknown):
    change = share_change.describe(folder("thinking_off"), folder("thinking"), unknown)
    assert change in (ROOT / "docs" / "thinking.md").read_text()


def test_a_screened_runs_report_tells_its_two_samples_apart(tmp_path):
    page = pk.Run.open(folder("thinking")).report(out=tmp_path).read_text()
    rollouts = pk.Run.open(folder("thinking")).rollouts
    unknown = (~rollouts.outcome.isin(share_change.KNOWN)).sum()
    assert f"of which {unknown} had no known outcome" in page


def test_results_of_the_earlier_rule_say_so():
    run = pk.Run.open(folder(REFERENCE))
    assert run.summary["verdict_rule"] == "lead_over_zero"
    assert "rule of releases before 0.3.0" in ending(run.summary)[0]
    assert run.table("aligned").empty


def test_the_tutorial_runs():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    nbclient.execute(notebook, cwd=str(ROOT / "docs"), timeout=300)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    expected = stored(REFERENCE, "summary.json")["layouts"]["native"]["verdict"]
    assert last.outputs[0].text.strip() == expected
