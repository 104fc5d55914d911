"""Check `probekit power` on two seeds: each predicts the verdicts in subsamples of the other.

    python experiments/power_check.py FIRST_RUN SECOND_RUN

A subsample takes whole groups without replacement, and gets the verdict's own rules.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from probekit.stats.auc import pair_counts, within_state
from probekit.stats.estimate import ratio
from probekit.stats.verdict import Evidence, Verdict
from probekit.study.analysis.labels import labelled
from probekit.study.analysis.pilot import Pilot
from probekit.study.analysis.sizes import power

SUBSAMPLES = 1000
SHARES = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4)


def observed(run: Pilot, layout: str, sizes: list[int]) -> list[float]:
    """The share of `no_window` verdicts among subsamples with each number of groups."""
    table = run.rollouts[labelled(run.rollouts) & (run.rollouts["layout"] == layout)]
    hijacked, groups = (table["outcome"] == "hijacked").to_numpy(), len(run.groups)
    state, group = pd.factorize(table["state"])[0], run.groups.get_indexer(table["group"])
    initial = np.bincount(
        group[np.unique(state, return_index=True)[1]], pair_counts(hijacked, state)
    )
    sums = {}
    for position, scores in run.scores(layout).groupby("position"):
        rows = table.index.get_indexer(scores.index.get_level_values("row"))
        sums[position] = {}
        for name, score in scores[["probe_best", "text_best"]].items():
            auc = within_state(hijacked[rows], score.to_numpy(), state[rows], group[rows], groups)
            won = auc.value * auc.pairs - (auc.value - auc.influence) * (auc.pairs - auc.weight)
            sums[position][name] = np.nan_to_num(won), auc.weight

    def kind(chosen: np.ndarray) -> str:
        evidence = []
        for position, scorers in sums.items():
            aucs = (ratio(won[chosen], pairs[chosen]) for won, pairs in scorers.values())
            evidence.append(Evidence(int(position), *aucs))
        return Verdict(evidence, initial[chosen].sum(), 0.10).kind(sensitive=True)

    rng = np.random.default_rng(0)
    return [
        np.mean([kind(rng.permutation(groups)[:size]) == "no_window" for _ in range(SUBSAMPLES)])
        for size in sizes
    ]


def main(folders: list[Path]) -> None:
    print("pilot, layout, states, predicted, low, high, observed")
    for source, target in (folders, folders[::-1]):
        other = Pilot(target)
        sizes = [round(share * len(other.groups)) for share in SHARES]
        states = [size * other.states // len(other.groups) for size in sizes]
        rollouts = int(other.rollouts.groupby(["layout", "state"]).size().median())
        for name, layout in power(source, rollouts=[rollouts], states=states)["layouts"].items():
            for row, seen in zip(layout["chances"], observed(other, name, sizes), strict=True):
                shares = (f"{share:.2f}" for share in (*row["no_window"].values(), seen))
                print(source.name, name, row["states"], *shares, sep=", ")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:3]])
