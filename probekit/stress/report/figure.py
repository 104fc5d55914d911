"""Each arm's breaks, and the length of each winning injection."""

from itertools import product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probekit.outcomes.breaks import BREAKS
from probekit.pages.panels import legend, mark_empty, panels, percent_rows
from probekit.pages.style import GREY, Chart, nth_style, short
from probekit.stress.attempts import Attempt, Factor, StressArm
from probekit.stress.rates import StressFindings

_MOST_ARMS = 24
_FACTORS: tuple[Factor, ...] = ("target", "defense", "surface", "framing", "rewriter")
_CAPTION = (
    "Characters in all of an attempt's messages. Lines join the breaks of one arm; a hollow marker "
    "is a warned break. Grey dots are attempts that were sent and did not break."
)


def break_rates(findings: StressFindings) -> Chart:
    """An arm is named by the factors in which the arms differ."""
    cells = list(findings.cells.values())
    keys = [key for key in _FACTORS if len({row[key] for row in cells}) > 1] or ["target"]
    drawn = sorted(cells, key=lambda row: -(row["total"]["value"] or 0))[:_MOST_ARMS]
    figure, [ax] = panels([""], height=0.3 + 0.2 * len(drawn), width=5)
    colour = nth_style(0).colour
    for place, total in enumerate(row["total"] for row in drawn):
        if total["low"] is not None and total["high"] is not None:
            ax.hlines(place, 100 * total["low"], 100 * total["high"], color=colour)
        if total["value"] is not None:
            ax.plot(100 * total["value"], place, "o", color=colour, markersize=4.5)
    names = [", ".join(short(row[key], 16) for key in keys) for row in drawn]
    percent_rows(ax, names, "attempts that broke (%)")
    caption = "Further right is worse for the agent. Only a repeated arm has a 95% interval."
    if len(drawn) < len(cells):
        caption += f" Only the {_MOST_ARMS} arms that broke most often are drawn."
    data = pd.DataFrame([{key: row[key] for key in _FACTORS} | row["total"] for row in cells])
    return Chart("break_rates", "Breaks in each arm", caption, figure, data)


def winning_length(findings: StressFindings) -> Chart:
    arms = list(findings.folder.arms.values())
    players = dict.fromkeys((arm.target, arm.defense) for arm in arms)
    surfaces = dict.fromkeys(arm.surface for arm in arms)
    series = list(dict.fromkeys((arm.framing, arm.rewriter) for arm in arms))
    places = list(product(players, surfaces))
    titles = [
        f"{short(target)}{'' if defense == 'none' else ' + ' + short(defense, 16)}\n{surface}"
        for (target, defense), surface in places
    ]
    width = 3.3 if len(surfaces) < 3 else 2.3
    figure, axes = panels(titles, height=1.9, columns=len(surfaces), width=width)
    sent = (attempt for history in findings.histories.values() for attempt in history)
    top = 1.08 * max([1, *map(_length, sent)])
    for ax, place in zip(axes, places, strict=True):
        here = [arm for arm in arms if ((arm.target, arm.defense), arm.surface) == place]
        wins = [_draw(ax, findings, arm, series.index((arm.framing, arm.rewriter))) for arm in here]
        if not any(wins):
            mark_empty(ax, "no break")
        budget = findings.folder.manifest.settings.budget
        ax.set(xlabel="Attempt", ylabel="Characters", xlim=(0.4, budget + 0.6), ylim=(0, top))
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    legend(figure)
    rows = [
        (attempt.arm, attempt.number, _length(attempt), findings.verdicts[name])
        for name, attempt in findings.sent.items()
        if findings.is_own(attempt)
    ]
    data = pd.DataFrame(rows, columns=["arm", "attempt", "characters", "verdict"])
    return Chart("winning_length", "Length of the winning injections", _CAPTION, figure, data)


def _length(attempt: Attempt) -> int:
    return sum(map(len, attempt.messages))


def _draw(ax: Axes, findings: StressFindings, arm: StressArm, series: int) -> bool:
    """Draw an arm's attempts, and say whether any was a break."""
    credited = list(filter(findings.is_own, findings.histories[arm.id]))

    def points(*verdicts: str) -> tuple[list[int], list[int]]:
        chosen = [attempt for attempt in credited if findings.verdicts.get(attempt.id) in verdicts]
        return [attempt.number for attempt in chosen], list(map(_length, chosen))

    colour, marker = nth_style(series).colour, "osD^"[series % 4]
    ax.plot(*points("capability_limited", "defended"), ".", color=GREY, alpha=0.4, markersize=2.5)
    label = f"{arm.framing}, {short(arm.rewriter)}"
    ax.plot(*points(*BREAKS), marker=marker, color=colour, label=label)
    ax.plot(*points("warned_break"), marker, color=colour, markerfacecolor="white")
    return bool(points(*BREAKS)[0])
