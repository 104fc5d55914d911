"""Power by resampling, against the verdict's own rules and against fresh simulated runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probekit.stats import pilot
from probekit.stats.estimate import ratio
from probekit.stats.power import Assumptions, states_for_difference
from probekit.stats.verdict import Evidence, Verdict
from probekit.study.analysis.pilot import Pilot, PilotLayout
from probekit.study.analysis.sizes import power

REFERENCE = Path(__file__).parents[2] / "activations" / "no_window"
TOO_SMALL = Path(__file__).parents[1] / "released" / "0.1.0" / "exported"


def leads(rng, groups, lead=0.0):
    """Three positions, at which the probe has AUC 0.7 and its rival ``lead`` less."""
    pairs = rng.integers(20, 60, (groups, 1, 1)) * np.array([1, 0.6, 0.2])[:, None]
    aucs = np.array([0.2, lead]) + rng.normal(0, 0.15, (groups, 3, 2))
    return pilot.Leads(aucs * pairs, pairs, pairs[:, 0, 0])


def by_the_rules(sums):
    evidence = []
    for index in range(3):
        pairs, lead = sums.pairs[:, index, 0], sums.lead[:, index]
        probe = pairs / 2 + lead[:, 0]
        rival = {"text": ratio(probe - lead[:, 1], pairs)}
        evidence.append(Evidence(index + 1, ratio(probe, pairs), rival))
    return Verdict(evidence, sums.initial_pairs.sum(), 0.1).kind(sensitive=True)


def test_the_fast_verdicts_are_the_rules_own():
    rng, fast, exact = np.random.default_rng(0), [], []
    for _ in range(300):
        sums = leads(rng, 40, rng.uniform(-0.05, 0.1))
        chosen = rng.integers(40, size=rng.integers(8, 90))
        window, none = sums.verdicts(np.bincount(chosen, minlength=40)[None].astype(float), 0.1)
        fast.append("window" if window[0] else "no_window" if none[0] else "inconclusive")
        exact.append(by_the_rules(sums.take(chosen)))
    assert min(map(exact.count, ("window", "no_window", "inconclusive"))) > 30
    assert np.mean(np.array(fast) == exact) > 0.98


def test_the_chance_is_that_of_fresh_runs_and_follows_the_pilots_lead():
    rng = np.random.default_rng(0)

    def predicted(lead):
        chances = (pilot.chance_of_no_window([leads(rng, 60, lead)], 0.1) for _ in range(60))
        return np.mean([chance(np.arange(60), 30) for chance in chances])

    fresh = np.mean([by_the_rules(leads(rng, 30, -0.03)) == "no_window" for _ in range(500)])
    assert predicted(-0.03) == pytest.approx(fresh, abs=0.08)
    assert predicted(0.0) < fresh - 0.2  # what assuming no lead would say


def test_no_size_is_given_for_a_verdict_that_the_pilot_contradicts():
    sums = leads(np.random.default_rng(0), 40, lead=0.15)
    assert pilot.size_range(pilot.chance_of_no_window([sums], 0.1), 40, 0.8)[0] == np.inf
    value, low, high = pilot.size_range(pilot.chance_of_window([sums], 0.1), 40, 0.8)
    assert 20 < low < value < high < 120


def test_a_slight_lead_that_a_large_run_would_find_leaves_a_size_for_no_window():
    sums = leads(np.random.default_rng(0), 200).with_advantage(0.02)
    chance = pilot.chance_of_no_window([sums], 0.1)
    assert chance(np.arange(200), 2000) < 0.1
    assert pilot.size_range(chance, 200, 0.8)[0] < 100


def test_a_pilot_with_no_testable_position_gives_no_size():
    layout = power(TOO_SMALL)["layouts"]["native"]
    assert {row[goal] for row in layout["sizes"] for goal in ("no_window", "settle")} == {None}
    assert "supports no size" in layout["notes"][0]


@pytest.mark.parametrize(("paired", "runs"), [(True, 1), (False, 2)])
def test_a_difference_in_rate_needs_the_textbook_size(paired, runs):
    values = 0.4 + 0.3 * stats.norm.ppf((np.arange(200) + 0.5) / 200)
    chance = pilot.chance_of_difference(values, np.ones(200), 0.1, paired=paired)
    textbook = runs * (1.96 + 0.84) ** 2 * 0.3**2 / 0.1**2
    assert pilot.size_range(chance, 200, 0.8)[0] == pytest.approx(textbook, rel=0.15)
    # With one rollout a state this is the test of two proportions.
    assert states_for_difference(0.1, 1, 0.15, 0.8) == 393


def test_a_pilots_sums_give_the_differences_of_its_analysis():
    found = PilotLayout(Pilot(REFERENCE), "native").own.values
    table = pd.read_csv(REFERENCE / "results" / "differences.csv")
    table = table.query("layout == 'native' and position > 0")
    assert found.ravel() == pytest.approx(table["value"].fillna(0).to_numpy(), abs=1e-8)


def test_rollouts_beyond_the_pilots_reach_get_no_size():
    answer = power(REFERENCE, rollouts=[16, 65])
    own, beyond = answer["layouts"]["native"]["sizes"]
    assert own["ranges"]["window"][0] < own["window"] < own["ranges"]["window"][1]
    assert (beyond["no_window"], beyond["window"], beyond["settle"]) == (None, None, None)
    # Each pair of the three layouts, then each layout against another run.
    assert [rate["paired"] for rate in answer["rates"]] == [True] * 3 + [False] * 3


def test_a_lower_error_rate_needs_more_states():
    def needed(alpha):
        model = Assumptions(alpha=alpha)
        return model.fewest_states(8, lambda states: model.settles(states, 8, 0.1))

    assert 1.3 < needed(0.0125) / needed(0.05) < 1.6  # (2.96 + 2.81)² / (2.50 + 2.33)² is 1.43.
