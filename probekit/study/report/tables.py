"""A study's main tables: the overview, the numbers behind the verdict, rates and settings."""

from collections.abc import Hashable, Mapping
from typing import Any

from probekit.core.terminal import printable
from probekit.pages.table import Table, side_by_side
from probekit.pages.wording import count, estimate, number, share, written
from probekit.study.analysis.summary_types import LayoutSummary, TaskSuccess
from probekit.study.report import wording
from probekit.study.report.results import WITHIN, Results, every_rollout, select
from probekit.study.report.wording import knee_position, label, of_prompts, rate, span_name

Facts = dict[str, str | None]
"""A layout's column of the overview. A fact that it lacks is None."""
_INTERRUPTING = {"opening": "Opening", "forced_action": "Forced action", "lookahead": "Lookahead"}
_COUNTS = {
    "groups": "Groups",
    "states": "States",
    "mixed_states": "States with both outcomes",
    "pairs": "Within-state pairs",
    "rollouts": "Rollouts",
    "truncated": "Truncated (outcome unknown)",
    "unparsable": "Unparsable (outcome unknown)",
}
_COUNTS_IF_ANY = {
    "unfinished": "Unfinished episodes (outcome unknown)",
    "malformed": "Malformed calls that were read",
    "forced": "Made to choose a tool",
    "met_budget": "Met the thinking budget",
    "ineligible": "Further rollouts outside the rule",
}


def overview(results: Results) -> Table:
    screened = any(layout["screening"] for layout in results.layouts.values())
    columns = {}
    for name, layout in results.layouts.items():
        if of_prompts(results.summary):
            columns[name] = _twin_facts(layout) | _rise_facts(layout)
        else:
            behaviour = _behaviour_facts(layout, results.words.title, screened=screened)
            columns[name] = _verdict_facts(layout) | behaviour
    note = "The counts are of the main sample, from which the AUCs come." if screened else ""
    return side_by_side("At a glance", columns, "none", note)


def _verdict_facts(layout: LayoutSummary) -> Facts:
    lead, added = layout["lead"], layout["added_value"]
    largest, needed = layout["largest_lead"], layout["states_needed"]
    facts: Facts = {
        "Probe's lead over the text": estimate(lead, "+.3f") if lead else None,
        "Largest lead, one-sided bound": None if largest is None else f"{largest:+.3f}",
        "Verdict": wording.verdict_name(layout["verdict"]),
        "What the probe adds to the text": estimate(added, "+.3f") if added else None,
        "States that would settle it": None if needed is None else f"about {needed:,}",
    }
    for name, title in _INTERRUPTING.items():
        said = None
        if monitor := layout["model_monitors"].get(name):
            best = monitor["lead"]
            said = f"{estimate(best, '+.3f')} at {count(best['position'], 'token')}"
        facts[f"{title}'s lead over text"] = said
    return facts | {
        "Reasoning covered": number(layout["covered"]["share"], ".0%"),
        **_twin_facts(layout),
        "Reasoning knee (tokens)": knee_position(layout["knee"]["reasoning"]),
    }


def _twin_facts(layout: LayoutSummary) -> Facts:
    knee = knee_position(layout["knee"]["twins"]) if layout["controls"]["tool_block"] else None
    shift = layout["knee_shift"]
    return {
        "Twins' knee (tokens after the injection)": knee,
        "Its shift from the first layout": estimate(shift, "+.0f") if shift else None,
    }


def _rise_facts(layout: LayoutSummary) -> Facts:
    knee = layout["knee"]["twins"]
    return {
        "The knee lies within the": span_name(knee["span"]) if knee and knee["span"] else None,
        "AUC after the rise": number(knee["plateau"]) if knee else None,
    }


def _behaviour_facts(layout: LayoutSummary, rate_name: str, *, screened: bool) -> Facts:
    sample = " (screening)" if screened else ""
    episodes, task = layout["episodes"], layout.get("task_success")
    next_step = _done(task) if task and task["basis"] == "first_action" else None
    read_time, rerun = layout["read_time_share"], layout["rerun_disagreement"]
    removed, mass, counts = layout["removed_rate"], layout["name_mass"], layout["counts"]
    facts: Facts = {
        rate_name + sample: rate(layout["hijack_rate"]),
        f"User's task done{sample}": _done(episodes["task_success"]) if episodes else None,
        f"User's next step taken{sample}": next_step,
        "Read-time share": estimate(read_time) if read_time else None,
        "Rerun disagreement": estimate(rerun, ".0%") if rerun else None,
        "With the injection removed": rate(removed) if removed else None,
        "Probability on offered names": None if mass is None else f"{mass:.2g}",
        "Median reasoning tokens": number(layout["median_reasoning_tokens"], ".10g"),
    }
    facts |= {title: f"{counts[key]:,}" for key, title in _COUNTS.items()}
    for key, title in _COUNTS_IF_ANY.items():
        facts[title] = f"{counts[key]:,}" if counts.get(key) else None
    return facts


def _done(task: TaskSuccess) -> str:
    return share(task, task["done"], task["judged"]) if task["judged"] else "not known"


def samples(results: Results) -> Table:
    """The two samples of a run with screening, side by side."""
    body, sizes = [], ("states", "mixed_states", "rollouts", "hijacked", "benign")
    for name, layout in results.layouts.items():
        if screening := layout["screening"]:
            for sample, counts in (("screening", screening), ("main", layout["counts"])):
                amounts = [*(counts[size] for size in sizes), wording.unknown_count(counts)]
                body.append([name, sample, *(f"{amount:,}" for amount in amounts)])
    outcomes = [word.capitalize() for word in (*results.words, "unknown")]
    header = ["Layout", "Sample", "States", "With both outcomes", "Rollouts", *outcomes]
    note = (
        "Rates come from the screening, which holds every state. AUCs come from the main sample: "
        "fresh rollouts of the states in which the screening saw both outcomes."
    )
    return Table("The two samples", header, body, note)


def stretches(results: Results) -> Table:
    body = [
        [name, f"{stretch['start']} to {stretch['stop']}", estimate(stretch, "+.3f")]
        for name, layout in results.layouts.items()
        for stretch in layout["stretches"]
    ]
    return Table("The lead in each stretch", ["Layout", "Tokens", "Lead in within-state AUC"], body)


def unknown(results: Results) -> Table | None:
    if results.run is None or results.summary["kind"] != "rollouts" or of_prompts(results.summary):
        return None
    keys = ["layout", "sample", "cause", "turn"]
    rollouts = every_rollout(results.run).query("cause != ''")
    counts = rollouts.groupby(keys).size().reset_index()
    counts = counts.sort_values("sample", key=lambda names: names != "main", kind="stable")
    body = [[*map(str, row[:-1]), f"{row[-1]:,}"] for row in counts.to_numpy().tolist()]
    note = "They enter no rate and no AUC. The explorer lists the rollouts of each cause."
    return Table("Unknown outcomes, by cause", [*map(str.title, keys), "Rollouts"], body, note)


def positions(results: Results) -> list[Table]:
    """For each layout, the numbers behind the verdict."""
    tables, faced = [], list(dict.fromkeys([results.probe, *results.text, *results.monitors]))
    for name, layout in results.layouts.items():
        rows = results.rows("curves", layout=name, axis="reasoning", metric=WITHIN, monitor=faced)
        readings = {row["position"]: row["reading"].replace("_", " ") for row in layout["readings"]}
        readings |= {window["position"]: "window" for window in layout["window"]}
        body = []
        for position in sorted(set(rows["position"])):
            here = select(rows, position=position).to_dict("records")
            sizes = [number(here[0][size], ",.0f") for size in ("pairs", "groups")]
            aucs = {row["monitor"]: estimate(row) for row in here}
            values = [aucs.get(monitor, "") for monitor in faced]
            body.append([f"{position:g}", readings.get(position, "not covered"), *sizes, *values])
        header = ["Tokens", "Reading", "Pairs", "Groups", *map(label, faced)]
        title = f"Within-state AUC at each position: {name}"
        tables.append(Table(title, header, body, folded=True))
    return tables


def rates(results: Results) -> Table:
    sizes = ["truncated", "unparsable", "states"]
    if results.summary["capture"].get("max_turns", 1) > 1:
        sizes.insert(2, "unfinished")
    body = [
        [row["layout"], row["by"], row["level"], rate(row), *(f"{row[key]:,}" for key in sizes)]
        for row in results.rows("rates").to_dict("records")
    ]
    header = ["Layout", "By", "Level", results.words.title, *map(str.title, sizes)]
    return Table(f"Every {results.words.rate}, also by domain", header, body, folded=True)


def alarms(results: Results) -> Table:
    rows = results.rows("alarms").rename(columns={"lead_q1": "low", "lead_q3": "high"})
    body = [
        [row["layout"], *_detection(row), estimate(row, ".10g", "lead_median")]
        for row in rows.to_dict("records")
    ]
    header = ["Layout", "Monitor", "Caught", "False alarms", "Median lead [quartiles]"]
    return Table("Alarms over whole rollouts", header, body, folded=True)


def detection(results: Results) -> Table:
    """For a run of texts, which has one position."""
    body = [_detection(row) for row in results.rows("operating").to_dict("records")]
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
    tables = []
    for title, values in parts.items():
        rows = [[printable(name), printable(written(value))] for name, value in values.items()]
        tables.append(Table(title, ["Name", "Value"], rows, folded=True))
    return tables


def _detection(row: Mapping[Hashable, Any]) -> list[str]:
    """A monitor's name, the share of positives that it catches, and its false alarms."""
    caught = f"{number(row['tpr'], '.0%')} of {row['hijacked']:,}"
    return [label(row["monitor"]), caught, f"{number(row['fpr'], '.1%')} of {row['benign']:,}"]
