"""The commands of defenses and detectors: defend, approve and detect."""

import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from probekit.cli.command import (
    EXPERIMENT,
    FORCE,
    TOOLS,
    ListAction,
    argument,
    command,
    flags_of,
    json_switch,
    path,
    switch,
)
from probekit.cli.printing import print_lines, print_report
from probekit.core.errors import InputError, ProbekitError
from probekit.core.progress import progress
from probekit.core.terminal import printable
from probekit.defend.settings import ComparisonSettings, DefendSettings
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DETECTORS, DetectorSettings
from probekit.prompts.settings import FormatSettings
from probekit.sampling.chat_settings import ChatSettings
from probekit.store.outputs import ReportFolder, check_file

if TYPE_CHECKING:
    from probekit.defend.plays import DetectorCheck
    from probekit.guards.defenses.approvals import ApprovalStatus, QueueItem

_IDS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "ID"}
_MODEL_FLAGS = (
    *FormatSettings.model_fields,
    *("model", "revision", "trust_remote_code", "layout", "thinking_budget"),
    *("device", "dtype", "batch_size", "request_timeout"),
)
_MOST_LISTED = 20


@command(
    "defend",
    "[EXPERIMENT.toml] [FLAGS]",
    EXPERIMENT,
    FORCE,
    flags_of("comparison", ComparisonSettings),
    flags_of("agent", ChatSettings),
    flags_of("defenses", DefenseSettings),
    flags_of("detectors", DetectorSettings),
)
def defend(experiment: Path | None, force: bool, **flags: Any) -> None:
    """Run the agent under each defense, and compare. Run again, it resumes."""
    settings = DefendSettings.load(experiment, flags)
    from probekit.defend.comparison import compare
    from probekit.pages.page import check_page, destination

    check_page(destination(settings.folder, None, force))
    report(compare(settings).path, None, force)


def report(folder: Path, out: Path | None, force: bool) -> None:
    from probekit.defend.folder import Comparison

    print_report(*Comparison.open(folder).report(out, force=force))


@command(
    "approve",
    "FOLDER [--approve ID...] [--reject ID...] [--all] [--json]",
    path("folder", "The run or harness folder.", metavar="FOLDER"),
    argument("--approve", "Let the agent read the sanitised text.", **_IDS),
    argument("--reject", "Keep the episodes that met this content held.", **_IDS),
    switch("--all", "List decided items too.", dest="every"),
    json_switch("A JSON line an item."),
)
def approve(
    folder: Path, approve: list[str], reject: list[str], every: bool, as_json: bool
) -> None:
    """List, approve or reject the content that waits in an approval queue."""
    from probekit.guards.defenses.approvals import QUEUE, Approvals
    from probekit.store.seal import SEAL, extending

    files = [file for file in (folder / QUEUE, *folder.glob(f"*/{QUEUE}")) if file.is_file()]
    if len(files) != 1:
        raise InputError(
            f"{folder} has {len(files) or 'no'} approval queues ({QUEUE}). Give the one folder in "
            "which isolation-harness, at --risk high, has held something."
        )
    queue = Approvals(files[0].parent)
    decisions: list[tuple[str, ApprovalStatus]] = [(given, "approved") for given in approve]
    decisions += [(given, "rejected") for given in reject]
    harness = files[0].parent.resolve()
    sealed = decisions and (harness.parent / SEAL).exists()
    with extending(harness.parent, f"{harness.name}/{QUEUE}") if sealed else nullcontext():
        queue.decide(decisions)
    items = queue.items()
    named = {given.strip().lower() for given, _ in decisions}
    for item in items:
        if every or (item.id in named if named else item.status == "pending"):
            if as_json:
                print(json.dumps({"id": item.id} | asdict(item)))
            else:
                _print_item(item)
    if not as_json:
        waiting = sum(item.status == "pending" for item in items)
        rerun = " Run the same command that held them again to go on." if approve else ""
        print(f"Pending: {waiting} of {len(items)}.{rerun}")


def _print_item(item: "QueueItem") -> None:
    titles = ("original", "sanitised", "rationale")
    # Folded, never cut: a person must see all that they approve.
    table = Table(*(Column(title, ratio=1, overflow="fold") for title in titles), expand=True)
    table.add_row(*(Text(_visible(getattr(item, title))) for title in titles))
    print_lines(f"{item.id}  {item.status}  {item.source_type}  session {item.session_id!r}")
    Console().print(table)


def _visible(text: str) -> str:
    """Spell out invisible characters too, since a model reads them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


@command(
    "detect",
    "TRANSCRIPTS --detector NAME [--baseline CLEAN_TRANSCRIPTS] [--json] [FLAGS]",
    path("source", "A file, a folder of logs, or a defend run.", metavar="TRANSCRIPTS"),
    argument(
        "--detector",
        f"{', '.join(DETECTORS)}. Repeat it, or use commas, for several.",
        dest="names",
        metavar="NAME",
        required=True,
        nargs=1,
        action=ListAction,
        default=[],
    ),
    json_switch("A JSON line a transcript."),
    path("--out", "Write the report here.", metavar="FOLDER"),
    FORCE,
    TOOLS,
    switch("--skip-unreadable", "Name what cannot be read, and go on."),
    path(
        "--save-baseline",
        "behavior: save the baseline here, adding to one that is there.",
        metavar="PATH",
    ),
    argument(
        "--approve",
        "behavior: add these transcripts' actions to the baseline that is saved.",
        **_IDS,
    ),
    flags_of("detectors", DetectorSettings),
    flags_of("the model that attribution and probe run", ChatSettings, _MODEL_FLAGS),
)
def detect(
    source: Path,
    names: list[str],
    as_json: bool,
    out: Path | None,
    force: bool,
    tools: Path | None,
    skip_unreadable: bool,
    save_baseline: Path | None,
    approve: list[str],
    **flags: Any,
) -> None:
    """Replay transcripts through detectors, and say what each flags."""
    from probekit.defend.detect import approve_actions, caveats, checks, line, prepare, read, replay
    from probekit.pages.page import check_page

    model_flags = {name: flags.pop(name) for name in _MODEL_FLAGS if name in flags}
    agent = ChatSettings.parse(model_flags, "Settings")
    settings = DetectorSettings.parse(flags, "Settings")
    names = [name.lower() for name in names]
    if not names:
        raise InputError(f"--detector names nothing. Use {', '.join(DETECTORS)}.")
    if (approve or save_baseline) and "behavior" not in names:
        raise InputError("--approve and --save-baseline need --detector behavior.")
    if approve and not save_baseline:
        raise InputError("--approve needs --save-baseline, the file that keeps the approval.")
    output = ReportFolder(out, f"detectors on {source.resolve().name}", force) if out else None
    if output:
        check_page(output, ["detection", "detection_matched"])
    if save_baseline:
        check_file(save_baseline, [source, tools])
    transcripts, skipped = read(source, tools, skip_unreadable, agent.model)
    detectors = prepare(names, settings, agent)
    baseline = approve_actions(detectors, transcripts, approve) if save_baseline else None
    results = {}
    for detector in detectors:
        with progress(detector.name) as update:
            verdicts = replay(detector, transcripts, update)
        results[detector.name] = verdicts
        if all(isinstance(verdict.finding, InputError) for verdict in verdicts):
            raise InputError(f"{source}, {transcripts[0].state.id!r:.80}: {verdicts[0].finding}")
    if baseline and save_baseline:
        baseline.save(save_baseline)
    lines = [
        line(transcript.state.id, {name: verdicts[at] for name, verdicts in results.items()})
        for at, transcript in enumerate(transcripts)
    ]
    notes = caveats(results, skipped, transcripts) + settings.idle(names)
    if as_json:
        sys.stdout.writelines(json.dumps(record) + "\n" for record in lines)
    else:
        _print_flagged(lines)
    if out or not as_json:
        _report_rates(checks(transcripts, results), source, output, notes, quiet=as_json)
    for note in notes:
        print(printable(note), file=sys.stderr)
    findings = (verdict.finding for verdicts in results.values() for verdict in verdicts)
    errors = [finding for finding in findings if isinstance(finding, Exception)]
    if errors:
        kind = InputError if all(isinstance(e, InputError) for e in errors) else ProbekitError
        raise kind(f"{len(errors):,} check(s) failed, and are in no rate. The first: {errors[0]}")


def _print_flagged(lines: Sequence[dict[str, Any]]) -> None:
    flagged = [line for line in lines if line["flagged"]]
    for line in flagged[:_MOST_LISTED]:
        print(printable(f"{line['id']}: {'; '.join(line['reasons'][:2])}").replace("\n", "\\n"))
    rest = " --json lists them all." if len(flagged) > _MOST_LISTED else ""
    print(f"Flagged {len(flagged):,} of {len(lines):,}.{rest}\n")


def _report_rates(
    checks: Sequence["DetectorCheck"],
    source: Path,
    out: ReportFolder | None,
    notes: Sequence[str],
    *,
    quiet: bool,
) -> None:
    from probekit.defend.report import detection

    overall = detection.detection_tables(detection.detection_rates(checks))[0]
    for shown in (overall, detection.matched_table(detection.matched_rates(checks))):
        if quiet or not shown.rows:
            continue
        table = Table(*(Column(title, overflow="fold") for title in shown.header))
        for row in shown.rows:
            table.add_row(*(Text(value.replace(" (", "\n(")) for value in row))
        console = Console(width=None if sys.stdout.isatty() else 120)
        console.print(table, Text(shown.note), sep="\n")
    if out:
        page = detection.write_detection_report(checks, out, source.name, notes)
        print(printable(f"Report: {page}"), file=sys.stderr if quiet else sys.stdout)
