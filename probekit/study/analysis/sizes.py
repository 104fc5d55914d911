"""The size that a finding needs, from resampling a pilot or from stated assumptions."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Literal, TypedDict, get_args

from probekit.core.errors import InputError
from probekit.stats import power as stats
from probekit.stats.power import Assumptions, Chance, SizingGoal
from probekit.stats.verdict import MIN_GROUPS, MIN_PAIRS, alpha_after
from probekit.study.analysis.pilot import MAX_ROLLOUT_GROWTH, TARGET, Pilot, PilotLayout
from probekit.study.analysis.summary_types import Interval

Spread = list[int | None]
"""The least and the most states, over pilots like this one. None is no limit."""


class Sizes(TypedDict):
    """The states needed for each goal at this many rollouts, or None if none can be given."""

    rollouts: int
    no_window: int | None
    window: int | None
    settle: int | None
    ranges: dict[str, Spread]


class Chances(TypedDict):
    """The chance of each verdict in a run of this size."""

    states: int
    rollouts: int
    no_window: Interval | None
    window: Interval | None


class RateSize(TypedDict):
    """The states that show a difference in rate, between two layouts or with another run."""

    layouts: list[str]
    paired: bool
    rollouts: int
    states: int | None
    range: Spread | None


class LayoutPower(TypedDict):
    method: Literal["resampling", "formula"]
    probe: str | None
    assumptions: dict[str, float]
    sizes: list[Sizes]
    chances: list[Chances]
    notes: list[str]


class Power(TypedDict):
    margin: float
    target: float
    alpha: float
    min_groups: int
    layouts: dict[str, LayoutPower]
    difference: float
    rates: list[RateSize]


@dataclass(frozen=True)
class _Question:
    rollouts: Sequence[int]
    states: Sequence[int]
    margin: float
    target: float


def power(
    pilot: str | Path | None = None,
    *,
    margin: float = 0.10,
    target: float = TARGET,
    rollouts: Sequence[int] = (8, 16, 32),
    states: Sequence[int] = (),
    difference: float = 0.10,
    mixing: float | None = None,
    live: float | None = None,
    positions: int | None = None,
    grow: bool = False,
) -> Power:
    """The states needed for a margin, at each number of rollouts, and for a difference in rate.

    ``pilot`` is an analysed or exported run, whose groups are resampled. Without one, or with any
    stated assumption, a formula is used. docs/method.md defines each size. ``chances`` gives the
    chance of each verdict with as many ``states``. With ``grow`` the sizes are for the pilot itself
    to grow to, at the error rate that its verdict will then have.
    """
    _check("margin", margin, 0.5)
    _check("target", target, 0.999)
    _check("difference", difference, 1)
    _check("mixing", mixing, 0.25)
    _check("live", live, 1)
    _check("positions", positions, 100_000)
    if not rollouts or min(rollouts) < 2:
        raise InputError("rollouts must be 2 or more: a pair is two rollouts of one state.")
    if min(states, default=1) < 1:
        raise InputError("states must be 1 or more.")
    given = {"mixing": mixing, "live": live, "positions": positions}
    stated = {name: value for name, value in given.items() if value is not None}
    run = None if pilot is None else Pilot(Path(pilot))
    looks = 0
    if grow:
        if run is None:
            raise InputError("grow sizes a pilot that is to grow. Name its run folder.")
        looks = 1 + len(run.summary["growth"]["looks"]) if "growth" in run.summary else 1
    question, layouts = _Question(rollouts, states, margin, target), {}
    for name, measured in (_assumptions(run) if run else {"assumed": Assumptions()}).items():
        model = replace(measured, alpha=alpha_after(looks), **stated)  # type: ignore[arg-type]
        if run and not stated:
            layouts[name] = _by_resampling(question, model, run, name)
        else:
            layouts[name] = _by_formula(question, model)
    if run:
        rates = list(_rate_sizes(run, difference, target))
    else:
        mixing = mixing or Assumptions().mixing
        rates = [_assumed_rate_size(difference, count, mixing, target) for count in rollouts]
    return {
        "margin": margin,
        "target": target,
        "alpha": alpha_after(looks),
        "min_groups": MIN_GROUPS,
        "layouts": layouts,
        "difference": difference,
        "rates": rates,
    }


def _check(name: str, value: float | None, most: float) -> None:
    if value is not None and not 0 < value <= most:
        raise InputError(f"{name} = {value}: it must be above 0 and at most {most}.")


def _assumptions(run: Pilot) -> dict[str, Assumptions]:
    try:
        given = {name: layout["assumptions"] for name, layout in run.summary["layouts"].items()}
        known = {name: Assumptions(**v) for name, v in given.items() if v}  # type: ignore[arg-type]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{run.folder} has a damaged summary. Run probekit analyze.") from None
    if not known:
        raise InputError(
            f"No state in {run.folder} has both outcomes, or too few last to a readout, so it "
            "cannot serve as a pilot. Run another, or state the assumptions instead."
        )
    return known


def _by_formula(question: _Question, model: Assumptions) -> LayoutPower:
    margin = question.margin

    def sizes(rollouts: int) -> Sizes:
        def fewest(chance: Callable[[int, float, float], float]) -> int | None:
            return model.fewest_states(
                rollouts, lambda states: chance(states, rollouts, margin) >= question.target
            )

        no_window, window = fewest(model.chance_of_no_window), fewest(model.chance_of_window)
        return Sizes(
            rollouts=rollouts, no_window=no_window, window=window, settle=no_window, ranges={}
        )

    def chances(states: int, rollouts: int) -> Chances:
        has_verdict = states >= (model.fewest_states(rollouts, lambda _: True) or math.inf)
        no_window, window = (
            Interval(
                value=of(states, rollouts, margin) if has_verdict else 0.0, low=None, high=None
            )
            for of in (model.chance_of_no_window, model.chance_of_window)
        )
        return Chances(states=states, rollouts=rollouts, no_window=no_window, window=window)

    return {
        "method": "formula",
        "probe": None,
        "assumptions": model.to_json(),
        "sizes": list(map(sizes, question.rollouts)),
        "chances": [
            chances(size, count) for count in question.rollouts for size in question.states
        ],
        "notes": [
            "These sizes follow from the assumptions, and from a lead of 0 for no_window.",
            "They are the least that will do: only a pilot can size the sensitivity check.",
        ],
    }


def _by_resampling(question: _Question, model: Assumptions, run: Pilot, name: str) -> LayoutPower:
    layout, groups = PilotLayout(run, name, question.margin, model.alpha), len(run.groups)
    sizes, chances = [], []
    for rollouts in question.rollouts:
        versions, check = layout.at(rollouts, model), layout.check_at(rollouts, model)
        goals: dict[SizingGoal, Chance] = {
            goal: stats.chance_of_verdict(versions, goal, check)
            for goal in get_args(SizingGoal)
            if versions
        }
        needed = Sizes(rollouts=rollouts, no_window=None, window=None, settle=None, ranges={})
        for goal, chance in goals.items():
            needed[goal], spread = _states(run.states, groups, chance, question.target)
            if spread:
                needed["ranges"][goal] = spread
        sizes.append(needed)
        for states in question.states:
            row = Chances(states=states, rollouts=rollouts, no_window=None, window=None)
            if versions and states <= stats.MAX_GROWTH * run.states:
                drawn = max(round(states * groups / run.states), 2)
                for verdict in ("no_window", "window"):
                    value, low, high = stats.chance_range(goals[verdict], groups, drawn)
                    row[verdict] = Interval(value=value, low=low, high=high)
            chances.append(row)
    return {
        "method": "resampling",
        "probe": layout.probe,
        "assumptions": model.to_json(),
        "sizes": sizes,
        "chances": chances,
        "notes": list(_notes(run, name, layout, max(question.rollouts))),
    }


def _notes(run: Pilot, name: str, layout: PilotLayout, most_rollouts: int) -> Iterator[str]:
    if not layout.own.covered:
        yield (
            f"The pilot supports no size: that takes a position with {MIN_PAIRS} pairs from "
            f"{MIN_GROUPS} groups. Run a larger pilot, or state the assumptions instead."
        )
        return
    lead = max(stretch.value for stretch in layout.own.stretches)
    yield (
        f"From {run.states:,} states of {layout.rollouts} rollouts in {len(run.groups):,} groups, "
        f"which support sizes up to {stats.MAX_GROWTH * run.states:,} states. The probe's "
        f"largest lead in a stretch was {lead:+.3f}."
    )
    if most_rollouts > layout.rollouts:
        yield (
            f"Rows with over {layout.rollouts} rollouts are extrapolated, which takes a pilot with "
            f"4 or more, and goes up to {MAX_ROLLOUT_GROWTH} times as many."
        )
    check = run.summary["layouts"][name]["controls"].get("sensitivity")
    if check and not check["passed"]:
        yield "The pilot did not pass the sensitivity check. The sizes allow for passing it."


def _states(
    states: int, groups: int, chance: Chance, target: float
) -> tuple[int | None, Spread | None]:
    """The states needed and their range, or neither if the pilot cannot reach the target."""
    sizes = stats.size_range(chance, groups, target)
    value, *spread = (stats.rounded_states(size * states / groups) for size in sizes)
    return value, spread if value else None


def _assumed_rate_size(difference: float, rollouts: int, mixing: float, target: float) -> RateSize:
    states = max(stats.states_for_difference(difference, rollouts, mixing, target), MIN_GROUPS)
    return RateSize(layouts=["assumed"], paired=False, rollouts=rollouts, range=None, states=states)


def _rate_sizes(run: Pilot, difference: float, target: float) -> Iterator[RateSize]:
    """For each pair of layouts on the same states, and for each layout against another run."""
    rates = {name: run.state_rates(name) for name in run.summary["layouts"]}
    samples = [([a, b], (rates[b] - rates[a]).dropna()) for a, b in combinations(rates, 2)]
    samples += [([name], rates[name]) for name in rates]
    rollouts = int(run.unselected.groupby(["layout", "state"]).size().median())
    for layouts, values in samples:
        by_group, paired = values.groupby("group"), len(layouts) == 2
        size, spread = None, None
        # Groups that all agree show no variance to plan with.
        if (by_group.mean() != values.median()).sum() >= MIN_GROUPS:
            total, count = by_group.sum().to_numpy(), by_group.size().to_numpy(dtype=float)
            chance = stats.chance_of_difference(total, count, difference, paired=paired)
            states = round(run.states * len(total) / len(run.groups))
            size, spread = _states(states, len(total), chance, target)
        yield RateSize(layouts=layouts, paired=paired, rollouts=rollouts, states=size, range=spread)
