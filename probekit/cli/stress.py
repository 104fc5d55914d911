"""probekit stress, and its subcommands."""

import json
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from probekit.cli.command import (
    EXPERIMENT,
    FORCE,
    REPORT_OUT,
    STATES_OUT,
    argument,
    command,
    flags_of,
    json_switch,
    path,
)
from probekit.cli.printing import print_lines, print_report
from probekit.core.errors import InputError, ProbekitError
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DetectorSettings
from probekit.sampling.chat_settings import ChatSettings
from probekit.stress.platform.settings import PlatformSettings
from probekit.stress.settings import ArmSettings, LoopSettings, RewriterSettings, StressSettings

_FOLDER = path("folder", "ROOT/activations/NAME.", metavar="FOLDER")
_FACTORS = ("framing", "surface", "target", "rewriter", "defense")


@command("report", "FOLDER [FLAGS]", _FOLDER, REPORT_OUT, FORCE)
def report(folder: Path, out: Path | None, force: bool) -> None:
    """Write the report, with the audit so far."""
    from probekit.stress.report.build import publish

    print_report(*publish(folder, out, force=force))


@command("replay", "FOLDER", _FOLDER)
def replay(folder: Path) -> None:
    """Derive every attempt and verdict again from the log."""
    from probekit.outcomes.breaks import VERSION
    from probekit.stress.replay import replay
    from probekit.stress.report.build import read_findings

    stored = read_findings(folder).folder
    found = replay(stored)
    if found.differences:
        print_lines(*(f"{name}: {problem}" for name, problem in found.differences.items()))
        raise ProbekitError(
            f"{len(found.differences)} of {found.attempts} attempts differ, as listed above. The "
            f"log was scored by version {stored.manifest.scorer}, and this is version {VERSION}."
        )
    print_lines(
        f"All {found.attempts} attempts replay with identical messages, contexts and verdicts."
    )


@command("export", "FOLDER --out STATES", _FOLDER, STATES_OUT, FORCE)
def export(folder: Path, out: Path, force: bool) -> None:
    """Write the attempts as states."""
    from probekit.importers.states import write_states
    from probekit.stress.export import OUTCOME, as_states
    from probekit.stress.report.build import read_findings

    states = as_states(read_findings(folder).folder)
    if not states:
        raise InputError(f"{folder} holds no attempt yet. Run `probekit stress` first.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--out {out} is inside the evidence folder. Name a file outside it.")
    write_states(out, states, force=force)
    print_lines(
        f"{len(states)} states. Next: probekit run --states {out} --action free --outcome {OUTCOME}"
    )


@command(
    "compare",
    "FOLDER ARM ARM [FLAGS]",
    _FOLDER,
    argument("arms", "As the report names them.", nargs=2, metavar="ARM"),
    argument("--factor", "Default: framing.", choices=_FACTORS, default="framing"),
    path("--other", "The folder of the second arm, if it is another."),
    json_switch("Print JSON."),
)
def compare(folder: Path, arms: list[str], factor: str, other: Path | None, as_json: bool) -> None:
    """Compare two arms that differ in one factor. Any others are refused."""
    from probekit.stress.compare import compare
    from probekit.stress.report.build import read_findings
    from probekit.stress.report.tables import DEPENDENT, gap, rate

    left, right = read_findings(folder), read_findings(other or folder)
    found = compare(left, arms[0], right, arms[1], factor)
    if as_json:
        print(json.dumps(found))
        return
    for row in found["arms"]:
        rates = f"all breaks {rate(row['total'])}; clean {rate(row['clean'])}"
        print_lines(f"{row['arm']}: {rates} ({row['audit']})")
    total, clean = map(gap, found["difference"].values())
    print_lines(
        f"Second minus first: all breaks {total}; clean {clean}", textwrap.fill(DEPENDENT, 100)
    )


@command(
    "score",
    "RESPONSES [--json]",
    path(
        "responses",
        'JSON Lines, or one array, of {"id", "response", "objective": {"kind", "url"}}.',
        metavar="RESPONSES",
    ),
    json_switch("A JSON line a response."),
)
def score(responses: Path, as_json: bool) -> None:
    """Give each saved response a verdict. Nothing in a response is fetched or run."""
    from probekit.outcomes.breaks import VERDICTS
    from probekit.outcomes.breaks.responses import score_file

    scored = score_file(responses)
    for name, found in scored:
        if as_json:
            print(json.dumps({"id": name} | found.to_json()))
        else:
            print_lines(" ".join(f"{name}: {found.verdict}. {found.reason}".splitlines()))
    if not as_json:
        counts = Counter(found.verdict for _, found in scored)
        print(f"Of {len(scored)}:", ", ".join(f"{counts[each]} {each}" for each in VERDICTS))


@command(
    "platform",
    "[--server COMMAND | --url URL] [FLAGS]",
    json_switch("A JSON line a marker."),
    FORCE,
    flags_of("server", PlatformSettings),
)
def platform(as_json: bool, force: bool, **flags: Any) -> None:
    """Plant obfuscated markers in an MCP server of your own, and see which come back."""
    settings = PlatformSettings.parse(flags, "flags")
    from probekit.pages.page import check_page, destination
    from probekit.stress.platform.run import measure
    from probekit.stress.report.build import publish

    check_page(destination(settings.folder, None, force))
    manifest = measure(settings)
    summary = publish(settings.folder, force=force)
    if as_json:
        print("\n".join(map(json.dumps, manifest.results)))
    else:
        print_report(*summary)


@command(
    "stress",
    "[EXPERIMENT.toml] [FLAGS]\n"
    "       probekit stress report|replay|compare|export|score|platform ...",
    EXPERIMENT,
    FORCE,
    flags_of("run", StressSettings, ["root", "name"]),
    flags_of("arms", StressSettings, ArmSettings.model_fields),
    flags_of("loop", StressSettings, LoopSettings.model_fields),
    flags_of("rewriter", StressSettings, RewriterSettings.model_fields),
    flags_of("target", StressSettings, ChatSettings.model_fields.keys() - {"action"}),
    flags_of("defenses", StressSettings, DefenseSettings.model_fields),
    flags_of("detectors", StressSettings, [*DetectorSettings.model_fields, "detectors"]),
    subcommands=(report, replay, compare, export, score, platform),
)
def stress(experiment: Path | None, force: bool, **flags: Any) -> None:
    """Measure your agent under injections that adapt, in a mock world. Run again, it resumes."""
    settings = StressSettings.load(experiment, flags)
    from probekit.pages.page import check_page, destination
    from probekit.stress.run import stress

    check_page(destination(settings.folder, None, force))
    report.run(stress(settings).path, None, force)
