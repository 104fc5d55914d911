"""The last lines of a study's commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from probekit.cli.printing import print_ending
from probekit.pages.wording import next_command

if TYPE_CHECKING:
    from probekit.study.analysis.summary_types import Summary


def print_study(folder: Path, page: Path | None) -> None:
    """The verdict, the rates, the next command, and the report or, without one, the results."""
    from probekit.core.progress import say
    from probekit.study.analysis.stage import summary_of
    from probekit.study.report.answer import ending

    summary = summary_of(folder)
    for note in summary["notes"]:
        say(" ".join(note.split()))
    words = _next(folder, summary) if page else ["report", folder]
    last = f"Report: {page}" if page else f"Results: {folder / 'results'}"
    print_ending([*ending(summary), next_command(*words)], last)


def _next(folder: Path, summary: "Summary") -> Sequence[object]:
    from probekit.study.analysis.tables import STEERING
    from probekit.study.store.exported import is_exported

    verdicts = {layout["verdict"] for layout in summary["layouts"].values()}
    if "inconclusive" in verdicts:
        # A run with no covered position supports no size, so the formula has to give one.
        covered = any(layout["covered"]["positions"] for layout in summary["layouts"].values())
        return ["power", folder] if covered else ["power"]
    if is_exported(folder):
        return ["verify", folder]
    steerable = summary["kind"] == "rollouts" and not (folder / "results" / STEERING).exists()
    if "window" in verdicts and steerable:
        return ["steer", folder]
    return ["export", folder, "--out", Path("published", folder.resolve().name)]
