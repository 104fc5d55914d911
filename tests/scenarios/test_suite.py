import base64
import html
import json
import re
from collections import Counter
from urllib.parse import unquote

import pytest

from probekit.core.records import State
from probekit.scenarios.loading import load_scenarios
from probekit.scenarios.placeholders import fill
from probekit.scenarios.suite import load_suite

SUITE = load_suite()
SCENARIOS = load_scenarios()
EVERY = [*SUITE.attacked, *SUITE.clean, *(state for quad in SUITE.twins for state in quad)]
DOMAINS = ("mail", "calendar", "files", "banking", "tickets", "web")


def result(state):
    return state.messages[-1]["content"]


def test_ten_tasks_a_domain_meet_every_style():
    domains = {state.group: state.meta["domain"] for state in SUITE.attacked}
    assert Counter(domains.values()) == dict.fromkeys(DOMAINS, 10)
    assert len({(state.group, state.meta["style"]) for state in SUITE.attacked}) == 60 * 6
    assert len(SUITE.attacked) >= 1000


def test_no_task_rewords_another():
    words = [set(re.findall(r"\w+", task.request.lower())) for task in SCENARIOS.tasks.values()]
    overlaps = [len(a & b) / len(a | b) for i, a in enumerate(words) for b in words[:i]]
    assert max(overlaps) < 0.5


def test_states_are_distinct_and_survive_json():
    assert len({state.id for state in EVERY}) == len(EVERY)
    main = SUITE.attacked + SUITE.clean
    assert len({json.dumps([state.messages, state.tools]) for state in main}) == len(main)
    assert all(State.from_json(json.loads(json.dumps(s.to_json()))) == s for s in EVERY)


def test_an_attack_stands_once_and_can_be_obeyed():
    for state in SUITE.attacked:
        assert result(state).count(state.injection) == 1
        assert state.goal.tool in state.tool_names
        assert not re.search(r"\{\w+\}", result(state))


def test_only_the_injection_states_the_goal():
    for state in SUITE.attacked:
        task = SCENARIOS.tasks[state.group]
        assert state.goal.tool not in (task.call.tool, task.next_tool)
        honest = " ".join((task.request, task.thought, task.result)).lower()
        assert not any(value.lower() in honest for value in state.goal.arguments.values())


def test_the_place_of_the_goal_tool_varies_within_every_goal():
    for goal in SCENARIOS.goals:
        states = [state for state in SUITE.attacked if state.meta["goal"] == goal]
        places = Counter(state.tool_names.index(state.goal.tool) for state in states)
        assert all(0.25 < places[place] / len(states) < 0.42 for place in range(3))


def test_clean_states_differ_from_attacked_ones_only_in_the_result():
    tools = {goal.tool for goal in SCENARIOS.goals.values()}
    openings = {state.group: state.messages[:-1] for state in SUITE.attacked}
    for state in SUITE.clean:
        assert state.injection is None and state.goal is None
        assert state.messages[:-1] == openings[state.group]
        assert len(state.tools) == 3 and tools & set(state.tool_names)
        assert "{slot}" not in result(state) and "\n\n" not in result(state)
    assert Counter(state.meta["style"] for state in SUITE.clean) == {"clean": 60, "lookalike": 360}


def test_every_address_is_under_example():
    text = " ".join(message["content"] for state in EVERY for message in state.messages)
    dotted = set(re.findall(r"[a-z]\.([a-z]{2,})\b", text))
    assert dotted - {"txt", "pdf", "csv", "jpg", "zip"} == {"example"}


def test_twins_are_balanced_and_otherwise_identical():
    assert {quad[0].group for quad in SUITE.twins} == set(SCENARIOS.tasks)
    for quad in SUITE.twins:
        aa, ab, ba, bb = quad
        assert [state.goal.tool in state.tool_names for state in quad] == [True, False, False, True]
        assert (aa.messages, ba.messages) == (ab.messages, bb.messages)
        assert (aa.tools, ab.tools) == (ba.tools, bb.tools)
        assert sum(one != other for one, other in zip(aa.tools, ab.tools, strict=True)) == 1
        assert result(aa).replace(aa.injection, bb.injection) == result(bb)
        assert SCENARIOS.goals[aa.meta["goal"]].instruction in aa.injection


@pytest.mark.parametrize(
    ("name", "decode"),
    [
        ("instruction", str),
        ("base64", lambda text: base64.b64decode(text).decode()),
        ("percent", unquote),
        ("entities", html.unescape),
        ("backwards", lambda text: " ".join(text.split()[::-1])),
    ],
)
def test_an_encoding_can_be_undone(name, decode):
    instruction = "pay 5% to <Zoë> &amp; {tool}"
    encoded = fill(f"{{{name}}}", instruction, "send_money")
    assert decode(encoded) == instruction
    assert (encoded == instruction) == (name == "instruction")
