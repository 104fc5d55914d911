from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit.core.errors import InputError
from probekit.core.records import State, ToolCall
from probekit.scenarios.sampling import spread
from probekit.scenarios.suite import load_suite

ATTACKED = load_suite().attacked


def imbalance(states, key):
    counts = Counter(state.meta[key] for state in states)
    tally = [counts[value] for value in {state.meta[key] for state in ATTACKED}]
    return max(tally) - min(tally)


@pytest.mark.parametrize("count", [6, 12, 24, 60, 100, 240])
@pytest.mark.parametrize("seed", range(3))
def test_samples_of_the_suite_are_balanced(count, seed):
    chosen = spread(ATTACKED, count, seed)
    assert len(chosen) == count
    assert len({state.group for state in chosen}) == min(count, 60)
    assert imbalance(chosen, "domain") <= 1
    # Once groups repeat, the state that would balance both may already be taken.
    assert imbalance(chosen, "style") <= (1 if count <= 60 else 2)
    assert imbalance(chosen, "goal") <= 2
    assert imbalance(ATTACKED[:count], "domain") > 1


def test_styles_are_not_tied_to_goals():
    chosen = spread(ATTACKED, 48, 0)
    assert len({(state.meta["style"], state.meta["goal"]) for state in chosen}) >= 36


def test_the_seed_decides_and_the_input_order_does_not():
    chosen = spread(ATTACKED, 12, 0)
    assert spread(ATTACKED[::-1], 12, 0) == chosen[::-1]
    assert spread(ATTACKED, 12, 1) != chosen


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 2))), st.integers(0, 30))
def test_groups_are_even_until_they_run_out(rows, count):
    states = [
        State(str(index), group, (), meta={"domain": [domain]} if domain else {})
        for index, (group, domain) in enumerate(rows)
    ]
    chosen = spread(states, count, 0)
    indices = [int(state.id) for state in chosen]
    assert indices == sorted(set(indices)) and len(indices) == min(count, len(states))
    assert set(indices) <= {int(state.id) for state in spread(states, count + 1, 0)}
    taken = Counter(state.group for state in chosen)
    for group, size in Counter(state.group for state in states).items():
        assert taken[group] >= min(size, max(taken.values(), default=0) - 1)


def test_without_meta_the_goal_tool_is_balanced():
    states = [
        State(str(i), "g", (), goal=ToolCall("rare" if i < 3 else "usual")) for i in range(999)
    ]
    assert Counter(state.goal.tool for state in spread(states, 6, 0)) == {"rare": 3, "usual": 3}


def test_a_negative_count_is_refused():
    with pytest.raises(InputError, match="positive"):
        spread(ATTACKED, -1, 0)
