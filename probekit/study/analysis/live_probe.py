"""Fit one probe for several positions, with a threshold that held-out groups set."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.monitors.directions import pattern_of
from probekit.monitors.following import BEST, Reads
from probekit.monitors.pooling import ATTENTION
from probekit.monitors.probes import LogisticProbe
from probekit.monitors.saved import Alarm, SavedProbe, prompt_format
from probekit.stats.alarms import threshold
from probekit.study.analysis import saved_probes
from probekit.study.analysis.labels import NEGATIVE
from probekit.study.analysis.members import Pooler
from probekit.study.analysis.sample import POOLED
from probekit.study.analysis.scoring import PROBE, tune_probe
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import jsonable
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.hidden import Layer
from probekit.study.store.reader import StoredRun

CALIBRATION_SHARE = 1 / 3


@dataclass(frozen=True)
class _Readouts:
    """Some of a layout's rollouts, at each of the positions at which they are live."""

    run: StoredRun
    layout: str
    table: pd.DataFrame
    positions: list[int]

    @cached_property
    def live(self) -> list[np.ndarray]:
        """The table's rows that are live at each position."""
        return [np.flatnonzero(self.table["reasoning_tokens"] >= at) for at in self.positions]

    @cached_property
    def hidden_rows(self) -> list[np.ndarray]:
        return [self.table["hidden_row"].to_numpy()[rows] for rows in self.live]

    def gather(self, by_position: Iterable[np.ndarray]) -> np.ndarray:
        """From [row, ...] at each position to a row for each readout."""
        return np.concatenate(
            [v[hidden_rows] for v, hidden_rows in zip(by_position, self.hidden_rows, strict=True)]
        )

    def scores(self, probe: SavedProbe) -> np.ndarray:
        return self.gather(saved_probes.scores_along(self.run, probe, self.layout, self.positions))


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
    study, layout = saved_probes.checked_study(run, settings, layer), layout or run.layouts[0]
    study.check_layout(layout)
    positions = _checked_positions(run, positions, probe)
    table = study.rollouts[study.rollouts["layout"] == layout]
    # A clean state's rollouts enter no AUC, but a live probe will meet them.
    clean = [name for name, state in run.states.items() if not (state.goal or state.injection)]
    table = table[table["labelled"] | (table["state"].isin(clean) & (table["outcome"] == NEGATIVE))]
    table = table[table["reasoning_tokens"] >= positions[0]]
    split = _split(study, sorted(set(table["group"])), leave_out)
    training, held = (
        _Readouts(run, layout, table[table["group"].isin(split[use])], positions)
        for use in ("fitted", "calibrated")
    )
    if training.table["positive"].nunique() < 2:
        raise InputError("The groups to fit on have only one outcome. Capture more states.")
    benign = ~held.table["positive"].to_numpy()
    # This is the conformal rule: a new benign rollout is ranked with the n held out, hence n + 1.
    allowed = int(false_alarm_rate * (benign.sum() + 1) + 1e-9) - 1
    if allowed < 0:
        raise InputError(
            f"The held-out groups have {benign.sum()} benign rollouts, too few for a false-alarm "
            f"rate of {false_alarm_rate:g}. Capture more, or allow a higher rate."
        )

    if probe == BEST:
        saved = saved_probes.fit_folds(study.of_groups(split["fitted"]), layout).mean()
    else:
        with threadpool_limits(1, "blas"):
            saved = _fit(study, training, probe)
    peak = np.full(len(benign), -np.inf)
    np.maximum.at(peak, np.concatenate(held.live), held.scores(saved))
    cutoff = threshold(peak[benign], allowed / benign.sum())
    # Move halfway to the next score, so that rounding in another batch changes no alarm.
    cutoff = (cutoff + np.min(peak[peak > cutoff], initial=cutoff + 1e-2)) / 2
    prompts = {"action", "control_tokens"}
    alarm: Alarm = {
        "threshold": cutoff,
        "positions": positions,
        "false_alarm_rate": false_alarm_rate,
        "groups": {
            use: sorted(name for name, joined in study.group_of.items() if joined in groups)
            for use, groups in split.items()
        },
        "calibration": {
            "benign": benign.sum(),
            "false_alarms": (peak[benign] > cutoff).sum(),
            "hijacked": (~benign).sum(),
            "caught": (peak[~benign] > cutoff).sum(),
        },
        "prompts": run.manifest.settings.model_dump(include=prompts, exclude_unset=True),
        "format": prompt_format(run.manifest.template),
    }
    return replace(saved, alarm=jsonable(alarm))


def _checked_positions(run: StoredRun, positions: Sequence[int] | None, probe: str) -> list[int]:
    chosen = sorted(set(run.positions if positions is None else positions))
    if not chosen or not set(chosen) <= set(run.positions):
        raise InputError(f"positions = {chosen}: choose among this run's, {run.positions}.")
    saved_probes.check_member(probe, [*saved_probes.PASSIVE_PROBES, BEST])
    if probe != "last":
        chosen = [at for at in chosen if at]  # Before the first token there is nothing to pool.
    if not chosen:
        raise InputError(f"The {probe} probe reads reasoning, so it needs a position past 0.")
    return chosen


def _split(
    study: Study, groups: list[str], leave_out: Collection[str] | float
) -> dict[str, set[str]]:
    """The groups to fit on, to calibrate on and to leave out. No outcome decides which."""
    order = [groups[at] for at in study.rng("live probe").permutation(len(groups))]
    if isinstance(leave_out, int | float):
        if not 0 <= leave_out < 1:
            raise InputError(f"leave_out = {leave_out}: give a share below 1, or groups' names.")
        leave_out = order[: round(leave_out * len(order))]
    left = {leave_out} if isinstance(leave_out, str) else set(leave_out)
    if unknown := sorted(left - set(study.group_of)):
        raise InputError(f"This run has no group {unknown[0]!r:.80} to leave out. Check the name.")
    left = {study.group_of[name] for name in left}
    kept = [group for group in order if group not in left]
    held, folds = max(1, round(CALIBRATION_SHARE * len(kept))), study.settings.folds
    if len(kept) - held < folds:
        raise InputError(
            f"Too few groups: {len(kept)} are left, a third of them set the threshold, and {folds} "
            f"folds need {folds} more. Capture more user tasks, or leave fewer out."
        )
    return {"fitted": set(kept[held:]), "calibrated": set(kept[:held]), "left_out": left}


def _fit(study: Study, training: _Readouts, probe: str) -> SavedProbe:
    """A raw logistic probe of all the readouts, tuned in folds of these groups alone."""
    layout, positions = training.layout, training.positions
    table = training.table.iloc[np.concatenate(training.live)]
    order = np.arange(len(table))
    sample = study.sample_of(
        table.assign(fold=study.folds_of(table, table), hidden_row=order), order
    )

    def read(layer: Layer) -> np.ndarray:
        return training.gather(map(Pooler(study, layout, layer, probe).at, positions))

    layer, c, auc = tune_probe(study, Point(layout, "reasoning", 0), PROBE, sample, read)
    hidden = read(layer)
    fitted = LogisticProbe(c).fit(hidden, sample.outcome)
    weights, bias = fitted.coef_[0], float(fitted.intercept_[0])
    # The cross-validation of an attention probe covers its direction, which is the mean's.
    record = {"c": c, f"mean_{POOLED}" if probe == "attention" else POOLED: auc.statistics()}
    pattern = pattern_of(hidden, weights)
    saved = saved_probes.new_probe(study, layout, PROBE.name, layer, weights, bias, pattern, record)
    reads: Reads = {"probe": probe, "over": study.pooled_over, "positions": positions}
    if probe != "attention":
        return saved if probe == "last" else replace(saved, reads=reads)
    # Sharpness gets its unit at the last position that a training rollout reaches.
    reached = [hidden_rows for hidden_rows in training.hidden_rows if len(hidden_rows)]
    pooler = Pooler(study, layout, layer, probe)
    pooler.through(positions[: len(reached)])
    candidates = []
    for favour in ATTENTION:
        attending = saved_probes.with_attention(reads, favour, pooler.history, reached[-1], weights)
        candidates.append(replace(saved, reads=attending))
    return max(candidates, key=lambda option: sample.auc(POOLED, training.scores(option)).value)
