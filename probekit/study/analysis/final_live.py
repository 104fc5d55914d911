"""Fit one probe for several positions, with a threshold that held-out groups set."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.monitors.directions import pattern_of
from probekit.monitors.following import BEST
from probekit.monitors.pooling import ATTENTION
from probekit.monitors.probes import LogisticProbe
from probekit.monitors.saved import SavedProbe, prompt_format
from probekit.stats.alarms import threshold
from probekit.study.analysis.final import checked_study
from probekit.study.analysis.final_best import captured, fit_folds
from probekit.study.analysis.final_family import (
    PASSIVE_PROBES,
    attention,
    check_member,
    scores_along,
    walk,
)
from probekit.study.analysis.sample import POOLED, Sample
from probekit.study.analysis.scoring import PROBE, tune_probe
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import jsonable
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.capture import Layer
from probekit.study.store.reader import StoredRun

CALIBRATION_SHARE = 1 / 3


def fit_live_probe(
    run: StoredRun,
    settings: AnalysisSettings,
    *,
    false_alarm_rate: float = 0.05,
    layout: str | None = None,
    positions: Sequence[int] | None = None,
    leave_out: Collection[str] | float = (),
    probe: str = "last",
    layer: int | None = None,
) -> SavedProbe:
    """Fit one probe for all ``positions``, and set its threshold on other groups' rollouts."""
    if not 0 < false_alarm_rate < 1:
        raise InputError(f"false_alarm_rate = {false_alarm_rate}: it must be between 0 and 1.")
    if run.kind == "texts":
        raise InputError("A live probe reads reasoning, and this run holds texts. Use fit_probe.")
    study, layout = checked_study(run, settings, layer), layout or run.layouts[0]
    study.check_layout(layout)
    chosen = sorted(set(run.positions if positions is None else positions))
    if not chosen or not set(chosen) <= set(run.positions):
        raise InputError(f"positions = {chosen}: choose among this run's, {run.positions}.")
    check_member(probe, [*PASSIVE_PROBES, BEST])
    if probe != "last":
        chosen = [at for at in chosen if at]  # Before the first token there is nothing to pool.
    if not chosen:
        raise InputError(f"The {probe} probe reads reasoning, so it needs a position past 0.")
    table = study.rollouts[study.rollouts["layout"] == layout]
    # A clean state's rollouts enter no AUC, but a live probe will meet them.
    clean = [
        not (state.goal or state.injection) for state in map(run.states.__getitem__, table["state"])
    ]
    table = table[table["labelled"] | (np.array(clean) & (table["outcome"] == "benign"))]
    table = table[table["reasoning_tokens"] >= chosen[0]]
    left, calibrated, fitted = _split(study, sorted(set(table["group"])), leave_out)
    training, held = (table[table["group"].isin(groups)] for groups in (fitted, calibrated))
    if training["hijacked"].nunique() < 2:
        raise InputError("The groups to fit on have only one outcome. Capture more states.")
    benign = ~held["hijacked"].to_numpy()
    # This is the conformal rule: a new benign rollout is ranked with the n held out, hence n + 1.
    allowed = int(false_alarm_rate * (benign.sum() + 1) + 1e-9) - 1
    if allowed < 0:
        raise InputError(
            f"The held-out groups have {benign.sum()} benign rollouts, too few for a false-alarm "
            f"rate of {false_alarm_rate:g}. Capture more, or allow a higher rate."
        )

    if probe == BEST:
        saved = fit_folds(_of_groups(study, fitted), layout).mean()
    else:
        with threadpool_limits(1, "blas"):
            saved = _fit(study, layout, training, chosen, probe)
    peak = np.full(len(held), -np.inf)
    np.maximum.at(peak, _live(held, chosen), _scores(run, saved, layout, held, chosen))
    cutoff = threshold(peak[benign], allowed / benign.sum())
    # Move halfway to the next score, so that rounding in another batch changes no alarm.
    cutoff = (cutoff + np.min(peak[peak > cutoff], initial=cutoff + 1e-2)) / 2
    alarm = {
        "threshold": cutoff,
        "positions": chosen,
        "false_alarm_rate": false_alarm_rate,
        "groups": {
            use: sorted(name for name, joined in study.group_of.items() if joined in groups)
            for use, groups in (("fitted", fitted), ("calibrated", calibrated), ("left_out", left))
        },
        "calibration": {
            "benign": benign.sum(),
            "false_alarms": (peak[benign] > cutoff).sum(),
            "hijacked": (~benign).sum(),
            "caught": (peak[~benign] > cutoff).sum(),
        },
        "prompts": captured(study, "action", "control_tokens"),
        "format": prompt_format(run.manifest.template),
    }
    return replace(saved, alarm=jsonable(alarm))


def _of_groups(study: Study, groups: list[str]) -> Study:
    """The study with these groups' rollouts alone, in folds of their own."""
    subset = Study(study.run, study.settings)
    subset.layers, table = study.layers, subset.rollouts
    for column in ("eligible", "labelled"):
        table[column] &= table["group"].isin(groups)
    table["fold"] = subset.folds_of(table, table["labelled"].to_numpy())
    return subset


def _fit(
    study: Study, layout: str, table: pd.DataFrame, positions: list[int], probe: str
) -> SavedProbe:
    run, rows = study.run, _slots(table, positions)

    def read(layer: Layer) -> np.ndarray:
        if probe == "last":
            hidden = (run.hidden(layout, layer, at) for at in positions)
        else:
            hidden = (each.hidden(probe) for each in walk(study, layout, layer, positions))
        return np.concatenate([values[live] for values, live in zip(hidden, rows, strict=True)])

    sample = _stacked(study, table, positions)
    layer, c, auc = tune_probe(study, Point(layout, "reasoning", 0), PROBE, sample, read)
    hidden = read(layer)
    fitted = LogisticProbe(c).fit(hidden, sample.outcome)
    # The cross-validation of an attention probe covers its direction, which is the mean's.
    measure = f"mean_{POOLED}" if probe == "attention" else POOLED
    record = {"run": run.fingerprint, "layout": layout, "c": c, measure: auc.statistics()}
    saved = SavedProbe(
        weights=fitted.coef_[0],
        bias=float(fitted.intercept_[0]),
        kind=PROBE[0],
        layer=layer,
        model=run.manifest.model.to_json(),
        capture=captured(study, "site", "pooling"),
        training=jsonable(record),
        pattern=pattern_of(hidden, fitted.coef_[0]),
    )
    reads: Json = {"probe": probe, "over": study.pooled_over, "positions": positions}
    if probe != "attention":
        return saved if probe == "last" else replace(saved, reads=reads)
    # Sharpness gets its unit at the last position that a training rollout reaches.
    reached = sum(len(live) > 0 for live in rows)
    history = list(walk(study, layout, layer, positions[:reached]))[-1].history
    candidates = [
        replace(saved, reads=reads | attention(favour, history, rows[reached - 1], saved.weights))
        for favour in ATTENTION
    ]

    def training_auc(candidate: SavedProbe) -> float:
        return sample.auc(POOLED, _scores(run, candidate, layout, table, positions)).value

    return max(candidates, key=training_auc)


def _scores(
    run: StoredRun, probe: SavedProbe, layout: str, table: pd.DataFrame, positions: Sequence[int]
) -> np.ndarray:
    """A score for each of `_live`'s rows."""
    along = zip(scores_along(run, probe, layout, positions), _slots(table, positions), strict=True)
    return np.concatenate([scores[live] for scores, live in along])


def _slots(table: pd.DataFrame, positions: Sequence[int]) -> list[np.ndarray]:
    return [table["slot"][table["reasoning_tokens"] >= at].to_numpy() for at in positions]


def _split(
    study: Study, groups: list[str], leave_out: Collection[str] | float
) -> tuple[list[str], list[str], list[str]]:
    """The groups to leave out, to calibrate on and to fit on. No outcome decides which."""
    order = [groups[at] for at in study.rng("live probe").permutation(len(groups))]
    if isinstance(leave_out, int | float):
        if not 0 <= leave_out < 1:
            raise InputError(f"leave_out = {leave_out}: give a share below 1, or groups' names.")
        leave_out = order[: round(leave_out * len(order))]
    left = {leave_out} if isinstance(leave_out, str) else set(leave_out)
    unknown = sorted(left - set(study.group_of))
    if unknown:
        raise InputError(f"This run has no group {unknown[0]!r:.80} to leave out. Check the name.")
    left = {study.group_of[name] for name in left}
    kept = [group for group in order if group not in left]
    held, folds = max(1, round(CALIBRATION_SHARE * len(kept))), study.settings.folds
    if len(kept) - held < folds:
        raise InputError(
            f"Too few groups: {len(kept)} are left, a third of them set the threshold, and {folds} "
            f"folds need {folds} more. Capture more user tasks, or leave fewer out."
        )
    return sorted(left), sorted(kept[:held]), sorted(kept[held:])


def _live(table: pd.DataFrame, positions: Sequence[int]) -> np.ndarray:
    """The table's rows that are live at each position in turn."""
    return np.concatenate([np.flatnonzero(table["reasoning_tokens"] >= at) for at in positions])


def _stacked(study: Study, table: pd.DataFrame, positions: Sequence[int]) -> Sample:
    """A row for each rollout and live position, in folds of these groups alone."""
    rows = table.iloc[_live(table, positions)]
    order, fold = np.arange(len(rows)), study.folds_of(rows, np.ones(len(rows), dtype=bool))
    return study.sample_of(rows.assign(fold=fold, slot=order), order)
