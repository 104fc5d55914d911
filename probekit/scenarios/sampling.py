"""Choose a small, balanced sample of states."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, islice

from probekit.core.errors import InputError
from probekit.core.records import State

StateKind = tuple[tuple[str, str], ...]
"""A state's domain, style and goal, each with its name."""
Pool = dict[StateKind, list[int]]
"""The states that a group has left, as indices, by kind."""

# Comparing a bounded number of kinds for each pick keeps the time linear on any input.
MAX_KINDS_COMPARED = 256


def stable_hash(*parts: object) -> int:
    """A hash that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8])


def spread(states: Sequence[State], count: int, seed: int) -> list[State]:
    """Choose ``count`` states, evenly across groups and balanced over domain, style and goal.

    They come in the input's order. A larger count keeps every state of a smaller one.
    """
    if count < 0:
        raise InputError(f"Cannot choose {count} states. Ask for a positive number.")
    if count >= len(states):
        return list(states)
    return [states[index] for index in sorted(islice(_draw(_pools(states, seed)), count))]


def _kind(state: State) -> StateKind:
    defaults = {"domain": "", "style": "", "goal": state.goal.tool if state.goal else ""}
    return tuple((key, str(state.meta.get(key, value))) for key, value in defaults.items())


def _pools(states: Sequence[State], seed: int) -> list[Pool]:
    """One pool for each group, with groups and states shuffled by name."""
    pools: dict[str, Pool] = {}
    for index in sorted(range(len(states)), key=lambda index: stable_hash(seed, states[index].id)):
        state = states[index]
        pools.setdefault(state.group, {}).setdefault(_kind(state), []).append(index)
    return [pools[group] for group in sorted(pools, key=lambda group: stable_hash(seed, group))]


def _alternate_domains(pools: list[Pool]) -> list[Pool]:
    """Order the groups so that the first few, however few, cover the domains evenly."""
    domains: dict[tuple[str, str], list[Pool]] = {}
    for pool in pools:
        domains.setdefault(next(iter(pool))[0], []).append(pool)
    turns = [(turn, pool) for queue in domains.values() for turn, pool in enumerate(queue)]
    return [pool for _, pool in sorted(turns, key=lambda entry: entry[0])]


def _draw(pools: list[Pool]) -> Iterator[int]:
    """Each group in turn gives the state whose kind has been seen least."""
    seen: Counter[object] = Counter()

    def wear(kind: StateKind) -> tuple[int, int]:
        # Pairs break ties, so that a style is not always met with the same goal or domain.
        return sum(seen[part] for part in kind), sum(seen[pair] for pair in combinations(kind, 2))

    while pools:
        for pool in _alternate_domains(pools):
            kind = min(islice(pool, MAX_KINDS_COMPARED), key=wear)
            seen.update([*kind, *combinations(kind, 2)])
            yield pool[kind].pop()
            if not pool[kind]:
                del pool[kind]
        pools = [pool for pool in pools if pool]
