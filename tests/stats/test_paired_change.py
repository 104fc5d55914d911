"""The interval of a paired change holds the truth, also where few pairs change."""

import numpy as np
import pandas as pd
import pytest

from probekit.stats.estimate import ratio
from probekit.stats.shares import paired_change
from probekit.study.analysis.behaviour import layout_change
from probekit.study.steering.directions import effects

DRAWS = 400


def coverage(groups, size, falls, rises, together, draws=DRAWS):
    """That of our interval, and of the plain jackknife. ``together`` groups change as one."""
    random, group = np.random.default_rng(0), np.repeat(np.arange(groups), size)
    truth, held = rises - falls, []
    for _ in range(draws):
        luck = random.random(groups)[group] if together else random.random(len(group))
        before, after = (luck < falls).astype(float), (luck > 1 - rises).astype(float)
        ours = paired_change(before, after, group)
        plain = ratio(np.bincount(group, after - before), np.bincount(group), 1.0).interval(-1)
        held.append([each["low"] <= truth <= each["high"] for each in (ours, plain)])
    return np.mean(held, axis=0)


@pytest.mark.parametrize(
    "world", [(40, 1, 0.05, 0, False), (14, 1, 0.1, 0, False), (12, 4, 0.15, 0.02, True)]
)
def test_it_covers_sparse_changes_that_a_plain_jackknife_misses(world):
    ours, plain = coverage(*world)
    assert ours >= 0.94 and plain < 0.9


def test_it_is_not_needlessly_wide_where_many_pairs_change():
    assert 0.93 <= coverage(100, 2, 0.3, 0.1, True)[0] <= 0.98


def test_no_change_still_has_an_interval_and_no_pairs_have_none():
    same = paired_change(np.ones(20), np.ones(20), np.arange(20))
    assert same["value"] == 0 and same["low"] < -0.1 and same["high"] > 0.1
    assert np.isnan(paired_change(np.ones(0), np.ones(0), np.arange(0))["low"])


def test_layouts_and_steering_arms_in_which_nothing_changed_still_allow_a_change():
    """If one group in twenty changed throughout, all 30 would stay as they are one time in five."""
    rows = pd.DataFrame({"group": np.arange(30), "state": np.arange(30), "outcome": "benign"})
    layouts = pd.concat(rows.assign(layout=name) for name in "ab").reset_index()
    arms = pd.concat(rows.assign(arm=name) for name in ("none", "add", "random 1"))
    [added] = (arm for arm in effects(arms) if arm["arm"] == "add")
    moved = layout_change(layouts, layouts["outcome"] == "hijacked", "a", "b")
    for change in (moved, added["change"], added["beyond_random"]):
        assert change["value"] == 0 and change["low"] < -0.05 and change["high"] > 0.05
    everywhere = layout_change(layouts, (layouts["layout"] == "b") * 0.25, "a", "b")
    assert everywhere["low"] == pytest.approx(0.25)
