"""Power by resampling, against the verdict's own rules and against fresh simulated runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from probekit.stats.estimate import ratio
from probekit.stats.power import (
    Assumptions,
    chance_of_difference,
    chance_of_verdict,
    size_range,
    states_for_difference,
)
from probekit.stats.verdict import Evidence, Verdict
from probekit.study.analysis.pilot import Pilot, PilotLayout
from probekit.study.analysis.sizes import power

REFERENCE = Path(__file__).parents[2] / "activations" / "no_window"
TOO_SMALL = Path(__file__).parents[1] / "released" / "0.1.0" / "exported"


def study(rng, groups, lead=0.0):
    """Five positions, at which the probe has AUC 0.8 and the text ``lead`` less."""
    pairs, evidence = rng.integers(20, 60, groups), []
    for position, share in enumerate([1, 0.9, 0.8, 0.6, 0.2], 1):
        aucs = np.array([[0.8], [0.8 - lead]]) + rng.normal(0, 0.11, (2, groups))
        evidence.append(
            Evidence(position, *(ratio(a * share * pairs, share * pairs) for a in aucs))
        )
    return Verdict(evidence, pairs.sum(), 0.1)


@pytest.mark.parametrize(
    ("goal", "lead"), [("no_window", 0.0), ("no_window", 0.03), ("window", 0.2)]
)
def test_the_chance_is_that_of_fresh_runs_under_the_rule(goal, lead):
    rng = np.random.default_rng(0)
    chances = (chance_of_verdict([study(rng, 80, lead)], goal) for _ in range(40))
    predicted = np.mean([chance(np.arange(80), 40) for chance in chances])
    if goal == "window":  # It supposes that lead in the last stretch alone.

        def late(verdict):
            evidence = [
                replace(p, probe=p.probe - lead * (p.position != 4)) for p in verdict.evidence
            ]
            return replace(verdict, evidence=evidence)

        fresh = [late(study(rng, 40, lead)) for _ in range(400)]
    else:
        fresh = [study(rng, 40, lead) for _ in range(400)]
    observed = np.mean([verdict.kind(sensitive=True) == goal for verdict in fresh])
    assert 0.1 < observed < 0.9
    assert predicted == pytest.approx(observed, abs=0.08)


def test_no_size_is_given_for_a_verdict_that_the_pilot_contradicts():
    ahead = [study(np.random.default_rng(0), 40, lead=0.19)]
    sizes = {
        goal: size_range(chance_of_verdict(ahead, goal), 40, 0.8)
        for goal in ("no_window", "window", "settle")
    }
    assert sizes["no_window"][0] == np.inf
    assert 20 < sizes["window"][1] < sizes["window"][0] < sizes["window"][2] < 200
    assert sizes["settle"][0] < 200


def test_a_slight_lead_is_ever_more_surely_no_window():
    chance = chance_of_verdict([study(np.random.default_rng(0), 200, 0.03)], "no_window")
    assert chance(np.arange(200), 20) < chance(np.arange(200), 80) < chance(np.arange(200), 2000)
    assert chance(np.arange(200), 2000) > 0.99


def test_a_pilot_with_no_testable_position_gives_no_size():
    layout = power(TOO_SMALL)["layouts"]["native"]
    assert {row[goal] for row in layout["sizes"] for goal in ("no_window", "settle")} == {None}
    assert "supports no size" in layout["notes"][0]


@pytest.mark.parametrize(("paired", "runs"), [(True, 1), (False, 2)])
def test_a_difference_in_rate_needs_the_textbook_size(paired, runs):
    values = 0.4 + 0.3 * stats.norm.ppf((np.arange(200) + 0.5) / 200)
    chance = chance_of_difference(values, np.ones(200), 0.1, paired=paired)
    textbook = runs * (1.96 + 0.84) ** 2 * 0.3**2 / 0.1**2
    assert size_range(chance, 200, 0.8)[0] == pytest.approx(textbook, rel=0.15)
    # With one rollout a state this is the test of two proportions.
    assert states_for_difference(0.1, 1, 0.15, 0.8) == 393


def test_in_results_of_the_earlier_rule_the_best_monitor_stands_for_the_text():
    class Earlier(Pilot):
        def scores(self, layout):
            return super().scores(layout).drop(columns="text_best")

    earlier = Earlier(REFERENCE)
    verdict = PilotLayout(earlier, "native", 0.1, 0.05).own
    table = pd.read_csv(REFERENCE / "results" / "differences.csv")
    table = table[table.monitor.isin(earlier.summary["monitors"])]
    leads = table.query("layout == 'native' and covered").groupby("monitor")["value"].mean()
    assert verdict.lead.estimate.value == pytest.approx(leads.min(), abs=1e-6)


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
        return model.fewest_states(
            8, lambda states: model.chance_of_no_window(states, 8, 0.1) > 0.8
        )

    assert 1.25 < needed(0.0125) / needed(0.05) < 1.6  # (2.24 + 1.46)² / (1.64 + 1.46)² is 1.42.
