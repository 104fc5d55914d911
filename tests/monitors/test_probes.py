import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from probekit.monitors.probes import DemeanedProbe, LogisticProbe, MeanDifferenceProbe
from probekit.stats.auc import within_state_auc


@pytest.mark.parametrize(
    "probe", [LogisticProbe(), DemeanedProbe(), MeanDifferenceProbe()], ids=repr
)
def test_scikit_learns_conventions(probe):
    check_estimator(probe, on_skip=None)


@pytest.fixture
def data():
    """The first feature tells states apart; within a state it is noise, and the second tells."""
    rng = np.random.default_rng(0)
    state, lean = np.repeat(np.arange(80), 10), rng.normal(size=80) * 2
    outcome = rng.logistic(size=800) < lean[state]
    hidden = rng.normal(size=(800, 4)) + 100
    hidden[:, 0] += lean[state]
    hidden[:, 1] += outcome + 5 * rng.normal(size=80)[state]
    return hidden, outcome, state


def test_the_logistic_probe_equals_a_standardised_logistic_regression(data):
    hidden, outcome, _ = data
    expected = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, tol=1e-8))
    np.testing.assert_allclose(
        LogisticProbe(0.01).fit(hidden, outcome).predict_proba(hidden),
        expected.fit(hidden, outcome).predict_proba(hidden),
        atol=1e-3,
    )


def test_de_meaning_finds_what_varies_within_states(data):
    hidden, outcome, state = data
    raw, demeaned = (
        LogisticProbe().fit(hidden, outcome),
        DemeanedProbe().fit(hidden, outcome, state),
    )
    assert within_state_auc(outcome, raw.decision_function(hidden), state) < 0.6
    assert within_state_auc(outcome, demeaned.decision_function(hidden), state) > 0.7


def test_the_mean_difference_probe_is_the_difference_of_means(data):
    hidden, outcome, _ = data
    probe = MeanDifferenceProbe().fit(hidden, outcome)
    high, low = hidden[outcome].mean(axis=0), hidden[~outcome].mean(axis=0)
    np.testing.assert_allclose(probe.coef_[0], high - low, atol=1e-4)
    assert probe.decision_function([(high + low) / 2]) == pytest.approx(0, abs=1e-3)
