"""Within-state and pooled AUC, by sorting, so that no pair is ever listed."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from probekit.core.errors import InputError
from probekit.stats.estimate import Estimate, divide, ratio
from probekit.stats.tensors import untensored

Codes = Int[np.ndarray, " row"]
Mask = Bool[np.ndarray, " row"]
Scores = Float[np.ndarray, " row"]


def within_state_auc(outcome: ArrayLike, score: ArrayLike, state: ArrayLike) -> float:
    """The share of (hijacked, benign) pairs of one state in which the hijacked one scores higher.

    Args:
        outcome: True, or 1, for each rollout that was hijacked.
        score: A finite number for each rollout.
        state: Each rollout's state, as labels of any type.

    Returns:
        The AUC, in which ties count half. It is NaN if no state has both outcomes.

    Examples:
        >>> import probekit as pk
        >>> pk.within_state_auc([1, 0, 1, 0], [0.2, 0.1, 0.9, 0.9], ["a", "a", "b", "b"])
        0.75
    """
    labels, scores, states = (np.asarray(untensored(given)) for given in (outcome, score, state))
    if labels.ndim != 1 or not labels.shape == scores.shape == states.shape:
        raise InputError(
            "outcome, score and state need one entry for each rollout, but their shapes are "
            f"{labels.shape}, {scores.shape} and {states.shape}."
        )
    codes = pd.factorize(states)[0]
    if (codes < 0).any():
        raise InputError(f"state is missing in row {codes.argmin()}. Fill it in, or drop the row.")
    invalid = np.flatnonzero(~pd.Series(labels, dtype=object).isin([0, 1]))
    if len(invalid):
        row = invalid[0]
        raise InputError(
            f"outcome must be true or false, but row {row} is {labels.tolist()[row]!r}. Leave out "
            "truncated and unparsable rollouts, and pass outcome == 'hijacked'."
        )
    hijacked = labels.astype(bool)
    won = count_lower(finite(scores, "score")[None], ~hijacked, codes)[0, hijacked].sum()
    return float(divide(won, pair_counts(hijacked, codes).sum()))


def finite(values: ArrayLike, name: str) -> np.ndarray:
    """The values as floats. Anything else is refused, by ``name``."""
    try:
        array = np.asarray(values)
        array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers.") from None
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise InputError(f"{name} has a non-finite value (NaN or infinity) in row {row}.")
    return array


def pair_counts(outcome: Mask, stratum: Codes, strata: int = 0) -> Float[np.ndarray, " stratum"]:
    return np.bincount(stratum, outcome, strata) * np.bincount(stratum, ~outcome, strata)


def count_lower(
    scores: Float[np.ndarray, "scorer row"], among: Mask, stratum: Codes
) -> Float[np.ndarray, "scorer row"]:
    """For each row, count the rows of ``among`` in its stratum that score lower. A tie is half."""
    if not len(stratum):
        return np.zeros(scores.shape)
    small = stratum.astype(np.min_scalar_type(stratum.max()))  # NumPy radix-sorts small integers.
    offset = len(stratum) * np.arange(len(scores))[:, None]
    order = np.argsort(scores, axis=1)
    order = order.take(np.argsort(small.take(order), axis=1, kind="stable") + offset)
    ranked, strata = scores.take(order + offset), np.sort(small)
    starts_tie = np.ones(scores.shape, dtype=bool)
    starts_tie[:, 1:] = (ranked[:, 1:] != ranked[:, :-1]) | (strata[1:] != strata[:-1])
    # Runs of ties are found in all scorers at once, on the flattened arrays.
    edges = np.append(np.flatnonzero(starts_tie), starts_tie.size)
    passed = np.concatenate([[0], np.cumsum(among.take(order))]).take(edges)
    middle = np.repeat((passed[1:] + passed[:-1]) / 2, np.diff(edges)).reshape(scores.shape)
    sizes = np.bincount(stratum, among)
    earlier = (np.cumsum(sizes) - sizes)[strata] + sizes.sum() * np.arange(len(scores))[:, None]
    result = np.empty(scores.size)
    result[order + offset] = middle - earlier
    return result.reshape(scores.shape)


def _pairs_won(outcome: Mask, score: Scores, stratum: Codes) -> Scores:
    return np.where(outcome, count_lower(score[None], ~outcome, stratum)[0], 0)


def within_state(outcome: Mask, score: Scores, state: Codes, group: Codes, groups: int) -> Estimate:
    """The share of one state's (positive, negative) pairs that the score puts in order."""
    won = _pairs_won(outcome, score, state)
    pairs = np.where(outcome, np.bincount(state, ~outcome)[state], 0)
    return ratio(np.bincount(group, won, groups), np.bincount(group, pairs, groups))


def pooled(outcome: Mask, score: Scores, fold: Codes, group: Codes, groups: int) -> Estimate:
    """The mean of the folds' AUCs. Scores from different folds' models are never compared."""
    # The jackknife gets one extra, empty group. Leaving that one out gives the value itself.
    shape = (int(fold.max(initial=0)) + 1, groups + 1)
    cell = np.ravel_multi_index((fold, group), shape)

    def total(values: np.ndarray) -> Float[np.ndarray, "fold group"]:
        return np.bincount(cell, values, shape[0] * shape[1]).reshape(shape)

    def without(values: np.ndarray) -> Float[np.ndarray, "fold group"]:
        return np.asarray(total(values).sum(axis=1, keepdims=True) - total(values))

    won, inside = _pairs_won(outcome, score, fold), _pairs_won(outcome, score, cell)
    lost = _pairs_won(~outcome, -score, fold)
    # Leaving a group out removes the pairs that it won and lost. Pairs inside it are in both.
    pairs = without(outcome) * without(~outcome)
    aucs = divide(without(won) - total(lost - inside), pairs)
    mean = divide(np.nansum(aucs, axis=0), (pairs > 0).sum(axis=0))
    weight = np.bincount(group, pairs[fold, -1] > 0, groups)
    return Estimate(float(mean[-1]), mean[-1] - mean[:-1], weight, int(pairs[:, -1].sum()))
