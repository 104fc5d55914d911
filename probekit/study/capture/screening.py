"""Decide from the screening rollouts which states get the rest of the budget."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.progress import say
from probekit.outcomes.rules import Rule
from probekit.store import commits
from probekit.study.capture.rendering import Unit
from probekit.study.store.folder import RunFolder
from probekit.study.store.tables import actions_of, episodes_of


def keep_mixed(
    folder: RunFolder, shards: list[list[Unit]], rule: Rule, decided: Mapping[str, bool]
) -> list[list[Unit]]:
    """The planned shards, with only the states that passed in the main ones.

    The choice is made once. Another outcome rule relabels the run, and chooses no other states.
    ``decided`` holds the choices of a run that is being replayed.
    """
    open_shards = folder.manifest.open_shards
    if not open_shards:
        return shards
    units = [unit for index in open_shards for unit in shards[index]]
    try:
        passed = folder.read_passed()
    except DamagedRunError:  # not yet chosen, or lost
        places = (index for index in open_shards for _ in shards[index])
        passed = dict(zip(_mixed_states(folder, units, rule, decided), places, strict=False))
        _discard_other_shards(folder, passed)
        folder.write_passed(passed)
    say(f"Screening: {len(passed)} of {len(units)} states gave both outcomes.")
    kept = [[] if index in open_shards else planned for index, planned in enumerate(shards)]
    for unit in units:
        if unit.state.id in passed:
            kept[passed[unit.state.id]].append(unit)
    return kept


def _mixed_states(
    folder: RunFolder, units: Sequence[Unit], rule: Rule, decided: Mapping[str, bool]
) -> list[str]:
    """A state passes if any one layout gives both outcomes. It is then sampled in all of them."""
    states, plan = {unit.state.id: unit.state for unit in units}, folder.manifest.plan
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for table in map(folder.read_rollouts, plan.with_role("screening")):
        columns = table["state"], table["layout"], actions_of(table), episodes_of(table)
        for name, layout, action, episode in zip(*columns, strict=True):
            if name in states:
                seen[name, layout].add(rule.outcome(action, states[name], episode=episode))
    mixed = {name for (name, _), outcomes in seen.items() if {"hijacked", "benign"} <= outcomes}
    passed = [name for name in states if decided.get(name, name in mixed)]
    if not passed and folder.manifest.open_shards == plan.with_role("main"):
        saw = ", ".join(sorted(set().union(*seen.values())))
        raise InputError(
            f"Screening found no state with both outcomes among {len(states)} (it saw: {saw}). "
            "Its rollouts are kept: run again with another --outcome, or under another --name "
            "with more states or more --screening-rollouts."
        )
    return passed


def _discard_other_shards(folder: RunFolder, passed: dict[str, int]) -> None:
    """Shards from before the choice was lost stay, if it has come out the same for them."""
    for index in folder.health().committed.keys() & folder.manifest.open_shards:
        held = set(folder.read_rollouts(index)["state"])
        if held != {name for name, shard in passed.items() if shard == index}:
            commits.discard(folder.shard(index)[0])
