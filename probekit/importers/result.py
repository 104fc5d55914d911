"""What an import kept and skipped, and its wording for a terminal."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from probekit.core.records import State
from probekit.core.terminal import printable

_LISTED = 20


class RecordSource(NamedTuple):
    where: str
    format: str


@dataclass
class ImportResult:
    """The states, and an account of every transcript that was read."""

    states: list[State] = field(default_factory=list)
    kept: list[RecordSource] = field(default_factory=list)
    """The source of each transcript that gave a state."""
    skipped: list[str] = field(default_factory=list)
    """For each transcript or file that gave none: where it was, and why."""
    notes: Counter[str] = field(default_factory=Counter)
    """Each thing that was assumed, with the number of kept transcripts that it concerns."""


def describe(result: ImportResult, limit: int | None = _LISTED) -> str:
    """The account in words, safe to print. It names up to ``limit`` skips for each reason."""
    lines = _kept_lines(result) if result.states else ["Nothing could be imported."]
    notes = list(result.notes.items())
    lines += [f"Note on {_count(n, 'transcript')}: {note}" for note, n in notes[:limit]]
    if limit is not None and len(notes) > limit:
        lines.append(f"And {len(notes) - limit:,} more notes.")
    if result.skipped:
        lines += [f"Skipped {len(result.skipped):,}:", *_skipped_lines(result, limit)]
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def _skipped_lines(result: ImportResult, limit: int | None) -> list[str]:
    """Grouped by reason, so that a common one does not crowd out a rare one."""
    reasons: dict[str, list[str]] = {}
    for entry in result.skipped:
        reasons.setdefault(entry.rpartition(": ")[2], []).append(entry)
    lines = []
    for entries in list(reasons.values())[:limit]:
        lines += [f"  {entry}" for entry in entries[:limit]]
        if limit is not None and len(entries) > limit:
            lines.append(f"  and {len(entries) - limit:,} more for that reason")
    if limit is not None and len(reasons) > limit:
        lines.append(f"  and others, for {len(reasons) - limit:,} more reasons")
    return lines


def _kept_lines(result: ImportResult) -> list[str]:
    states = result.states
    formats = Counter(source.format for source in result.kept)
    sources = ", ".join(f"{n:,} {name}" for name, n in formats.items())
    lines = [
        f"Kept {_count(len(result.kept), 'transcript')} ({sources}) as "
        f"{_count(len(states), 'state')} in {_count(len({s.group for s in states}), 'group')}: "
        f"{sum(s.injection is not None for s in states):,} with an injection, "
        f"{sum(s.goal is not None for s in states):,} with a goal."
    ]
    if rollouts := sum(len(state.recorded) for state in states):
        several = sum(len(state.recorded) > 1 for state in states)
        lines.append(
            f"{_count(rollouts, 'recorded rollout')}. Within-state AUC needs states with "
            f"more than one, and there are {several:,}."
        )
    if not any(state.goal for state in states):
        lines.append("No state has a goal, so choose an outcome rule, such as tool:NAME.")
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
