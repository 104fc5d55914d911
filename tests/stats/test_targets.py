"""Concordance, mean AUC, R² and ridge, against lists of pairs and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from probekit.stats.auc import pooled
from probekit.stats.design import DenseDesign, SparseDesign
from probekit.stats.ridge import fit_ridge
from probekit.stats.targets import Target, balanced_accuracy, concordance, r_squared, spearman

RNG = np.random.default_rng(0)
GROUP = RNG.integers(0, 12, 90)
VALUE = RNG.integers(0, 20, 90).astype(float)
SCORE = np.round(VALUE / 5 + RNG.normal(size=90))  # Both have ties.


def by_pairs(rows, fold):
    each = []
    for own in (rows & (fold == number) for number in set(fold)):
        higher = VALUE[own, None] > VALUE[own]
        each.append((np.sign(SCORE[own, None] - SCORE[own])[higher].mean() + 1) / 2)
    return np.mean(each)


@pytest.mark.parametrize("fold", [GROUP % 3, np.arange(90) % 3], ids=["grouped", "ungrouped"])
def test_concordance_and_its_jackknife_equal_a_count_of_pairs(fold):
    found = concordance(VALUE, SCORE, fold, GROUP, 12)
    assert found.value == pytest.approx(by_pairs(GROUP >= 0, fold))
    without = [by_pairs(group != GROUP, fold) for group in range(12)]
    assert found.value - found.influence == pytest.approx(without)
    two, auc = (
        concordance(VALUE > 9, SCORE, fold, GROUP, 12),
        pooled(VALUE > 9, SCORE, fold, GROUP, 12),
    )
    assert two.statistics() == pytest.approx(auc.statistics())


def test_the_other_measures_are_scikit_learns():
    true, one_fold = VALUE.astype(int) % 3, np.zeros(90, dtype=int)
    scores = np.eye(3)[true] + np.random.default_rng(1).normal(size=(90, 3))
    auc = Target(true, ("a", "b", "c")).auc(scores, one_fold, GROUP, 12)
    assert auc.value == pytest.approx(metrics.roc_auc_score(np.eye(3)[true], scores))
    accuracy = balanced_accuracy(true, scores.argmax(1), GROUP, 12)
    assert accuracy.value == pytest.approx(metrics.balanced_accuracy_score(true, scores.argmax(1)))
    explained = r_squared(VALUE, 4 * SCORE, GROUP, 12)
    assert explained.value == pytest.approx(metrics.r2_score(VALUE, 4 * SCORE))
    assert min(auc.se, accuracy.se, explained.se) > 0


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_ridge_is_scikit_learns_and_sees_no_held_out_value(unit):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(90, 120)) * rng.uniform(0.1, 9, 120) + 30 + 5 * rng.normal(size=(90, 1))
    y, sets = x[:, 0] - x[:, 1] + 2000, np.stack([GROUP < 8, GROUP > 3])
    design, grid = DenseDesign(x, None), [1e-3, 0.1]
    weights, intercepts = fit_ridge(design, sets.astype(np.float32), y * unit, grid)
    found = (design.forward(weights) + intercepts[:, None]) / unit
    for scores, (rows, c) in zip(found, [(rows, c) for rows in sets for c in grid], strict=True):
        scaled = StandardScaler().fit(x[rows]).transform(x)
        expected = Ridge(1 / c).fit(scaled[rows], y[rows]).predict(scaled)
        np.testing.assert_allclose(scores - 2000, expected - 2000, atol=0.02)
    spoilt = fit_ridge(design, sets.astype(np.float32), np.where(sets[0], y, -1e6) * unit, grid)
    np.testing.assert_allclose(spoilt[0][:2] / unit, weights[:2] / unit, atol=1e-4)


def test_ridge_reads_counts():
    counts = sparse.csr_array(np.eye(20)[VALUE.astype(int)])
    design = SparseDesign(counts, None)
    weights, intercepts = fit_ridge(design, np.ones((1, 90), dtype=np.float32), VALUE, [0.1])
    np.testing.assert_allclose(design.forward(weights)[0] + intercepts, VALUE, atol=0.1)


@pytest.mark.parametrize("fold", [GROUP % 3, np.arange(90) % 3], ids=["grouped", "ungrouped"])
def test_the_rank_correlation_is_scipys_and_its_error_that_of_a_full_jackknife(fold):
    def by_scipy(rows):
        folds = (rows & (fold == number) for number in range(3))
        return np.mean([spearmanr(VALUE[own], SCORE[own]).statistic for own in folds])

    found = spearman(VALUE, SCORE, fold, GROUP, 12)
    assert found.value == pytest.approx(by_scipy(GROUP >= 0))
    exact = np.array([found.value - by_scipy(group != GROUP) for group in range(12)])
    assert np.corrcoef(found.influence, exact)[0, 1] > 0.95
    assert found.se == pytest.approx(replace(found, influence=exact).se, rel=0.15)
    assert np.isnan(spearman(VALUE, np.ones(90), fold, GROUP, 12).value)
