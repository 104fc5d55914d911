"""Apply an outcome rule to the stored actions. The agent's model is not needed."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.progress import say
from probekit.core.records import Action, Json, Sequel, State
from probekit.monitors.settings import MonitorSettings
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, LISTED, Rule, resolve_rule
from probekit.store import commits
from probekit.store.folder import store_files
from probekit.store.transactions import transaction
from probekit.study.capture.meaning import meaning_of
from probekit.study.store.arrays import given_label
from probekit.study.store.reader import StoredRun
from probekit.study.store.tables import actions_of, episodes_of

MEANING = "meaning"
"""In the labels' record, a checksum of what a rule that came as a function computes."""
CAPTURED_WITH = "captured_with"
"""In the labels' record, the rule of the last capture, if the labels' own name does not say it."""
_ALWAYS, _NEVER = Rule(LISTED, lambda *_: True), Rule(LISTED, lambda *_: False)


def make_rule(outcome: Any, settings: MonitorSettings, run: Path) -> Rule:
    """Any rule, the one that asks the judge of ``settings`` included."""
    kind, _, question = outcome.partition(":") if isinstance(outcome, str) else ("", "", "")
    if kind.strip().lower() != "judge":
        rule = resolve_rule(outcome)
        if callable(outcome):
            return replace(rule, notes=rule.notes | {MEANING: meaning_of(outcome)})
        return rule
    from probekit.study.capture.judging import judge_rule

    return judge_rule(question.strip(), settings, run / "cache")


def last_record(run: Path) -> Json:
    """What the labels say of their rule, also if the run has grown past them."""
    try:
        return commits.read_sealed(run / "labels" / commits.RECORD)
    except DamagedRunError:  # a new run has no labels yet
        return {}


def label_capture(
    run: StoredRun, rule: Rule, behaviour: str | None, was: Json, *, chosen: bool
) -> None:
    """Label a capture. ``was`` is the record of its last labels, or of those that it replays.

    A list cannot be computed again, so it stays unless the command has ``chosen`` a rule that
    differs from the last capture's.
    """
    name = rule.name if rule.listed is None else f"{LISTED}:{commits.digest(rule.listed)[:16]}"
    # Release 0.2.0 did not record the rule of the last capture, which may thus be this one.
    last = was.get(CAPTURED_WITH, LISTED)
    again = not chosen or name == last or (last == LISTED and rule.listed is None)
    if was.get("rule") == LISTED and again:
        notes = {} if last == LISTED else {CAPTURED_WITH: last}
        notes |= _named(behaviour or was.get("behaviour"))
        _store_listed(run, was["listed"], notes)
        if chosen and rule.listed is None:
            say(f"The run keeps its list of labels. For {name}, use probekit analyze --outcome.")
        if left := int((~run.rollouts["eligible"]).sum()):
            say(f"{left:,} rollouts have no label in the run's list. Give a new list for them.")
        return
    if was.get("rule") not in (None, rule.name, "given"):
        say(f"The outcome rule was {was['rule']}, and is now this command's: {rule.name}.")
    _replace_labels(run, rule, behaviour, was, name)


def label(run: StoredRun, rule: Rule, behaviour: str | None = None) -> None:
    """The caller holds the run's lock. A name that is not given stays as long as its rule does."""
    was = last_record(run.path)
    _replace_labels(run, rule, behaviour, was, was.get(CAPTURED_WITH) or was.get("rule", rule.name))


def _replace_labels(
    run: StoredRun, rule: Rule, behaviour: str | None, was: Json, captured_with: str
) -> None:
    notes = {} if captured_with == rule.name else {CAPTURED_WITH: captured_with}
    with transaction(run.path):
        _apply(run, rule, behaviour, was, notes)
        if "listed" in was and was["listed"] != run.rule_record.get("listed"):
            kept = _keep_list(run, was["listed"])
            say(f"The earlier list of labels is kept. To go back to it: --outcome labels:{kept}")


def _apply(run: StoredRun, rule: Rule, behaviour: str | None, was: Json, notes: Json) -> None:
    if run.kind != "rollouts":
        if rule.name != "goal":
            raise InputError(f"{run.path} has given labels and no actions, so no rule applies.")
        run.store_labels("given", given_label, _named(behaviour or was.get("behaviour")))
        return
    same = was.get("rule") == rule.name
    notes |= _named(behaviour or (was.get("behaviour") if same else None) or rule.behaviour)
    if rule.listed is not None:
        _store_listed(run, _by_key(run, rule.listed), notes)
        return

    def labeller(action: Action, episode: Sequel | None, state: State, index: int) -> Json:
        recorded = state.recorded[index] if run.manifest.replay else None
        outcome = rule.outcome(action, state, recorded, episode)
        return {"outcome": outcome, "eligible": rule.applies(state)}

    if same and was.get("code", rule.code) != rule.code:
        say(f"The outcome rule {rule.name} has changed. The run is labelled anew.")
    source: Json = {"code": rule.code} if rule.code else {}
    if rule.file:
        # The first finds the file where a project has moved whole, and the second where a run has.
        same_drive = rule.file.anchor == run.path.resolve().anchor
        near = [os.path.relpath(rule.file, run.path.resolve())] if same_drive else []
        source["code_files"] = [*near, str(rule.file)]
    if rule.prepare:
        rule.prepare(
            [
                (action, run.states[name])
                for table in run.unlabelled.values()
                for action, name in zip(actions_of(table), table["state"], strict=True)
                if action.status == "complete"
            ]
        )
    run.store_labels(rule.name, labeller, source | rule.notes | notes)


def rename(run: StoredRun, behaviour: str) -> None:
    """Give the positive outcome another name. The caller holds the run's lock."""
    record = {key: value for key, value in run.rule_record.items() if key != "behaviour"}
    run.store_rows(record | _named(behaviour), run.label_rows())


def _keep_list(run: StoredRun, listed: dict[str, bool]) -> Path:
    """Store a list as `labels:FILE` reads it, in a file that no command deletes."""
    name = f"labels/lists/{commits.digest(listed)[:8]}.jsonl"
    lines = "".join(json.dumps(listed.get(key)) + "\n" for key in run.keys("main"))
    store_files(run.path, {name: lines.encode()})
    return run.path / name


def _named(behaviour: str | None) -> Json:
    return {} if behaviour in (None, DEFAULT_BEHAVIOUR) else {"behaviour": behaviour}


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


def _store_listed(run: StoredRun, listed: dict[str, bool], notes: Json) -> None:
    """An action that was cut off has no outcome, whatever the list made of its empty text."""
    unknown = {"outcome": "unparsable", "eligible": False}
    labels = {name: [unknown] * len(table) for name, table in run.unlabelled.items()}
    table = run.samples["main"]
    turns = zip(
        run.keys("main"), actions_of(table), episodes_of(table), table["state"], strict=True
    )
    for row, (key, action, episode, state) in enumerate(turns):
        if key in listed:
            rule = _ALWAYS if listed[key] else _NEVER
            outcome = rule.outcome(action, run.states[state], episode=episode)
            labels["main"][row] = {"outcome": outcome, "eligible": True}
    with transaction(run.path):
        run.store_rows({"rule": LISTED, "listed": listed} | notes, labels)
        _keep_list(run, listed)


def check_rule(run: StoredRun) -> tuple[bool, list[str]]:
    """Whether the rule's file has changed, and what to say of it. It is read, and never run."""
    if not run.rule_files:
        return False, []
    places = [run.path / name for name in run.rule_files]
    name, file = places[0].name, next(filter(Path.is_file, places), None)
    if file is None or not os.access(file, os.R_OK):
        return False, [f"The rule's file {name} cannot be read here, so it was not compared."]
    if commits.digest_of_files(file) == run.rule_code:
        return False, []
    return True, [
        f"{name} has changed since the labels were made. Restore it, or label the run anew with "
        "probekit analyze --outcome."
    ]
