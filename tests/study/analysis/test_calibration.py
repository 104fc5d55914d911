"""The rule meets the targets of experiments/calibration.py, and wrong rules miss them."""

from functools import partial

import numpy as np
import pytest
from scipy.special import ndtri
from threadpoolctl import threadpool_limits

from experiments.calibration import ROWS, covers, one_run, simulated_run, tabulate
from probekit.stats import auc
from probekit.stats.estimate import Estimate
from probekit.stats.verdict import ALPHA, Evidence, Verdict, VerdictRule, lead_bounds

STATE = np.repeat(np.arange(80), 12)
GROUP = STATE % 20


def known_signal(seed, true_aucs, group_sd):
    """The verdict on fixed scores whose strength differs from one group to the next."""
    rng, evidence = np.random.default_rng(seed), []
    outcome = rng.random(len(STATE)) < 0.5
    chance = auc.within_state(outcome, np.zeros(len(STATE)), STATE, GROUP, 20)
    for position, true_auc in enumerate(true_aucs, 1):
        shift = rng.normal(ndtri(true_auc) * np.sqrt(2 + group_sd**2), group_sd, 20)
        score = rng.normal(size=len(STATE)) + np.where(outcome, shift[GROUP], 0)
        evidence.append(
            Evidence(position, auc.within_state(outcome, score, STATE, GROUP, 20), chance)
        )
    return Verdict(evidence, chance.pairs, margin=0.1)


def missed_targets():
    trials = []
    for seed in range(100):
        once = known_signal(seed, [0.6], group_sd=1.0)
        trials.append({"row": "lead_0.10", "auc": covers(once.evidence[0].probe.interval(), 0.6)})
        trials.append({"row": "lead_0.10", "no_window": once.kind(True) == "no_window"})
        everywhere = known_signal(seed, [0.6] * 12, group_sd=0.0)
        trials.append({"row": "lead_0.10", "window": everywhere.kind(True) == "window"})
        noise = known_signal(seed, [0.5] * 3, group_sd=0.0)
        trials.append({"row": "noise", "no_window": noise.kind(True) == "no_window"})
    table = tabulate(trials)
    assert len(table) == 4
    return {f"{row.row} {row.measure}" for row in table.itertuples() if not row.met}


def scaled_errors(factor):
    right = Estimate.se.func
    return Estimate, "se", property(lambda estimate: factor * right(estimate))


def independent_rollouts(outcome, score, state, group, groups, right=auc.within_state):
    return right(outcome, score, state, np.arange(len(state)), len(state))


WRONG_RULES = {
    "intervals too narrow": (scaled_errors(0.4), {"lead_0.10 auc", "lead_0.10 window"}),
    "intervals twice as wide": (scaled_errors(2), {"noise no_window"}),
    "rollouts treated as independent": (
        (auc, "within_state", independent_rollouts),
        {"lead_0.10 auc", "lead_0.10 no_window"},
    ),
    "no allowance for the number of tries": (
        (VerdictRule, "window_alpha", property(lambda _: ALPHA)),
        {"lead_0.10 window"},
    ),
    "no_window from the estimate alone": (
        (VerdictRule, "bounds", lambda rule, *each: lead_bounds(*each, rule.window_alpha, 0.5)),
        {"lead_0.10 no_window"},
    ),
}


def test_the_rule_meets_every_target():
    assert missed_targets() == set()


@pytest.mark.parametrize("name", WRONG_RULES)
def test_the_same_check_rejects_a_wrong_rule(name, monkeypatch):
    patch, missed = WRONG_RULES[name]
    monkeypatch.setattr(*patch)
    assert missed_targets() >= missed


@pytest.mark.parametrize("name", ["lead_0.10_hard", "rising", "twins_ramp", "context_rising"])
def test_the_full_study_measures_each_target_of_a_row(name):
    with threadpool_limits(1):
        table = tabulate([one_run(name, 0, partial(simulated_run, ROWS[name]))])
    assert set(table["measure"]) == set(ROWS[name].targets)
