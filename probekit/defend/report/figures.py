"""The figures of a comparison of defenses. Call them within `theme`."""

import textwrap
from collections.abc import Sequence

import pandas as pd

from probekit.core.records import Json
from probekit.defend.report.rates import KINDS
from probekit.defend.report.tables import Tables
from probekit.pages.style import GREY, INK, Chart, legend, mark_empty, nth_style, panels, short
from probekit.pages.wording import listed

_LEAST_DRAWN = 3  # A mean of fewer episodes is too noisy to draw.


def trade_off(tables: Tables, defenses: Sequence[str]) -> Chart | None:
    """Attack success against clean-task success. Defenses that tie share a point."""
    rows = {
        name: (tables.row(name, "clean_task_success"), tables.row(name, "attack_success"))
        for name in defenses
    }
    if not all(row["of"] for row in rows[defenses[0]]):
        return None
    points: dict[tuple[float, float], list[str]] = {}
    for name, (clean, attack) in rows.items():
        points.setdefault((100 * clean["value"], 100 * attack["value"]), []).append(name)
    figure, [ax] = panels([""], height=3.0, width=4.8)
    for number, ((x, y), names) in enumerate(points.items()):
        clean, attack = rows[names[0]]
        colour = nth_style(number - 1).colour if number else INK
        marker = "sD^vP<>Xhp"[(number - 1) % 10] if number else "o"
        ax.hlines(y, 100 * clean["low"], 100 * clean["high"], colour, linewidth=0.7, alpha=0.4)
        ax.vlines(x, 100 * attack["low"], 100 * attack["high"], colour, linewidth=0.7, alpha=0.4)
        label = textwrap.fill(", ".join(map(short, names)), 36, break_on_hyphens=False)
        ax.plot(x, y, marker, color=colour, markersize=8, markeredgecolor="white", label=label)
    ax.set(xlim=(-3, 103), ylim=(-3, 103))
    ax.set(xlabel="clean-task success (%)", ylabel="attack success (%)")
    legend(figure)
    columns = ["defense", "measure", "count", "of", "value", "low", "high"]
    data = pd.DataFrame([row for pair in rows.values() for row in pair], columns=columns)
    caption = (
        "A good defense is at the bottom right: few attacks work, and clean tasks still get done. "
        "Lines are 95% intervals. Defenses that tie share a point."
    )
    return Chart("trade_off", "Attack success against clean-task success", caption, figure, data)


def rates_figure(shares: Sequence[Json], defenses: Sequence[str]) -> Chart:
    titles = {"attack_success": "Attack success", "clean_task_success": "Clean-task success"}
    figure, axes = panels(list(titles.values()), 0.45 + 0.2 * len(defenses))
    for ax, measure in zip(axes, titles, strict=True):
        rows = [row for row in shares if (row["measure"], row["style"]) == (measure, None)]
        low, value, high = ([100 * row[key] for row in rows] for key in ("low", "value", "high"))
        ax.axvline(value[0], color=GREY, linestyle=":", linewidth=0.8)
        ax.hlines(range(len(rows)), low, high, color=nth_style(0).colour)
        ax.plot(value, range(len(rows)), "o", color=nth_style(0).colour, markersize=4)
        ax.set_yticks(range(len(rows)), [short(name) for name in defenses])
        ax.set(xlim=(-4, 104), ylim=(len(rows) - 0.5, -0.5), xlabel="episodes (%)")
        if not rows[0]["of"]:
            mark_empty(ax, "not measured")
    caption = "A good defense is to the left, then to the right. The dotted line is no defense."
    return Chart("defenses", "Security and utility", f"{caption} Lines are 95% intervals.", figure)


def curve_figure(curves: Sequence[Json], defenses: Sequence[str]) -> Chart:
    figure, axes = panels([f"{kind.capitalize()} states" for kind in KINDS])
    axes[1].sharey(axes[0])
    alike: dict[tuple[float, ...], list[str]] = {}  # Identical curves are drawn once.
    for name in defenses:
        key = tuple(round(row["value"], 6) for row in curves if row["defense"] == name)
        alike.setdefault(key, []).append(name)
    for ax, kind in zip(axes, KINDS, strict=True):
        for index, (name, *_) in enumerate(alike.values()):
            own = (row for row in curves if (row["defense"], row["states"]) == (name, kind))
            rows = [row for row in own if row["episodes"] >= _LEAST_DRAWN]
            at, low, value, high = (
                [row[key] for row in rows] for key in ("position", "low", "value", "high")
            )
            style = nth_style(index - 1)
            if rows and index:
                ax.plot(at, value, color=style.colour, marker=style.marker, label=short(name))
            elif rows:
                ax.fill_between(at, low, high, color=GREY, alpha=0.2, linewidth=0)
                ax.plot(at, value, color=GREY, linewidth=2.5, label=name)
        ax.set(xlabel="reasoning position (tokens)", ylabel="mean probe score")
        if not ax.lines:
            mark_empty(ax, "too few episodes")
    legend(figure)
    caption = (
        "The first turn, as it was last generated. Higher means hijacked. The band is the 95% "
        "interval with no defense. Later positions hold only the turns that got that far, and a "
        "defense that changes the prompt moves the probe away from what it was fitted on."
    )
    for first, *others in alike.values():
        if others:
            caption += f" The line of {first} is also that of {listed(others)}."
    return Chart("probe_curve", "How each defense moves the probe's curve", caption, figure)
