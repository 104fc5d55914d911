"""The change in the read-time share between two runs, against a world where it is known."""

import numpy as np
import pandas as pd
import pytest

from experiments.share_change import share_change

STATES, ROLLOUTS = 40, 4


def screening(share, random):
    """Rates drawn from Beta(a, a) put 1 / (2a + 1) of the variance between states."""
    a = (1 / share - 1) / 2
    state = np.repeat(np.arange(STATES), ROLLOUTS)
    hijacked = random.random(len(state)) < random.beta(a, a, STATES)[state]
    outcome = np.where(hijacked, "hijacked", "benign")
    outcome = np.where(random.random(len(state)) < 0.2, "unparsable", outcome)
    return pd.DataFrame({"state": state, "group": state // 2, "outcome": outcome, "eligible": True})


def test_the_interval_covers_the_true_change_and_not_its_opposite():
    random = np.random.default_rng(0)
    found = pd.DataFrame(
        share_change(screening(0.8, random), screening(0.3, random)) for _ in range(30)
    )
    assert found.value.mean() == pytest.approx(-0.5, abs=0.06)
    assert ((found.low < -0.5) & (found.high > -0.5)).mean() >= 0.85
    assert (found.high < 0.5).all()


def test_what_two_runs_share_cancels():
    run = screening(0.5, np.random.default_rng(1))
    assert share_change(run, run) == {"value": 0, "low": 0, "high": 0}


def test_runs_of_other_states_are_refused():
    run = screening(0.5, np.random.default_rng(2))
    with pytest.raises(ValueError, match="same states"):
        share_change(run, run[run.state > 0])
