"""Open the results of the runs to compare."""

from collections.abc import Sequence
from pathlib import Path

from probekit.core.errors import InputError
from probekit.study.analysis.stage import require_current
from probekit.study.report.results import Results, plain
from probekit.study.stages import open_run
from probekit.study.store.reader import StoredRun

MAX_RUNS = 12


def open_results(folders: Sequence[Path]) -> dict[str, Results]:
    """Each run's results, keyed by its folder's name, or by its path if two names are the same."""
    distinct = {folder.resolve() for folder in folders}
    if len(distinct) < len(folders) or not 2 <= len(folders) <= MAX_RUNS:
        raise InputError(f"Give 2 to {MAX_RUNS} different run folders.")
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    runs = {plain(name): _results(folder) for name, folder in zip(names, folders, strict=True)}
    kinds = {results.of_texts: name for name, results in runs.items()}
    if len(kinds) > 1:
        raise InputError(
            f"{kinds[True]} is a run of texts, and {kinds[False]} one of rollouts. Compare runs of "
            "one kind."
        )
    return runs


def _results(folder: Path) -> Results:
    run = open_run(folder)  # Opening an export verifies every checksum.
    if isinstance(run, StoredRun):
        require_current(run)
    return Results(folder / "results")
