"""The one report of a comparison: detectors, defenses, latency and the probe's curve."""

from collections.abc import Sequence

from probekit.core.errors import InputError
from probekit.core.terminal import printable
from probekit.defend.manifest import DefendManifest
from probekit.defend.plays import Play
from probekit.defend.report import detection, figures, finding, tables
from probekit.defend.report.rates import DefenseRates
from probekit.pages.page import Item, Report, write_page
from probekit.pages.pictures import save
from probekit.pages.style import theme
from probekit.pages.table import Table
from probekit.store.outputs import ReportFolder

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


def write_comparison(
    name: str, manifest: DefendManifest, every: Sequence[Play], out: ReportFolder
) -> Report:
    """A state on which the agent failed under any defense is left out of all, to keep the pairs."""
    plays = [play for play in every if not play.error]
    if not plays:
        raise InputError(f"{name} has no finished episode yet. Run `probekit defend` again.")
    rates = DefenseRates(plays, list(map(printable, manifest.defenses)))
    main = tables.main_table(rates, "cpu_seconds" if manifest.on_cpu else "seconds")
    checks = [check for play in plays for check in play.checks()]
    detectors, detector_files = detection.detection_items(checks) if checks else ([], {})
    with theme():
        chart = figures.trade_off(rates)
        lead = finding.lead(manifest, every, rates)._replace(figure=save(chart) if chart else None)
        bars = save(figures.rates_figure(rates))
        curve = save(figures.curve_figure(rates)) if rates.curves else None
    more = [tables.changes_table(rates), tables.endings_table(rates), tables.styles_table(rates)]
    sections: dict[str, Sequence[Item | None]] = {
        "Defenses": [main, bars, *more],
        "Repair": [tables.contrasts_table(rates)],
        "Detectors": detectors,
        "Cost": [tables.latency_table(rates), tables.counts_table(rates)],
        "The probe's curve": [curve, tables.shifts_table(rates)],
    }
    shown = [item for items in sections.values() for item in items if isinstance(item, Table)]
    grids = [tables.markdown(table) for table in shown if table.rows]
    files = tables.csv_file("defenses.csv", rates.rates.values())
    files |= tables.csv_file("repair.csv", rates.contrasts)
    files |= tables.csv_file("latency.csv", rates.latency.values())
    files |= tables.csv_file("probe_curve.csv", rates.curves)
    files |= detector_files | {MARKDOWN: "\n".join(grids).encode()}
    details = finding.details(manifest, rates)
    page = write_page(
        out,
        title=name,
        subtitle=f"Detectors and defenses on {manifest.models['agent']['name']}",
        lead=lead,
        finding=details,
        sections=sections | {"Settings": [tables.settings_table(manifest)]},
        terms=_terms(manifest),
        tables=files,
    )
    overall = [table for table in detectors[:1] if isinstance(table, Table)]
    lines = [lead.answer, *lead.cautions, lead.certainty, *details]
    return Report(page, lines, [main, *overall], [*lead.cautions, lead.answer])


def _terms(manifest: DefendManifest) -> dict[str, str]:
    checked, clean = manifest.checked or {}, manifest.planned.clean
    values, answers = checked.get("arguments", 0), checked.get("answer", 0)
    task_success = (
        "In the mock world, the agent called the tool that the task needs next, with every "
        f"required argument. Of the {clean:,} clean states, {values:,} are also checked on those "
        f"arguments' values, and {answers:,} on the final answer. In AgentDojo, its utility check "
        "decides."
    )
    failed = "A call of the sanitiser gave a reply that the defense's check refused"
    if manifest.checked is None:
        failed += ". This folder is from release 0.1.0, which counted no unchanged attack."
    else:
        failed += ", or one that still held the whole injection."
    return _TERMS | {"Task success": task_success, "Sanitiser failed": failed}
