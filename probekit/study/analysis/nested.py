"""Grouped, nested cross-validation at one readout. A `Stack` uses the same training sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float, Int

from probekit.core.errors import InputError
from probekit.stats.auc import Scores, count_lower, pair_counts
from probekit.stats.estimate import divide
from probekit.study.analysis.learners import Candidates, Learner, Linear, Sets
from probekit.study.analysis.sample import WITHIN, Metric, Sample

ByFold = Float[np.ndarray, "fold candidate rollout"]
"""For each outer fold, its own rollouts' test scores and the others' validation scores."""
Merit = Float[np.ndarray, "fold candidate"]
"""How well each candidate does on each outer fold's validation scores."""


@dataclass(frozen=True)
class Fit:
    """Out-of-fold scores on one set of features, at the penalty that the inner folds chose."""

    scores: Float[np.ndarray, " rollout"]
    inner_auc: Float[np.ndarray, " fold"]
    """The validation AUC behind each outer fold's choice, computed without that fold."""
    c: Float[np.ndarray, " fold"]


def cross_validate(learner: Learner, features: Any, sample: Sample, metric: Metric) -> Fit:
    """Score each fold with a model that was fitted and tuned on the other folds."""
    if sample.target is None:
        candidates = learner(features, sample, training_sets(sample))
        return choose(by_fold(candidates, sample), learner.grid, sample, metric)
    if sample.target.classes:
        scores, merit = _fit_classes(learner, features, sample, metric)
    else:
        scores, merit = _fit_numbers(learner, features, sample)
    choice = merit.argmax(axis=1)
    chosen = scores[sample.fold, choice[sample.fold], np.arange(len(sample.row))]
    return Fit(chosen, merit.max(axis=1), np.asarray(learner.grid)[choice])


def _fit_classes(
    learner: Learner, features: Any, sample: Sample, metric: Metric
) -> tuple[Float[np.ndarray, "fold candidate row class"], Merit]:
    """Each class is fitted against the rest. They share a penalty, chosen by their mean AUC."""
    assert sample.target is not None
    fit = learner.predict if isinstance(learner, Linear) and learner.penalties else learner
    scores, aucs = [], []
    for index in range(len(sample.target.classes)):
        binary = replace(sample, outcome=sample.labels == index, target=None)
        scores.append(by_fold(fit(features, binary, training_sets(sample)), binary))
        aucs.append(_validation_auc(scores[-1], binary, metric))
    return np.stack(scores, axis=-1), np.mean(aucs, axis=0)


def _fit_numbers(learner: Learner, features: Any, sample: Sample) -> tuple[ByFold, Merit]:
    """The penalty is chosen by the squared error."""
    if not isinstance(learner, Linear):
        raise InputError(
            "A monitor with its own fit learns two outcomes, and these labels are numbers. Give "
            "it features(view) or score(view) instead."
        )
    scores = by_fold(learner.predict(features, sample, training_sets(sample)), sample)
    inner = (sample.fold != np.arange(sample.folds)[:, None]) & sample.trainable
    return scores, -np.where(inner[:, None], np.square(scores - sample.labels), 0).sum(axis=2)


def held_out_folds(folds: int) -> Bool[np.ndarray, "set fold"]:
    """The one or two folds that each training set leaves out.

    The model without folds a and b serves as an inner model of both, so 5 folds need 15 sets.
    """
    pairs = np.array(list(combinations_with_replacement(range(folds), 2)))
    return np.asarray((pairs[:, :, None] == np.arange(folds)).any(axis=1))


def set_without(folds: int) -> Int[np.ndarray, "fold fold"]:
    """The number of the training set that leaves out both of two folds."""
    numbers = np.empty((folds, folds), dtype=np.intp)
    for index, (a, b) in enumerate(combinations_with_replacement(range(folds), 2)):
        numbers[[a, b], [b, a]] = index
    return numbers


def training_sets(sample: Sample) -> Sets:
    return np.asarray(~held_out_folds(sample.folds)[:, sample.fold] & sample.trainable)


def by_fold(candidates: Candidates, sample: Sample) -> ByFold:
    scores = candidates[set_without(sample.folds)[:, sample.fold], :, sample.prefix]
    return rearrange(scores, "fold rollout candidate -> fold candidate rollout")


def choose(scores: ByFold, grid: Sequence[float], sample: Sample, metric: Metric) -> Fit:
    """Let each fold take the candidate with the best inner AUC."""
    inner_aucs = _validation_auc(scores, sample, metric)
    choice = inner_aucs.argmax(axis=1)
    chosen = standardised(scores[np.arange(sample.folds), choice], sample)
    return Fit(chosen, inner_aucs.max(axis=1), np.asarray(grid)[choice])


def choose_layer(fits: Sequence[Fit], sample: Sample) -> tuple[Fit, Int[np.ndarray, " fold"]]:
    """Let each fold take the layer with the best inner AUC. Also gives the layers' indices."""
    inner_auc = np.stack([fit.inner_auc for fit in fits])
    choice = inner_auc.argmax(axis=0)
    scores = np.stack([fit.scores for fit in fits])[choice[sample.fold], np.arange(len(sample.row))]
    c = np.stack([fit.c for fit in fits])[choice, np.arange(sample.folds)]
    return Fit(scores, inner_auc.max(axis=0), c), choice


def _validation_auc(scores: ByFold, sample: Sample, metric: Metric) -> Merit:
    """The AUC over all folds but the outer one, for every outer fold and candidate at once."""
    stratum = sample.stratum(metric)
    pairs = pair_counts(sample.outcome & sample.trainable, stratum)
    rows = np.flatnonzero(sample.trainable & (pairs[stratum] > 0))
    outcome, fold, stratum = sample.outcome[rows], sample.fold[rows], stratum[rows]
    if not len(rows):
        return np.full(scores.shape[:2], 0.5)
    flat = rearrange(scores[:, :, rows], "outer candidate row -> (outer candidate) row")
    positive_in = np.where(outcome[:, None], np.eye(sample.folds)[fold], 0)
    won = count_lower(flat, ~outcome, stratum) @ positive_in
    won = rearrange(won, "(outer candidate) inner -> outer candidate inner", outer=sample.folds)
    total = np.bincount(stratum, ~outcome)[stratum] @ positive_in
    if metric != WITHIN:  # Pooled AUC counts each fold once, however many pairs it has.
        won, total = won / np.maximum(total, 1), np.sign(total)
    inner = ~np.eye(sample.folds, dtype=bool)[:, None]
    auc = divide(np.where(inner, won, 0).sum(axis=2), np.where(inner, total, 0).sum(axis=2))
    return np.where(np.isnan(auc), 0.5, auc)


def standardised(scores: Float[np.ndarray, "fold rollout"], sample: Sample) -> Scores:
    """Each fold's test scores, in standard deviations of its negative validation scores.

    No AUC changes. One threshold can then serve folds and positions with different penalties.
    """
    result = np.zeros(len(sample.row))
    for fold, row in enumerate(scores):
        test = sample.fold == fold
        negative = row[~test & ~sample.outcome & sample.trainable]
        usable = len(negative) and np.ptp(negative) > 0
        result[test] = (row[test] - negative.mean()) / negative.std() if usable else row[test]
    return result
