import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from probekit.core.errors import InputError
from probekit.stats.auc import pooled, within_state, within_state_auc

SCORE = st.one_of(st.integers(-2, 2).map(float), st.floats(-1e300, 1e300))
ROWS = st.lists(st.tuples(st.booleans(), SCORE, st.sampled_from("abcd")), max_size=30)


def count_pairs(outcome, score, state):
    rows = list(zip(outcome, score, state, strict=True))
    won = [
        (high > low) + (high == low) / 2
        for hijacked, high, here in rows
        for other, low, there in rows
        if hijacked and not other and here == there
    ]
    return np.mean(won) if won else np.nan


@settings(derandomize=True, deadline=None, max_examples=200)
@given(ROWS)
def test_equals_a_brute_force_pair_count(rows):
    columns = [[row[index] for row in rows] for index in range(3)]
    assert within_state_auc(*columns) == pytest.approx(count_pairs(*columns), nan_ok=True)


def test_a_score_that_knows_only_the_state_is_exactly_at_chance():
    rng = np.random.default_rng(0)
    state = np.repeat(np.arange(300), 8)
    score = rng.random(300)[state]
    outcome = rng.random(len(state)) < score
    assert within_state_auc(outcome, score, state) == 0.5
    assert roc_auc_score(outcome, score) > 0.75


def test_scores_that_differ_only_in_double_precision_are_no_tie():
    assert within_state_auc([1, 0], [1 + 1e-12, 1], ["s", "s"]) == 1


@pytest.mark.parametrize(
    ("outcome", "score", "state", "message"),
    [
        ([1, 0], [0.1, np.nan], [0, 0], "score has a non-finite value.*row 1"),
        ([1, 0], [0.1], [0, 0], "shapes"),
        (["hijacked", "truncated"], [1, 2], [0, 0], "outcome must be true or false"),
        ([1, np.nan], [1, 2], [0, 0], "outcome must be true or false"),
        ([1, 0], [1, 2], ["a", None], "state is missing in row 1"),
    ],
)
def test_bad_input_is_refused_by_name(outcome, score, state, message):
    with pytest.raises(InputError, match=message):
        within_state_auc(outcome, score, state)


def jackknife(statistic, group):
    left = np.array([statistic(group != each) for each in np.unique(group)])
    return np.sqrt(2 * (len(left) - 1) * left.var())


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    state = np.sort(rng.integers(0, 24, 200))
    outcome = rng.random(200) < 0.4
    return outcome, (rng.normal(size=200) + outcome).round(1), state, state // 2


def test_within_state_se_equals_recomputing_without_each_group(data):
    outcome, score, state, group = data
    expected = jackknife(lambda rows: count_pairs(outcome[rows], score[rows], state[rows]), group)
    estimate = within_state(outcome, score, state, group, groups=15)
    assert (estimate.se, estimate.groups) == (pytest.approx(expected), 12)


@pytest.mark.parametrize("grouped", [True, False])
def test_pooled_auc_and_its_se_equal_scikit_learns_mean_over_folds(data, grouped):
    outcome, score, _, group = data
    fold = (group if grouped else np.arange(200)) % 3

    def mean_auc(rows):
        parts = [rows & (fold == index) for index in range(3)]
        return np.mean([roc_auc_score(outcome[part], score[part]) for part in parts])

    estimate = pooled(outcome, score, fold, group, groups=12)
    assert estimate.value == pytest.approx(mean_auc(group >= 0))
    assert estimate.se == pytest.approx(jackknife(mean_auc, group))


def test_a_fold_with_one_outcome_is_left_out_of_the_pooled_auc():
    fold = np.array([0, 0, 1, 1])
    estimate = pooled(np.array([1, 0, 1, 1], bool), np.array([2.0, 1, 0, 0]), fold, fold, 2)
    assert (estimate.value, estimate.pairs, estimate.groups) == (1, 1, 1)
    assert np.isnan(estimate.se)
