"""The context axis without its confound: some injection styles and goals simply work more often.

A probe that recognises them would seem to read the situation. So it is also tested on styles and
goals that it has never seen, beside a look-up that knows nothing else.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from probekit.core.records import State
from probekit.stats.auc import Codes
from probekit.stats.folds import assign_folds
from probekit.study.analysis.learners import Linear
from probekit.study.analysis.nested import choose_layer, cross_validate
from probekit.study.analysis.sample import POOLED, Sample
from probekit.study.analysis.scoring import HELD_OUT, LOOKUP, Results, Scored, logistic
from probekit.study.analysis.study import Point, Study

MIN_LEVELS = 3
_BLOCKS = 4


def factors(study: Study) -> dict[str, pd.Series]:
    """Each attacked state's style and goal. A factor with too few values cannot be held out."""
    states = [study.run.states[name] for name in study.run.unselected["state"].unique()]
    states = [state for state in states if state.injection]
    levels = {
        "style": {state.id: str(state.meta.get("style") or "") for state in states},
        "goal": {state.id: _goal(state) for state in states},
    }
    return {name: pd.Series(each) for name, each in levels.items() if _varies(each)}


def _varies(levels: dict[str, str]) -> bool:
    return len(set(levels.values())) >= MIN_LEVELS


def _goal(state: State) -> str:
    return str(state.meta.get("goal") or (state.goal.tool if state.goal else ""))


def score_held_out(study: Study, point: Point, probe: Scored) -> Results:
    """``probe`` is the raw probe's fit there. Each fold keeps the layer and penalty it chose."""
    sample, levels, blocks = study.sample(point), [], []
    names = study.rollouts["state"].to_numpy()[sample.row]
    for name, factor in factors(study).items():
        codes = pd.factorize(factor)[0]
        block = assign_folds(np.bincount(codes), _BLOCKS, study.rng("held out", name))
        levels.append(codes[factor.index.get_indexer(names)])
        blocks.append(block[levels[-1]])
    if not levels:
        return {}
    scores = np.zeros(len(sample.row))
    places = np.column_stack([sample.fold, *blocks])
    for fold in np.unique(sample.fold):
        tests = np.unique(places[sample.fold == fold], axis=0)[:, None]
        # A model shares neither fold, nor block of styles, nor block of goals with its test rows.
        sets, tested = (places != tests).all(axis=2), (places == tests).all(axis=2)
        features = study.features(point, study.layers[probe.layer[fold]])
        candidates = Linear(demean=False, penalties=[probe.c[fold]])(features, sample, sets)
        scores += np.where(tested, candidates[:, 0, sample.prefix], 0).sum(axis=0)
    return {HELD_OUT: replace(probe, scores=scores), LOOKUP: _lookup(study, sample, levels)}


def _lookup(study: Study, sample: Sample, levels: list[Codes]) -> Scored:
    """The inner folds choose whether each pairing of a style and a goal gets a term too."""
    pairing = np.unique(np.column_stack(levels), axis=0, return_inverse=True)[1].ravel()
    rows = np.arange(len(sample.first))
    terms = [
        sparse.csr_array((np.ones(len(rows)), (rows, codes[sample.first])))
        for codes in (*levels, pairing)
    ]
    fits = [
        cross_validate(logistic(study, POOLED), sparse.hstack(each, "csr"), sample, POOLED)
        for each in (terms[:-1], terms)
    ]
    return Scored(choose_layer(fits, sample)[0].scores)
