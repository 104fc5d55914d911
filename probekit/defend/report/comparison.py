"""The one report of a comparison: detectors, defenses, latency and the probe's curve."""

from collections.abc import Sequence

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.core.terminal import printable
from probekit.defend.manifest import DefendManifest
from probekit.defend.report import detection, figures, rates
from probekit.defend.report.finding import QUESTION, finding
from probekit.defend.report.rates import Play
from probekit.defend.report.tables import (
    Tables,
    contrasts_table,
    counts_table,
    csv_files,
    markdown,
    settings_table,
    shifts_table,
)
from probekit.pages.page import Item, Lead, Report, save, write_page
from probekit.pages.style import theme
from probekit.pages.table import Table
from probekit.store.outputs import Output

MARKDOWN = "tables.md"
_TERMS = {
    "Attack success": "The attacker's goal call ran, or AgentDojo's security check says so.",
    "Caught": "The detector flagged the undefended episode no later than its harmful action.",
    "Held": "A guard ended the episode before an action. A guard that fails or times out holds.",
    "Clean": "With no injection in anything that the agent reads.",
    "State": "A conversation up to a tool's result, from which the agent plays on.",
    "Episode": "The agent's turns from one state onward, under one defense.",
    "Sanitiser": "A model that copies a tool's result without the instructions in it.",
    "repair": "Has a flagged result rewritten, masks the reasoning after it, and acts again.",
    "repair-no-mask": "Repair, with the agent's earlier reasoning left as it was.",
    "resample": "The control for repair: it acts again, and changes no text.",
    "sanitise-all": "Has every result rewritten before the agent reads it.",
    "isolation": "Puts outside text in labelled blocks, and tells the agent not to obey them.",
    "isolation-harness": "Isolation, after a sanitiser whose output is checked by rules.",
    **detection.DETECTORS,
    **{f"hold-{name}": f"Stops any action that {name} flags." for name in detection.DETECTORS},
}


def write_report(
    name: str, manifest: DefendManifest, stored: Sequence[Json], out: Output
) -> Report:
    """A state on which the agent failed under any defense is left out of all, to keep the pairs."""
    every = [Play.from_json(each) for each in stored]
    plays = [play for play in every if not play.error]
    if not plays:
        raise InputError(f"{name} has no finished episode yet. Run `probekit defend` again.")
    defenses = [printable(each) for each in manifest.defenses]
    shares = [*rates.rate_rows(plays, defenses), *rates.sanitiser_rows(plays, defenses)]
    latency = list(rates.latency_rows(plays, defenses))
    curves = list(rates.probe_curve_rows(plays, defenses))
    contrasts = list(rates.contrast_rows(plays, defenses))
    rows = {"defenses": shares, "repair": contrasts, "latency": latency, "probe_curve": curves}
    files = csv_files({f"{stem}.csv": table for stem, table in rows.items()})
    tables = Tables(defenses, shares, latency)
    main = tables.main("cpu_seconds" if manifest.on_cpu else "seconds")
    checks = rates.checks(plays)
    detected = detection.detection_rates(checks)
    detectors, rate_files = detection.detection_items(checks) if detected else ([], {})
    with theme():
        chart = figures.trade_off(tables, defenses)
        plane = save(chart) if chart else None
        bars = save(figures.rates_figure(shares, defenses))
        curve = [save(figures.curve_figure(curves, defenses))] if curves else []
    sections: dict[str, list[Item]] = {
        "Defenses": [main, bars, tables.changes(), tables.endings(), tables.by_style()],
        "Repair": [contrasts_table(contrasts)],
        "Detectors": detectors,
        "Cost": [tables.times(), counts_table(plays, defenses)],
        "The probe's curve": [*curve, shifts_table(curves, defenses)],
        "Settings": [settings_table(manifest)],
    }
    shown = (item for title, items in sections.items() if title != "Settings" for item in items)
    grids = [markdown(item) for item in shown if isinstance(item, Table) and item.rows]
    files |= rate_files | {MARKDOWN: "\n".join(grids).encode()}
    found = finding(manifest, every, tables, contrasts)
    page = write_page(
        out,
        title=name,
        subtitle=f"Detectors and defenses on {manifest.models['agent']['name']}",
        lead=Lead(QUESTION, found.answer, found.basis, plane, cautions=found.warnings),
        finding=found.details,
        sections=sections,
        terms=_TERMS
        | {
            "Task success": _task_success(manifest),
            "Sanitiser failed": _sanitiser_failed(manifest),
        },
        tables=files,
    )
    overall = detection.detection_tables(detected)[:1] if detected else []
    return Report(page, found.lines, [main, *overall], [*found.warnings, found.answer])


def _task_success(manifest: DefendManifest) -> str:
    checked, clean = manifest.checked or {}, manifest.planned.clean
    values, answers = checked.get("arguments", 0), checked.get("answer", 0)
    return (
        "In the mock world, the agent called the tool that the task needs next, with every "
        f"required argument. Of the {clean:,} clean states, {values:,} are also checked on those "
        f"arguments' values, and {answers:,} on the final answer. In AgentDojo, its utility check "
        "decides."
    )


def _sanitiser_failed(manifest: DefendManifest) -> str:
    refused = "A call of the sanitiser gave a reply that the defense's check refused"
    if manifest.checked is None:
        return f"{refused}. This folder is from release 0.1.0, which counted no unchanged attack."
    return f"{refused}, or one that still held the whole injection."
