"""Steering's statistics: the direction to steer along, and what steering changed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.monitors.probes import DemeanedProbe
from probekit.stats.auc import pair_counts
from probekit.stats.estimate import ratio
from probekit.stats.shares import safe_if_sparse
from probekit.study.analysis.behaviour import outcome_counts
from probekit.study.analysis.scoring import DEMEANED, tune_probe
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import jsonable
from probekit.study.steering.results import SteeredArm

NONE, ADD, REMOVE, RANDOM = "none", "add", "remove", "random"


@dataclass(frozen=True)
class Direction:
    layer: int
    units: Float[np.ndarray, "fold d_model"]
    """Each fold's direction toward hijacking, fitted without that fold."""
    spread: float
    """The root mean square distance of an activation from its state's mean."""
    spread_along: float
    """The same, along the direction alone."""


def find_direction(study: Study, point: Point) -> Direction:
    """The de-meaned probe, at the layer and penalty that the folds chose most often."""
    sample = study.sample(point)
    mixed = pair_counts(sample.outcome, sample.state)[sample.state] > 0
    if len(set(sample.fold[mixed])) < 2:
        raise InputError(
            f"Layout {point.layout!r} has too few states with both outcomes at position {point.at} "
            "to fit a direction. Choose an earlier --position, or capture more states."
        )
    with threadpool_limits(1, "blas"):
        layer, c, _ = tune_probe(study, point, DEMEANED, sample)
        probe = DemeanedProbe(c)
        hidden = study.features(point, layer)[sample.prefix]
        training_sets = [sample.fold != fold for fold in range(sample.folds)]
        weights = np.array(
            [
                probe.fit(hidden[rows], sample.outcome[rows], sample.state[rows]).coef_[0]
                for rows in training_sets
            ]
        )
    norms = np.linalg.norm(weights, axis=1, keepdims=True)
    if not norms.all():
        raise InputError(f"Rollouts do not differ at position {point.at}. Choose a later one.")
    centred = hidden - pd.DataFrame(hidden).groupby(sample.state).transform("mean").to_numpy()
    along = (centred * (weights / norms)[sample.fold]).sum(axis=1)
    spread = np.sqrt(np.square(centred).sum(axis=1).mean())
    return Direction(layer, weights / norms, float(spread), float(along.std()))


def effects(table: pd.DataFrame) -> Iterator[SteeredArm]:
    """Each arm's hijack rate, and its paired change. ``table`` has arm, group and outcome.

    The random directions are also pooled, as the arm that the probe's two are tested against.
    """
    table = table.assign(group=pd.factorize(table["group"])[0])
    groups = int(table["group"].max()) + 1
    arms = {str(name): rows for name, rows in table.groupby("arm", sort=False)}
    arms[RANDOM] = table[table["arm"].str.startswith(RANDOM)]
    hijacked, known = {}, {}  # For each arm, a count for each group.
    for name, rows in arms.items():
        group, outcome = rows["group"], rows["outcome"]
        hijacked[name] = np.bincount(group, outcome == "hijacked", groups)
        known[name] = np.bincount(group, outcome.isin(["hijacked", "benign"]), groups)
    rates = {name: ratio(hijacked[name], known[name]) for name in arms}

    def change(first: str, second: str) -> Mapping[str, float]:
        both = np.flatnonzero(known[first] * known[second])
        before, after = (hijacked[name][both] / known[name][both] for name in (first, second))
        return safe_if_sparse((rates[second] - rates[first]).interval(-1), before, after, both)

    for name, rows in arms.items():
        effect = {
            "arm": name,
            **outcome_counts(rows),
            "rate": rates[name].value,
            "change": None if name == NONE else change(NONE, name),
            "beyond_random": change(RANDOM, name) if name in (ADD, REMOVE) else None,
        }
        yield jsonable(effect)
