"""A study's stages, as `Run` and the commands start them: capture, label, analyse and report."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Action, State
from probekit.engine.hub import load_tokenizer
from probekit.importers.states import parse_states
from probekit.monitors.settings import MonitorSettings
from probekit.store.commits import INDEX
from probekit.store.folder import writing
from probekit.store.transactions import transaction
from probekit.study.analysis import stage as analysis
from probekit.study.analysis.summary_types import Summary
from probekit.study.capture.labelling import label, last_record, make_rule, rename
from probekit.study.capture.runners import ClusterRunner, LocalRunner, cluster
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.capture import OutcomeSettings, WorkerSettings
from probekit.study.settings.experiment import Experiment, load_experiment, part
from probekit.study.store.exported import ExportedRun, exporting_to, is_exported
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

OutcomeRule = str | Callable[[Action, State], bool | None] | Iterable[Any]
Reopen = Callable[[], StoredRun]
"""Gives a run as it is now. A writer asks again once it holds the lock."""


def open_run(path: Path) -> StoredRun | ExportedRun:
    return ExportedRun(path) if is_exported(path) else StoredRun.open(path)


def capture_from_python(experiment: str | Path | None, tokenizer: Any, /, **given: Any) -> Path:
    """Capture a run, and return its folder.

    An outcome, a model or states that are given as objects go beside the settings, which hold only
    names.
    """
    outcome, model, states = None, None, None
    if not isinstance(given.get("outcome", ""), str):
        outcome = given.pop("outcome")
    for name in ("model", "states"):
        if isinstance(given.get(name), Path):
            given[name] = str(given[name])
    if not isinstance(given.get("model", ""), str):
        model = given.pop("model")
        tokenizer = tokenizer or getattr(model, "tokenizer", None)
        given |= _settings_of(model, tokenizer, **given)
    if not isinstance(given.get("states"), str | None):
        states, given["states"] = parse_states(given["states"]), "given in Python"
    settings = load_experiment(experiment, given)
    capture_run(settings, outcome, model, tokenizer, states=states)
    return settings.folder


def _settings_of(model: Any, tokenizer: Any, /, **given: Any) -> dict[str, str]:
    """The settings that a loaded model decides. Those ``given`` must agree with it."""
    from probekit.engine.loading import library_of, unwrap

    inner, library = unwrap(model), library_of(model)
    if tokenizer is None and not inner.name_or_path:
        raise InputError("This model was not loaded by name. Pass its tokenizer as tokenizer=.")
    placed = {"dtype": str(inner.dtype).removeprefix("torch."), "device": inner.device.type}
    backend = {} if library == "hf" else {"backend": library}
    for name, value in (placed | backend).items():
        if str(given.get(name, "auto")).partition(":")[0] not in ("auto", value):
            raise InputError(f"{name} = {given[name]!r}, but the loaded model's is {value!r}.")
    return {"model": inner.name_or_path or type(inner).__name__} | backend


def capture_run(
    settings: Experiment,
    outcome: OutcomeRule | None = None,
    model: Any = None,
    tokenizer: Any = None,
    *,
    analysed: bool = False,
    states: list[State] | None = None,
) -> None:
    """Capture a run and, if it is to be ``analysed``, analyse it under the same lock."""
    from probekit.study.capture.resolving import fit_to_model, with_stored_settings
    from probekit.study.capture.selection import select
    from probekit.study.capture.stage import capture

    settings = with_stored_settings(settings)
    if (model is not None or tokenizer is not None) and (settings.workers or settings.scheduler):
        raise InputError("Workers load their own model. Give its name, not a loaded one.")
    rule = make_rule(settings.outcome if outcome is None else outcome, settings, settings.folder)
    selection = select(settings, states)
    if not selection.is_texts:
        for state in selection.main:
            rule.applies(state)  # It refuses a state that lacks what it reads, before any sampling.
        if rule.name == "recorded" and not any(map(rule.applies, selection.main)):
            raise InputError(
                "No reply has a label for the rule 'recorded'. Give each a true or false 'label'."
            )
    if analysed:
        analysis.check_feasible(selection, rule, part(AnalysisSettings, settings))
    tokenizer = tokenizer or load_tokenizer(settings)
    settings = fit_to_model(settings, selection, tokenizer)
    path = settings.folder
    with writing(path), ExitStack() as held, ExitStack() as uncommitted:
        if settings.export_tokens:
            held.enter_context(exporting_to(settings.export_tokens, path, INDEX))
        client = held.enter_context(cluster(settings))
        runner = (
            ClusterRunner(settings, client) if client else LocalRunner(settings, model, tokenizer)
        )
        # A finished run stays as it is until its new form is complete. New shards are kept.
        if earlier_data := last_record(path).get("owner"):  # a checksum of what was labelled
            uncommitted.enter_context(transaction(path))
        replay = capture(settings, selection, rule, tokenizer, runner)
        analysis.remember_settings(settings)
        # New data stays whatever the analysis says. New labels alone wait for it to accept them.
        if not analysed or earlier_data != last_record(path)["owner"]:
            uncommitted.close()  # This commits the transaction.
            replay.export(RunFolder.open(path))
        if analysed:
            analysis.analyze_run(StoredRun.open(path), part(AnalysisSettings, settings), (), client)
            uncommitted.close()
            replay.export(RunFolder.open(path))  # A run that grows later allows for this analysis.


def relabel(reopen: Reopen, outcome: OutcomeRule, behaviour: str | None) -> None:
    path = reopen().path
    with writing(path):
        _relabel(reopen(), outcome, behaviour, analysis.fit_settings(path))


def analyze(reopen: Reopen, /, **given: Any) -> Summary:
    """Analyse a run, under another outcome rule if one is given."""
    outcome, behaviour = given.pop("outcome", None), given.pop("behaviour", None)
    where = {name: given.pop(name) for name in WorkerSettings.model_fields if name in given}
    path = reopen().path
    settings, monitors = analysis.resolve_settings(path, given)
    workers = WorkerSettings.parse(where, "Settings")
    # Only an analysis can tell whether new labels are usable, so they stand or fall with it.
    with writing(path), transaction(path), cluster(workers) as client:
        run = reopen()
        _relabel(run, outcome, behaviour, settings)
        return analysis.analyze_run(run, settings, monitors, client)


def _relabel(
    run: StoredRun, outcome: OutcomeRule | None, behaviour: str | None, judge: MonitorSettings
) -> None:
    """Apply another rule, or give the behaviour another name. The caller holds the run's lock."""
    behaviour = OutcomeSettings.parse({"behaviour": behaviour}, "Settings").behaviour
    if outcome is not None:
        label(run, make_rule(outcome, judge, run.path), behaviour)
    elif behaviour:
        rename(run, behaviour)


def draw_report(run: Path, out: str | Path | None, *, force: bool = False) -> Path:
    """Draw into ``out``: by default ROOT/figures/NAME, or figures/ in a run that stands alone."""
    from probekit.study.report.build import build_report

    return build_report(run / "results", out, open_run(run), force=force)


def check_report(run: Path, out: str | Path | None, *, force: bool = False) -> None:
    """Refuse a report's folder ahead of the work whose results it is to show."""
    from probekit.pages.page import check_page, destination
    from probekit.study.report.sections import FIGURES

    check_page(destination(run, out, force), FIGURES)
