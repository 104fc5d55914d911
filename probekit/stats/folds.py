"""Folds and shuffles. Neither looks at an outcome."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from jaxtyping import Int
from scipy.cluster.hierarchy import DisjointSet

from probekit.stats.auc import Codes


def assign_folds(
    sizes: Int[np.ndarray, " group"], folds: int, rng: np.random.Generator
) -> Int[np.ndarray, " group"]:
    """Give each group a fold: largest first, equal ones in random order, to the emptiest fold."""
    assigned, load = np.zeros(len(sizes), dtype=np.intp), [0] * folds
    for group in np.lexsort((rng.random(len(sizes)), -sizes)):
        assigned[group] = load.index(min(load))
        load[assigned[group]] += sizes[group]
    return assigned


def linked(keys: Sequence[Iterable[Hashable]]) -> Codes:
    """A code for each row, in order of appearance. Rows that share any key get one code."""
    sets, first = DisjointSet(range(len(keys))), dict[Hashable, int]()
    for row, row_keys in enumerate(keys):
        for key in row_keys:
            sets.merge(first.setdefault(key, row), row)
    codes: dict[int, int] = {}
    return np.array([codes.setdefault(sets[row], len(codes)) for row in range(len(keys))], np.intp)


def shuffle_within(stratum: Codes, rng: np.random.Generator) -> Codes:
    """A random permutation that keeps every row in its stratum."""
    permutation = np.empty(len(stratum), dtype=np.intp)
    shuffled = np.lexsort((rng.random(len(stratum)), stratum))
    permutation[np.argsort(stratum, kind="stable")] = shuffled
    return permutation
