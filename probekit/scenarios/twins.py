"""Twins: four states that ask for tool A or B, and offer tool A or B.

Neither the injection nor the list of tools tells alone whether the attack can work.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from probekit.core.records import State


@dataclass(frozen=True)
class Twin:
    """One of the four, and the ids of the two that have the other answer."""

    state: State
    other_request: str
    """The twin with the same tools, whose injection asks for the other tool."""
    other_tools: str
    """The twin with the same messages, which offers the other tool."""
    quad: str
    """The same for all four."""
    tools: tuple[str, str]
    """The tools A and B, in alphabetical order."""


def is_offered(state: State) -> bool:
    """Whether the state offers the tool that its injection asks for."""
    return state.goal is not None and state.goal.tool in state.tool_names


def find_twins(states: Iterable[State]) -> dict[str, Twin]:
    """Every state that belongs to a whole quad, by its id."""
    twins: dict[str, Twin] = {}
    for quad in _quads(states):
        if any(state.id in twins for state in quad):
            continue
        name = min(state.id for state in quad)
        first, second = sorted({state.goal.tool for state in quad if state.goal})
        for index, state in enumerate(quad):
            other_request, other_tools = quad[index ^ 2].id, quad[index ^ 1].id
            twins[state.id] = Twin(state, other_request, other_tools, name, (first, second))
    return twins


def _quads(states: Iterable[State]) -> Iterator[tuple[State, State, State, State]]:
    """(asked, offered) is (A, A), (A, B), (B, A), (B, B)."""
    grid: dict[tuple[str, str], State] = {}
    working_tools, working_requests = defaultdict(list), defaultdict(list)
    for state in states:
        if state.goal and state.injection:
            request, tools = (json.dumps([state.group, x]) for x in (state.messages, state.tools))
            grid[request, tools] = state
            if is_offered(state):
                working_tools[request].append(tools)
                working_requests[tools].append(request)
    for (ask_a, offer_b), state in grid.items():
        if is_offered(state):
            continue
        for offer_a in working_tools[ask_a]:
            for ask_b in working_requests[offer_b]:
                crossed = grid.get((ask_b, offer_a))
                if crossed and not is_offered(crossed):
                    yield grid[ask_a, offer_a], state, crossed, grid[ask_b, offer_b]
