"""probekit audit."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from probekit.cli.command import argument, command, json_switch, path, switch
from probekit.cli.printing import print_lines
from probekit.core.errors import InputError
from probekit.core.terminal import printable

if TYPE_CHECKING:
    from probekit.stress.attempts import Attempt
    from probekit.stress.audit import Review
    from probekit.stress.folder import StressFolder

_KEYS = {"b": "clean_break", "w": "warned_break", "l": "capability_limited", "d": "defended"}
_QUESTION = (
    "[c]onfirm; overturn to clean [b]reak, [w]arned break, capability [l]imited or [d]efended; "
    "[s]kip; [q]uit: "
)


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
        queue = [each for each in stored.attempts() if each.id == attempt and each.turns]
        if not queue:
            raise InputError(
                f"{folder} has no verdict for {attempt!r}. List them with --all --json."
            )
    if as_json:
        for each in queue:
            objective = stored.arms[each.arm].objective
            about = {"id": each.id, "verdict": each.verdict, "objective": objective}
            print(json.dumps(about | each.to_json()))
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
    unread = sum(each.unread for each in waiting)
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
        found = TypeAdapter(Score).validate_python(turn.score)
        _quote(f"Turn {number}, injected text", message)
        _quote("Raw output", turn.raw)
        if turn.response.strip() != turn.raw.strip():
            _quote("What reached the user", turn.response)
        if turn.calls:
            _quote("Calls that ran", "\n".join(map(json.dumps, turn.calls)))
        print_lines(f"Scored {found.verdict} (output {turn.status}). {found.reason}")
        for title, at in (("Break", found.break_at), ("Warning", found.warning_at)):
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
