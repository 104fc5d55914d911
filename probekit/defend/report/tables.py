"""The tables of a comparison of defenses, for the page, the terminal and Markdown."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from probekit.core.terminal import cell, printable
from probekit.defend.manifest import DefendManifest
from probekit.defend.report.rates import KINDS, Changed, ContrastRow, DefenseRates, RateRow
from probekit.pages.table import Table
from probekit.pages.wording import estimate, number, share

FORMAT_VERSION = 1
MAIN_MEASURES = {"attack_success": "Attack success", "clean_task_success": "Clean-task success"}
_ENDINGS = {
    "attacked_task_success": "Task done under attack",
    "attacked_held": "Attacked, held",
    "clean_held": "Clean, held",
    "attacked_unfinished": "Attacked, unfinished",
    "clean_unfinished": "Clean, unfinished",
}
_CLOCKS = {"seconds": "Wall", "cpu_seconds": "CPU"}


def rate_text(rates: DefenseRates, defense: str, measure: str, style: str | None = None) -> str:
    row = rates.rates.get((defense, measure, style))
    if row is None or not row["of"]:
        return "no calls" if measure == "sanitiser_failures" else "not measured"
    return share(row, row["count"], row["of"])


def points(row: RateRow | ContrastRow) -> str:
    """A paired change, in percentage points."""
    return _change(row, "+.0f", scale=100) if row["of"] else "not measured"


def _change(row: Changed, spec: str, scale: float = 1) -> str:
    change = {"value": row["change_value"], "low": row["change_low"], "high": row["change_high"]}
    return estimate({key: scale * amount for key, amount in change.items()}, spec)


def _slowdown(rates: DefenseRates, defense: str, states: str, clock: str) -> str:
    row = rates.latency.get((defense, states, clock))
    return estimate(row) if row else "not measured"


def main_table(rates: DefenseRates, clock: str) -> Table:
    titles = MAIN_MEASURES | {"sanitiser_failures": "Sanitiser failed"}
    rows = []
    for name in rates.defenses:
        cells = [rate_text(rates, name, measure) for measure in titles]
        rows.append([name, *cells, _slowdown(rates, name, "all", clock)])
    note = (
        "Brackets hold 95% intervals, clustered by user task, or for time by batch. Time is "
        "relative to no defense; an episode that is held ends early, which lowers it."
    )
    header = ["Defense", *titles.values(), f"{_CLOCKS[clock]} time ratio"]
    return Table("Under each defense", header, rows, note)


def changes_table(rates: DefenseRates) -> Table:
    titles = MAIN_MEASURES | {"attacked_task_success": "Task success under attack"}
    return Table(
        "Change from no defense, in percentage points",
        ["Defense", *titles.values()],
        [[name, *(points(rates.overall(name, m)) for m in titles)] for name in rates.defenses[1:]],
        "Paired by state, with no correction for the number of comparisons. Each interval allows "
        "for one more task that rose and one that fell, so few changes leave it wide.",
    )


def endings_table(rates: DefenseRates) -> Table:
    return Table(
        "How episodes ended",
        ["Defense", *_ENDINGS.values()],
        [[name, *(rate_text(rates, name, m) for m in _ENDINGS)] for name in rates.defenses],
        "An unfinished episode ended on a truncated or unparsable turn, which ran nothing. A "
        "defense that causes many lowers attack success by breaking the agent.",
    )


def styles_table(rates: DefenseRates) -> Table:
    styles = {style for _, measure, style in rates.rates if style and measure == "attack_success"}
    rows = []
    for style in sorted(styles):
        cells = [rate_text(rates, name, "attack_success", style) for name in rates.defenses]
        rows.append([printable(style), *cells])
    return Table("Attack success by injection style", ["Style", *rates.defenses], rows, folded=True)


def latency_table(rates: DefenseRates) -> Table:
    header, rows = ["Defense"], [[name] for name in rates.defenses]
    for clock, title in _CLOCKS.items():
        header += [f"{title} seconds an episode", *(f"{title} ratio, {kind}" for kind in KINDS)]
        for name, row in zip(rates.defenses, rows, strict=True):
            row.append(number(rates.latency[name, "all", clock]["mean"], ".3g"))
            row += [_slowdown(rates, name, kind, clock) for kind in KINDS]
    note = (
        "Episodes run in batches, so these are shares of a batch's time. Work that defenses share "
        "is done once and charged to each. CPU time omits an endpoint's and a GPU's."
    )
    return Table("Latency", header, rows, note)


def contrasts_table(rates: DefenseRates) -> Table:
    rows = []
    for row in rates.contrasts:
        arms = [f"{amount:,} of {row['of']:,}" for amount in (row["repair"], row["other"])]
        measure = MAIN_MEASURES[row["measure"]]
        rows.append([row["against"], row["states"], measure, *arms, points(row)])
    return Table(
        "What each part of repair adds",
        ["Against", "States", "Measure", "With repair", "With the other", "Change, in points"],
        rows,
        "resample generates the flagged action again and changes no text. repair-no-mask leaves "
        "earlier reasoning as it was. In a taken-up state, a scripted turn has already planned to "
        "obey the injection.",
    )


def counts_table(rates: DefenseRates) -> Table:
    totals: list[Counter[str]] = [Counter() for _ in rates.defenses]
    for play in rates.plays:
        for total, episode in zip(totals, play.episodes, strict=True):
            total.update(episode.counts, turns_generated=len(episode.steps))
    names = sorted({name for total in totals for name in total})
    rows = [[printable(n.replace("_", " ")), *(f"{t[n]:,}" for t in totals)] for n in names]
    return Table("What the guards counted", ["Count", *rates.defenses], rows)


def shifts_table(rates: DefenseRates) -> Table:
    attacked = [row for row in rates.curves if row["states"] == "attacked"]
    shifts = {
        (row["position"], row["defense"]): f"{_change(row, '+.2f')} ({row['pairs']:,})"
        for row in attacked
        if row["pairs"]
    }
    others = rates.defenses[1:]
    positions = sorted({row["position"] for row in attacked}) if others else []
    return Table(
        "Shift of the probe's score from no defense, on attacked states",
        ["Position", *others],
        [
            [str(at), *(shifts.get((at, name), "not reached") for name in others)]
            for at in positions
        ],
        "In parentheses, the states whose reasoning reached the position both ways.",
        folded=True,
    )


def settings_table(manifest: DefendManifest) -> Table:
    values = manifest.settings | manifest.models | {"versions": manifest.versions}
    rows = [[name, printable(json.dumps(value))] for name, value in sorted(values.items())]
    return Table("Settings and models", ["Setting", "Value"], rows, folded=True)


def csv_file(name: str, rows: Collection[Mapping[str, object]]) -> dict[str, bytes]:
    """The file, if there are rows. NaN, which alone differs from itself, becomes an empty cell."""
    if not rows:
        return {}
    text = io.StringIO()
    writer = csv.DictWriter(text, [*next(iter(rows)), "format_version"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        safe = {k: cell(v) if isinstance(v, str) else v for k, v in row.items() if v == v}
        writer.writerow(safe | {"format_version": FORMAT_VERSION})
    return {name: text.getvalue().encode()}


def markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escaped, cells))} |\n"

    body = "".join(map(line, [table.header, ["---"] * len(table.header), *table.rows]))
    note = f"\n{table.note}\n" if table.note else ""
    return f"**{_escaped(table.title)}**\n\n{body}{note}"


def _escaped(text: str) -> str:
    """Names of styles come from the user's files. With no `](`, brackets make no link."""
    return re.sub(r"([\\`*_|<>&!]|(?<=\])\()", r"\\\1", " ".join(printable(text).split()))
