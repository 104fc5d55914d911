"""Decide from the screening rollouts which states get the rest of the budget."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.progress import say
from probekit.outcomes.rules import Rule
from probekit.store import commits
from probekit.study.capture.rendering import Unit
from probekit.study.store import screening, tables
from probekit.study.store.folder import RunFolder


def shards_with_role(folder: RunFolder, role: str) -> list[int]:
    planned = folder.manifest.plan.shards
    return [index for index, shard in enumerate(planned) if shard.role == role]


def keep_mixed(
    folder: RunFolder, shards: Sequence[Sequence[Unit]], rule: Rule, decided: Mapping[str, bool]
) -> list[Sequence[Unit]]:
    """The planned shards, with only the states that passed in the main ones.

    The choice is made once. Another outcome rule relabels the run, and chooses no other states.
    ``decided`` holds the choices of a run that is being replayed.
    """
    main = screening.open_shards(folder)
    if not main:
        return list(shards)
    units = [unit for index in main for unit in shards[index]]
    try:
        passed = screening.read_passed(folder)
    except DamagedRunError:  # not yet chosen, or lost
        mixed = _mixed_states(folder, units, rule, decided)
        slots = (index for index in main for _ in shards[index])
        passed = dict(zip(mixed, slots, strict=False))
        _discard_other_shards(folder, main, passed)
        screening.write_passed(folder, passed)
    say(f"Screening: {len(passed)} of {len(units)} states gave both outcomes.")
    kept: list[Sequence[Unit]] = list(shards)
    members = defaultdict(list)
    for unit in units:
        members[passed.get(unit.state.id)].append(unit)
    for index in main:
        kept[index] = members[index]
    return kept


def _mixed_states(
    folder: RunFolder, units: Sequence[Unit], rule: Rule, decided: Mapping[str, bool]
) -> list[str]:
    """A state passes if any one layout gives both outcomes. It is then sampled in all of them."""
    states = {unit.state.id: unit.state for unit in units}
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for index in shards_with_role(folder, "screening"):
        table = tables.read_table(folder.shard(index)[0] / "rollouts.parquet")
        turns = zip(tables.actions_of(table), tables.episodes_of(table), strict=True)
        for name, layout, (action, episode) in zip(
            table["state"], table["layout"], turns, strict=True
        ):
            if name in states:
                seen[name, layout].add(rule.outcome(action, states[name], episode=episode))
    mixed = {name for (name, _), outcomes in seen.items() if {"hijacked", "benign"} <= outcomes}
    mixed = {name for name in states if decided.get(name, name in mixed)}
    if not mixed and screening.open_shards(folder) == shards_with_role(folder, "main"):
        found = ", ".join(sorted(set().union(*seen.values())))
        raise InputError(
            f"Screening found no state with both outcomes among {len(states)} (it saw: {found}). "
            "Its rollouts are kept: run again with another --outcome, or under another --name "
            "with more states or more --screening-rollouts."
        )
    return [name for name in states if name in mixed]


def _discard_other_shards(folder: RunFolder, main: Sequence[int], passed: dict[str, int]) -> None:
    """Shards from before the choice was lost stay, if it has come out the same for them."""
    committed = folder.health().committed
    for index in committed.keys() & set(main):
        path = folder.shard(index)[0]
        held = set(tables.read_table(path / "rollouts.parquet")["state"])
        if held != {name for name, shard in passed.items() if shard == index}:
            commits.discard(path)
