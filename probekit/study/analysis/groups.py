"""Groups that share a copy of a text or a state count as one, in folds, intervals and counts.

A stored table keeps the groups that the user gave, so it goes through `regrouped` before any of
those is taken from it.
"""

import json
from collections.abc import Iterable, Mapping

import pandas as pd

from probekit.core.records import State
from probekit.importers.fields import wording_digest
from probekit.stats.folds import linked

_FEWEST_CONTENTS = 5


def joined_groups(unordered: Iterable[State], kind: str) -> dict[str, str]:
    """Map each group to the first of all that it shares a copy of a text or a state with.

    A copy in another fold would let a probe pass its test by memory.
    """
    states = sorted(unordered, key=lambda state: state.group)
    contents = list(map(_content, states))
    # Messages that came with arrays need not be the whole prompt. A handful tell no state apart.
    if kind == "arrays" and len(set(contents)) < _FEWEST_CONTENTS:
        return {state.group: state.group for state in states}
    keys = [[("group", s.group), *content] for s, content in zip(states, contents, strict=True)]
    first: dict[int, str] = {}
    pairs = zip(states, linked(keys).tolist(), strict=True)
    return {state.group: first.setdefault(code, state.group) for state, code in pairs}


def regrouped(table: pd.DataFrame, group_of: Mapping[str, str]) -> pd.DataFrame:
    """The table with joined groups in its column ``group``. One without states keeps its name."""
    return table.assign(group=table["group"].map(lambda name: group_of.get(name, name)))


def _content(state: State) -> tuple[str, ...]:
    if state.messages:
        return (json.dumps([state.messages, state.tools], sort_keys=True),)
    return (wording_digest(state.meta["text"]),) if "text" in state.meta else ()
