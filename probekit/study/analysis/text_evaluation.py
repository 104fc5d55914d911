"""Test a kept probe of texts on texts that it has not seen."""

from dataclasses import replace

import numpy as np
import pandas as pd

from probekit.core.errors import InputError
from probekit.importers.fields import digest, wording_digest
from probekit.monitors.saved import SavedProbe
from probekit.stats.auc import pooled
from probekit.stats.estimate import Estimate
from probekit.stats.targets import Target, balanced_accuracy, r_squared, spearman
from probekit.study.analysis.groups import joined_groups, regrouped
from probekit.study.store.reader import StoredRun

_DIGITS = 12
# What `evaluate` measures, with the least value of each.
_OF_CLASSES = {"auc": 0.0, "balanced_accuracy": 0.0}
_OF_NUMBERS = {"concordance": 0.0, "r_squared": -np.inf, "spearman": -1.0}


def classes_of(run: StoredRun, table: pd.DataFrame) -> list[str] | None:
    """The names of some texts' classes; of two, the negative one first. Numbers have none."""
    about = run.manifest.labels or {}
    if "positive" in about:
        return [about["negative"], about["positive"]]
    return sorted(set(table["label"])) if "classes" in about else None


def marks(table: pd.DataFrame) -> list[set[str]]:
    """What each text is known again by: its wording and its group."""
    texts = zip(table["tokens"], table["group"], strict=True)
    return [{wording_digest(text)[:_DIGITS], digest(group)[:_DIGITS]} for [text], group in texts]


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
    table = run.rollouts.assign(new=list(map(known.isdisjoint, marks(run.rollouts))))
    if not table["new"].any():
        raise InputError(
            f"The probe was trained on every text of {run.path}, or on a group of the same name. "
            "Test it on other texts, or fit it on some data sets only."
        )
    table, rows = regrouped(table, joined_groups(run.states.values(), run.kind)), []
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
            rows.append({"dataset": name, "metric": metric} | interval | sizes)
    return pd.DataFrame(rows)


def _check_labels(run: StoredRun, probe: SavedProbe) -> None:
    theirs, ours = classes_of(run, run.rollouts), probe.classes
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
