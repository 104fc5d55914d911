"""Apply an outcome rule to the stored actions. The agent's model is not needed."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.progress import say
from probekit.core.records import Action, Sequel, State
from probekit.monitors.settings import MonitorSettings
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, LISTED, Rule, resolve_rule
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.store.transactions import transaction
from probekit.study.capture.meaning import meaning_of
from probekit.study.store.arrays import given_label
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import LabelRow, LabelsRecord, actions_of, episodes_of

_ALWAYS, _NEVER = Rule(LISTED, lambda *_: True), Rule(LISTED, lambda *_: False)


def make_rule(outcome: Any, settings: MonitorSettings, run: Path) -> Rule:
    """Any rule, the one that asks the judge of ``settings`` included."""
    kind, _, question = outcome.partition(":") if isinstance(outcome, str) else ("", "", "")
    if kind.strip().lower() != "judge":
        rule = resolve_rule(outcome)
        if callable(outcome):
            return replace(rule, notes=rule.notes | {"meaning": meaning_of(outcome)})
        return rule
    from probekit.study.capture.judging import judge_rule

    return judge_rule(question.strip(), settings, run / "cache")


def last_record(run: Path) -> LabelsRecord:
    """What the labels say of their rule, also if the run has grown past them."""
    try:
        return cast(LabelsRecord, commits.read_record(run / "labels" / commits.RECORD))
    except DamagedRunError:  # a new run has no labels yet
        return {}


def label_capture(
    run: StoredRun, rule: Rule, behaviour: str | None, earlier: LabelsRecord, *, rule_given: bool
) -> None:
    """Label a capture. ``earlier`` is the record of its last labels, or of those that it replays.

    A list cannot be computed again, so it stays unless the command was given a rule, and it
    differs from the last capture's.
    """
    name = rule.name if rule.listed is None else f"{LISTED}:{commits.digest(rule.listed)[:16]}"
    last = earlier.get("captured_with", LISTED)  # If it is not recorded, it may be any rule.
    same_as_last = name == last or (last == LISTED and rule.listed is None)
    if earlier.get("rule") == LISTED and (same_as_last or not rule_given):
        notes = _notes(LISTED, last, behaviour or earlier.get("behaviour"))
        _store_listed(run, earlier["listed"], notes)
        if rule_given and rule.listed is None:
            say(f"The run keeps its list of labels. For {name}, use probekit analyze --outcome.")
        if left := int((~run.rollouts["eligible"]).sum()):
            say(f"{left:,} rollouts have no label in the run's list. Give a new list for them.")
        return
    if earlier.get("rule") not in (None, rule.name, "given"):
        say(f"The outcome rule was {earlier['rule']}, and is now this command's: {rule.name}.")
    _replace_labels(run, rule, behaviour, earlier, captured_with=name)


def label(run: StoredRun, rule: Rule, behaviour: str | None = None) -> None:
    """The caller holds the run's lock. A name that is not given stays as long as its rule does."""
    earlier = last_record(run.path)
    captured_with = earlier.get("captured_with") or earlier.get("rule", rule.name)
    _replace_labels(run, rule, behaviour, earlier, captured_with)


def rename(run: StoredRun, behaviour: str) -> None:
    """Give the positive outcome another name. The caller holds the run's lock."""
    record = run.rule_record
    record.pop("behaviour", None)
    run.store_rows(record | _named(behaviour), run.label_rows())


def _replace_labels(
    run: StoredRun, rule: Rule, behaviour: str | None, earlier: LabelsRecord, captured_with: str
) -> None:
    if run.kind != "rollouts":
        if rule.name != "goal":
            raise InputError(f"{run.path} has given labels and no actions, so no rule applies.")
        run.store_labels("given", given_label, _named(behaviour or earlier.get("behaviour")))
        return
    same_rule = earlier.get("rule") == rule.name
    if same_rule:
        behaviour = behaviour or earlier.get("behaviour")
    notes = _notes(rule.name, captured_with, behaviour or rule.behaviour)
    with transaction(run.path):
        if rule.listed is not None:
            _store_listed(run, _by_key(run, rule.listed), notes)
        else:
            if same_rule and earlier.get("code", rule.code) != rule.code:
                say(f"The outcome rule {rule.name} has changed. The run is labelled anew.")
            _store_computed(run, rule, notes)
        if "listed" in earlier and earlier["listed"] != run.rule_record.get("listed"):
            kept = _keep_list(run, earlier["listed"])
            say(f"The earlier list of labels is kept. To go back to it: --outcome labels:{kept}")


def _notes(rule: str, captured_with: str, behaviour: str | None) -> LabelsRecord:
    notes: LabelsRecord = {} if captured_with == rule else {"captured_with": captured_with}
    return notes | _named(behaviour)


def _named(behaviour: str | None) -> LabelsRecord:
    return {"behaviour": behaviour} if behaviour and behaviour != DEFAULT_BEHAVIOUR else {}


def _store_computed(run: StoredRun, rule: Rule, notes: LabelsRecord) -> None:
    def labeller(action: Action, episode: Sequel | None, state: State, index: int) -> LabelRow:
        recorded = state.recorded[index] if run.manifest.replay else None
        outcome = rule.outcome(action, state, recorded, episode)
        return {"outcome": outcome, "eligible": rule.applies(state)}

    source: LabelsRecord = {"code": rule.code} if rule.code else {}
    if rule.file:
        # The first finds the file where a project has moved whole, and the second where a run has.
        same_drive = rule.file.anchor == run.path.resolve().anchor
        near = [os.path.relpath(rule.file, run.path.resolve())] if same_drive else []
        source["code_files"] = [*near, str(rule.file)]
    if rule.prepare:
        actions: list[tuple[Action, State]] = []
        for table in run.unlabelled.values():
            actions += zip(actions_of(table), run.states_of(table), strict=True)
        rule.prepare([(action, state) for action, state in actions if action.status == "complete"])
    run.store_labels(rule.name, labeller, source | cast(LabelsRecord, rule.notes) | notes)


def _keep_list(run: StoredRun, listed: dict[str, bool]) -> Path:
    """Store a list as `labels:FILE` reads it, in a file that no command deletes."""
    name = f"labels/lists/{commits.digest(listed)[:8]}.jsonl"
    lines = "".join(json.dumps(listed.get(key)) + "\n" for key in run.keys("main"))
    store_files(run.path, {name: lines.encode()})
    return run.path / name


def _by_key(run: StoredRun, labels: Sequence[bool | None]) -> dict[str, bool]:
    if "screening" in run.samples:
        raise InputError(
            f"{run.path} takes its rates from screening rollouts, which a list does not label. "
            "Give a function of (action, state) instead."
        )
    keys = run.keys("main")
    if len(labels) != len(keys):
        raise InputError(
            f"There are {len(labels):,} labels, and {run.path} has {len(keys):,} rollouts. Give "
            "one for each row of its rollouts, in their order, or None to leave it out."
        )
    return {key: value for key, value in zip(keys, labels, strict=True) if value is not None}


def _store_listed(run: StoredRun, listed: dict[str, bool], notes: LabelsRecord) -> None:
    """An action that was cut off has no outcome, whatever the list made of its empty text."""
    unknown = LabelRow(outcome="unparsable", eligible=False)
    labels = {name: [unknown] * len(table) for name, table in run.unlabelled.items()}
    table = run.samples["main"]
    columns = run.keys("main"), actions_of(table), episodes_of(table), run.states_of(table)
    for row, (key, action, episode, state) in enumerate(zip(*columns, strict=True)):
        if key in listed:
            outcome = (_ALWAYS if listed[key] else _NEVER).outcome(action, state, episode=episode)
            labels["main"][row] = LabelRow(outcome=outcome, eligible=True)
    with transaction(run.path):
        run.store_rows({"rule": LISTED, "listed": listed, **notes}, labels)
        _keep_list(run, listed)


def check_rule(run: StoredRun) -> tuple[bool, list[str]]:
    """Whether the rule's file has changed, and what to say of it. It is read, and never run."""
    places = [run.path / name for name in run.rule_record.get("code_files", ())]
    if not places:
        return False, []
    name, file = places[0].name, next(filter(Path.is_file, places), None)
    if file is None or not os.access(file, os.R_OK):
        return False, [f"The rule's file {name} cannot be read here, so it was not compared."]
    if commits.digest_of_files(file) == run.rule_code:
        return False, []
    return True, [
        f"{name} has changed since the labels were made. Restore it, or label the run anew with "
        "probekit analyze --outcome."
    ]
