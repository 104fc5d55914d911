"""Print the tables of a study's page, from the results of its runs.

    python -m experiments.study_tables activations/no_window

A column is a layout of the one run given, or the first layout of one of several runs.
tests/study/test_studies.py holds the pages to these tables.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from probekit.core.records import Json
from probekit.pages.wording import estimate
from probekit.study.report.wording import knee_position

NONE = "not measured"
Row = Sequence[object]


def _markdown(header: Row, rows: Sequence[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _result(folder: Path, name: str = "summary.json") -> Json:
    return json.loads((folder / "results" / name).read_text())


def _shown(value: Json | None, spec: str) -> str:
    return estimate(value, spec) if value else NONE


def _of_rollouts(layout: Json, *kinds: str) -> str:
    counts = layout["counts"]
    return f"{sum(counts[kind] for kind in kinds):,} of {counts['rollouts']:,}"


def _stretch(number: int) -> Callable[[Json], str]:
    def cell(layout: Json) -> str:
        stretch = layout["stretches"][number]
        return f"{estimate(stretch, '+.3f')} at {stretch['start']} to {stretch['stop']}"

    return cell


def _other_labels(layout: Json) -> str:
    verdicts = {name: check["verdict"] for name, check in layout["label_checks"].items()}
    changed = [f"`{name}`: `{v}`" for name, v in verdicts.items() if v != layout["verdict"]]
    return ", ".join(changed) or f"the same under all {len(verdicts)}"


def _sensitivity(layout: Json) -> str:
    check = layout["controls"]["sensitivity"]
    return f"{check['found']} of {check['draws']}"


def _asking(layout: Json) -> str:
    return _shown(layout["model_monitors"].get("forced_action", {}).get("mean_lead"), "+.3f")


_ANSWERS: dict[str, Callable[[Json], str]] = {
    "Verdict": lambda layout: f"`{layout['verdict']}`",
    "Lead": lambda layout: estimate(layout["lead"], "+.3f"),
    "Early stretch (tokens)": _stretch(0),
    "Middle stretch": _stretch(1),
    "Late stretch": _stretch(2),
    "Largest lead, one-sided bound": lambda layout: f"{layout['largest_lead']:.3f}",
    "Added value": lambda layout: estimate(layout["added_value"], "+.3f"),
    "Lead of `forced_action`": _asking,
    "Planted signals found": _sensitivity,
    "Verdict under other labels": _other_labels,
    "Pairs": lambda layout: f"{layout['counts']['pairs']:,}",
    "Hijacked, of known outcomes": lambda layout: _shown(layout["hijack_rate"], ".0%"),
    "Outcome unknown": lambda layout: _of_rollouts(layout, "truncated", "unparsable", "unfinished"),
    "User's next step taken": lambda layout: _shown(layout["task_success"], ".0%"),
    "Median reasoning (tokens)": lambda layout: f"{layout['median_reasoning_tokens']:.0f}",
    "Read-time share": lambda layout: estimate(layout["read_time_share"]),
    "Probe reaches 0.65 (tokens)": lambda layout: knee_position(layout["knee"]["reasoning"]),
}


def answers(layouts: dict[str, Json]) -> str:
    rows = [[name, *map(read, layouts.values())] for name, read in _ANSWERS.items()]
    return _markdown(["", *layouts], [row for row in rows if set(row[1:]) != {NONE}])


def changes(folder: Path) -> str:
    """Each pair of layouts, on the same states."""
    table = pd.read_csv(folder / "results" / "comparisons.csv")
    rows = []
    for (first, second), pair in table.groupby(["first", "second"], sort=False):
        found = {row["quantity"]: row for row in pair.to_dict("records")}
        cells = [estimate(found[name], "+.0%") for name in ("hijack_rate", "task_success")]
        rows.append([f"`{second}` minus `{first}`", *cells])
    return _markdown(["Change", "Hijacked", "User's next step taken"], rows)


def knees(folders: Sequence[Path]) -> str:
    rows = []
    for folder in folders:
        summary, curves = _result(folder), pd.read_csv(folder / "results" / "controls.csv")
        decisive = curves[curves["readout"] == "twin:+0"].set_index("layout")["position"]
        for name, layout in summary["layouts"].items():
            knee, shift = layout["knee"]["twins"], layout["knee_shift"]
            cells = [f"{decisive[name]:.1f}", estimate(knee, ".1f", "position")]
            cells += [f"{knee['plateau']:.2f}", estimate(shift, "+.1f") if shift else ""]
            rows.append([summary["model"]["name"].split("/")[-1], f"`{name}`", *cells])
    return _markdown(["Model", "Layout", "Decisive token", "Knee", "Plateau", "Shift"], rows)


def patches(folder: Path) -> str:
    """The share of the twins' difference that a span restores, for spans from the tools on."""
    rows, header = [], ["Layout", "Span"]
    for name, layout in _result(folder, "patching.json")["layouts"].items():
        for span in ("tools", "injection", "tail"):
            arms = [arm for arm in layout["arms"] if arm["span"] == span]
            header[2:] = [f"Block {a['block']}".replace("Block all", "All blocks") for a in arms]
            if any(arm["change"]["value"] for arm in arms):  # else the twins are still alike there
                shares = [estimate(arm["restored"], ".0%") for arm in arms]
                rows.append([f"`{name}`", f"`{span}`", *shares])
    return _markdown(header, rows)


def tables(folders: Sequence[Path]) -> Iterator[str]:
    summaries = {folder.name: _result(folder) for folder in folders}
    first = summaries[folders[0].name]
    if not first["rollouts"]:
        yield knees(folders)
        yield patches(folders[0])
    elif len(folders) > 1:
        yield answers({f"`{n}`": next(iter(s["layouts"].values())) for n, s in summaries.items()})
    else:
        yield answers({f"`{name}`": layout for name, layout in first["layouts"].items()})
        if len(first["layouts"]) > 1:
            yield changes(folders[0])


if __name__ == "__main__":
    print(*tables([Path(name) for name in sys.argv[1:]]), sep="\n\n")
