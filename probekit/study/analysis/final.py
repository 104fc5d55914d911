"""Fit one probe to keep, on all of a run's groups."""

from collections.abc import Sequence
from dataclasses import replace

from threadpoolctl import threadpool_limits

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.monitors.directions import pattern_of
from probekit.monitors.following import BEST
from probekit.monitors.probes import DemeanedProbe, LogisticProbe
from probekit.monitors.saved import SavedProbe
from probekit.study.analysis.final_best import captured, fit_folds
from probekit.study.analysis.final_family import fit_member
from probekit.study.analysis.final_texts import fit_texts
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.scoring import DEMEANED, PROBE, tune_probe
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import jsonable
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun


def fit_probe(
    run: StoredRun,
    settings: AnalysisSettings,
    *,
    layout: str | None = None,
    position: int | None = None,
    layer: int | None = None,
    demean: bool = False,
    probe: str = "last",
    datasets: Sequence[str] | None = None,
) -> SavedProbe:
    """Fit at the layer and penalty that the folds chose most often.

    The defaults are the run's first layout, and the middle of its covered range.
    """
    study = checked_study(run, settings, layer)
    point = _point(study, layout or run.layouts[0], position)
    sample, key = study.sample(point), DEMEANED if demean else PROBE
    if run.kind == "texts" and (demean or probe != "last"):
        raise InputError(
            "A run of texts has one readout and no states. Leave demean and probe out."
        )
    if (demean or probe != "last") and not sample.pairs:
        raise InputError("No state has both outcomes here, and a de-meaned probe needs some to.")
    if datasets is not None and run.kind != "texts":
        raise InputError("Only a run of texts has data sets. Leave datasets out.")
    origin: Json = {
        "model": run.manifest.model.to_json(),
        "capture": captured(study, "site", "pooling"),
    }
    training = {"run": run.fingerprint, "layout": point.layout, "position": point.at}
    if probe == BEST:
        folds = fit_folds(study, point.layout)
        auc = sample.auc(WITHIN, folds.scores[run.positions.index(int(point.at)), sample.row])
        return replace(folds.mean(), training=jsonable(training | {WITHIN: auc.statistics()}))
    with threadpool_limits(1, "blas"):
        if run.kind == "texts":
            fields, record = fit_texts(study, point, datasets)
            return SavedProbe(**fields, **origin, training=jsonable(training | record))
        if probe != "last":
            fields, record = fit_member(study, point, probe)
            return SavedProbe(**fields, **origin, training=jsonable(training | record))
        layer, c, auc = tune_probe(study, point, key, sample)
        hidden = study.features(point, layer)[sample.prefix]
        fitted: DemeanedProbe | LogisticProbe
        if demean:
            fitted = DemeanedProbe(c).fit(hidden, sample.outcome, sample.state)
        else:
            fitted = LogisticProbe(c).fit(hidden, sample.outcome)
    return SavedProbe(
        weights=fitted.coef_[0],
        bias=float(fitted.intercept_[0]),
        kind=key[0],
        layer=layer,
        **origin,
        training=jsonable(training | {"c": c, key[1]: auc.statistics()}),
        pattern=pattern_of(hidden, fitted.coef_[0], sample.state if demean else None),
    )


def checked_study(run: StoredRun, settings: AnalysisSettings, layer: int | None = None) -> Study:
    """A study that a probe can be fitted on. With ``layer``, it sweeps that one alone."""
    require_rollouts(run, "fit a probe on")
    if not run.manifest.model.name:
        raise InputError("This run names no model for a probe to belong to. Give from_arrays one.")
    study = Study(run, settings)
    if layer is not None:
        if layer not in run.layers:
            raise InputError(f"This run has no layer {layer!r:.60}. It has: {run.layers}.")
        study.layers = [int(layer)]
    study.check()
    return study


def require_rollouts(run: StoredRun, purpose: str) -> None:
    if run.rollouts.empty:
        raise InputError(
            f"{run.path} has no rollouts to {purpose}: with --rollouts 0 only prompts are read. "
            "Capture a run under another name with, say, --rollouts 12."
        )


def _point(study: Study, layout: str, position: int | None) -> Point:
    study.check_layout(layout)
    points = {p.at: p for p in study.points(layout) if p.axis in ("reasoning", "text")}
    if position is None and points:
        return study.midpoint(layout) or next(iter(points.values()))
    if position not in points:
        raise InputError(
            f"Layout {layout!r} has both outcomes at the positions {list(points)}, not {position}."
        )
    return points[position]
