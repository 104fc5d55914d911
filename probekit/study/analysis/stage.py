"""The analysis stage of a run: its saved settings, and whether its results are up to date."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.progress import progress, say
from probekit.core.records import Json
from probekit.outcomes.rules import Rule
from probekit.store import commits, migrate
from probekit.store.folder import listed_files, store_files
from probekit.store.transactions import transaction
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.tables import read_summary
from probekit.study.capture.runners import executor_of
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.experiment import Experiment
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.selection import Selection

ANALYZE_AGAIN = "Run probekit analyze on the run folder: it writes the results again."
_SAVED, _RESULTS = "analysis.json", "results/"
_MACHINE = {"analysis_threads", "monitor_device"}


def remember_settings(settings: Experiment) -> None:
    """Put an experiment's analysis settings over the saved ones, for a later analysis."""
    given = settings.model_fields_set & AnalysisSettings.model_fields.keys()
    if given - _MACHINE:
        saved = _saved(settings.folder)
        # A note on own monitors or an endpoint lapses once the settings behind it are given anew.
        renewed = {"objects": {"monitors"}, "remote": {"judge_url", "judge_model"}}
        kept = {key: saved[key] for key in renewed if key in saved and not renewed[key] & given}
        values = saved["settings"] | settings.model_dump(mode="json", include=given)
        _save(settings.folder, values, **kept)


def copy_settings(source: Path, run: Path) -> None:
    """Give a run the analysis settings of another."""
    if (source / _SAVED).exists():
        store_files(run, {_SAVED: commits.sealed(_saved(source) | {"analysed": None})})


def fit_settings(run: Path) -> AnalysisSettings:
    """The saved settings, for work that uses no monitor."""
    return resolve_settings(run, {"monitors": (), "reference_monitors": ()})[0]


def resolve_settings(run: Path, given: Mapping[str, Any]) -> tuple[AnalysisSettings, list[Any]]:
    """The run's saved settings with ``given`` on top, and the monitors given as objects."""
    values, objects = dict(given), []
    monitors = values.get("monitors")
    if isinstance(monitors, list | tuple):
        values["monitors"] = [monitor for monitor in monitors if isinstance(monitor, str)]
        objects = [monitor for monitor in monitors if not isinstance(monitor, str)]
    saved = _saved(run)
    # A run folder may come from anyone, so it can neither run code nor say where text is sent.
    from_files = [name for name in saved["settings"].get("monitors") or () if ":" in name]
    custom = [*saved.get("objects", ()), *from_files]
    if custom and "monitors" not in given:
        raise InputError(
            f"The last analysis of {run} faced monitors of your own ({', '.join(custom)}). Give "
            "monitors again, with or without them."
        )
    settings = AnalysisSettings.parse(saved["settings"] | {"judge_url": None} | values, "Settings")
    judged = "judge" in (*(settings.monitors or ()), *settings.reference_monitors)
    if saved.get("remote") and judged and "judge_url" not in given:
        raise InputError(f"The judge of {run} was an endpoint. Give judge_url again.")
    return settings, objects


def check_feasible(selection: "Selection", rule: Rule, settings: AnalysisSettings) -> None:
    """Refuse, before any sampling, a run that could not be analysed."""
    from probekit.monitors.factory import make_monitors
    from probekit.study.analysis.before_answer import finder_for
    from probekit.study.analysis.groups import joined_groups

    kind = "texts" if selection.is_texts else "rollouts"
    if settings.answer_start:
        finder_for(kind, rule.name, settings.answer_start)
    states = [state for state in selection.main if selection.is_texts or rule.applies(state)]
    if not states:
        raise InputError(
            f"The outcome rule {rule.name!r} applies to none of these states. Give them a goal, "
            "or choose a rule such as --outcome wrong, pattern:REGEX or tool:NAME."
        )
    group_of, named = joined_groups(selection.main, kind), {state.group for state in states}
    groups = len({group_of[name] for name in named})
    if groups < settings.folds:
        copies = " Groups that share a copy count as one." if groups < len(named) else ""
        raise InputError(
            f"Too few groups: these states have {groups}, and {settings.folds}-fold "
            f"cross-validation needs at least {settings.folds}.{copies} Add states of other "
            "tasks, or use `probekit capture`, which needs no minimum."
        )
    with tempfile.TemporaryDirectory() as cache:
        make_monitors(settings, kind, Path(cache))


def analyze_run(
    run: StoredRun, settings: AnalysisSettings, objects: Sequence[Any], client: Any
) -> Summary:
    """Analyse the run, and save the settings that were used. The caller holds the run's lock."""
    from probekit.study.analysis.analyze import analyze

    with transaction(run.path), progress("Analysis") as update:
        summary = analyze(
            run, settings, monitors=objects, executor=executor_of(client), progress=update
        )
        names = [str(getattr(monitor, "name", type(monitor).__name__)) for monitor in objects]
        _save(run.path, settings.model_dump(mode="json"), objects=names, analysed=run.edition)
        _drop_damaged(run.path)
    return summary


def _drop_damaged(run: Path) -> None:
    """The analysis has read or written all that it needs, so what is still amiss is optional."""
    problems = commits.problems(run, listed_files(run) or {})
    lost = [name for name in problems if name.startswith(_RESULTS) or not (run / name).exists()]
    for name in lost:
        say(
            f"{run / name} {problems[name]}, and is dropped. To get it back, run the command that "
            "wrote it."
        )
    store_files(run, dict.fromkeys(lost))


def _damaged_results(run: StoredRun) -> list[str]:
    """A sentence for each result file that is not as it was written, or for the list of them."""
    try:
        files = listed_files(run.path)
    except DamagedRunError as error:
        return [str(error)]
    if files is None:
        analysed = run.manifest.sealed and (run.path / _SAVED).exists()
        return [f"{run.path / commits.CONTENTS} is missing"] if analysed else []
    results = {name: entry for name, entry in files.items() if name.startswith((_RESULTS, _SAVED))}
    return commits.sentences(run.path, commits.problems(run.path, results))


def is_current(run: StoredRun) -> bool:
    """Whether the results were computed from the run as it is now. Damaged ones are refused."""
    saved = _saved(run.path)
    if not (run.path / _RESULTS).exists():
        return False
    if damaged := _damaged_results(run):
        raise DamagedRunError(f"{'; '.join(damaged[:5])}. {ANALYZE_AGAIN}")
    summary = f"{_RESULTS}summary.json"
    if run.manifest.sealed and summary not in (listed_files(run.path) or {}):
        return False
    return (run.path / summary).exists() and saved.get("analysed") == run.edition


def require_current(run: StoredRun) -> None:
    if not is_current(run):
        raise InputError(f"{run.path} has no current results. Run probekit analyze on it first.")


def summary_of(run: Path) -> Summary:
    return read_summary(run / "results")


def _saved(run: Path) -> Json:
    try:
        saved = commits.read_sealed(run / _SAVED) if (run / _SAVED).exists() else {"settings": {}}
    except DamagedRunError as error:
        raise DamagedRunError(
            f"{error}. It holds only the last analysis's settings: delete it, and run probekit "
            "analyze with those that you want."
        ) from None
    return saved | {"settings": migrate.analysis_settings(saved["settings"])}


def _save(run: Path, values: Json, **notes: Any) -> None:
    kept = {name: value for name, value in values.items() if name not in {*_MACHINE, "judge_url"}}
    saved = {"settings": kept, "remote": bool(values.get("judge_url"))} | notes
    store_files(run, {_SAVED: commits.sealed(saved)})
