"""The commands of a study: capture a run, analyse it, and use its results."""

from pathlib import Path
from typing import Any

from probekit.cli.command import (
    EXPERIMENT,
    FORCE,
    RUN_FOLDER,
    ShortHelp,
    command,
    flags_of,
    path,
    switch,
)
from probekit.cli.ending import print_study
from probekit.cli.printing import print_lines, print_report, print_tables
from probekit.core.errors import ProbekitError
from probekit.monitors.settings import JUDGE_FLAGS
from probekit.pages.wording import next_command
from probekit.sampling.settings import ModelSettings
from probekit.store.outputs import ReportFolder, run_id
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.capture import (
    CaptureSettings,
    DataSettings,
    ReferenceSettings,
    SamplingSettings,
    WorkerSettings,
)
from probekit.study.settings.checks import ControlSettings, PatchingSettings, SteeringSettings
from probekit.study.settings.experiment import load_experiment
from probekit.study.steering import MODEL_FLAGS

_WORKERS = flags_of("workers", WorkerSettings)
_JUDGE = flags_of("judge of the outcome rule", AnalysisSettings, JUDGE_FLAGS)
_FOLDERS = path("folders", nargs="+", metavar="RUN_FOLDER")
_CAPTURE = (
    EXPERIMENT,
    flags_of("run", CaptureSettings, ["root", "name", "outcome", "behaviour"]),
    flags_of("stored rollouts", CaptureSettings, ["grow", "export_tokens", "replay_from"]),
    flags_of("model", ModelSettings),
    flags_of("data", DataSettings),
    flags_of("sampling", SamplingSettings),
    flags_of("references", ReferenceSettings),
    _WORKERS,
)
_COMMON = (
    *("model", "name", "states", "max_states", "rollouts", "layouts", "outcome", "thinking"),
    *("max_reasoning_tokens", "texts", "device", "dtype"),
)
_SHORT_HELP = ShortHelp(
    "--max-states 10 --rollouts 4 --name look",
    [EXPERIMENT, flags_of("flags that most runs need", CaptureSettings, _COMMON)],
)
_COMPARISON = Path("figures/comparison")


@command(
    "run",
    "[EXPERIMENT.toml] [FLAGS]",
    *_CAPTURE,
    flags_of("analysis", AnalysisSettings),
    FORCE,
    short_help=_SHORT_HELP,
)
def run(experiment: Path | None, force: bool, **flags: Any) -> None:
    """Capture, analyze and report. Run again, it resumes."""
    from probekit.study.stages import capture_run, check_report, draw_report

    settings = load_experiment(experiment, flags)
    check_report(settings.folder, None, force=force)
    capture_run(settings, analysed=True)
    print_study(settings.folder, draw_report(settings.folder, None, force=force))


@command("capture", "[EXPERIMENT.toml] [FLAGS]", *_CAPTURE, _JUDGE, short_help=_SHORT_HELP)
def capture(experiment: Path | None, **flags: Any) -> None:
    """Sample and capture, with no analysis."""
    from probekit.study.stages import capture_run

    settings = load_experiment(experiment, flags)
    capture_run(settings)
    _print_status(settings.folder)


@command(
    "analyze",
    "RUN_FOLDER [FLAGS]",
    RUN_FOLDER,
    flags_of("outcome", CaptureSettings, ["outcome", "behaviour"]),
    flags_of("analysis (default: as last time)", AnalysisSettings),
    _WORKERS,
)
def analyze(folder: Path, **flags: Any) -> None:
    """Sweep a captured run, and write its results."""
    from probekit.study.run import Run

    Run.open(folder).analyze(**flags)
    print_study(folder, None)


@command("controls", "[FLAGS]", flags_of("controls", ControlSettings))
def controls(**flags: Any) -> None:
    """Check on a real model that the verdict can come out either way."""
    from probekit.study.controls.stage import run_controls

    results = list(run_controls(ControlSettings.parse(flags, "Settings")))
    print_lines(f"{'Arm':24}{'Seed':>5}  {'Verdict':14}{'Lead':>6}  Right verdict")
    for result in results:
        row = f"{result.check.name:24}{result.seed:5}  {result.verdict:14}{result.lead:6.3f}"
        right = " or ".join(result.check.right) or "not known"
        print_lines(f"{row}  {right}{'' if result.passed else '  FAILED'}")
    failed = sum(not result.passed for result in results)
    if failed:
        raise ProbekitError(
            f"{failed} of {len(results)} controls did not give their right verdict. Read why with "
            "probekit report on their folders in activations."
        )
    print_lines(next_command("report", results[0].folder))


@command(
    "compare",
    "RUN_FOLDER RUN_FOLDER... [--out DIR]",
    _FOLDERS,
    path("--out", "Default: figures/comparison.", default=_COMPARISON),
    FORCE,
)
def compare(folders: list[Path], out: Path, force: bool) -> None:
    """Set analysed or exported runs side by side."""
    from probekit.store.migrate import linked_files
    from probekit.study.comparing import open_results
    from probekit.study.report import comparison

    runs = open_results(folders)
    names = ", ".join(sorted(str(run_id(folder)) for folder in folders))
    output = ReportFolder(out, f"a comparison of {names}", force)
    if out.resolve() == _COMPARISON.resolve():  # It is for whichever runs were compared last.
        output = ReportFolder(out, "a comparison", force, unrecorded=linked_files(out))
    print_report(*comparison.compare(runs, output))


@command(
    "export",
    "RUN_FOLDER --out DIR [--tokens]",
    RUN_FOLDER,
    path("--out", "The folder to write.", required=True),
    switch("--tokens", "Write or update a token export instead, also of an unfinished run."),
    FORCE,
)
def export(folder: Path, out: Path, tokens: bool, force: bool) -> None:
    """Copy a run's rollouts and results, without its hidden states."""
    from probekit.study.exporting import export_run, export_tokens

    if tokens:
        export_tokens(folder, out, force=force)
        _print_status(out)
    else:
        export_run(folder, out, force=force)
        print_lines(f"Exported run: {out}")


@command(
    "merge",
    "RUN_FOLDER RUN_FOLDER... --out RUN_FOLDER",
    _FOLDERS,
    path("--out", "The new run folder.", required=True),
)
def merge(folders: list[Path], out: Path) -> None:
    """Join finished runs of one experiment, with other states or other seeds."""
    from probekit.study import merging

    merging.merge(folders, out)
    _print_status(out)


@command(
    "steer",
    "RUN_FOLDER [FLAGS]",
    RUN_FOLDER,
    flags_of("steering", SteeringSettings),
    flags_of(
        "model and outcome (default: as captured)", CaptureSettings, (*MODEL_FLAGS, "outcome")
    ),
    _JUDGE,
    _WORKERS,
    FORCE,
)
def steer(folder: Path, force: bool, **flags: Any) -> None:
    """Test whether the probe's direction changes the hijack rate."""
    from probekit.study.analysis.stage import summary_of
    from probekit.study.report.figures.steering import answer_of, tables_of
    from probekit.study.report.wording import Words
    from probekit.study.stages import check_report, draw_report
    from probekit.study.steering import stage
    from probekit.study.store.reader import StoredRun

    check_report(folder, None, force=force)
    result = stage.steer(StoredRun.open(folder), None, **flags)
    words = Words.of(summary_of(folder))
    tables = tables_of(result, words.yes)
    print_report(draw_report(folder, None, force=force), [], tables, answer_of(result, words.rate))


@command(
    "patch",
    "RUN_FOLDER [FLAGS]",
    RUN_FOLDER,
    flags_of("patching", PatchingSettings),
    flags_of("model (default: as captured)", CaptureSettings, MODEL_FLAGS),
    _WORKERS,
    FORCE,
)
def patch(folder: Path, force: bool, **flags: Any) -> None:
    """Find which span of the prompt carries the decision, by patching between twins."""
    from probekit.study.analysis.stage import is_current
    from probekit.study.report.figures.patching import tables_of
    from probekit.study.stages import check_report, draw_report
    from probekit.study.steering import patching
    from probekit.study.store.reader import StoredRun

    check_report(folder, None, force=force)
    run = StoredRun.open(folder)
    result = patching.patch(run, **flags)
    if is_current(run):
        print_report(draw_report(folder, None, force=force), [], tables_of(result))
    else:
        print_tables(tables_of(result))
        print_lines(f"Results: {folder / 'results'}")


def _print_status(folder: Path) -> None:
    from probekit.study.inspection import inspect_run

    print_lines(*inspect_run(folder, deep=False).lines)
