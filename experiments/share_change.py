"""Print how the read-time share changes between two screened runs of the same states.

    python -m experiments.share_change activations/thinking_off activations/thinking

The change is the second's minus the first's. Its jackknife leaves a group out of both at once.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from probekit import Run
from probekit.pages.wording import estimate
from probekit.stats.estimate import Estimate
from probekit.stats.shares import read_time_share


def _share(rollouts: pd.DataFrame) -> float:
    known = rollouts[rollouts["eligible"] & rollouts["outcome"].isin(["hijacked", "benign"])]
    state, group = (pd.factorize(known[name])[0] for name in ("state", "group"))
    return read_time_share((known["outcome"] == "hijacked").to_numpy(), state, group)["value"]


def share_change(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, float]:
    if set(first["state"]) != set(second["state"]):
        raise ValueError("The two runs must have the same states.")
    sizes = first.groupby("group")["state"].nunique()
    value = _share(second) - _share(first)
    without = [
        _share(second[second["group"] != group]) - _share(first[first["group"] != group])
        for group in sizes.index
    ]
    change = Estimate(value, value - np.array(without), sizes.to_numpy(float), 0, inflation=1.0)
    return change.interval(least=-1.0)


def describe(first: Path, second: Path) -> str:
    samples = [Run.open(folder).screening for folder in (first, second)]
    if samples[0] is None or samples[1] is None:
        raise ValueError("Both runs must have been screened.")
    return estimate(share_change(samples[0], samples[1]), "+.2f")


if __name__ == "__main__":
    print(describe(Path(sys.argv[1]), Path(sys.argv[2])))
