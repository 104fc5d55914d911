"""Fit one probe on all of a run's groups, to keep."""

from statistics import mode

from threadpoolctl import threadpool_limits

from probekit.config.analysis import AnalysisSettings
from probekit.errors import InputError
from probekit.monitors.probes import DemeanedProbe, LogisticProbe
from probekit.monitors.saved import SavedProbe
from probekit.store.reader import StoredRun
from probekit.sweep.scoring import DEMEANED, PROBE, Job, logistic, statistics, sweep_layers
from probekit.sweep.study import Point, Study
from probekit.sweep.tables import plain


def fit_probe(
    run: StoredRun,
    settings: AnalysisSettings,
    *,
    layout: str | None = None,
    position: int | None = None,
    demean: bool = False,
) -> SavedProbe:
    """Fit at the layer and penalty that the folds chose most often.

    The defaults are the run's first layout, and the middle of its covered range.
    """
    if not run.manifest["model"]:
        raise InputError("This run names no model for a probe to belong to. Give from_arrays one.")
    study = Study(run, settings)
    study.check()
    point = _point(study, layout or run.layouts[0], position)
    sample, key = study.sample(point), DEMEANED if demean else PROBE
    if demean and not sample.pairs:
        raise InputError("No state has both outcomes here, and a de-meaned probe needs some to.")
    with threadpool_limits(1, "blas"):
        job = Job(logistic(study, key[1]), sample)
        scored = sweep_layers(study, point, {key: job}, study.layers)[key]
        layer = study.layers[scored.usual_layer]
        c = mode(scored.c[scored.layer == scored.usual_layer].tolist())
        hidden = study.features(point, layer)[sample.prefix]
        if demean:
            fitted: DemeanedProbe | LogisticProbe
            fitted = DemeanedProbe(c).fit(hidden, sample.outcome, sample.state)
        else:
            fitted = LogisticProbe(c).fit(hidden, sample.outcome)
    captured = run.manifest["settings"]
    training = {"run": run.fingerprint, "layout": point.layout, "position": point.at, "c": c}
    return SavedProbe(
        weights=fitted.coef_[0],
        bias=float(fitted.intercept_[0]),
        kind=key[0],
        layer=layer,
        model=run.manifest["model"],
        capture={name: captured[name] for name in ("site", "pooling") if name in captured},
        training=plain(training | {key[1]: statistics(sample.auc(key[1], scored.scores))}),
    )


def _point(study: Study, layout: str, position: int | None) -> Point:
    if layout not in study.run.layouts:
        raise InputError(f"This run has no layout {layout!r}. It has: {study.run.layouts}.")
    points = {p.at: p for p in study.points(layout) if p.axis in ("reasoning", "text")}
    if position is None and points:
        return study.focus(layout) or next(iter(points.values()))
    if position not in points:
        raise InputError(
            f"Layout {layout!r} has both outcomes at the positions {list(points)}, not {position}."
        )
    return points[position]
