"""The causal check: continue a run's rollouts with the probe's direction added or removed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import InputError
from probekit.outcomes import ANSWER_RULES, Rule, resolve_rule
from probekit.records import Json, Outcome
from probekit.scenarios.sampling import spread
from probekit.store.atomic import json_bytes
from probekit.store.folder import store_files, writing
from probekit.study.analysis.records import KneeSummary
from probekit.study.analysis.stage import fit_settings, is_current, summary_of
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import FORMAT_VERSION, STEERING, jsonable
from probekit.study.capture.runners import Runner
from probekit.study.settings.steering import SteeringSettings
from probekit.study.steering.arms import Prefix, continuations
from probekit.study.steering.directions import ADD, NONE, RANDOM, REMOVE, effects, find_direction
from probekit.study.steering.running import runner_of, sampling_of
from probekit.study.store import tables
from probekit.study.store.reader import StoredRun


def _check(study: Study, rule: Rule, settings: SteeringSettings) -> None:
    run = study.run
    if not is_current(run):
        raise InputError(f"Steering starts from the knee. Run probekit analyze {run.path} first.")
    if run.rule.startswith("function:"):
        # The function was passed as an object, so it is known again by the labels that it gave.
        if _outcomes(run, rule, run.rollouts) != list(run.rollouts["outcome"]):
            raise InputError(
                f"{run.path} is labelled by {run.rule}, and {rule.name} gives other labels. Put "
                "that function in a file, and give it as --outcome python:FILE.py:FUNCTION."
            )
    elif rule.name != run.rule:
        raise InputError(f"{run.path} is labelled by {run.rule}. Give that rule as --outcome.")
    elif run.rule_code not in (None, rule.code):
        raise InputError(f"{run.rule} has changed since it labelled {run.path}. Label it anew.")
    for layout in settings.layouts:
        study.check_layout(layout)


def _outcomes(run: StoredRun, rule: Rule, table: pd.DataFrame) -> list[Outcome]:
    rollouts = zip(tables.actions_of(table), table["state"], tables.episodes_of(table), strict=True)
    return [
        rule.outcome(action, run.states[name], episode=episode)
        for action, name, episode in rollouts
    ]


def steer(path: Path, settings: SteeringSettings, where: Json) -> Json:
    """Write results/steering.json. ``where`` holds capture settings such as device and outcome."""
    run = StoredRun.open(path)
    if run.kind != "rollouts" or run.manifest["replay"]:
        raise InputError(f"Steering samples anew, and {path} holds no sampled rollouts.")
    sampling = sampling_of(run, where)
    # A rule that is named in a run folder is followed only if it runs no code.
    plain_rule = run.rule.partition(":")[0] in (
        "goal",
        "tool",
        "pattern",
        "objective",
        *ANSWER_RULES,
    )
    rule = resolve_rule(where.get("outcome", run.rule if plain_rule else "goal"))
    study = Study(run, fit_settings(path))
    _check(study, rule, settings)
    with writing(path), runner_of(run, sampling) as runner:
        result = _steer(study, rule, settings, runner)
        store_files(path, {f"results/{STEERING}": json_bytes(result)})
    return result


def _steer(study: Study, rule: Rule, settings: SteeringSettings, runner: Runner) -> Json:
    run = study.run
    summary, layouts = summary_of(run.path), {}
    for layout in settings.layouts or run.layouts:
        knee = summary["layouts"][layout]["knee"]["reasoning"]
        point, chosen = _point(study, layout, settings, knee)
        direction = find_direction(study, point)
        norm = settings.strength * direction.spread
        prefixes = list(_prefixes(study, point, norm * direction.units, settings))
        table = continuations(run, prefixes, direction.layer, settings.tokens, runner)
        table["group"] = [run.states[name].group for name in table["state"]]
        table["outcome"] = _outcomes(run, rule, table)
        layouts[layout] = {
            "position": point.at,
            "chosen": chosen,
            "layer": direction.layer,
            "norm": norm,
            "probe_deviations": norm / direction.spread_along,
            "rollouts": len(prefixes),
            "states": table["state"].nunique(),
            "groups": table["group"].nunique(),
            "arms": list(effects(table)),
        }
    result: Json = jsonable(
        {"format_version": FORMAT_VERSION, "fingerprint": summary["fingerprint"]}
        | {"settings": settings.model_dump(mode="json"), "layouts": layouts}
    )
    return result


def _point(
    study: Study, layout: str, settings: SteeringSettings, knee: KneeSummary | None
) -> tuple[Point, str]:
    points = {int(p.at): p for p in study.points(layout, "reasoning") if p.at}
    if settings.position in points:
        return points[settings.position], "given"
    if settings.position is None and knee:
        later = (at for at in points if at >= knee["position"] - 1e-9)
        return points[min(later, default=max(points))], "knee"
    middle = study.midpoint(layout)
    if settings.position is None and middle:
        return middle, "no_knee"
    raise InputError(
        f"Layout {layout!r} has both outcomes at the positions {list(points)}. Give one of them "
        "as --position, or leave the layout out with --layouts."
    )


def _prefixes(
    study: Study, point: Point, vectors: np.ndarray, settings: SteeringSettings
) -> Iterator[Prefix]:
    """Choose rollouts by what precedes steering, never by their outcome or their later length."""
    run, before = study.run, int(point.at) - 1
    table = study.rollouts
    table = table[(table["layout"] == point.layout) & table["eligible"]]
    table = table[table["reasoning_tokens"] >= before]
    states = [run.states[name] for name in table["state"].unique()]
    chosen = spread(states, settings.max_states, run.manifest["settings"]["seed"])
    table = table[table["state"].isin([state.id for state in chosen])]
    random = study.rng("steering").normal(size=(settings.directions, vectors.shape[1]))
    random *= np.linalg.norm(vectors[0]) / np.linalg.norm(random, axis=1, keepdims=True)
    others = {f"{RANDOM} {number}": vector for number, vector in enumerate(random, 1)}
    rollouts: Any = table.groupby("state").head(settings.rollouts).itertuples()
    for each in rollouts:
        own = vectors[each.fold]
        arms = {NONE: 0 * own, ADD: own, REMOVE: -own} | others
        yield Prefix(
            each.Index,
            run.states[each.state],
            point.layout,
            each.prompt_ids,
            each.token_ids[:before],
            arms,
        )
