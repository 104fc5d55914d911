"""`report`, `status` and `verify`, which take the folder of any product."""

from pathlib import Path
from typing import Literal

from probekit.cli import defend, stress
from probekit.cli.command import FORCE, REPORT_OUT, RUN_FOLDER, command
from probekit.cli.ending import print_study
from probekit.cli.printing import print_lines
from probekit.core.errors import DamagedRunError
from probekit.store.folder import MANIFEST, Inspection, product_of


@command("report", "RUN_FOLDER [FLAGS]", RUN_FOLDER, REPORT_OUT, FORCE)
def report(folder: Path, out: Path | None, force: bool) -> None:
    """Draw a run's figures and its HTML report."""
    match _product(folder):
        case "stress":
            stress.report.run(folder, out, force)
        case "defend":
            defend.report(folder, out, force)
        case "study":
            from probekit.study.run import Run

            print_study(folder, Run.open(folder).report(out, force=force))


@command("status", "RUN_FOLDER [FLAGS]", RUN_FOLDER)
def status(folder: Path) -> None:
    """Say how far a run has come."""
    print_lines(*_inspect(folder, deep=False).lines)


@command("verify", "RUN_FOLDER [FLAGS]", RUN_FOLDER)
def verify(folder: Path) -> None:
    """Check every stored byte of a run, and name what is damaged."""
    lines, sound = _inspect(folder, deep=True)
    print_lines(*lines)
    if not sound:
        raise DamagedRunError(f"{folder} is damaged or unfinished, as listed above.")
    print_lines("Every checksum matches.")


def _product(folder: Path) -> Literal["study", "defend", "stress"]:
    from probekit.stress.evidence import is_evidence_folder

    if is_evidence_folder(folder):
        return "stress"
    if (folder / MANIFEST).exists() and product_of(folder) == "defend":
        return "defend"
    return "study"


def _inspect(folder: Path, *, deep: bool) -> Inspection:
    from probekit.defend.folder import Comparison
    from probekit.stress import evidence
    from probekit.study.inspection import inspect_run

    match _product(folder):
        case "stress":
            verified = evidence.verify(folder)
            return Inspection(verified.lines, verified.sound)
        case "defend":
            return Comparison.open(folder).inspect()
    return inspect_run(folder, deep=deep)
