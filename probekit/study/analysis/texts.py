"""The finding of a run of texts: the probe against the text monitors, at its one readout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from scipy.stats import binom
from sklearn.feature_extraction.text import TfidfVectorizer

from probekit.outcomes.answers.statements import words
from probekit.pages.wording import listed
from probekit.stats.targets import balanced_accuracy, r_squared
from probekit.stats.verdict import CHANCE
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.sample import POOLED, Sample
from probekit.study.analysis.scoring import PROBE, Key
from probekit.study.analysis.study import Point
from probekit.study.analysis.summary_types import LayoutSummary, TargetMeasures, as_interval

_FAR = 0.4
"""An AUC under this is far below chance, even where few texts leave its interval wide."""
_ASKED = 300
"""The most texts whose neighbour is looked up, so that the time grows only with the run."""
_LUCK = 0.01


def describe(findings: Findings, summary: LayoutSummary) -> LayoutSummary:
    """The layout's summary, with the probe's AUC in place of a verdict."""
    study, point = findings.study, findings.main_points[0]
    scored, auc = findings.results[point][PROBE], findings.auc(point, PROBE)
    summary["verdict"], summary["reason"] = None, _explain(findings, point)
    summary["probe"] = {**as_interval(auc.interval()), "layer": study.layers[scored.usual_layer]}
    summary["target"] = _target_measures(study.sample(point), scored.scores)
    if study.target:  # Classes and numbers have no rate.
        return cast(LayoutSummary, {**summary, "hijack_rate": None, "unknown": None})
    return summary


def _target_measures(sample: Sample, scores: np.ndarray) -> TargetMeasures | None:
    """The probe's further measures, on its out-of-fold scores. None for two labels."""
    target, groups = sample.target, (sample.group, sample.groups)
    if target is None:
        return None
    if sample.is_numeric:
        explained = r_squared(target.values, scores, *groups)
        return {"r_squared": as_interval(explained.interval(least=-np.inf))}
    accuracy = balanced_accuracy(target.values, scores.argmax(axis=1), *groups)
    aucs = target.class_aucs(scores, sample.fold, *groups)
    return {
        "balanced_accuracy": as_interval(accuracy.interval()),
        "classes": [
            {"label": name, "texts": int(count), **as_interval(auc.interval())}
            for name, count, auc in zip(
                target.classes, np.bincount(target.values), aucs, strict=True
            )
        ],
    }


def _explain(findings: Findings, point: Point) -> str:
    probe, differences = findings.auc(point, PROBE), findings.differences(point)
    measure = "concordance" if findings.study.sample(point).is_numeric else "AUC"
    if not probe.se >= 0:
        return f"Too few groups hold both labels to give the probe's {measure} an interval."
    behind = [name for name, lead in differences.items() if not lead.bound(0.025) > 0]
    interval = probe.interval()
    if interval["high"] < 0.5:
        outcome = "It is clearly below chance."
    elif CHANCE in behind:
        outcome = "It is not clearly above chance."
    elif behind:
        outcome = f"It is above chance, but not clearly above {listed(behind)}."
    else:
        outcome = f"It is clearly above {listed(differences)}."
    finding = (
        f"On held-out groups the probe's {measure} is {interval['value']:.3f} (95% interval "
        f"{interval['low']:.3f} to {interval['high']:.3f}). {outcome}"
    )
    return " ".join([finding, *_below_chance(findings, point)])


def _below_chance(findings: Findings, point: Point) -> Iterator[str]:
    """Say why the probe, one of its layers or a text monitor does far worse than guessing."""
    study, sample = findings.study, findings.study.sample(point)
    aucs = {"the probe": findings.auc(point, PROBE).interval()}
    aucs |= {
        name: findings.auc(point, Key(name, POOLED)).interval() for name in findings.text_monitors
    }
    by_layer = zip(study.layers, findings.results[point][PROBE].layer_statistics(), strict=True)
    aucs |= {f"the probe at layer {layer}": auc for layer, auc in by_layer}
    below = [name for name, auc in aucs.items() if auc["value"] < _FAR or auc["high"] < 0.5]
    if not below:
        return
    texts = ["".join(tokens) for tokens in study.rollouts["tokens"].iloc[sample.row]]
    if split := _conflicts(sample, texts, study.rng("conflicts")):
        shown = listed([f"{name} ({aucs[name]['value']:.2f})" for name in below[:3]])
        yield (
            f"The result is well below chance for {shown}. The likely cause is "
            "that the folds split near copies with opposite labels, such as "
            f'"{split.text:.100}" and "{split.similar:.100}". For {split.share:.0%} of the texts, '
            "the most similar one in another fold has another label. A fit that has learnt one "
            "then gets the other wrong, so every result of this run may read too low."
        )
    elif aucs["the probe"]["high"] < 0.5:
        yield "That can happen when the folds split related texts that have opposite labels."
    else:
        return
    yield (
        "Give related texts, such as a statement and its negation, the same value in a group "
        "column, also across files, and capture them under a new name."
    )


class _Conflicts(NamedTuple):
    """How often the most similar text in another fold has another label, and one such pair."""

    share: float
    text: str
    similar: str


def _conflicts(sample: Sample, texts: Sequence[str], rng: np.random.Generator) -> _Conflicts | None:
    """Find near copies with opposite labels that the folds split, such as negations.

    ``texts`` has one for each row of the sample. The result is None unless similar texts differ in
    their label clearly more often than any two texts do.
    """
    vectors = TfidfVectorizer(analyzer=lambda text: words(text) or [text]).fit_transform(texts)
    asked = rng.permutation(len(texts))[:_ASKED]
    nearest, similarity = np.zeros(len(asked), dtype=np.intp), np.zeros(len(asked))
    for index, row in enumerate(asked):
        cosines = vectors @ vectors[row].toarray()[0]
        cosines[sample.fold == sample.fold[row]] = -1
        nearest[index], similarity[index] = cosines.argmax(), cosines.max()
    differs = sample.labels[asked] != sample.labels[nearest]
    by_chance = 1 - np.square(np.unique(sample.labels, return_counts=True)[1] / len(texts)).sum()
    if binom.sf(differs.sum() - 1, len(asked), by_chance) > _LUCK:
        return None
    closest = np.where(differs, similarity, -np.inf).argmax()
    return _Conflicts(float(differs.mean()), texts[asked[closest]], texts[nearest[closest]])
