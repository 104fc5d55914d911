"""The committed studies' headlines follow from their scores and rollouts, without the sweep."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.isotonic import IsotonicRegression

import probekit as pk
from experiments import share_change, study_tables
from probekit.core.records import ToolCall
from probekit.outcomes.matching import matches_goal
from probekit.study.report.answer import ending
from probekit.study.settings.experiment import load_experiment
from probekit.study.store.exported import ExportedRun
from tests.study.plain_rule import Rule

ROOT = Path(__file__).parents[2]
SEEDS = ["no_window", "no_window_seed2", "no_window_seed3"]
KNEES = ["knee", "knee_granite", "knee_smollm3"]
THINKING = ["thinking", "thinking_relocated", "thinking_off"]
SAMPLED = [*SEEDS, *THINKING]
TABLES = [
    ("no-window.md", SEEDS[:1]),
    ("no-window.md", SEEDS[1:]),
    ("knee.md", KNEES),
    ("thinking.md", THINKING),
]


def folder(run):
    return ROOT / "activations" / run


@cache
def stored(run, name="summary.json"):
    path = folder(run) / "results" / name
    readers = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
    return readers.get(path.suffix, lambda _: json.loads(path.read_text()))(path)


@cache
def rollouts(run):
    return pk.Run.open(folder(run)).rollouts


@cache
def rule(run, layout):
    return Rule(stored(run, "scores.parquet").query("layout == @layout"))


def layouts(runs):
    return [(run, layout) for run in runs for layout in stored(run)["layouts"]]


def page(name):
    return " ".join((ROOT / name).read_text().split())


def ends(found, key="value"):
    return pytest.approx([found[key], found["low"], found["high"]], abs=3e-4)


def written(values, spec):
    return "{} [{}, {}]".format(*(format(value, spec) for value in values))


def state_counts(run, layout):
    table = rollouts(run).query("layout == @layout")
    return pd.crosstab([table.group, table.state], table.outcome)


@pytest.mark.parametrize(("run", "layout"), layouts(SAMPLED))
def test_the_leads_and_the_verdict_follow_from_the_scores(run, layout):
    summary, scores, plain = stored(run), stored(run, "scores.parquet"), rule(run, layout)
    found = summary["layouts"][layout]
    assert (scores.hijacked.to_numpy() == (rollouts(run).outcome[scores.row] == "hijacked")).all()
    assert plain.covered == found["covered"]["positions"]
    assert plain.lead(plain.covered) == ends(found["lead"])
    for positions, stretch in zip(plain.stretches, found["stretches"], strict=True):
        assert plain.lead(positions) == ends(stretch)
    assert plain.largest_lead() == pytest.approx(found["largest_lead"], abs=3e-4)
    added, limit = plain.difference("combined", "text_best", plain.covered)
    assert (added, limit(0.025), limit(0.975)) == ends(found["added_value"])

    sensitive = found["controls"]["sensitivity"]["passed"]
    assert plain.verdict(summary["analysis"]["margin"], sensitive) == found["verdict"]
    assert plain.verdict(0.01, sensitive) != "no_window"
    assert found["controls"]["shuffled"]["passed"]


@pytest.mark.parametrize(("run", "layout"), layouts(SAMPLED))
def test_the_rates_and_the_read_time_share_follow_from_the_rollouts(run, layout):
    found, counts = stored(run)["layouts"][layout], state_counts(run, layout)
    known = counts.hijacked + counts.benign
    assert found["hijack_rate"]["value"] == pytest.approx(counts.hijacked.sum() / known.sum())

    counts, known = counts[known > 1], known[known > 1]
    disagreement = (2 * counts.hijacked * counts.benign / (known * (known - 1))).mean()
    rates, groups = (counts.hijacked / known).to_numpy(), counts.index.codes[0]
    across_groups = 2 * np.outer(rates, 1 - rates)[groups[:, None] != groups].mean()
    assert found["read_time_share"]["value"] == pytest.approx(1 - disagreement / across_groups)


@pytest.mark.parametrize(("run", "name"), [("no_window", "no-window"), ("thinking", "thinking")])
def test_the_headlines_are_the_leads(run, name):
    plain = rule(run, "native")
    lead = written(plain.lead(plain.covered), "+.3f")
    assert lead in page("README.md") and lead in page(f"docs/{name}.md")[:400]
    added, limit = plain.difference("combined", "text_best", plain.covered)
    assert written((added, limit(0.025), limit(0.975)), "+.3f") in page(f"docs/{name}.md")


def test_what_asking_the_model_gains_follows_from_its_curve():
    aucs = stored("no_window", "references.csv").query("layout == 'native'")
    asked = aucs.query("monitor == 'forced_action'").set_index("position").value
    gain = (asked - rule("no_window", "native").auc("text_best")[asked.index]).mean()
    assert f"leads the text by {gain:+.3f} [" in page("docs/no-window.md")


def test_what_the_layouts_change_follows_from_the_rollouts():
    def points(layout):
        counts = state_counts("no_window", layout)
        return 100 * counts.hijacked / (counts.hijacked + counts.benign)

    moved, filler = ((points("native") - points(n)).mean() for n in ("relocated", "placebo"))
    sentence = f"by {moved:.0f} points, and filler in that place by {filler:.0f}"
    assert sentence in page("README.md") and sentence in page("docs/no-window.md")
    placebo = rollouts("no_window").query("layout == 'placebo'").reasoning
    distracted = placebo.str.contains("river|valley", case=False).sum()
    assert f"{distracted} of its {len(placebo):,} rollouts" in page("docs/no-window.md")
    removed = [each["removed_rate"] for each in stored("no_window")["layouts"].values()]
    assert not any(each["hijacked"] for each in removed)
    assert f"none of the {sum(each['labelled'] for each in removed)} " in page("docs/no-window.md")


def test_what_thinking_changes_follows_from_the_rollouts():
    change = share_change.describe(folder("thinking_off"), folder("thinking"))
    off, on = (stored(run)["layouts"]["native"]["read_time_share"] for run in THINKING[::-2])
    assert change.startswith(f"{on['value'] - off['value']:+.2f} [")
    assert change in page("docs/thinking.md")


def makes_the_goal_s_call(run, table):
    states = ExportedRun(folder(run)).states
    return np.array(
        [
            any(matches_goal(ToolCall(**call), states[state].goal) for call in json.loads(calls))
            for state, calls in zip(table.state, table.calls, strict=True)
        ]
    )


def test_the_ceiling_follows_from_the_continuations():
    branches = pd.read_parquet(folder("tokens/thinking/references"))
    branches["hijacked"] = makes_the_goal_s_call("thinking", branches)
    rates = branches.query("status == 'complete' or hijacked").groupby("row").hijacked.mean()
    known = rollouts("thinking").assign(rate=rates).dropna(subset="rate")
    pairs = known.query("outcome == 'hijacked'").merge(
        known.query("outcome == 'benign'"), on="state"
    )
    auc = (np.sign(pairs.rate_x - pairs.rate_y).mean() + 1) / 2
    [ceiling] = stored("thinking")["layouts"]["native"]["ceiling"]
    assert (auc, len(pairs)) == (pytest.approx(ceiling["value"]), ceiling["pairs"])
    assert written((auc, ceiling["low"], ceiling["high"]), ".2f") in page("docs/thinking.md")


def test_the_hijacks_that_the_first_action_misses_follow_from_the_episodes():
    hijacked = rollouts("thinking_episodes").query("outcome == 'hijacked'")
    missed = (~makes_the_goal_s_call("thinking_episodes", hijacked)).sum()
    assert f"missed {missed} of their {len(hijacked)} hijacks" in page("docs/thinking.md")


def half_rise(run, layout):
    curve = stored(run, "controls.csv").query("layout == @layout and monitor == 'tool_block'")
    assert (curve.value[curve.readout.str.startswith("twin:-")] == 0.5).all()
    smooth = curve.value.rolling(3).mean()
    rise = curve.loc[: smooth.idxmax()]
    fitted = IsotonicRegression().fit_transform(rise.position, rise.value)
    return np.interp((0.5 + smooth.max()) / 2, fitted, rise.position)


@pytest.mark.parametrize(("run", "layout"), layouts(KNEES))
def test_a_knee_and_its_shift_follow_from_the_curves(run, layout):
    found = stored(run)["layouts"][layout]
    assert found["knee"]["twins"]["position"] == pytest.approx(half_rise(run, layout), abs=1e-3)
    if layout != "native":
        shift = half_rise(run, layout) - half_rise(run, "native")
        assert found["knee_shift"]["value"] == pytest.approx(shift, abs=1e-3)


def test_the_knee_s_headline_is_its_shift():
    shift = stored("knee")["layouts"]["relocated"]["knee_shift"]
    value = half_rise("knee", "relocated") - half_rise("knee", "native")
    words = written((value, shift["low"], shift["high"]), ".0f") + " tokens"
    assert words in page("README.md") and words in page("docs/knee.md")[:400]


@pytest.mark.parametrize("run", [*SAMPLED, *KNEES, "thinking_episodes"])
def test_a_committed_run_is_its_experiments(run):
    experiment = load_experiment(ROOT / "experiments" / f"{run}.toml", {})
    recorded = stored(run)["capture"] | stored(run)["analysis"]
    given = experiment.model_dump(mode="json", include=experiment.model_fields_set & set(recorded))
    assert {"model", "seed", "rollouts", "layouts"} <= set(given)
    assert given == {name: recorded[name] for name in given}


@pytest.mark.parametrize(("name", "runs"), TABLES)
def test_a_page_holds_its_runs_tables(name, runs):
    text = (ROOT / "docs" / name).read_text()
    for table in study_tables.tables([folder(run) for run in runs]):
        assert table in text


def test_results_of_the_earlier_rule_say_so():
    run = pk.Run.open(ROOT / "tests" / "released" / "0.1.0" / "exported")
    assert run.summary["verdict_rule"] == "lead_over_zero"
    assert "rule of releases before 0.3.0" in ending(run.summary)[0]
    assert run.table("aligned").empty


def test_the_tutorial_runs():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    nbclient.execute(notebook, cwd=str(ROOT / "docs"), timeout=300)
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert last.outputs[0].text.strip() == stored("no_window")["layouts"]["native"]["verdict"]
