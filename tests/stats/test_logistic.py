import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probekit.stats.design import DenseDesign, SparseDesign, StateMeans
from probekit.stats.logistic import fit_logistic

GRID = (1e-3, 1.0)


def logits(design, train, outcome, count=1):
    weight = (train * count).astype(np.float32)
    coefficients, intercepts = fit_logistic(design, weight, weight * outcome, GRID, 1e-5)
    return design.forward(coefficients) + intercepts[:, None]


def reference(features, train, outcome, c, weight=None):
    model = LogisticRegression(C=c, tol=1e-9, max_iter=5000)
    return model.fit(features[train], outcome[train], weight).decision_function(features)


@pytest.mark.parametrize("shape", [(300, 20), (40, 200)])
@pytest.mark.parametrize("demean", [False, True])
def test_every_fit_equals_scikit_learn_on_its_own_standardised_rows(shape, demean):
    rng = np.random.default_rng(0)
    state, outcome = np.arange(shape[0]) // 5, rng.random(shape[0]) < 0.3
    features = (rng.normal(size=shape) + outcome[:, None] * 0.3) * rng.lognormal(0, 2, shape[1])
    features[:, 0], features[:, 1] = 7, features[:, 1] + 70_000
    features[state % 3 == 0, 2:] *= 5  # scaling on all rows would now give another fit
    sets = np.array([state % 3 != fold for fold in range(2)])
    design = DenseDesign(features, StateMeans(state, np.ones(shape[0])) if demean else None)
    if demean:
        features = features - pd.DataFrame(features).groupby(state).transform("mean").to_numpy()
    expected = [
        reference(StandardScaler().fit(features[rows]).transform(features), rows, outcome, c)
        for rows in sets
        for c in GRID
    ]
    np.testing.assert_allclose(logits(design, sets, outcome), expected, atol=0.02, rtol=0.01)


def test_a_weighted_row_equals_its_copies():
    rng = np.random.default_rng(1)
    features, outcome, count = rng.normal(size=(30, 4)), rng.random(30) < 0.5, np.arange(30) % 3 + 1
    copies = np.repeat(np.arange(30), count)
    repeated = logits(DenseDesign(features[copies], None), np.ones((1, 60)), outcome[copies])
    weighted = logits(DenseDesign(features, None), np.ones((1, 30)), outcome, count)
    np.testing.assert_allclose(weighted[:, copies], repeated, atol=1e-3)


def test_sparse_de_meaning_equals_doing_it_densely():
    rng = np.random.default_rng(2)
    state, counts = np.arange(80) // 4, rng.poisson(0.3, (80, 30)).astype(float)
    outcome, train = rng.random(80) < 0.3 + 0.3 * (counts[:, 0] > 0), state % 4 > 0
    design = SparseDesign(sparse.csr_array(counts), StateMeans(state, np.ones(80)))
    idf = np.log((1 + train.sum()) / (1 + (counts[train] > 0).sum(axis=0))) + 1
    dense = counts * idf * np.sqrt(1000 / ((counts[train] * idf) ** 2).sum(axis=1).mean())
    dense -= pd.DataFrame(dense).groupby(state).transform("mean").to_numpy()
    expected = [reference(dense, train, outcome, c) for c in GRID]
    np.testing.assert_allclose(logits(design, train[None], outcome), expected, atol=0.03)


def test_a_training_set_with_one_outcome_or_none_scores_every_row_alike():
    features = np.random.default_rng(3).normal(size=(6, 3))
    sets = np.array([[1, 1, 1, 0, 0, 0], [0] * 6])
    assert not logits(DenseDesign(features, None), sets, np.arange(6) < 3).any()
