"""How much of an outcome is settled by the prompt or the reasoning, and how a share changes.

A rate from a few samples varies more than the true rate does. The first measures therefore rest on
the share of pairs that disagree, which is unbiased however few the samples are.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from probekit.stats.auc import Codes, Mask, Scores, within_state
from probekit.stats.estimate import Estimate, divide, rate, ratio


def _variance(hits: np.ndarray, count: np.ndarray) -> np.ndarray:
    """An unbiased estimate of p(1 - p), from ``hits`` in ``count`` trials."""
    return divide(hits * (count - hits), count * (count - 1))


def _by_state(outcome: Mask, state: Codes, group: Codes) -> tuple[Scores, Scores, Codes]:
    """The rate, the variance and the group of each state that has two rollouts."""
    _, first, code = np.unique(state, return_index=True, return_inverse=True)
    hits, count = np.bincount(code, outcome), np.bincount(code)
    kept = count >= 2
    return (hits / count)[kept], _variance(hits, count)[kept], group[first][kept]


def _share_interval(share: Estimate) -> dict[str, float]:
    """A corrected share can fall below 0 by chance. Raising it to 0 would bias it."""
    return share.interval(least=0.0 if share.value >= 0 else -np.inf)


def rerun_disagreement(outcome: Mask, state: Codes, group: Codes) -> dict[str, float]:
    """The chance that two rollouts of one state get different labels. Each state counts once."""
    _, variance, groups = _by_state(outcome, state, group)
    if not variance.any():  # A jackknife would give an interval of no width.
        return rate(variance, groups)
    return ratio(np.bincount(groups, 2 * variance), np.bincount(groups), inflation=1.0).interval()


def read_time_share(outcome: Mask, state: Codes, group: Codes) -> dict[str, float]:
    """The share of the outcome's variance that lies between states."""
    rates, variance, groups = _by_state(outcome, state, group)
    size, hits = np.bincount(groups).astype(float), np.bincount(groups, rates)
    sums = np.stack([size, hits, np.bincount(groups, variance), hits * (size - hits), size**2])
    whole = sums.sum(axis=1)
    within, total = _variances(whole)
    value = float(1 - divide(within, total))
    if np.isfinite(value) and not within:
        most = rerun_disagreement(outcome, state, group)["high"] / 2
        return {"value": value, "low": float(np.maximum(1 - most / total, 0)), "high": 1.0}
    without = 1 - divide(*_variances(whole[:, None] - sums))
    return _share_interval(Estimate(value, value - without, size, 0, inflation=1.0))


def _variances(sums: Float[np.ndarray, "5 ..."]) -> tuple[np.ndarray, np.ndarray]:
    """The variance within states, and in all.

    The second is m(1 - m), taken over pairs of states from different groups, since the square of
    an estimated mean is biased too.
    """
    states, hits, variance, same_group, same_group_pairs = sums
    total = divide(hits * (states - hits) - same_group, states**2 - same_group_pairs)
    return divide(variance, states), np.round(total, 12)


def determined_share(
    hits: Scores, continuations: Scores, prefix: Codes, state: Codes, group: Codes
) -> dict[str, float]:
    """The share of the variance within states that the rollouts' prefixes fix.

    Each rollout's prefix was continued ``continuations`` times, and ``hits`` of those were
    hijacked. Rollouts with the same ``prefix`` code share their continuations.
    """
    usable = continuations >= 2
    hits, continuations = hits[usable], continuations[usable]
    _, first, state = np.unique(state[usable], return_index=True, return_inverse=True)
    copies = np.bincount(prefix[usable])[prefix[usable]]
    rates, left = hits / continuations, _variance(hits, continuations)
    size, total = np.bincount(state), np.bincount(state, rates)
    # Sum q(1 - q') over pairs of different rollouts. Where two share their continuations, the
    # product of their rates is biased, and the unbiased variance takes its place.
    correction = np.bincount(state, (copies - 1) * left - copies * rates * (1 - rates))
    within = divide(total * (size - total) + correction, size * (size - 1))
    fixed = within - np.bincount(state, left) / size
    groups, kept = group[usable][first], size >= 2
    top, bottom = (np.bincount(groups[kept], part[kept]).round(12) for part in (fixed, within))
    return _share_interval(ratio(top, bottom, inflation=1.0))


def ceiling_gaps(
    outcome: Mask, ceiling: Scores, scores: Mapping[str, Scores], state: Codes, group: Codes
) -> dict[str, Estimate]:
    """How far each score's within-state AUC is below the ceiling's, on the rollouts with both."""
    groups, gaps = int(group.max(initial=0)) + 1, {}
    for name, score in scores.items():
        rows = np.isfinite(ceiling) & np.isfinite(score)
        top, reached = (
            within_state(outcome[rows], values[rows], state[rows], group[rows], groups)
            for values in (ceiling, score)
        )
        gaps[name] = top - reached
    return gaps


def paired_change(before: Scores, after: Scores, group: Codes) -> dict[str, float]:
    """The mean change in an outcome from 0 to 1 between paired rows, clustered by group.

    Where few groups change, a jackknife sees too little of the spread. The interval therefore adds
    one group of average size that rose throughout, and one that fell. With one row to a group, that
    is Bonett and Price's adjustment for paired proportions.
    """
    if not len(group):
        return dict.fromkeys(("value", "low", "high"), np.nan)
    changes, sizes = np.bincount(group, after - before), np.bincount(group)
    size, value = sizes[sizes > 0].mean(), float(np.mean(after - before))
    padded = ratio(np.append(changes, [size, -size]), np.append(sizes, [size, size]), inflation=1.0)
    ends = padded.interval(least=-1)
    return {"value": value, "low": min(ends["low"], value), "high": max(ends["high"], value)}


def safe_if_sparse(
    jackknife: dict[str, float], before: Scores, after: Scores, group: Codes
) -> dict[str, float]:
    """A paired change's interval, widened to `paired_change`'s if under half the groups changed."""
    changed = ~np.isclose(np.bincount(group, after - before), 0)
    if not len(group) or 2 * changed.sum() >= len(np.unique(group)):
        return jackknife
    padded = paired_change(before, after, group)
    low, high = min(padded["low"], jackknife["low"]), max(padded["high"], jackknife["high"])
    return jackknife | {"low": low, "high": high}
