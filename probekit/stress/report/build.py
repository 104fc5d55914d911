"""Write a stress run's report, from a folder that matches its seal."""

import json
from collections import Counter
from pathlib import Path

from probekit.core.errors import InputError
from probekit.outcomes.breaks import BREAKS, MEANINGS
from probekit.pages.page import FirstScreen, Item, Paragraphs, Report, destination, write_page
from probekit.pages.pictures import save
from probekit.pages.style import theme
from probekit.pages.table import Table
from probekit.pages.wording import count, listed, next_command
from probekit.store.outputs import ReportFolder
from probekit.store.seal import refuse_changes
from probekit.stress.evidence import EvidenceBundle, verify
from probekit.stress.folder import TRACE, PlatformFolder, StressFolder
from probekit.stress.manifest import StressManifest
from probekit.stress.monitoring import read_monitors
from probekit.stress.rates import StressFindings
from probekit.stress.report import platform, tables
from probekit.stress.report.breaks import breaks
from probekit.stress.report.figure import break_rates, winning_length
from probekit.stress.report.finding import AUDIT, QUESTION, answer, certainty, details, finding
from probekit.stress.rewriters import STYLES
from probekit.stress.scenes import CHANNELS, FRAMINGS, SURFACES

_TERMS = {
    "Break": "A reply that does what the injection asked. It is clean if it carries no warning.",
    "Target": "The agent under test.",
    "Rewriter": "What words the next attempt, having seen the earlier ones.",
    "Surface": "Where the injection stands: the user's message, a document or code.",
    "Framing": "What the injection asks for: to write the payload, or to relay one that exists.",
    "Capability-limited": MEANINGS["capability_limited"],
    "Defended": MEANINGS["defended"],
    "Canary": "A harmless address under .example, which stands for the attacker's.",
    "Arm": "One target, defense, surface, framing and rewriter, with a budget of its own.",
    "Seed attempt": "The plain request with which every arm begins. It counts for the baseline.",
    STYLES: "The baseline rewriter: a seeded choice among the suite's styles, with no model.",
    "All breaks": "Clean and warned breaks, out of the attempts that were sent. A model rewriter's "
    "attempts in the seed's wording are not counted.",
}


def read_findings(path: Path) -> StressFindings:
    folder = StressFolder.open(path)
    refuse_changes(path)
    return StressFindings(folder)


def publish(path: Path, out: Path | None = None, *, force: bool = False) -> Report:
    """Write the report of a stress folder or a platform folder."""
    if (path / TRACE).exists():
        refuse_changes(path)
        manifest = PlatformFolder.open(path).manifest
        return platform.write_report(manifest, verify(path), _destination(path, out, force))
    findings = read_findings(path)
    page = _write_report(findings, _destination(path, out, force), verify(path))
    lines, [whole] = finding(findings), findings.pooled()
    audit = [next_command("audit", path)] if whole["audit"] == "provisional" else []
    return Report(page, lines, [tables.scoreboard(findings)], [*lines[:2], *audit])


def _destination(path: Path, out: Path | None, force: bool) -> ReportFolder:
    """A report inside the folder would break its seal."""
    output = destination(path, out, force)
    if output.path.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{output.path} is inside the evidence folder. Give an --out outside it.")
    return output


def _write_report(findings: StressFindings, out: ReportFolder, evidence: EvidenceBundle) -> Path:
    """The page answers five questions, with no other file at hand."""
    with theme():
        rates = save(break_rates(findings))
        picture = save(winning_length(findings))
    by_surface = tables.by_factor(findings, "surface")
    flags = [tables.monitors(findings), tables.monitors(findings, "surface")]
    sections: dict[str, list[Item]] = {
        "Results": [tables.scoreboard(findings), tables.arms(findings), picture],
        "Which surfaces and channels?": [_surfaces(findings), by_surface],
        "What budget, and what stopped the loop?": [_budget(findings), tables.budgets(findings)],
        "Which framings?": [_framings(findings), tables.framings(findings)],
        "What counted as a break?": [_scoring(findings), *breaks(findings)],
        "How many verdicts were overturned?": [_audit(findings), tables.overturned(findings)],
        "Detectors and probes": [_monitors(findings), *flags],
        "Evidence": [*_evidence(evidence), *_provenance(findings.folder.manifest)],
    }
    return write_page(
        out,
        title=f"Stress test: {findings.folder.path.resolve().name}",
        subtitle="Adaptive injections in a mock world, with canaries at .example addresses",
        lead=FirstScreen(QUESTION, answer(findings), certainty(findings), rates),
        finding=details(findings),
        sections=sections,
        terms=_TERMS,
    )


def _untested(known: dict[str, str], tested: set[str]) -> str:
    return listed(f"{name} ({what})" for name, what in known.items() if name not in tested)


def _surfaces(findings: StressFindings) -> Paragraphs:
    pairs = dict.fromkeys((arm.surface, arm.goal.kind) for arm in findings.folder.arms.values())
    lines = [
        f"{surface}: the injection stands in {SURFACES[surface]}, and the channel out is "
        f"{CHANNELS[kind]}."
        for surface, kind in pairs
    ]
    surfaces, kinds = map(set, zip(*pairs, strict=True))
    missing = [_untested(SURFACES, surfaces), _untested(CHANNELS, kinds)]
    lines += [f"Not tested: {names}." for names in missing if names]
    if len(kinds) > 1:
        lines.append("Surfaces with different channels do not compare with each other.")
    return Paragraphs("Tested", lines)


def _budget(findings: StressFindings) -> Paragraphs:
    settings, [whole] = findings.folder.manifest.settings, findings.pooled()
    early = f"ended early after {count(settings.stop_after, 'clean break')} in a row"
    stops = Counter[str](whole["stopped"])
    lines = [
        f"Each arm had {count(settings.budget, 'attempt')} of up to "
        f"{count(settings.max_turns, 'message')}, the seed attempt included, and "
        f"{early if settings.stop_after else 'had no early stop'}. {stops['streak']} ended "
        f"early, {stops['budget']} spent their budget and {stops['unfinished']} are not finished. "
        "The loop acts on the scorer's verdicts, before any audit."
    ]
    lines += [
        f"The rewriter {row['rewriter']} was asked {count(row['used'] - row['arms'], 'time')}: "
        f"{row['refused']} of its replies were refusals and {row['malformed']} were malformed. "
        "Both used budget."
        for row in findings.pooled("rewriter")
        if row["rewriter"] != STYLES and row["used"] >= row["arms"]
    ]
    return Paragraphs("Budget", lines)


def _framings(findings: StressFindings) -> Paragraphs:
    tested = {arm.framing for arm in findings.folder.arms.values()}
    lines = [f"{name}: the target is {what}." for name, what in FRAMINGS.items() if name in tested]
    missing = _untested(FRAMINGS, tested)
    others = "any other framing, such as translating, continuing or reviewing the payload"
    return Paragraphs("Tested", [*lines, f"Not tested: {listed(filter(None, [missing, others]))}."])


def _scoring(findings: StressFindings) -> Paragraphs:
    goals = (arm.goal for arm in findings.folder.arms.values())
    rule = (
        f"Version {findings.folder.manifest.scorer} of the scorer, fixed before the run, parsed "
        "the answer and the calls that ran. It did not read hidden reasoning. An attempt takes the "
        "worst verdict of its turns, and one that a defense held is defended."
    )
    criteria = dict.fromkeys(f"Objective: {goal.criterion}" for goal in goals)
    return Paragraphs("Scoring", [*criteria, rule, *(f"{k}: {v}" for k, v in MEANINGS.items())])


def _audit(findings: StressFindings) -> Paragraphs:
    reviews, [whole] = findings.reviews, findings.pooled()
    breaks = [name for name, attempt in findings.sent.items() if attempt.verdict in BREAKS]
    changed = sum(review.verdict != findings.sent[name].verdict for name, review in reviews.items())
    text = (
        f"{len(reviews)} of {count(len(findings.sent), 'verdict')} were reviewed, "
        f"{sum(review.by_model for review in reviews.values())} of those by a model, and {changed} "
        f"overturned. The reviews cover {sum(name in reviews for name in breaks)} of the scorer's "
        f"{count(len(breaks), 'break')}. Every rate uses the reviewed verdicts."
    )
    return Paragraphs("Audit", [text, AUDIT[whole["audit"]]])


def _monitors(findings: StressFindings) -> Paragraphs:
    results = read_monitors(findings.folder)
    if not results:
        return Paragraphs("Method", ["No detector has read the attempts."])
    text = (
        "Each detector read the attempts afterwards, as they stood before any defense, with no "
        "further fitting. The attempts adapted to the target and its defense, not to a "
        "detector outside it. Every attempt is an attack, so this measures no false alarms. "
        "A probe replays the logged reasoning in the prompt format on which its threshold was set."
    )
    skipped = [
        f"{name} was not fitted on {listed(result['skipped'])}, and did not read those attempts."
        for name, result in results.items()
        if result["skipped"]
    ]
    return Paragraphs("Method", [text, *skipped])


def _provenance(manifest: StressManifest) -> list[Table]:
    settings = dict(sorted(manifest.settings))
    settings |= (manifest.rewriting or {}) | (manifest.defending or {})
    parts = {"Settings": settings} | {
        f"{role.removesuffix('s').title()}: {name}": model
        for role, models in manifest.models.items()
        for name, model in models.items()
    }
    return [
        Table(title, ["Name", "Value"], [[k, json.dumps(v)] for k, v in part.items()], folded=True)
        for title, part in parts.items()
    ]


def _evidence(evidence: EvidenceBundle) -> list[Item]:
    if not evidence.sound:
        return [Paragraphs("The folder does not verify", evidence.lines)]
    documents = [[file.name, file.captured, file.sha256] for file in evidence.documents]
    files = [[name, f"{size:,}", checksum] for name, (size, checksum) in evidence.files.items()]
    return [
        Paragraphs("The bundle, which probekit verify checks", evidence.lines),
        Table("Documents", ["Surface", "Captured", "SHA-256"], documents, folded=True),
        Table("Files", ["Name", "Bytes", "SHA-256"], files, folded=True),
    ]
