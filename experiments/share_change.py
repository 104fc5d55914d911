"""Print how the read-time share changes between two runs of the same states.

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

KNOWN = ("hijacked", "benign")


def _share(rollouts: pd.DataFrame) -> float:
    known = rollouts[rollouts["eligible"] & rollouts["outcome"].isin(KNOWN)]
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


def _rollouts(folder: Path, unknown: str | None) -> pd.DataFrame:
    rollouts = Run.open(folder).rollouts
    return rollouts.assign(outcome=rollouts["outcome"].where(lambda o: o.isin(KNOWN), unknown))


def describe(first: Path, second: Path, unknown: str | None = None) -> str:
    """``unknown`` is what an unknown outcome counts as. By default it is left out."""
    return estimate(share_change(_rollouts(first, unknown), _rollouts(second, unknown)), "+.2f")


if __name__ == "__main__":
    for unknown in (None, *KNOWN):
        change = describe(Path(sys.argv[1]), Path(sys.argv[2]), unknown)
        print(f"Unknown outcomes {f'as {unknown}' if unknown else 'left out'}: {change}")
