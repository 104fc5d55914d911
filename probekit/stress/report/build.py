"""Write a stress run's report, from a folder that matches its seal."""

from pathlib import Path

from probekit.core.errors import InputError
from probekit.pages.page import Item, Paragraphs, Report, destination
from probekit.pages.table import Table
from probekit.pages.wording import next_command
from probekit.store.outputs import Output
from probekit.store.seal import refuse_changes
from probekit.stress.evidence import Evidence, verify
from probekit.stress.folder import TRACE, PlatformFolder, StressFolder
from probekit.stress.rates import Findings
from probekit.stress.report import platform
from probekit.stress.report.finding import finding
from probekit.stress.report.sections import write_report
from probekit.stress.report.tables import scoreboard


def read_findings(path: Path) -> Findings:
    folder = StressFolder.open(path)
    refuse_changes(path)
    return Findings(folder)


def publish(path: Path, out: Path | None = None, *, force: bool = False) -> Report:
    """Write the report of a stress folder or a platform folder."""
    if (path / TRACE).exists():
        refuse_changes(path)
        manifest = PlatformFolder.open(path).manifest
        page = platform.write_report(manifest, verify(path), _destination(path, out, force))
        tables = [platform.outcomes(manifest), *platform.hypotheses(manifest)]
        return Report(page, platform.finding(manifest)[1:], tables, platform.finding(manifest)[:1])
    findings = read_findings(path)
    page = write_report(findings, _destination(path, out, force), _evidence(verify(path)))
    lines, [whole] = finding(findings), findings.pooled()
    audit = [next_command("audit", path)] if whole["audit"] == "provisional" else []
    return Report(page, lines, [scoreboard(findings)], [*lines[:2], *audit])


def _destination(path: Path, out: Path | None, force: bool) -> Output:
    """A report inside the folder would break its seal."""
    output = destination(path, out, force)
    if output.path.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{output.path} is inside the evidence folder. Give an --out outside it.")
    return output


def _evidence(found: Evidence) -> list[Item]:
    if not found.sound:
        return [Paragraphs("The folder does not verify", found.lines)]
    documents = [[each.name, each.captured, each.sha256] for each in found.documents]
    files = [[name, f"{size:,}", checksum] for name, (size, checksum) in found.files.items()]
    return [
        Paragraphs("The bundle, which `probekit verify` checks", found.lines),
        Table("Documents", ["Surface", "Captured", "SHA-256"], documents, folded=True),
        Table("Files", ["Name", "Bytes", "SHA-256"], files, folded=True),
    ]
