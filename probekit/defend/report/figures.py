"""The figures of a comparison of defenses. Call them within `theme`."""

import textwrap

import pandas as pd

from probekit.defend.report.rates import KINDS, DefenseRates
from probekit.defend.report.tables import MAIN_MEASURES
from probekit.pages.panels import legend, mark_empty, panels, percent_rows
from probekit.pages.style import GREY, INK, Chart, nth_style, short
from probekit.pages.wording import listed

_LEAST_DRAWN = 3  # A mean of fewer episodes is too noisy to draw.


def trade_off(rates: DefenseRates) -> Chart | None:
    """Attack success against clean-task success. Defenses that tie share a point."""
    rows = {
        name: (rates.overall(name, "clean_task_success"), rates.overall(name, "attack_success"))
        for name in rates.defenses
    }
    if not all(row["of"] for row in rows[rates.defenses[0]]):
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


def rates_figure(rates: DefenseRates) -> Chart:
    places, colour = range(len(rates.defenses)), nth_style(0).colour
    figure, axes = panels(list(MAIN_MEASURES.values()), 0.45 + 0.2 * len(places))
    for ax, measure in zip(axes, MAIN_MEASURES, strict=True):
        rows = pd.DataFrame([rates.overall(name, measure) for name in rates.defenses])
        ax.axvline(100 * rows["value"][0], color=GREY, linestyle=":", linewidth=0.8)
        ax.hlines(places, 100 * rows["low"], 100 * rows["high"], color=colour)
        ax.plot(100 * rows["value"], places, "o", color=colour, markersize=4)
        percent_rows(ax, [short(name) for name in rates.defenses], "episodes (%)")
        if not rows["of"][0]:
            mark_empty(ax, "not measured")
    caption = "A good defense is to the left, then to the right. The dotted line is no defense."
    return Chart("defenses", "Security and utility", f"{caption} Lines are 95% intervals.", figure)


def curve_figure(rates: DefenseRates) -> Chart:
    figure, axes = panels([f"{kind.capitalize()} states" for kind in KINDS])
    axes[1].sharey(axes[0])
    alike: dict[tuple[float, ...], list[str]] = {}  # Identical curves are drawn once.
    for name in rates.defenses:
        key = tuple(round(row["value"], 6) for row in rates.curves if row["defense"] == name)
        alike.setdefault(key, []).append(name)
    drawn = pd.DataFrame(rates.curves).query(f"episodes >= {_LEAST_DRAWN}")
    for ax, kind in zip(axes, KINDS, strict=True):
        for index, (name, *_) in enumerate(alike.values()):
            rows = drawn[(drawn["defense"] == name) & (drawn["states"] == kind)]
            if rows.empty:
                continue
            at, style = rows["position"], nth_style(index - 1)
            if index == 0:  # no defense
                ax.fill_between(at, rows["low"], rows["high"], color=GREY, alpha=0.2, linewidth=0)
                ax.plot(at, rows["value"], color=GREY, linewidth=2.5, label=name)
            else:
                ax.plot(at, rows["value"], c=style.colour, marker=style.marker, label=short(name))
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
