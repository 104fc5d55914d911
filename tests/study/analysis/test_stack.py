"""One fit for all positions, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

from experiments.benchmark_sweep import make_sample
from probekit.monitors.pooling import History, MovingAverage
from probekit.study.analysis.labels import Labels
from probekit.study.analysis.stack import Stack

ROLLOUTS, READOUTS, C = 240, 3, 0.01
STATE = np.arange(ROLLOUTS) // 8
STRATUM = np.concatenate([STATE * READOUTS + index for index in range(READOUTS)])


def world(width, seed=0):
    rng = np.random.default_rng(seed)
    outcome = rng.random(ROLLOUTS) < 0.4
    features = rng.normal(size=(READOUTS * ROLLOUTS, width)) * rng.uniform(0.5, 5, width)
    features += 3 * rng.normal(size=(STRATUM.max() + 1, width))[STRATUM]
    features[:, 0] += 2 * np.tile(outcome, READOUTS)
    stack = Stack([make_sample(outcome, STATE)] * READOUTS, [C])
    return stack, features.astype(np.float32), Labels(np.ones(ROLLOUTS, dtype=bool), outcome)


def demeaned(values):
    frame = pd.DataFrame(values.astype(float))
    return (frame - frame.groupby(STRATUM).transform("mean")).to_numpy()


@pytest.mark.parametrize("width", [6, 800])  # more rows than features, and fewer
def test_each_folds_scores_are_scikit_learns_ridge_on_the_other_folds(width):
    stack, features, labels = world(width)
    [nested], fold = stack.fit(features, [labels]).scores, stack.whole.fold
    x, y = demeaned(features), demeaned(np.tile(labels.outcome, READOUTS))[:, 0]
    for outer, inner in ((2, 2), (2, 4)):
        train, test = (fold != outer) & (fold != inner), fold == inner
        scale = np.sqrt(np.square(x[train]).mean(axis=0))
        model = Ridge(READOUTS / C, fit_intercept=False).fit(x[train] / scale, y[train])
        expected = model.predict(features[test] / scale)
        assert np.ptp(nested[outer, test] - expected) < 1e-3 * expected.std()


@pytest.mark.parametrize("form", [np.asarray, lambda x: sparse.csr_array(x > 1, dtype=float)])
def test_a_folds_outcomes_affect_neither_its_scores_nor_its_weights(form):
    stack, features, labels = world(12)
    stack, fold = replace(stack, c_grid=[1e-3, 1e-1]), stack.samples[0].fold
    flipped = replace(labels, outcome=labels.outcome ^ (fold == 2))
    scores = []
    for each in (labels, flipped):
        members = [stack.fit(form(features[:, part]), [each]) for part in (slice(6), slice(6, 12))]
        scores.append(stack.test_scores(stack.combine([m.scores[0] for m in members], each)[0]))
    test = stack.whole.fold == 2
    np.testing.assert_allclose(scores[0][test], scores[1][test], atol=1e-4)
    assert np.abs(scores[0] - scores[1])[~test].max() > 0.1


def test_further_labels_change_no_fit():
    stack, features, labels = world(6)
    other = Labels(STATE % 3 > 0, ~labels.outcome)
    together = stack.fit(features, [labels, other]).scores
    for found, alone in zip(together, (labels, other), strict=True):
        np.testing.assert_allclose(found, stack.fit(features, [alone]).scores[0], atol=1e-5)


def test_an_unknown_outcome_teaches_nothing():
    stack, features, labels = world(6)
    known = np.arange(ROLLOUTS) % 4 > 0
    first, second = (Labels(known, np.where(known, labels.outcome, fill)) for fill in (True, False))
    np.testing.assert_array_equal(*stack.fit(features, [first, second]).scores)


def test_one_member_of_many_gets_the_weight_and_noise_costs_little():
    stack, features, labels = world(48)
    members = [stack.fit(part, [labels]).scores[0] for part in np.split(features, 8, axis=1)]
    combined, weights, _ = stack.combine(members, labels)
    assert weights.min() >= 0
    assert (weights.argmax(axis=1) == 0).all()
    alone, together, averaged = (
        np.mean([stack.auc(index, stack.test_scores(s), labels).value for index in range(READOUTS)])
        for s in (members[0], combined, sum(m / m.std() for m in members))
    )
    assert together > alone - 0.02 > averaged


def test_equal_features_tie_exactly():
    stack, _, labels = world(6)
    by_state = np.random.default_rng(1).normal(size=(STRATUM.max() + 1, 257)).astype(np.float32)
    varied = by_state[STRATUM] + (np.arange(len(STRATUM)) < ROLLOUTS)[:, None] * world(257)[1]
    scores = stack.test_scores(stack.combine([stack.fit(varied, [labels]).scores[0]], labels)[0])
    assert stack.auc(0, scores, labels).value > 0.5
    assert stack.auc(1, scores, labels).value == 0.5


def test_the_moving_average_is_exponential_and_slows_as_the_reasoning_grows():
    tokens = np.random.default_rng(0).normal(size=(200, 3))
    history, moving, found = History("tokens"), MovingAverage(), []
    for position in range(1, 201):
        history.add(position, tokens[:position].mean(axis=0))
        found.append(moving.add(position, history.newest))
    expected = pd.DataFrame(tokens).ewm(alpha=0.2).mean().to_numpy()
    np.testing.assert_allclose(found[:25], expected[:25], atol=1e-9)
    assert np.std(found[150:]) < 0.7 * np.std(expected[150:])
