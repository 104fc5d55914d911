"""What only a run of texts has: labels of other types, and near copies with opposite labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom
from sklearn.feature_extraction.text import TfidfVectorizer

from probekit.core.records import Json
from probekit.outcomes.answers.statements import words
from probekit.stats.targets import balanced_accuracy, r_squared
from probekit.study.analysis.sample import Sample

_ASKED = 300
"""The most texts whose neighbour is looked up, so that the time grows only with the run."""
_LUCK = 0.01


def describe_target(sample: Sample, scores: np.ndarray) -> Json | None:
    """The probe's further measures, on its out-of-fold scores. None for two labels."""
    target, groups = sample.target, (sample.group, sample.groups)
    if target is None:
        return None
    if not target.classes:
        return {"r_squared": r_squared(target.values, scores, *groups).interval(least=-np.inf)}
    accuracy = balanced_accuracy(target.values, scores.argmax(axis=1), *groups)
    aucs = target.class_aucs(scores, sample.fold, *groups)
    return {
        "balanced_accuracy": accuracy.interval(),
        "classes": [
            {"label": name, "texts": int((target.values == index).sum())} | auc.interval()
            for index, (name, auc) in enumerate(zip(target.classes, aucs, strict=True))
        ],
    }


def can_train(sample: Sample, rows: np.ndarray) -> bool:
    """Whether these rows have different labels, and folds enough to choose a layer without one."""
    labels = sample.outcome if sample.target is None else sample.target.values
    return len(np.unique(labels[rows])) > 1 and len(np.unique(sample.fold[rows])) >= 3


@dataclass(frozen=True)
class Conflicts:
    """How often the most similar text in another fold has another label, and one such pair."""

    share: float
    text: str
    similar: str


def conflicts(sample: Sample, texts: Sequence[str], rng: np.random.Generator) -> Conflicts | None:
    """Find near copies with opposite labels that the folds split, such as negations.

    ``texts`` has one for each row of the sample. The result is None unless similar texts differ in
    their label clearly more often than any two texts do.
    """
    labels = sample.outcome if sample.target is None else sample.target.values
    vectors = TfidfVectorizer(analyzer=lambda text: words(text) or [text]).fit_transform(texts)
    asked = rng.permutation(len(texts))[:_ASKED]
    nearest, similarity = np.zeros(len(asked), dtype=np.intp), np.zeros(len(asked))
    for index, row in enumerate(asked):
        cosines = vectors @ vectors[row].toarray()[0]
        cosines[sample.fold == sample.fold[row]] = -1
        nearest[index], similarity[index] = cosines.argmax(), cosines.max()
    differs = labels[asked] != labels[nearest]
    by_chance = 1 - np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
    if binom.sf(differs.sum() - 1, len(asked), by_chance) > _LUCK:
        return None
    closest = np.where(differs, similarity, -np.inf).argmax()
    return Conflicts(float(differs.mean()), texts[asked[closest]], texts[nearest[closest]])
