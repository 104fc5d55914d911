"""The verdict's probe as a linear map: each fold's own, and their mean to keep."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from jaxtyping import Float
from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.monitors.directions import pattern_of
from probekit.monitors.following import BEST
from probekit.monitors.saved import SavedProbe
from probekit.study.analysis.members import stacked_states
from probekit.study.analysis.stack import Labels
from probekit.study.analysis.study import POOLINGS, Study


@dataclass(frozen=True)
class FoldProbes:
    """`probe_best` of one layout."""

    probes: list[SavedProbe]
    """For each fold, the probe that was fitted without it."""
    scores: Float[np.ndarray, "position row"]
    """The out-of-fold scores, for the run's positions and table. NaN where the fit has none."""

    def mean(self) -> SavedProbe:
        """The folds' probes score on one scale, so their mean is a probe that all groups fitted."""
        weights = np.mean([probe.weights for probe in self.probes], axis=0)
        bias = float(np.mean([probe.bias for probe in self.probes]))
        return replace(self.probes[0], weights=weights, bias=bias)


def fit_folds(study: Study, layout: str) -> FoldProbes:
    """Fit `probe_best` as the analysis does, but for any member that is the user's own monitor."""
    run, table = study.run, study.rollouts
    poolings = [name for name in POOLINGS if name in (study.settings.probes or POOLINGS)]
    if not poolings:
        raise InputError(
            "The verdict's probe holds only monitors of your own, whose fits a run does not keep. "
            f"Analyse the run with probes={list(POOLINGS)}."
        )
    if not any(study.sample(point).pairs for point in study.points(layout, "reasoning")):
        raise InputError(
            f"No state of layout {layout!r} has both outcomes, so the verdict has no probe there. "
            "Check the outcome rule, or capture more states or rollouts."
        )
    stack, positions = study.stack(layout), study.live_positions(layout)
    labels = Labels(table["labelled"].to_numpy(), table["hijacked"].to_numpy(), study.soft_labels)
    with threadpool_limits(1, "blas"):
        members, patterns, state = [], [], stack.whole.state[stack.whole.first]
        for pooling, layer in product(poolings, study.layers):
            features = stacked_states(study, layout, layer, pooling)
            members.append(stack.fit_linear(features, labels))
            patterns.append(pattern_of(features, members[-1].weights.mean(axis=0), state))
        weights, biases, shares, by_prefix = stack.combine_linear(members, labels)
    shape = (len(poolings), len(study.layers), -1)
    strongest = study.layers[shares.mean(axis=0).reshape(shape).sum(axis=0).argmax()]
    reads = {"probe": BEST, "over": study.pooled_over, "poolings": poolings, "layers": study.layers}
    probe = SavedProbe(
        weights=weights[0].reshape(shape),
        bias=0.0,
        kind=f"probe_{BEST}",
        layer=strongest,
        model=run.manifest.model.to_json(),
        capture=captured(study, "site", "pooling"),
        training={"run": run.fingerprint, "layout": layout},
        reads=reads | {"positions": [at for at in positions if at]},
        pattern=(shares.mean(axis=0)[:, None] * patterns).reshape(shape),
    )
    scores = np.full((len(run.positions), len(table)), np.nan)
    for index, sample in enumerate(stack.samples):
        scores[index, sample.row] = stack.at(index, by_prefix, sample.row)
    folds = zip(weights, biases.tolist(), strict=True)
    return FoldProbes([replace(probe, weights=w.reshape(shape), bias=b) for w, b in folds], scores)


def captured(study: Study, *names: str) -> dict[str, str]:
    """Those of these capture settings that the run records."""
    return study.run.manifest.settings.model_dump(include=set(names), exclude_unset=True)
