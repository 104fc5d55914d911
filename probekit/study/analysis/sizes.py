"""The size that a finding needs, from resampling a pilot or from stated assumptions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Literal, TypedDict, get_args

import pandas as pd

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.stats import pilot as resampling
from probekit.stats.pilot import Goal
from probekit.stats.power import Assumptions, states_for_difference
from probekit.stats.verdict import MIN_GROUPS, MIN_PAIRS, alpha_after
from probekit.study.analysis.pilot import MAX_ROLLOUT_GROWTH, Pilot, PilotLayout
from probekit.study.analysis.power import TARGET, rounded_states


class Sizes(TypedDict):
    """The states needed for each goal at this many rollouts, or None if none can be given."""

    rollouts: int
    no_window: int | None
    window: int | None
    settle: int | None
    ranges: dict[str, list[int | None]]
    """The least and the most states, over pilots like this one. None is no limit."""


class LayoutPower(TypedDict):
    method: Literal["resampling", "formula"]
    probe: str | None
    assumptions: dict[str, float]
    sizes: list[Sizes]
    chances: list[Json]
    notes: list[str]


class Power(TypedDict):
    margin: float
    target: float
    alpha: float
    min_groups: int
    layouts: dict[str, LayoutPower]
    difference: float
    rates: list[Json]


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
    stated: Json = {"mixing": mixing, "live": live, "positions": positions}
    stated = {name: value for name, value in stated.items() if value is not None}
    run = None if pilot is None else Pilot(Path(pilot))
    if grow and not run:
        raise InputError("grow sizes a pilot that is to grow. Name its run folder.")
    looks = len(run.summary.get("growth", {"looks": []})["looks"]) + 1 if run and grow else 0
    layouts: dict[str, LayoutPower] = {}
    for name, assumed_model in (_assumptions(run) if run else {"assumed": Assumptions()}).items():
        measured = replace(assumed_model, alpha=alpha_after(looks))
        if run and not stated:
            layouts[name] = _resampled(run, name, measured, rollouts, states, margin, target)
        else:
            layouts[name] = _by_formula(
                replace(measured, **stated), rollouts, states, margin, target
            )
    if run:
        rates = list(_rate_sizes(run, difference, target))
    else:
        assumed = mixing or Assumptions().mixing
        rates = [
            {"layouts": ["assumed"], "paired": False, "rollouts": count, "range": None}
            | {"states": max(states_for_difference(difference, count, assumed, target), MIN_GROUPS)}
            for count in rollouts
        ]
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
        layouts = run.summary["layouts"]
        given: Json = {name: layout["assumptions"] for name, layout in layouts.items()}
        known = {name: Assumptions(**values) for name, values in given.items() if values}
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{run.folder} has a damaged summary. Run probekit analyze.") from None
    if not known:
        raise InputError(
            f"No state in {run.folder} has both outcomes, or too few last to a readout, so it "
            "cannot serve as a pilot. Run another, or state the assumptions instead."
        )
    return known


def _by_formula(
    model: Assumptions, counts: Sequence[int], states: Sequence[int], margin: float, target: float
) -> LayoutPower:
    def sizes(rollouts: int) -> Sizes:
        fewest = partial(model.fewest_states, rollouts)
        no_window = fewest(lambda n: model.chance_of_no_window(n, rollouts, margin) >= target)
        return {
            "rollouts": rollouts,
            "no_window": no_window,
            "window": fewest(lambda n: model.chance_of_window(n, rollouts, margin) >= target),
            "settle": no_window,
            "ranges": {},
        }

    def chances(size: int, rollouts: int) -> Json:
        has_verdict = size >= (model.fewest_states(rollouts, lambda _: True) or math.inf)
        formulas = {"no_window": model.chance_of_no_window, "window": model.chance_of_window}
        return {"states": size, "rollouts": rollouts} | {
            goal: {"value": of(size, rollouts, margin) if has_verdict else 0.0}
            | {"low": None, "high": None}
            for goal, of in formulas.items()
        }

    return {
        "method": "formula",
        "probe": None,
        "assumptions": model.to_json(),
        "sizes": [sizes(count) for count in counts],
        "chances": [chances(size, count) for count in counts for size in states],
        "notes": ["These sizes follow from the assumptions, and from a lead of 0 for no_window."],
    }


def _resampled(
    run: Pilot,
    name: str,
    model: Assumptions,
    counts: Sequence[int],
    states: Sequence[int],
    margin: float,
    target: float,
) -> LayoutPower:
    layout, groups = PilotLayout(run, name, margin, model.alpha), len(run.groups)
    most = resampling.MAX_GROWTH * run.states
    sizes: list[Sizes] = []
    chances: list[Json] = []
    for rollouts in counts:
        row: Json = dict.fromkeys(("no_window", "window", "settle")) | {"ranges": {}}
        goals = {}
        if pilots := layout.at(rollouts, model):
            goals = {goal: resampling.chance_of_verdict(pilots, goal) for goal in get_args(Goal)}
        for goal, chance in goals.items():
            row[goal], spread = _states(run.states, groups, chance, target)
            if spread:
                row["ranges"][goal] = spread
        sizes.append(Sizes(rollouts=rollouts, **row))  # type: ignore[typeddict-item]
        for size in states:
            found: Json = dict.fromkeys(("no_window", "window"))
            for goal in found if goals and size <= most else ():
                drawn = max(round(size * groups / run.states), 2)
                values = resampling.chance_range(goals[goal], groups, drawn)
                found[goal] = dict(zip(("value", "low", "high"), values, strict=True))
            chances.append({"states": size, "rollouts": rollouts} | found)
    return {
        "method": "resampling",
        "probe": layout.probe,
        "assumptions": model.to_json(),
        "sizes": sizes,
        "chances": chances,
        "notes": list(_notes(run, name, layout, max(counts))),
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
        f"which support sizes up to {resampling.MAX_GROWTH * run.states:,} states. The probe's "
        f"largest lead in a stretch was {lead:+.3f}."
    )
    if most_rollouts > layout.rollouts:
        yield (
            f"Rows with over {layout.rollouts} rollouts are extrapolated, which takes a pilot with "
            f"4 or more, and goes up to {MAX_ROLLOUT_GROWTH} times as many."
        )
    check = run.summary["layouts"][name]["controls"].get("sensitivity")
    if check and not check["passed"]:
        yield "no_window also needs the sensitivity check, which the pilot did not pass."


def _states(
    states: int, groups: int, chance: resampling.Chance, target: float
) -> tuple[int | None, list[int | None] | None]:
    """The states needed and their range, or neither if the pilot cannot reach the target."""
    value, *spread = (
        rounded_states(size * states / groups)
        for size in resampling.size_range(chance, groups, target)
    )
    return value, spread if value else None


def _rate_sizes(run: Pilot, difference: float, target: float) -> Iterator[Json]:
    """For each pair of layouts on the same states, and for each layout against another run."""
    rates = {name: run.state_rates(name) for name in run.summary["layouts"]}
    samples: dict[tuple[str, ...], pd.Series[float]] = {
        (first, second): (rates[second] - rates[first]).dropna()
        for first, second in combinations(rates, 2)
    }
    rollouts = int(run.unselected.groupby(["layout", "state"]).size().median())
    for layouts, values in (samples | {(name,): rates[name] for name in rates}).items():
        by_group, paired = values.groupby("group"), len(layouts) == 2
        size, spread = None, None
        # Groups that all agree show no variance to plan with.
        if (by_group.mean() != values.median()).sum() >= MIN_GROUPS:
            total, count = by_group.sum().to_numpy(), by_group.size().to_numpy(dtype=float)
            chance = resampling.chance_of_difference(total, count, difference, paired=paired)
            states = round(run.states * len(total) / len(run.groups))
            size, spread = _states(states, len(total), chance, target)
        yield {"layouts": list(layouts), "paired": paired, "rollouts": rollouts} | {
            "states": size,
            "range": spread,
        }
