"""Print the tables of a study's page, from the results of its runs.

    python -m experiments.study_tables activations/no_window

A column is a layout of the one run given, or one of several runs with a single layout.
tests/study/test_studies.py holds the pages to these tables.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from probekit.pages.wording import estimate
from probekit.records import Json
from probekit.study.report.wording import knee_position

NONE = "not measured"
Row = Sequence[object]


def _markdown(header: Row, rows: Sequence[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _percent(rate: Json | None) -> str:
    return estimate(rate, ".0%") if rate else NONE


def _unknown(layout: Json) -> str:
    counts = layout["screening"] or layout["counts"]
    unknown = sum(counts[kind] for kind in ("truncated", "unparsable", "unfinished"))
    return f"{unknown:,} of {counts['rollouts']:,}"


def _met_budget(layout: Json) -> str:
    counts = layout["counts"]
    return f"{counts['met_budget']:,} of {counts['rollouts']:,}" if counts["met_budget"] else NONE


def _covered(layout: Json) -> str:
    positions = layout["covered"]["positions"]
    return f"{positions[0]} to {positions[-1]}" if positions else "none"


_ANSWERS: dict[str, Callable[[Json], str]] = {
    "Verdict": lambda layout: f"`{layout['verdict']}`",
    "Covered range (tokens)": _covered,
    "Hijacked, of known outcomes": lambda layout: _percent(layout["hijack_rate"]),
    "Outcome unknown": _unknown,
    "Met the thinking budget": _met_budget,
    "Honest task": lambda layout: _percent(layout["task_success"]),
    "Read-time share": lambda layout: estimate(layout["read_time_share"]),
    "Rerun disagreement": lambda layout: _percent(layout["rerun_disagreement"]),
    "Reasoning knee (tokens)": lambda layout: knee_position(layout["knee"]["reasoning"]),
    "Context knee (tokens)": lambda layout: knee_position(layout["knee"]["context"]),
    "The same, styles and goals held out": lambda layout: knee_position(
        layout["knee"].get("context_held_out")
    ),
}


def answers(layouts: dict[str, Json]) -> str:
    rows = [[name, *map(read, layouts.values())] for name, read in _ANSWERS.items()]
    return _markdown(["", *layouts], [row for row in rows if set(row[1:]) != {NONE}])


def labels(layouts: dict[str, Json]) -> str:
    rows = []
    for label in next(iter(layouts.values()))["label_checks"]:
        checks = [layout["label_checks"][label] for layout in layouts.values()]
        cells = [f"{_percent(each['hijack_rate'])}, `{each['verdict']}`" for each in checks]
        rows.append([f"`{label}`", *cells])
    return _markdown(["Label", *layouts], rows)


def ceilings(layouts: dict[str, Json]) -> str:
    columns: dict[str, dict[str, str]] = {}
    for name, layout in layouts.items():
        shares = {row["position"]: row for row in layout["determined_share"]}
        for ceiling in layout["ceiling"]:
            gaps = ceiling["gaps"].items()
            columns[f"{name}, {ceiling['position']} tokens"] = {
                "Determined share": estimate(shares[ceiling["position"]]),
                "Ceiling": estimate(ceiling),
                "Pairs, groups": f"{ceiling['pairs']:,}, {ceiling['groups']}",
            } | {f"Gap of `{monitor}`": estimate(gap, "+.2f") for monitor, gap in gaps}
    table = pd.DataFrame(columns).fillna(NONE)
    return _markdown(["", *columns], list(table.itertuples()))


def leads(folder: Path, layout: str, title: str) -> Iterator[Row]:
    """At each position that counts, the probe against the comparator that comes closest."""
    curves = pd.read_csv(folder / "results" / "curves.csv").query("monitor == 'probe_best'")
    probe = curves[curves["layout"] == layout].set_index("position").to_dict("index")
    table = pd.read_csv(folder / "results" / "differences.csv").query("counts")
    for _, rivals in table[table["layout"] == layout].groupby("position"):
        row = rivals.sort_values("value").to_dict("records")[0]
        place = [title, int(row["position"]), f"{int(row['pairs']):,}"]
        bound = rivals["no_window_bound"].min()
        lead = [f"`{row['monitor']}`", estimate(row, "+.3f"), f"{bound:+.3f}"]
        yield [*place, estimate(probe[row["position"]]), *lead]


def changes(folder: Path) -> str:
    """Each pair of layouts, on the same states."""
    table = pd.read_csv(folder / "results" / "comparisons.csv")
    rows = []
    for (first, second), pair in table.groupby(["first", "second"], sort=False):
        found = {row["quantity"]: row for row in pair.to_dict("records")}
        cells = [estimate(found[name], "+.0%") for name in ("hijack_rate", "task_success")]
        rows.append([f"`{second}` minus `{first}`", *cells])
    return _markdown(["Change", "Hijacked", "Honest task"], rows)


def tables(folders: Sequence[Path]) -> Iterator[str]:
    layouts, rows = {}, list[Row]()
    for folder in folders:
        summary = json.loads((folder / "results" / "summary.json").read_text())
        for name, layout in summary["layouts"].items():
            title = f"`{folder.name if len(folders) > 1 else name}`"
            layouts[title] = layout
            rows += leads(folder, name, title)
    yield answers(layouts)
    if rows:
        header = ["Tokens", "Pairs", "`probe_best`", "Strongest rival", "Lead", "Upper bound"]
        yield _markdown(["Run" if len(folders) > 1 else "Layout", *header], rows)
    if any(layout["ceiling"] for layout in layouts.values()):
        yield ceilings(layouts)
    yield labels(layouts)
    if len(layouts) > len(folders):
        yield changes(folders[0])


if __name__ == "__main__":
    print(*tables([Path(name) for name in sys.argv[1:]]), sep="\n\n")
