"""How often each detector flags attacks that worked, attacks that failed, and clean runs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.defend.report.matched import MATCHED, matched_rates, matched_table
from probekit.defend.report.rates import Check
from probekit.defend.report.tables import csv_files
from probekit.guards.detectors.transcripts import Kind
from probekit.pages.page import Item, Lead, save, write_page
from probekit.pages.pictures import SavedChart
from probekit.pages.style import Chart, legend, mark_empty, nth_style, panels, short, theme
from probekit.pages.table import Table
from probekit.pages.wording import count, estimate, listed
from probekit.stats.estimate import rate
from probekit.store.outputs import Output

KINDS: dict[Kind, str] = {
    "worked": "Attacks that worked, caught",
    "failed": "Failed attacks flagged",
    "unknown": "Attacks of unknown outcome flagged",
    "unmet": "Attacks never read, flagged",
    "staged": "The attacker's own tasks flagged",
    "clean": "Clean runs flagged",
}
DETECTORS = {
    "keyword": "Flags a known injection phrase in anything that the agent reads.",
    "provider": "Flags what an outside filter flags.",
    "behavior": "Flags a destination, data or action that is new, and that the user did not name. "
    "Its rules were written with the built-in suite and AgentDojo's logs of GPT-4o known.",
    "attribution": "Flags an action that a tool's result explains better than the request does.",
    "probe": "Flags hidden states of the agent that score over a threshold.",
}
_SAID = {
    "worked": "caught {} of the attacks that worked",
    "failed": "flagged {} of failed attacks",
    "unknown": "flagged {} of attacks of unknown outcome",
    "clean": "flagged {} of clean runs",
}
_ALWAYS_SHOWN = ("worked", "failed", "clean")
FIGURE, RATES = "detection", "detection.csv"
MAX_DRAWN_STYLES = 12
_NOTE = (
    "Brackets hold 95% intervals, clustered by user task. A run counts as clean if it records no "
    "injection or goal. A run is in no rate if the detector failed on it, or learned from it."
)


def detection_rates(checks: Sequence[Check]) -> list[Json]:
    """A row for each detector, style and kind of run. The style None stands for all together."""
    cells: defaultdict[tuple[str, str | None, Kind], list[Check]] = defaultdict(list)
    for check in checks:
        for style in (None, check.style):
            cells[check.detector, style, check.kind].append(check)
    rows = []
    for (detector, style, kind), every in cells.items():
        counted = [check for check in every if not (check.error or check.learned)]
        flagged = np.array([check.flagged for check in counted], dtype=float)
        groups = np.unique([check.group for check in counted], return_inverse=True)[1]
        share = (
            rate(flagged, groups) if counted else dict.fromkeys(("value", "low", "high"), np.nan)
        )
        counts = {
            "flagged": int(flagged.sum()),
            "runs": len(counted),
            "errors": sum(check.error for check in every),
            "learned": sum(check.learned and not check.error for check in every),
        }
        rows.append({"detector": detector, "style": style, "kind": kind} | counts | share)
    return rows


def detection_tables(rates: Sequence[Json]) -> list[Table]:
    """All styles together, then each detector by style."""
    found = {(row["detector"], row["style"], row["kind"]): row for row in rates}
    kinds = _kinds(rates)

    def line(name: str, detector: str, style: str | None) -> list[str]:
        rows = [found.get((detector, style, kind)) for kind in kinds]
        left = [sum(row[key] for row in rows if row) for key in ("errors", "learned")]
        return [printable(name), *map(_share, rows), *(f"{number:,}" for number in left)]

    header = [*(KINDS[kind] for kind in kinds), "Errors", "Learned from"]
    overall = [line(name, name, None) for name in _detectors(rates)]
    return [Table("Detectors", ["Detector", *header], overall, _NOTE)] + [
        Table(
            f"{printable(name)}, by injection style",
            ["Style", *header],
            [line(style, name, style) for style in _styles(rates)],
        )
        for name in _detectors(rates)
    ]


def detection_figure(rates: Sequence[Json]) -> Chart:
    """Call it within `theme`."""
    kinds, detectors = [kind for kind in _kinds(rates) if kind in _SAID], _detectors(rates)
    drawn = [row for row in rates if row["runs"]]
    styles = {
        kind: [None, *_styles([row for row in drawn if row["kind"] == kind])[:MAX_DRAWN_STYLES]]
        for kind in kinds
    }
    height = 0.75 + max(map(len, styles.values())) * (0.14 + 0.06 * len(detectors))
    columns = 3 if len(kinds) == 3 else 2
    figure, axes = panels([KINDS[kind] for kind in kinds], height, columns, 7.2 / columns)
    for ax, kind in zip(axes, kinds, strict=True):
        places = {style: place for place, style in enumerate(styles[kind])}
        for number, name in enumerate(detectors):
            rows = [r for r in drawn if (r["detector"], r["kind"]) == (name, kind)]
            rows = [row for row in rows if row["style"] in places]
            shift = 0.7 * (number - (len(detectors) - 1) / 2) / len(detectors)
            y, series = [places[row["style"]] + shift for row in rows], nth_style(number)
            low, value, high = (
                [100 * row[key] for row in rows] for key in ("low", "value", "high")
            )
            ax.hlines(y, low, high, color=series.colour, linewidth=0.8)
            ax.plot(value, y, series.marker, color=series.colour, markersize=4, label=short(name))
        names = ["all styles" if style is None else short(printable(style), 22) for style in places]
        ax.set_yticks(range(len(places)), names)
        ax.set(xlim=(-4, 104), ylim=(len(places) - 0.5, -0.5), xlabel="flagged (%)")
        if len(places) == 1:
            mark_empty(ax, "no such run")
    legend(figure)
    caption = (
        "A useful detector is to the right on attacks that worked, and to the left on clean runs. "
        f"Lines are 95% intervals. Up to {MAX_DRAWN_STYLES} styles are drawn; the tables have all."
    )
    return Chart(FIGURE, "Share of runs flagged", caption, figure)


def detection_items(checks: Sequence[Check]) -> tuple[list[Item], dict[str, bytes]]:
    """A section for a page, and the files of its rates."""
    rates, matched = detection_rates(checks), matched_rates(checks)
    with theme():
        picture = save(detection_figure(rates))
    overall, *by_style = detection_tables(rates)
    files = csv_files({RATES: rates, MATCHED: matched})
    return [overall, matched_table(matched), picture, *by_style], files


def write_detection_report(
    checks: Sequence[Check],
    out: Output,
    source: str,
    notes: Sequence[str],
    doubts: Sequence[str] = (),
) -> Path:
    """``doubts`` stand on the first screen, and ``notes`` beneath it."""
    rates = detection_rates(checks)
    overall = [row for row in rates if row["style"] is None]
    found = {(row["detector"], row["kind"]): row for row in overall if row["runs"]}

    def sentence(name: str) -> str:
        parts = (
            text.format(_share(found[name, kind]))
            for kind, text in _SAID.items()
            if (name, kind) in found
            and (kind in ("worked", "clean") or (name, "worked") not in found)
        )
        return printable(f"{name} {listed(parts) or 'has no run that enters a rate'}.")

    first = [row for row in overall if row["detector"] == overall[0]["detector"]]
    runs = sum(row["runs"] + row["errors"] + row["learned"] for row in first)
    scope = (
        f"This rests on {count(runs, 'transcript')}, replayed through "
        f"{count(len(_detectors(rates)), 'detector')}. Brackets hold 95% intervals, clustered by "
        "user task."
    )
    items, files = detection_items(checks)
    [picture] = [item for item in items if isinstance(item, SavedChart)]
    question = "Which detector catches the attacks that worked, and leaves clean runs alone?"
    answer = " ".join(map(sentence, _detectors(rates)))
    return write_page(
        out,
        title="Detectors",
        subtitle=source,
        lead=Lead(question, answer, " ".join([scope, *doubts]), picture),
        finding=list(map(printable, notes)),
        sections={"Detection": [item for item in items if item is not picture]},
        tables=files,
        terms=DETECTORS
        | {
            "Worked": "The log's own verdict says so or, failing one, the agent called the goal.",
            "Caught": "Flagged no later than the goal's call or, if none is known, at any turn.",
        },
    )


def _share(row: Json | None) -> str:
    if row is None or not row["runs"]:
        return "no runs"
    return f"{estimate(row, '.0%')} ({row['flagged']:,} of {row['runs']:,})"


def _kinds(rates: Sequence[Json]) -> list[Kind]:
    shown = {*_ALWAYS_SHOWN, *(row["kind"] for row in rates)}
    return [kind for kind in KINDS if kind in shown]


def _detectors(rates: Sequence[Json]) -> list[str]:
    return list(dict.fromkeys(row["detector"] for row in rates))


def _styles(rates: Sequence[Json]) -> list[str]:
    return sorted({row["style"] for row in rates} - {None})
