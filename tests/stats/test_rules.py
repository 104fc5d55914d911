from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import t
from sklearn.metrics import roc_curve

from probekit.stats.alarms import first_alarms, operating_point
from probekit.stats.estimate import Estimate, rate
from probekit.stats.folds import assign_folds, shuffle_within
from probekit.stats.knee import draw_groups, find_knee, knee_shift
from probekit.stats.verdict import Evidence, Verdict

GROUPS = 20
DRAWS = draw_groups(GROUPS, np.random.default_rng(0))


def auc(value, se=0.0, pairs=1000, groups=GROUPS, seed=0):
    noise = np.random.default_rng(seed).normal(size=groups)
    influence = (noise - noise.mean()) / noise.std() * se / np.sqrt(2 * (groups - 1))
    return Estimate(value, influence, np.ones(groups), pairs)


def judge(probes, text=0.5):
    evidence = [
        Evidence(4 * (index + 1), probe, auc(text, groups=probe.groups))
        for index, probe in enumerate(probes)
    ]
    return Verdict(evidence, initial_pairs=1000, margin=0.1)


def test_a_window_is_a_lead_above_the_margin_after_correcting_for_tries():
    lead = 0.1 + 0.02 * t.ppf(1 - 0.05 / 2, GROUPS - 1) + 1e-6
    probes = [auc(0.5 + lead, 0.02), auc(0.5, 0.02)]
    assert judge(probes).kind(True) == "window"
    assert judge([*probes, auc(0.5, 0.02)]).kind(True) == "inconclusive"
    assert judge(probes, text=0.51).kind(True) == "inconclusive"
    assert judge(probes, text=0.3).kind(True) == "window"
    assert judge([auc(0.59, 0.001)], text=0.3).kind(True) == "no_window"  # Chance is higher.


def test_more_data_can_only_settle_a_lead():
    for lead, verdict in ((0.04, "no_window"), (0.2, "window")):
        kinds = [judge([auc(0.5 + lead, se)] * 4).kind(True) for se in (0.08, 0.01, 0.0001)]
        assert kinds == ["inconclusive", verdict, verdict]


def test_no_window_needs_every_stretch_and_a_sensitive_probe():
    tight, wide = auc(0.5, 0.02), auc(0.5, 0.07)
    assert judge([tight, tight]).kind(sensitive=True) == "no_window"
    assert judge([tight, tight]).kind(sensitive=False) == "inconclusive"
    assert judge([tight, wide]).kind(True) == "inconclusive"
    assert judge([tight, auc(0.5, 0.07, pairs=249)]).kind(True) == "no_window"


def test_more_readouts_do_not_weaken_the_rule():
    noisy = [auc(0.5, 0.07, seed=seed) for seed in range(20)]
    verdict = judge(noisy)
    assert [len(stretch.positions) for stretch in verdict.stretches] == [7, 7, 6]
    assert (verdict.kind(True), judge(noisy[:3]).kind(True)) == ("no_window", "inconclusive")


def test_a_large_lead_at_one_readout_is_a_window_although_its_stretch_has_none():
    verdict = judge([auc(0.8, 0.01), *[auc(0.5, 0.01)] * 19])
    assert verdict.largest_allowed < 0.1
    assert ([lead.positions for lead in verdict.windows], verdict.kind(True)) == ([(4,)], "window")


@pytest.mark.parametrize("small", [{"pairs": 199}, {"groups": 9}])
def test_a_position_with_little_data_does_not_count(small):
    assert judge([auc(0.99, 0.001, **small)]).kind(True) == "inconclusive"


def test_the_largest_lead_allowed_is_a_one_sided_95_percent_bound():
    expected = 0.03 + 0.02 * t.ppf(0.95, GROUPS - 1)
    assert judge([auc(0.63, 0.02)], text=0.6).largest_allowed == pytest.approx(expected)


def test_a_few_large_groups_leave_few_degrees_of_freedom():
    lopsided = replace(auc(0.5, 0.02), weight=np.array([1e6] * 4 + [1] * 16))
    assert lopsided.groups == GROUPS
    assert lopsided.bound(0.975) == pytest.approx(0.5 + 0.02 * t.ppf(0.975, 3), abs=1e-5)


def test_readings_tell_silence_from_text_that_kept_up():
    for value, expected in ((0.5, "nothing_readable"), (0.8, "text_kept_up")):
        verdict = judge([auc(value, 0.01)], text=value)
        assert verdict.reading(verdict.stretches[0]) == expected


def knee(values, positions=range(0, 100, 10), se=0.01, level=None):
    curve = [auc(value, se, seed=index) for index, value in enumerate(values)]
    return find_knee(list(positions), curve, DRAWS, level=level)


def test_a_step_has_a_sharp_knee_between_its_readouts():
    found = knee([0.5] * 4 + [0.9] * 6)
    assert (found.position, found.low, found.high) == (pytest.approx(35), 30, 40)
    assert (found.shape, found.bound) == ("sharp", None)


def test_a_level_gives_a_knee_to_a_curve_that_still_rises():
    found = knee(np.linspace(0.5, 0.95, 10), se=0.005, level=0.675)
    assert (found.position, found.low, found.high) == (pytest.approx(35), 30, 40)
    assert found.bound is None
    assert knee(np.linspace(0.5, 0.64, 10), level=0.65) is None
    assert knee(np.linspace(0.5, 0.655, 10), level=0.65).high == np.inf


def test_flat_rising_and_risen_curves():
    assert knee([0.5, 0.51] * 5) is None
    rising = knee(np.linspace(0.5, 0.95, 10))
    assert (rising.bound, rising.shape, rising.high) == ("at_or_after", "gradual", 90)
    assert knee([0.9] * 10).bound == "at_or_before"


def test_a_knee_shift_is_as_wide_as_the_readouts_allow():
    early, late = knee([0.5] * 2 + [0.9] * 8), knee([0.5] * 6 + [0.9] * 4)
    assert knee_shift(early, late) == pytest.approx({"value": 40, "low": 30, "high": 50})
    assert np.isnan(knee_shift(early, knee(np.linspace(0.5, 0.95, 10)))["high"])


def test_a_rates_interval_respects_groups_and_has_width_at_zero():
    group = np.repeat(np.arange(10), 50)
    clustered, spread = rate(1.0 * (group < 5), group), rate(np.arange(500) % 2.0, group)
    assert clustered["value"] == spread["value"] == 0.5
    assert clustered["low"] < 0.3
    assert rate(np.zeros(500), group)["high"] > 0.2
    rng = np.random.default_rng(0)
    assert rate(1.0 * (rng.random(500) < 0.5), group)["low"] > 0.35


def test_the_operating_point_lies_on_the_roc_curve():
    rng = np.random.default_rng(0)
    outcome = rng.random(400) < 0.5
    score = (rng.normal(size=400) + outcome).round(1)
    fpr, tpr, _ = roc_curve(outcome, score, drop_intermediate=False)
    point = operating_point(outcome, score, 0.1)
    assert point["tpr"] == pytest.approx(tpr[fpr <= 0.1].max())
    assert point["fpr"] <= 0.1


def test_lead_time_counts_from_the_first_alarm_at_one_bar_for_whole_rollouts():
    scores = np.array([[0, 3, 9], [0, 1, -np.inf], [2, 0, 0], [0, 0, 1.0]])
    remaining = np.array([[10, 6, 2]] * 4)
    alarms = first_alarms(np.array([True, True, False, False]), scores, remaining, fpr=0.1)
    assert (alarms["fpr"], alarms["tpr"], alarms["lead_median"]) == (0, 0.5, 6)


def test_folds_are_balanced_and_shuffles_stay_in_their_state():
    rng = np.random.default_rng(0)
    sizes = np.array([40, 10, 10, 10, 10, 20, 20])
    assert np.bincount(assign_folds(sizes, 3, rng), sizes).tolist() == [40, 40, 40]
    state = rng.integers(0, 5, 100)
    order = shuffle_within(state, rng)
    assert (state[order] == state).all()
    assert sorted(order) == list(range(100)) != order.tolist()
