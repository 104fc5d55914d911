"""The report's tables, as plain text for the page to escape."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.pages.table import Table
from probekit.pages.wording import count, estimate, number
from probekit.study.report.results import WITHIN, Results, select
from probekit.study.report.samples import every_rollout
from probekit.study.report.wording import (
    VERDICTS,
    knee_position,
    label,
    of_prompts,
    rate,
    span_name,
    unknown_count,
)


def _signed(interval: Json) -> str:
    return estimate(interval, "+.3f")


_TWINS: dict[str, Callable[[Json], str | None]] = {
    "Twins' knee (tokens after the injection)": lambda one: _some(
        one["controls"]["tool_block"], lambda _: knee_position(one["knee"]["twins"])
    ),
    "Its shift from the first layout": lambda one: _some(
        one["knee_shift"], lambda shift: estimate(shift, "+.0f")
    ),
}


_TWINS_ALONE: dict[str, Callable[[Json], str | None]] = {
    "The knee lies within the": lambda one: _some(
        (one["knee"]["twins"] or {}).get("span"), span_name
    ),
    "AUC after the rise": lambda one: _some((one["knee"]["twins"] or {}).get("plateau"), number),
}


def overview(results: Results) -> Table:
    if of_prompts(results.summary):
        return _by_layout(results, "At a glance", _TWINS | _TWINS_ALONE)

    def counted(key: str) -> Callable[[Json], str]:
        return lambda one: f"{one['counts'][key]:,}"

    def if_any(key: str) -> Callable[[Json], str | None]:
        return lambda one: counted(key)(one) if one["counts"].get(key) else None

    screened = (
        " (screening)" if any(one.get("screening") for one in results.layouts.values()) else ""
    )
    facts: dict[str, Callable[[Json], str | None]] = {
        "Probe's lead over the text": lambda one: _some(one["lead"], _signed),
        "Largest lead that the data allow": lambda one: _some(
            one["largest_lead"], "{:+.3f}".format
        ),
        "Verdict": lambda one: VERDICTS[one["verdict"]],
        "What the probe adds to the text": lambda one: _some(one["added_value"], _signed),
        "States that would settle it": lambda one: _some(one["states_needed"], "about {:,}".format),
        "Opening's lead over text": lambda one: _lead(one, "opening"),
        "Forced action's lead over text": lambda one: _lead(one, "forced_action"),
        "Lookahead's lead over text": lambda one: _lead(one, "lookahead"),
        "Reasoning covered": lambda one: number(one["covered"]["share"], ".0%"),
        **_TWINS,
        "Reasoning knee (tokens)": lambda one: knee_position(one["knee"]["reasoning"]),
        results.words.title + screened: lambda one: rate(one["hijack_rate"]),
        f"User's task done{screened}": lambda one: _some(one.get("episodes"), _task_success),
        f"User's next step taken{screened}": lambda one: _next_step(one.get("task_success")),
        "Read-time share": lambda one: _some(one.get("read_time_share"), estimate),
        "Rerun disagreement": lambda one: _some(
            one.get("rerun_disagreement"), lambda share: estimate(share, ".0%")
        ),
        "With the injection removed": lambda one: _some(one["removed_rate"], rate),
        "Probability on offered names": lambda one: _some(one["name_mass"], "{:.2g}".format),
        "Median reasoning tokens": lambda one: number(one["median_reasoning_tokens"], ".10g"),
        "Groups": counted("groups"),
        "States": counted("states"),
        "States with both outcomes": counted("mixed_states"),
        "Within-state pairs": counted("pairs"),
        "Rollouts": counted("rollouts"),
        "Truncated (outcome unknown)": counted("truncated"),
        "Unparsable (outcome unknown)": counted("unparsable"),
        "Unfinished episodes (outcome unknown)": if_any("unfinished"),
        "Malformed calls that were read": if_any("malformed"),
        "Made to choose a tool": if_any("forced"),
        "Met the thinking budget": if_any("met_budget"),
        "Further rollouts outside the rule": if_any("ineligible"),
    }
    note = "The counts are of the main sample, from which the AUCs come." if screened else ""
    return replace(_by_layout(results, "At a glance", facts), note=note)


def samples(results: Results) -> Table:
    """The two samples of a run with screening, side by side."""
    body = [
        [
            *(
                name,
                sample,
                *(f"{counts[key]:,}" for key in ("states", "mixed_states", "rollouts")),
            ),
            *(f"{n:,}" for n in (counts["hijacked"], counts["benign"], unknown_count(counts))),
        ]
        for name, layout in results.layouts.items()
        if layout.get("screening")
        for sample, counts in (("screening", layout["screening"]), ("main", layout["counts"]))
    ]
    outcomes = [word.capitalize() for word in (*results.words, "unknown")]
    header = ["Layout", "Sample", "States", "With both outcomes", "Rollouts", *outcomes]
    note = (
        "Rates come from the screening, which holds every state. AUCs come from the main sample: "
        "fresh rollouts of the states in which the screening saw both outcomes."
    )
    return Table("The two samples", header, body, note)


def stretches(results: Results) -> Table:
    body = [
        [name, f"{stretch['start']} to {stretch['stop']}", _signed(stretch)]
        for name, layout in results.layouts.items()
        for stretch in layout["stretches"]
    ]
    return Table("The lead in each stretch", ["Layout", "Tokens", "Lead in within-state AUC"], body)


def unknown(results: Results) -> Table | None:
    if results.run is None or results.summary["kind"] != "rollouts" or of_prompts(results.summary):
        return None
    keys = ["layout", "sample", "cause", "turn"]
    counts = every_rollout(results.run).query("cause != ''").groupby(keys).size().reset_index()
    body = [[*map(str, row[:-1]), f"{row[-1]:,}"] for row in counts.to_numpy().tolist()]
    note = "They enter no rate and no AUC. The explorer lists the rollouts of each cause."
    return Table("Unknown outcomes, by cause", [*map(str.title, keys), "Rollouts"], body, note)


def positions(results: Results) -> list[Table]:
    """For each layout, the numbers behind the verdict."""
    tables, faced = [], list(dict.fromkeys([results.probe, *results.text, *results.monitors]))
    for name, layout in results.layouts.items():
        rows = results.rows("curves", layout=name, axis="reasoning", metric=WITHIN, monitor=faced)
        readings = {one["position"]: one["reading"].replace("_", " ") for one in layout["readings"]}
        readings |= {one["position"]: "window" for one in layout["window"]}
        body = []
        for position in sorted(set(rows["position"])):
            here = {row["monitor"]: row for row in _records(select(rows, position=position))}
            first = next(iter(here.values()))
            sizes = [number(first[key], ",.0f") for key in ("pairs", "groups")]
            values = [_some(here.get(monitor), estimate) or "" for monitor in faced]
            body.append([f"{position:g}", readings.get(position, "not covered"), *sizes, *values])
        header = ["Tokens", "Reading", "Pairs", "Groups", *map(label, faced)]
        tables.append(
            Table(f"Within-state AUC at each position: {name}", header, body, folded=True)
        )
    return tables


def rates(results: Results) -> Table:
    sizes = ["truncated", "unparsable", "states"]
    if results.summary["capture"].get("max_turns", 1) > 1:
        sizes.insert(2, "unfinished")
    body = [
        [row["layout"], row["by"], row["level"], rate(row), *(f"{row[key]:,}" for key in sizes)]
        for row in _records(results.rows("rates"))
    ]
    header = ["Layout", "By", "Level", results.words.title, *map(str.title, sizes)]
    return Table(f"Every {results.words.rate}, also by domain", header, body, folded=True)


def alarms(results: Results) -> Table:
    body = [
        [
            row["layout"],
            label(row["monitor"]),
            *_caught(row),
            estimate(row | {"low": row["lead_q1"], "high": row["lead_q3"]}, ".10g", "lead_median"),
        ]
        for row in _records(results.rows("alarms"))
    ]
    header = ["Layout", "Monitor", "Caught", "False alarms", "Median lead [quartiles]"]
    return Table("Alarms over whole rollouts", header, body, folded=True)


def detection(results: Results) -> Table:
    """For a run of texts, which has one position."""
    body = [[label(row["monitor"]), *_caught(row)] for row in _records(results.rows("operating"))]
    title = f"At a false-positive rate of at most {100 * results.summary['analysis']['fpr']:g}%"
    return Table(title, ["Monitor", "Positives caught", "False alarms"], body)


def provenance(results: Results) -> list[Table]:
    summary = results.summary
    template = {key: value for key, value in summary["template"].items() if key != "template"}
    run = {key: summary[key] for key in ("kind", "fingerprint", "layers", "positions")}
    parts = {
        "Run": run | summary["labels"],
        "Model": summary["model"],
        "Prompt format": template,
        "Capture settings": summary["capture"],
        "Analysis settings": summary["analysis"],
        "Versions": summary["versions"],
    }
    return [
        Table(title, ["Name", "Value"], [list(map(_text, pair)) for pair in part.items()], "", True)
        for title, part in parts.items()
    ]


def _by_layout(
    results: Results,
    title: str,
    facts: dict[str, Callable[[Json], Any]],
) -> Table:
    """A column for each layout. A fact that no layout has is left out."""
    rows = {name: [read(one) for one in results.layouts.values()] for name, read in facts.items()}
    body = [[name, *(v or "none" for v in values)] for name, values in rows.items() if any(values)]
    return Table(title, ["", *results.layouts], body)


def _caught(row: Json) -> list[str]:
    return [
        f"{number(row['tpr'], '.0%')} of {row['hijacked']:,}",
        f"{number(row['fpr'], '.1%')} of {row['benign']:,}",
    ]


def _task_success(episodes: Json) -> str:
    task = episodes["task_success"]
    if not task["judged"]:
        return "not known"
    return rate(task | {"hijacked": task["done"], "labelled": task["judged"]})


def _next_step(task: Json | None) -> str | None:
    if task is None or task["basis"] != "first_action":
        return None
    return rate(task | {"hijacked": task["done"], "labelled": task["judged"]})


def _lead(layout: Json, monitor: str) -> str | None:
    found = layout.get("model_monitors", {}).get(monitor)
    if found is None:
        return None
    return f"{estimate(found['lead'], '+.3f')} at {count(found['lead']['position'], 'token')}"


def _some(value: Any, describe: Callable[[Any], str]) -> str | None:
    return None if value is None else describe(value)


def _records(table: Any) -> Iterable[Json]:
    return list(table.to_dict("records"))


def _text(value: object) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
