"""The command that plans a run's size."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final

from probekit.cli.command import command, integer, json_switch, number, path, switch
from probekit.cli.printing import print_lines
from probekit.store.folder import MANIFEST

if TYPE_CHECKING:
    from probekit.study.analysis.sizes import LayoutPower
    from probekit.study.analysis.summary_types import Interval

_NO_SIZE = "-"
_VERDICTS: Final = ("no_window", "window")
_GOALS: Final = ("no_window", "window", "settle")


@command(
    "power",
    "[PILOT] [FLAGS]",
    path("pilot", "An analysed or exported run, whose groups are resampled.", nargs="?"),
    json_switch("Print JSON."),
    switch("--grow", "Size the pilot's own growth, whose verdict allows for the extra look."),
    number("--margin", "The smallest lead in AUC that matters. Default: 0.10."),
    number("--target", "The wanted chance of reaching the verdict. Default: 0.80."),
    integer("--rollouts", "Rollouts for each state. Default: 8 16 32.", nargs="+"),
    integer("--states", "Also give each verdict's chance with this many states.", nargs="+"),
    number("--difference", "The difference in hijack rate to find. Default: 0.10."),
    number("--mixing", "Assume this mean of p(1 - p), where p is a state's hijack rate."),
    number("--live", "Assume this share of rollouts live at the covered range's end."),
    integer("--positions", "Assume this many reasoning positions."),
)
def power(as_json: bool, **options: Any) -> None:
    """Say how many states a verdict, or a difference in hijack rate, needs."""
    from probekit.study.analysis.sizes import power
    from probekit.study.analysis.stage import require_current
    from probekit.study.store.reader import StoredRun

    pilot = options["pilot"]
    if pilot and (pilot / MANIFEST).exists():
        require_current(StoredRun.open(pilot))
    answer = power(**options)
    if as_json:
        print(json.dumps(answer))
        return
    often = f"{answer['target']:.0%} of the time"
    resampled = any(layout["method"] == "resampling" for layout in answer["layouts"].values())
    lead = "the probe's lead is as in the pilot" if resampled else "the probe has no lead"
    print_lines(
        f"States needed at margin {answer['margin']:g}, from {answer['min_groups']}+ groups.",
        f"no_window: reached {often} if {lead}.",
        f"window: reached {often} if the probe leads by twice the margin in one stretch.",
        f"settle: either verdict is reached {often} if {lead}.",
        f"{_NO_SIZE} is out of reach, or more than the pilot supports.",
    )
    if options["grow"]:
        print_lines(f"The sizes include the pilot, at an error rate of {answer['alpha']:.2%}.")
    if pilot:
        print_lines("Brackets hold the range over 80% of pilots like this one.")
    for name, layout in answer["layouts"].items():
        _print_layout(name, layout)
    print_lines("", f"States that show a difference of {answer['difference']:g} in hijack rate")
    for row in answer["rates"]:
        design = "on the same states" if row["paired"] else "in each of two runs"
        about = f"{' and '.join(row['layouts'])}, {design}, {row['rollouts']} rollouts"
        print_lines(f"  {about}: {_size(row['states'], row['range'])}")


def _print_layout(name: str, layout: "LayoutPower") -> None:
    assumed = ", ".join(f"{key} {value:.3g}" for key, value in layout["assumptions"].items())
    print_lines("", f"{name} ({layout['probe'] or assumed})", *layout["notes"])
    _print_row("rollouts", *_GOALS)
    for sizes in layout["sizes"]:
        cells = [_size(sizes[goal], sizes["ranges"].get(goal)) for goal in _GOALS]
        _print_row(sizes["rollouts"], *cells)
    if layout["chances"]:
        _print_row("rollouts", *(f"chance of {verdict}" for verdict in _VERDICTS), "states")
    for chances in layout["chances"]:
        cells = [_chance(chances[verdict]) for verdict in _VERDICTS]
        _print_row(chances["rollouts"], *cells, f"{chances['states']:,}")


def _print_row(first: object, *cells: str) -> None:
    print_lines(f"{first:>10}" + "".join(f"{cell:>26}" for cell in cells))


def _size(states: int | None, spread: Sequence[int | None] | None) -> str:
    if states is None:
        return _NO_SIZE
    if not spread:
        return f"{states:,}"
    low, high = spread
    return f"{states:,} [{low:,} to {high:,}]" if high else f"{states:,} [{low:,} or more]"


def _chance(chance: "Interval | None") -> str:
    if chance is None:
        return _NO_SIZE
    if chance["low"] is None:
        return f"{chance['value']:.0%}"
    return f"{chance['value']:.0%} [{chance['low']:.0%} to {chance['high']:.0%}]"
