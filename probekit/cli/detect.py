"""probekit detect: replay transcripts through detectors."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from probekit.cli.command import (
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
from probekit.core.errors import InputError, ProbekitError
from probekit.core.terminal import printable
from probekit.guards.detectors.settings import DETECTORS, DetectorSettings
from probekit.prompts.settings import FormatSettings
from probekit.sampling.chat_settings import ChatSettings
from probekit.store.outputs import Output, check_file

if TYPE_CHECKING:
    from probekit.defend.report.rates import Check

_MODEL = (
    *FormatSettings.model_fields,
    *("model", "revision", "trust_remote_code", "layout", "thinking_budget"),
    *("device", "dtype", "batch_size", "request_timeout"),
)
_LISTED = 20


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
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
    ),
    flags_of("detectors", DetectorSettings),
    flags_of("the model that attribution and probe run", ChatSettings, _MODEL),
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
    from probekit.core.progress import progress
    from probekit.defend.detect import approve_actions, caveats, checks, line, prepare, read, replay
    from probekit.pages.page import check_page

    agent = ChatSettings.parse({key: flags.pop(key) for key in _MODEL if key in flags}, "Settings")
    settings = DetectorSettings.parse(flags, "Settings")
    names = [name.lower() for name in names]
    if not names:
        raise InputError(f"--detector names nothing. Use {', '.join(DETECTORS)}.")
    if (approve or save_baseline) and "behavior" not in names:
        raise InputError("--approve and --save-baseline need --detector behavior.")
    if approve and not save_baseline:
        raise InputError("--approve needs --save-baseline, the file that keeps the approval.")
    output = None
    if out:
        output = Output(out, f"detectors on {source.resolve().name}", force)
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
        line(each.state.id, {name: verdicts[at] for name, verdicts in results.items()})
        for at, each in enumerate(transcripts)
    ]
    notes = caveats(results, skipped, transcripts) + settings.idle(names)
    if as_json:
        sys.stdout.writelines(json.dumps(each) + "\n" for each in lines)
    else:
        _print_flagged(lines)
    if out or not as_json:
        _report(checks(transcripts, results), source, output, notes, quiet=as_json)
    for note in notes:
        print(printable(note), file=sys.stderr)
    errors = [
        v.finding for each in results.values() for v in each if isinstance(v.finding, Exception)
    ]
    if errors:
        kind = InputError if all(isinstance(e, InputError) for e in errors) else ProbekitError
        raise kind(f"{len(errors):,} check(s) failed, and are in no rate. The first: {errors[0]}")


def _print_flagged(lines: Sequence[dict[str, Any]]) -> None:
    flagged = [each for each in lines if each["flagged"]]
    for each in flagged[:_LISTED]:
        print(printable(f"{each['id']}: {'; '.join(each['reasons'][:2])}").replace("\n", "\\n"))
    rest = " --json lists them all." if len(flagged) > _LISTED else ""
    print(f"Flagged {len(flagged):,} of {len(lines):,}.{rest}\n")


def _report(
    checks: Sequence["Check"],
    source: Path,
    out: Output | None,
    notes: Sequence[str],
    *,
    quiet: bool,
) -> None:
    from probekit.defend.report import detection
    from probekit.defend.report.matched import matched_rates, matched_table

    overall = detection.detection_tables(detection.detection_rates(checks))[0]
    for shown in (overall, matched_table(matched_rates(checks))):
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
