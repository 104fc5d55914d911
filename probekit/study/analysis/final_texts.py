"""Fit a probe of texts to keep, and test a kept one on texts that it has not seen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers.fields import digest, wording_digest
from probekit.monitors.directions import pattern_of
from probekit.monitors.probes import LogisticProbe
from probekit.monitors.saved import SavedProbe
from probekit.stats.auc import pooled
from probekit.stats.design import DenseDesign
from probekit.stats.estimate import Estimate
from probekit.stats.ridge import fit_ridge
from probekit.stats.targets import Target, balanced_accuracy, r_squared, spearman
from probekit.study.analysis.scoring import PROBE, tune_probe
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.texts import can_train
from probekit.study.store.reader import StoredRun

_DIGITS = 12
# What `evaluate` measures, with the least value of each.
_OF_CLASSES = {"auc": 0.0, "balanced_accuracy": 0.0}
_OF_NUMBERS = {"concordance": 0.0, "r_squared": -np.inf, "spearman": -1.0}


def fit_texts(study: Study, point: Point, datasets: Sequence[str] | None) -> tuple[Json, Json]:
    """A saved probe's own fields, and its training record."""
    sample, table = study.sample(point), study.rollouts.iloc[study.sample(point).row]
    present = list(dict.fromkeys(table["dataset"]))
    wanted = present if datasets is None else [datasets] if isinstance(datasets, str) else datasets
    if not len(wanted) or not set(wanted) <= set(present):
        known = f"choose from {present}" if any(present) else "this run has only one"
        raise InputError(f"datasets = {datasets!r:.200}: {known}.")
    rows = table["dataset"].isin(wanted).to_numpy()
    if not can_train(sample, rows):
        raise InputError(f"{list(wanted)} has one label, or too few groups. Train on more texts.")
    layer, c, auc = tune_probe(study, point, PROBE, replace(sample, trainable=rows))
    hidden = study.features(point, layer)[sample.prefix[rows]]
    labels = table["label"].to_numpy()[rows]
    classes = _classes(study.run.manifest.labels or {}, labels)
    metric = sample.metric_names(PROBE[1])[0]
    record: Json = {"c": c, metric: auc.statistics(), "datasets": list(filter(None, wanted))}
    record["control_tokens"] = study.run.manifest.settings.control_tokens
    record |= study.run.manifest.template  # For texts, it says only how they were pooled.
    if classes is None:
        everything = np.ones((1, len(hidden)), dtype=np.float32)
        weights, bias = fit_ridge(DenseDesign(hidden, None), everything, labels.astype(float), [c])
        bias -= weights @ hidden.mean(axis=0, dtype=np.float64)  # The solver centres the features.
    else:
        outcomes = [labels == name for name in (classes[1:] if len(classes) == 2 else classes)]
        probes = [LogisticProbe(c).fit(hidden, outcome) for outcome in outcomes]
        weights = np.concatenate([probe.coef_ for probe in probes])
        bias = np.concatenate([probe.intercept_ for probe in probes])
        odds = [np.log(outcome.sum() / (~outcome).sum()) for outcome in outcomes]
        record |= {"classes": classes, "prior_log_odds": odds}
    if len(weights) == 1:
        weights, bias = weights[0], bias[0]
    seen = sorted(
        {mark for marks in _marks(study.run.rollouts.loc[table.index[rows]]) for mark in marks}
    )
    fields = {"weights": weights, "bias": bias.tolist(), "kind": PROBE[0], "layer": layer}
    return fields | {"seen": seen, "pattern": pattern_of(hidden, weights)}, record


def _classes(about: Json, labels: np.ndarray) -> list[str] | None:
    if "positive" in about:
        return [about["negative"], about["positive"]]
    return sorted(set(labels)) if "classes" in about else None


def _marks(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """What each text is known again by: its wording and its group."""
    for [text], group in zip(table["tokens"], table["group"], strict=True):
        yield wording_digest(text)[:_DIGITS], digest(group)[:_DIGITS]


def evaluate(run: StoredRun, probe: SavedProbe) -> pd.DataFrame:
    """A row for each measure and data set. One that the probe has seen whole has no value."""
    if run.kind != "texts" or probe.seen is None:
        raise InputError(
            "evaluate needs a run of texts, and a probe that this release fitted on one. For "
            "rollouts, use Run.score."
        )
    probe.check(run.manifest.to_json())
    _check_labels(run, probe)
    if probe.training.get("skips_first_token") != run.manifest.template.get("skips_first_token"):
        raise InputError(
            f"Only one of the probe and {run.path} pools each text's first token, as release 0.2.0 "
            "did. Capture the older one's texts again."
        )
    scores = probe.score(run.hidden(run.layouts[0], probe.layer, run.positions[0]))
    known = set(probe.seen)
    table = run.rollouts.assign(new=[known.isdisjoint(each) for each in _marks(run.rollouts)])
    if not table["new"].any():
        raise InputError(
            f"The probe was trained on every text of {run.path}, or on a group of the same name. "
            "Test it on other texts, or fit it on some data sets only."
        )
    found = []
    for name, whole in table.groupby("dataset", sort=False):
        part = whole[whole["new"]]
        sizes = {"texts": len(part), "groups": part["group"].nunique()}
        sizes["left_out"] = len(whole) - len(part)
        estimates = {} if part.empty else _measures(probe, part, scores[part.index])
        for metric, least in (_OF_CLASSES if probe.classes else _OF_NUMBERS).items():
            interval = dict.fromkeys(("value", "low", "high"), np.nan)
            if estimates:
                # The probe is fixed, so these scores do not depend on each other through training.
                interval = replace(estimates[metric], inflation=1.0).interval(least)
            found.append({"dataset": name, "metric": metric} | interval | sizes)
    return pd.DataFrame(found)


def _check_labels(run: StoredRun, probe: SavedProbe) -> None:
    theirs = _classes(run.manifest.labels or {}, run.rollouts["label"].to_numpy())
    ours = probe.classes
    if (ours is None) != (theirs is None) or not set(theirs or ()) <= set(ours or ()):
        raise InputError(
            f"The probe was trained on {ours or 'numbers'!s:.200}, and {run.path} has "
            f"{theirs or 'numbers'!s:.200}. Give both the same labels."
        )


def _measures(probe: SavedProbe, part: pd.DataFrame, scores: np.ndarray) -> dict[str, Estimate]:
    group, names = pd.factorize(part["group"])
    groups, fold = (group, len(names)), np.zeros(len(part), dtype=np.intp)
    if probe.classes is None:
        values = part["label"].to_numpy(dtype=float)
        return {
            "concordance": Target(values).auc(scores, fold, *groups),
            "r_squared": r_squared(values, scores, *groups),
            "spearman": spearman(values, scores, fold, *groups),
        }
    index = pd.Index(probe.classes).get_indexer
    true, predicted = index(pd.Index(part["label"])), index(pd.Index(probe.classify(scores)))
    if scores.ndim == 1:
        auc = pooled(true == 1, scores, fold, *groups)
    else:
        auc = Target(true, tuple(probe.classes)).auc(scores, fold, *groups)
    return {"auc": auc, "balanced_accuracy": balanced_accuracy(true, predicted, *groups)}
