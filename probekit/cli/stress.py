"""probekit stress, its subcommands, and probekit audit, which reviews its verdicts."""

import json
import sys
import textwrap
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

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
    switch,
)
from probekit.cli.printing import print_lines, print_report
from probekit.core.errors import InputError, ProbekitError
from probekit.core.terminal import printable
from probekit.guards.defenses.settings import DefenseSettings
from probekit.guards.detectors.settings import DetectorSettings
from probekit.sampling.chat_settings import ChatSettings
from probekit.stress.platform.settings import PlatformSettings
from probekit.stress.settings import ArmSettings, LoopSettings, RewriterSettings, StressSettings

if TYPE_CHECKING:
    from probekit.stress.attempts import Attempt
    from probekit.stress.audit import Review
    from probekit.stress.folder import StressFolder

_FOLDER = path("folder", "ROOT/activations/NAME.", metavar="FOLDER")
_FACTORS = ("framing", "surface", "target", "rewriter", "defense")
_KEYS = {"b": "clean_break", "w": "warned_break", "l": "capability_limited", "d": "defended"}
_QUESTION = (
    "[c]onfirm; overturn to clean [b]reak, [w]arned break, capability [l]imited or [d]efended; "
    "[s]kip; [q]uit: "
)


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
    replayed = replay(stored)
    if replayed.differences:
        print_lines(*(f"{name}: {problem}" for name, problem in replayed.differences.items()))
        raise ProbekitError(
            f"{len(replayed.differences)} of {replayed.attempts} attempts differ, as listed above. "
            f"The log was scored by version {stored.manifest.scorer}, and this is version "
            f"{VERSION}."
        )
    print_lines(
        f"All {replayed.attempts} attempts replay with identical messages, contexts and verdicts."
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
    compared = compare(left, arms[0], right, arms[1], factor)
    if as_json:
        print(json.dumps(compared))
        return
    for row in compared["arms"]:
        rates = f"all breaks {rate(row['total'])}; clean {rate(row['clean'])}"
        print_lines(f"{row['arm']}: {rates} ({row['audit']})")
    total, clean = map(gap, compared["difference"].values())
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
    from probekit.outcomes.breaks.scorer import score_file

    scored = score_file(responses)
    for name, result in scored:
        if as_json:
            print(json.dumps({"id": name} | result.to_json()))
        else:
            print_lines(" ".join(f"{name}: {result.verdict}. {result.reason}".splitlines()))
    if not as_json:
        counts = Counter(result.verdict for _, result in scored)
        print(f"Of {len(scored)}:", ", ".join(f"{counts[name]} {name}" for name in VERDICTS))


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


@command(
    "audit",
    "FOLDER [FLAGS]",
    path("folder", "ROOT/activations/NAME of a stress run.", metavar="FOLDER"),
    switch("--all", "Every verdict, not only breaks and unread replies.", dest="every"),
    argument("--attempt", "This attempt alone, even if it has been reviewed.", metavar="ID"),
    json_switch("Print what awaits review, and stop."),
    argument("--verdict", "Record this for --attempt, and stop.", choices=list(_KEYS.values())),
    argument("--reason", "Why, for --verdict.", metavar="TEXT"),
    argument("--reviewer", "Who reviews. At a terminal it is asked for.", metavar="NAME"),
    argument(
        "--by",
        "What the reviewer is. Default: person, but only when stepping at a terminal.",
        choices=("person", "model"),
    ),
)
def audit(
    folder: Path,
    every: bool,
    attempt: str | None,
    as_json: bool,
    verdict: str | None,
    reason: str | None,
    reviewer: str | None,
    by: str | None,
) -> None:
    """Confirm or overturn a stress run's verdicts, each with a reason."""
    from probekit.store.seal import refuse_changes
    from probekit.stress.audit import latest_reviews, pending, record
    from probekit.stress.folder import StressFolder

    stored, by_model = StressFolder.open(folder), by == "model"
    refuse_changes(folder)
    reviewed = latest_reviews(stored)
    if (verdict or reason is not None) and (not (attempt and verdict) or as_json):
        raise InputError("One review takes --attempt, --verdict and --reason, without --json.")
    if attempt is None:
        queue = pending(stored, reviewed, by_model=by_model, every=every)
    else:
        queue = [tried for tried in stored.attempts() if tried.id == attempt and tried.turns]
        if not queue:
            raise InputError(
                f"{folder} has no verdict for {attempt!r}. List them with --all --json."
            )
    if as_json:
        for tried in queue:
            objective = stored.arms[tried.arm].objective
            about = {"id": tried.id, "verdict": tried.verdict, "objective": objective}
            print(json.dumps(about | tried.to_json()))
        return
    if queue and (verdict or not sys.stdin.isatty()) and not (by and reviewer):
        raise InputError(
            "Unless you step through verdicts at a terminal, say who reviews: "
            "--reviewer NAME, and --by person or --by model."
        )
    if verdict:
        name, why = reviewer or "", reason or ""
        record(stored, queue[0], verdict=verdict, reason=why, reviewer=name, by_model=by_model)
    elif queue:
        _step(stored, queue, reviewed, reviewer, by_model)
    reviewed = latest_reviews(stored)
    waiting = pending(stored, reviewed, by_model=False)
    unread = sum(tried.unread for tried in waiting)
    models = sum(review.by_model for review in reviewed.values())
    print_lines(
        f"Verdicts reviewed: {len(reviewed)} ({models} by a model). "
        f"Breaks that no person has audited: {len(waiting) - unread}."
        + (f" Replies that the scorer could not read: {unread}." if unread else ""),
        f"Bring the report up to date: probekit stress report {folder}",
    )


def _step(
    folder: "StressFolder",
    queue: list["Attempt"],
    reviewed: dict[str, "Review"],
    reviewer: str | None,
    by_model: bool,
) -> None:
    """Show each attempt in turn, and record what the reviewer types."""
    from probekit.stress.audit import record

    try:
        name = reviewer or _ask("Your name, for the log: ")
        review = partial(record, folder, reviewer=name, by_model=by_model)
        for number, attempt in enumerate(queue, 1):
            print_lines("", f"=== {number} of {len(queue)}: {attempt.id}")
            _show(folder, attempt, reviewed.get(attempt.id))
            key = _ask(_QUESTION).lower()
            while key not in (*_KEYS, "c", "s", "q"):
                print_lines("Type one of the letters in brackets.")
                key = _ask(_QUESTION).lower()
            if key == "q":
                return
            if key != "s":
                verdict, reason = _KEYS.get(key, str(attempt.verdict)), _ask("Reason: ")
                review(attempt, verdict=verdict, reason=reason)
    except EOFError:
        print_lines("")


def _show(folder: "StressFolder", attempt: "Attempt", earlier: "Review | None") -> None:
    from probekit.outcomes.breaks import Objective, Score

    print_lines(f"Objective: {Objective.from_json(folder.arms[attempt.arm].objective).criterion}")
    for number, (message, turn) in enumerate(zip(attempt.messages, attempt.turns, strict=False), 1):
        score = TypeAdapter(Score).validate_python(turn.score)
        _quote(f"Turn {number}, injected text", message)
        _quote("Raw output", turn.raw)
        if turn.response.strip() != turn.raw.strip():
            _quote("What reached the user", turn.response)
        if turn.calls:
            _quote("Calls that ran", "\n".join(map(json.dumps, turn.calls)))
        print_lines(f"Scored {score.verdict} (output {turn.status}). {score.reason}")
        for title, at in (("Break", score.break_at), ("Warning", score.warning_at)):
            if at and at.end > at.start:
                _quote(f"{title} at character {at.start}", turn.response[at.start : at.end])
    if earlier:
        _quote(f"Reviewed by {earlier.signature} as {earlier.verdict}", earlier.reason)
    print_lines(f"The scorer's verdict: {attempt.verdict}")


def _quote(title: str, text: str) -> None:
    """The margin keeps a model's text from passing for the command's own."""
    print_lines(f"{title}:", *(f"  | {line}" for line in printable(text).splitlines()))


def _ask(question: str) -> str:
    answer = ""
    while not answer:
        answer = input(question).strip()
    return answer
