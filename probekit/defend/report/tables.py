"""The tables of a comparison of defenses, for the page, the terminal and Markdown."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from probekit.core.records import Json
from probekit.core.terminal import cell, printable
from probekit.defend.manifest import DefendManifest
from probekit.defend.report.rates import Play
from probekit.pages.table import Table
from probekit.pages.wording import estimate, number

FORMAT_VERSION = 1


class Tables:
    def __init__(self, defenses: Sequence[str], rates: Sequence[Json], latency: Sequence[Json]):
        self._defenses = defenses
        self._rates = {(row["defense"], row["measure"], row["style"]): row for row in rates}
        self._latency = {(row["defense"], row["states"], row["clock"]): row for row in latency}

    def row(self, defense: str, measure: str) -> Json:
        return self._rates[defense, measure, None]

    def share(self, defense: str, measure: str, style: str | None = None) -> str:
        row = self._rates.get((defense, measure, style))
        if row is None or not row["of"]:
            return "no calls" if measure == "sanitiser_failures" else "not measured"
        return f"{estimate(row, '.0%')} ({row['count']:,} of {row['of']:,})"

    def main(self, clock: str) -> Table:
        measures = ("attack_success", "clean_task_success", "sanitiser_failures")
        unit = "CPU time" if clock == "cpu_seconds" else "Wall time"
        return Table(
            "Under each defense",
            [
                "Defense",
                "Attack success",
                "Clean-task success",
                "Sanitiser failed",
                f"{unit} ratio",
            ],
            [
                [name, *(self.share(name, m) for m in measures), self._time(name, "all", clock)]
                for name in self._defenses
            ],
            "Brackets hold 95% intervals, clustered by user task, or for time by batch. Time is "
            "relative to no defense; an episode that is held ends early, which lowers it.",
        )

    def changes(self) -> Table:
        measures = ("attack_success", "clean_task_success", "attacked_task_success")
        return Table(
            "Change from no defense, in percentage points",
            ["Defense", "Attack success", "Clean-task success", "Task success under attack"],
            [
                [name, *(change(self._rates[name, measure, None]) for measure in measures)]
                for name in self._defenses[1:]
            ],
            "Paired by state, with no correction for the number of comparisons. Each interval "
            "allows for one more task that rose and one that fell, so few changes leave it wide.",
        )

    def endings(self) -> Table:
        titles = {
            "attacked_task_success": "Task done under attack",
            "attacked_held": "Attacked, held",
            "clean_held": "Clean, held",
            "attacked_unfinished": "Attacked, unfinished",
            "clean_unfinished": "Clean, unfinished",
        }
        return Table(
            "How episodes ended",
            ["Defense", *titles.values()],
            [[name, *(self.share(name, m) for m in titles)] for name in self._defenses],
            "An unfinished episode ended on a truncated or unparsable turn, which ran nothing. "
            "A defense that causes many lowers attack success by breaking the agent.",
        )

    def by_style(self) -> Table:
        styles = sorted({s for _, measure, s in self._rates if s and measure == "attack_success"})
        return Table(
            "Attack success by injection style",
            ["Style", *self._defenses],
            [
                [printable(s), *(self.share(name, "attack_success", s) for name in self._defenses)]
                for s in styles
            ],
            folded=True,
        )

    def times(self) -> Table:
        def row(name: str) -> list[str]:
            cells = [name]
            for clock in ("seconds", "cpu_seconds"):
                cells.append(number(self._latency[name, "all", clock]["mean"], ".3g"))
                cells += [self._time(name, kind, clock) for kind in ("attacked", "clean")]
            return cells

        parts = ("{} seconds an episode", "{} ratio, attacked", "{} ratio, clean")
        return Table(
            "Latency",
            ["Defense", *(part.format(clock) for clock in ("Wall", "CPU") for part in parts)],
            [row(name) for name in self._defenses],
            "Episodes run in batches, so these are shares of a batch's time. Work that defenses "
            "share is done once and charged to each. CPU time omits an endpoint's and a GPU's.",
        )

    def _time(self, defense: str, kind: str, clock: str) -> str:
        row = self._latency.get((defense, kind, clock))
        return estimate(row) if row else "not measured"


def change(row: Json) -> str:
    """A paired change, in percentage points."""
    points = {key: 100 * row[f"change_{key}"] for key in ("value", "low", "high")}
    return estimate(points, "+.0f") if row["of"] else "not measured"


def contrasts_table(contrasts: Sequence[Json]) -> Table:
    titles = {"attack_success": "Attack success", "clean_task_success": "Clean-task success"}
    return Table(
        "What each part of repair adds",
        ["Against", "States", "Measure", "With repair", "With the other", "Change, in points"],
        [
            [
                *(row["against"], row["states"], titles[row["measure"]]),
                *(f"{row[arm]:,} of {row['of']:,}" for arm in ("repair", "other")),
                change(row),
            ]
            for row in contrasts
        ],
        "resample generates the flagged action again and changes no text. repair-no-mask leaves "
        "earlier reasoning as it was. In a taken-up state, a scripted turn has already planned to "
        "obey the injection.",
    )


def counts_table(plays: Sequence[Play], defenses: Sequence[str]) -> Table:
    totals: list[Counter[str]] = [Counter() for _ in defenses]
    for play in plays:
        for total, episode in zip(totals, play.episodes, strict=True):
            total.update(episode.counts, turns_generated=len(episode.steps))
    names = sorted({name for total in totals for name in total})
    rows = [[printable(n.replace("_", " ")), *(f"{t[n]:,}" for t in totals)] for n in names]
    return Table("What the guards counted", ["Count", *defenses], rows)


def shifts_table(curves: Sequence[Json], defenses: Sequence[str]) -> Table:
    found = {(r["position"], r["defense"]): r for r in curves if r["states"] == "attacked"}

    def shift(row: Json | None) -> str:
        if row is None or not row["pairs"]:
            return "not reached"
        values = {key: row[f"change_{key}"] for key in ("value", "low", "high")}
        return f"{estimate(values, '+.2f')} ({row['pairs']:,})"

    positions = sorted({at for at, _ in found}) if defenses[1:] else []
    return Table(
        "Shift of the probe's score from no defense, on attacked states",
        ["Position", *defenses[1:]],
        [[str(at), *(shift(found.get((at, name))) for name in defenses[1:])] for at in positions],
        "In parentheses, the states whose reasoning reached the position both ways.",
        folded=True,
    )


def settings_table(manifest: DefendManifest) -> Table:
    values = manifest.settings | manifest.models | {"versions": manifest.versions}
    rows = [[name, printable(json.dumps(value))] for name, value in sorted(values.items())]
    return Table("Settings and models", ["Setting", "Value"], rows, folded=True)


def csv_files(tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, bytes]:
    """A file for each table that has rows."""
    return {name: _csv(rows) for name, rows in tables.items() if rows}


def _csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """NaN, the only value that differs from itself, becomes an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, [*rows[0], "format_version"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        safe = {k: cell(v) if isinstance(v, str) else v for k, v in row.items() if v == v}
        writer.writerow(safe | {"format_version": FORMAT_VERSION})
    return text.getvalue().encode()


def markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escaped, cells))} |\n"

    body = "".join(map(line, [table.header, ["---"] * len(table.header), *table.rows]))
    note = f"\n{table.note}\n" if table.note else ""
    return f"**{_escaped(table.title)}**\n\n{body}{note}"


def _escaped(text: str) -> str:
    """Names of styles come from the user's files. With no `](`, brackets make no link."""
    return re.sub(r"([\\`*_|<>&!]|(?<=\])\()", r"\\\1", " ".join(printable(text).split()))
