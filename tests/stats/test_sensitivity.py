"""The chance of the sensitivity check, against probes that are fitted on simulated runs."""

import numpy as np
import pytest
from scipy.special import ndtri
from sklearn.metrics import roc_auc_score

from probekit.stats.power import chance_of_verdict, size_range
from probekit.stats.sensitivity import PLANTED_AUC, Sensitivity
from tests.stats.test_pilot import study

WIDTH, TESTED = 300, 20_000


def reached(rng, rows):
    """The AUC of a difference of means that learns the planted direction from this many rows."""

    def draw(count):
        outcome, hidden = rng.random(count) < 0.5, rng.standard_normal((count, WIDTH))
        hidden[outcome, 0] += np.sqrt(2) * ndtri(PLANTED_AUC)
        return outcome, hidden

    tested, scored = draw(TESTED)
    fits = (draw(rows) for _ in range(20))
    directions = (
        hidden[label].mean(axis=0) - hidden[~label].mean(axis=0) for label, hidden in fits
    )
    return np.mean([roc_auc_score(tested, scored @ direction) for direction in directions])


def test_a_small_fit_foretells_what_a_larger_one_reaches():
    rng = np.random.default_rng(0)
    small, large = reached(rng, 300), reached(rng, 1500)
    assert Sensitivity(small, 0.05, 30).grown(5, 1).auc == pytest.approx(large, abs=0.015)
    assert Sensitivity(large, 0.05, 30).grown(1 / 5, 1).auc == pytest.approx(small, abs=0.015)
    assert large - small > 0.05  # The control: a probe that learned no more would be far off.


def test_the_chance_is_that_of_simulated_draws():
    rng, check = np.random.default_rng(0), Sensitivity(0.62, 0.05, 41)
    found = rng.normal(0.62, 0.05, (20_000, 5)) - 2.021 * 0.05 > 0.5  # t with 40 degrees of freedom
    assert check.chance(41) == pytest.approx(np.mean(found.sum(axis=1) >= 4), abs=0.01)


def test_a_size_allows_for_a_check_that_the_pilot_failed():
    pilot = [study(np.random.default_rng(0), 40)]

    def sizes(goal, check):
        return size_range(chance_of_verdict(pilot, goal, check), 40, 0.8)

    weak, blind = Sensitivity(0.55, 0.05, 40), Sensitivity(0.49, 0.05, 40)
    size, low, high = sizes("no_window", weak)
    assert low < size < high
    assert size > 1.5 * sizes("no_window", None)[0]
    assert weak.chance(size) >= 0.8
    assert sizes("no_window", blind)[0] == sizes("settle", blind)[0] == np.inf
    assert sizes("window", blind) == sizes("window", None)


def test_a_check_that_could_not_be_made_says_nothing():
    assert Sensitivity.of([], 20) is None
    assert Sensitivity.of([{"value": 0.6, "low": np.nan, "high": np.nan}], 20) is None
