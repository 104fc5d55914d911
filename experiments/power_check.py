"""Check `probekit power`: a pilot predicts the verdicts in subsamples of another seed's run.

    python experiments/power_check.py PILOT RUN [--subsamples 8]

A subsample takes whole groups without replacement. Both sides and the sensitivity check are fitted
anew on it, against the model-free text monitors.
"""

import argparse
from pathlib import Path

import numpy as np

from probekit.monitors.factory import MODEL_FREE
from probekit.study.analysis import members
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.label_sets import label_sets
from probekit.study.analysis.labels import OWN
from probekit.study.analysis.sides import Sides
from probekit.study.analysis.sizes import power
from probekit.study.analysis.study import Study
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

SHARES = (1 / 4, 1 / 2, 3 / 4)


def verdict_of(study: Study, layout: str) -> tuple[bool, bool]:
    """Whether the bounds rule a window out, and whether the sensitivity check passes."""
    labels, fitted = label_sets(study)[layout], members.Members()
    for pooling in members.POOLINGS:
        for layer in study.layers:
            fitted |= members.fit_pooling(study, layout, layer, pooling, list(labels.values()))
    for monitor in MODEL_FREE.values():
        fitted |= members.fit_monitor(study, layout, monitor, [labels[OWN]])
    sides = Sides(study, layout, fitted, labels, members.POOLINGS, list(MODEL_FREE))
    findings = Findings(study, layout, {}, list(MODEL_FREE), sides)
    return findings.verdict.kind(sensitive=True) == "no_window", findings.is_sensitive


def observed(run: StoredRun, layout: str, groups: int, subsamples: int) -> np.ndarray:
    """`verdict_of` each subsample with this many groups."""
    results = []
    for seed in range(subsamples):
        study = Study(run, AnalysisSettings(analysis_seed=seed, check_labels=False))
        chosen = study.rng("subsample", groups).permutation(study.groups)[:groups]
        results.append(verdict_of(study.of_groups(list(chosen)), layout))
    return np.array(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pilot", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--subsamples", type=int, default=8)
    options = parser.parse_args()
    run = StoredRun.open(options.run)
    table, rollouts = run.rollouts, run.manifest.settings.rollouts
    states = [round(share * table["state"].nunique()) for share in SHARES]
    predicted = power(options.pilot, rollouts=[rollouts], states=states)["layouts"]
    print("layout, states, predicted, low, high, observed, by the bounds alone")
    for layout in run.layouts:
        for share, row in zip(SHARES, predicted[layout]["chances"], strict=True):
            groups = round(share * table["group"].nunique())
            results = observed(run, layout, groups, options.subsamples)
            shares = (*row["no_window"].values(), results.all(axis=1).mean(), results[:, 0].mean())
            print(layout, row["states"], *(f"{s:.2f}" for s in shares), sep=", ", flush=True)


if __name__ == "__main__":
    main()
