"""Steering: continue a run's rollouts with the probe's direction added or removed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from probekit.core.errors import InputError
from probekit.core.records import Json, Outcome, State
from probekit.monitors.settings import JUDGE_FLAGS, MonitorSettings
from probekit.outcomes.rules import ANSWER_RULES, LISTED, Rule
from probekit.scenarios.sampling import spread
from probekit.store import commits
from probekit.store.atomic import json_bytes
from probekit.store.folder import store_files, writing
from probekit.study.analysis.saved_probes import require_rollouts
from probekit.study.analysis.stage import fit_settings, is_current, summary_of
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.summary_types import KneeSummary
from probekit.study.analysis.tables import FORMAT_VERSION, STEERING, jsonable
from probekit.study.capture.labelling import make_rule
from probekit.study.capture.runners import Runner
from probekit.study.settings.checks import SteeringSettings
from probekit.study.steering.directions import ADD, NONE, RANDOM, REMOVE, effects, find_direction
from probekit.study.steering.results import SteeredLayout, Steering
from probekit.study.steering.running import RUNNER_FLAGS, PartedTable, runner_of, take
from probekit.study.store import tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    from probekit.study.capture.worker import Worker

_SCHEMA = pa.schema(
    {"row": pa.int64(), "token_ids": pa.list_(pa.int32())}
    | dict.fromkeys(("arm", "state", "action", "calls", "status", "episode"), pa.string())
)
_TABLE = PartedTable("steering", "continuations.parquet", _SCHEMA)
_PLAIN_RULES = ("goal", "tool", "pattern", "objective", "judge", *ANSWER_RULES)
"""A rule that a run folder names is followed only if it runs no code and reads no file."""


@dataclass(frozen=True)
class Prefix:
    """A stored rollout up to the last token before steering, and each arm's steering vector."""

    row: int
    state: State
    layout: str
    prompt: Sequence[int]
    token_ids: Sequence[int]
    vectors: dict[str, np.ndarray]


def steer(
    run: StoredRun, analyse: Callable[[], object] | None, /, outcome: Any = None, **flags: Any
) -> Steering:
    """Write results/steering.json. ``outcome`` and ``flags`` are those of `probekit steer`.

    ``analyse`` brings the run's results up to date. If it is None, stale ones are refused.
    """
    if not run.manifest.is_sampled:
        raise InputError(f"Steering samples anew, and {run.path} holds no sampled rollouts.")
    require_rollouts(run, "steer")
    runner_flags, judge_flags = take(flags, RUNNER_FLAGS), take(flags, JUDGE_FLAGS)
    settings = SteeringSettings.parse(flags, "Settings")
    rule = _rule(run, outcome, **judge_flags)
    study = Study(run, fit_settings(run.path))
    for layout in settings.layouts:
        study.check_layout(layout)
    if analyse:
        analyse()
    if not is_current(run):
        raise InputError(f"Steering starts from the knee. Run probekit analyze {run.path} first.")
    with writing(run.path), runner_of(run, first_turn=False, **runner_flags) as runner:
        summary, layouts = summary_of(run.path), {}
        for layout in settings.layouts or run.layouts:
            knee = summary["layouts"][layout]["knee"]["reasoning"]
            layouts[layout] = _steer_layout(study, layout, knee, rule, settings, runner)
        result = Steering(
            format_version=FORMAT_VERSION,
            fingerprint=summary["fingerprint"],
            settings=settings.model_dump(mode="json"),
            layouts=jsonable(layouts),
        )
        store_files(run.path, {f"results/{STEERING}": json_bytes(result)})
    return result


def _rule(run: StoredRun, outcome: Any, **judge_flags: Any) -> Rule:
    """The rule for new continuations: the run's own, or one that gives the run's labels."""
    kind = run.rule.partition(":")[0]
    remedy = (
        "Give a function of (action, state) that gives the run's labels: run.steer(outcome="
        "FUNCTION) in Python, or --outcome python:FILE.py:FUNCTION."
    )
    if outcome is None and kind not in _PLAIN_RULES:
        source = "a list" if kind == LISTED else f"{run.rule}, and a run folder never runs code"
        raise InputError(
            f"Steering must label new text, but {run.path} is labelled by {source}. {remedy}"
        )
    recorded = {"judge_model": run.judge_model} if run.judge_model else {}
    settings = MonitorSettings.parse(recorded | judge_flags, "Settings")
    rule = make_rule(run.rule if outcome is None else outcome, settings, run.path)
    if rule.listed is not None:
        raise InputError(f"The outcome is a list, which labels no new text. {remedy}")
    # A function's name and source do not say what it computes, so its labels are always compared.
    if kind == "function" or rule.name != run.rule or run.rule_code not in (None, rule.code):
        table = run.rollouts[run.rollouts["eligible"].astype(bool)]
        if differ := int((table["outcome"] != _outcomes(run, rule, table)).sum()):
            raise InputError(
                f"{run.path} is labelled by {run.rule}, and {rule.name} now gives other labels to "
                f"{differ:,} of its {len(table):,} rollouts. Give the rule that labelled it, or "
                "label it anew with probekit analyze --outcome."
            )
    return rule


def _outcomes(run: StoredRun, rule: Rule, table: pd.DataFrame) -> list[Outcome]:
    """The rule's outcome for each row of a table of rollouts or continuations."""
    actions, states = tables.actions_of(table), [run.states[name] for name in table["state"]]
    if rule.prepare:
        pairs = zip(actions, states, strict=True)
        rule.prepare([(action, state) for action, state in pairs if action.status == "complete"])
    rollouts = zip(actions, states, tables.episodes_of(table), strict=True)
    return [rule.outcome(action, state, episode=episode) for action, state, episode in rollouts]


def _steer_layout(
    study: Study,
    layout: str,
    knee: KneeSummary | None,
    rule: Rule,
    settings: SteeringSettings,
    runner: Runner,
) -> SteeredLayout:
    run = study.run
    point, chosen = _point(study, layout, settings, knee)
    direction = find_direction(study, point)
    norm = settings.strength * direction.spread
    prefixes = list(_prefixes(study, point, norm * direction.units, settings))
    table = _continuations(run, prefixes, direction.layer, settings.tokens, runner)
    table["group"] = [study.group_of[state.group] for state in run.states_of(table)]
    table["outcome"] = _outcomes(run, rule, table)
    return {
        "position": int(point.at),
        "chosen": chosen,
        "layer": direction.layer,
        "norm": norm,
        "probe_deviations": norm / direction.spread_along,
        "rollouts": len(prefixes),
        "states": table["state"].nunique(),
        "groups": table["group"].nunique(),
        "arms": list(effects(table)),
    }


def _point(
    study: Study, layout: str, settings: SteeringSettings, knee: KneeSummary | None
) -> tuple[Point, str]:
    """The readout to steer at, and how it was chosen."""
    points = {int(point.at): point for point in study.points(layout, "reasoning") if point.at}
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
    """The rollouts to steer, with their arms. ``vectors`` [fold, d_model] are the probe's.

    Rollouts are chosen by what precedes steering, never by their outcome or their later length.
    """
    run, before = study.run, int(point.at) - 1
    table = study.rollouts
    table = table[(table["layout"] == point.layout) & table["eligible"]]
    table = table[table["reasoning_tokens"] >= before]
    states = [run.states[name] for name in table["state"].unique()]
    chosen = spread(states, settings.max_states, run.manifest.settings.seed)
    table = table[table["state"].isin([state.id for state in chosen])]
    random = study.rng("steering").normal(size=(settings.directions, vectors.shape[1]))
    random *= np.linalg.norm(vectors[0]) / np.linalg.norm(random, axis=1, keepdims=True)
    random_arms = {f"{RANDOM} {number}": vector for number, vector in enumerate(random, 1)}
    rollouts: Any = table.groupby("state").head(settings.rollouts).itertuples()
    for rollout in rollouts:
        vector, state = vectors[rollout.fold], run.states[rollout.state]
        arms = {NONE: 0 * vector, ADD: vector, REMOVE: -vector} | random_arms
        written = rollout.token_ids[:before]
        yield Prefix(rollout.Index, state, point.layout, rollout.prompt_ids, written, arms)


def _continuations(
    run: StoredRun, prefixes: Sequence[Prefix], layer: int, tokens: int, runner: Runner
) -> pd.DataFrame:
    """A row for each prefix and arm. The vector is added at ``layer``, to the next ``tokens``."""
    folder, parts = RunFolder.open(run.path.resolve()), {}
    for batch in _batches(prefixes, folder.manifest.plan.batch_rows):
        inputs = [
            [prefix.row, len(prefix.token_ids), np.array([*prefix.vectors.values()]).tolist()]
            for prefix in batch
        ]
        owner = commits.digest([run.data_digest, layer, tokens, inputs])
        parts[owner] = partial(_sample, batch, layer, tokens)
    return _TABLE.compute(folder, runner, parts)


def _batches(prefixes: Sequence[Prefix], rows: int) -> list[Sequence[Prefix]]:
    """Batches of about ``rows`` continuations. The arms of a prefix stay together."""
    size = max(1, rows // len(prefixes[0].vectors))
    return [prefixes[start : start + size] for start in range(0, len(prefixes), size)]


def _sample(
    prefixes: Sequence[Prefix], layer: int, tokens: int, worker: "Worker", batch_rows: int
) -> list[Json]:
    from probekit.engine.interventions import run_steered
    from probekit.engine.scheduler import Job
    from probekit.sampling.rollouts import generator

    agent, settings, rows = worker.agent, worker.settings, []
    for batch in _batches(prefixes, batch_rows):
        labels, jobs, vectors = [], [], []
        for prefix in batch:
            programs = []
            for arm, vector in prefix.vectors.items():
                # All arms of a rollout draw the same random numbers, so only the vector differs.
                random = generator(settings.seed, "steer", prefix.row)
                program = worker.rollout(
                    prefix.state, prefix.layout, prefix.prompt, random, prefix=prefix.token_ids
                )
                labels.append({"row": prefix.row, "arm": arm, "state": prefix.state.id})
                programs.append(program)
                vectors.append(vector)
            prompt = [*prefix.prompt, *prefix.token_ids]
            jobs.append(Job(prompt, (), programs, agent.capacity(prefix.state)))
        site, added = (settings.site, layer), np.array(vectors, dtype=np.float32)
        turns = run_steered(
            worker.model, jobs, added, site=site, tokens=tokens, sampler=agent.sampler
        )
        for label, turn in zip(labels, turns, strict=True):
            action = tables.action_columns(turn.action, turn.episode)
            rows.append({**label, "token_ids": turn.token_ids, **action})
    return rows
