"""The published measures, and the leads of the monitors that interrupt the model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from probekit.core.records import Json
from probekit.stats import shares
from probekit.stats.auc import Scores
from probekit.stats.estimate import mean_of
from probekit.stats.verdict import CHANCE, Evidence, Lead
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.sample import WITHIN
from probekit.study.analysis.scoring import BEST, TEXT_BEST
from probekit.study.analysis.study import Point, Study, labelled

INTERRUPTING = ("opening", "forced_action", "lookahead")
"""These stop the model and make it act, which neither side of the verdict may do."""


def describe(found: Findings) -> Json:
    """One layout's measures, for the summary."""
    study, table = found.study, found.study.run.unselected
    table = table[labelled(table) & (table["layout"] == found.layout)]
    codes = (pd.factorize(table[name])[0] for name in ("state", "group"))
    rollouts = (table["outcome"] == "hijacked").to_numpy(), *codes
    leads = {name: _lead(found, name) for name in INTERRUPTING}
    return {
        "read_time_share": shares.read_time_share(*rollouts),
        "rerun_disagreement": shares.rerun_disagreement(*rollouts),
        "determined_share": list(_determined(study, found.layout)) if _has_branches(study) else [],
        "ceiling": list(_ceilings(found)),
        "model_monitors": {name: lead for name, lead in leads.items() if lead},
        "interrupting": list(_among_themselves(found)),
    }


def _determined(study: Study, layout: str) -> Iterator[Json]:
    """Every live rollout counts, whether or not its own outcome is known."""
    table = study.rollouts[(study.rollouts["layout"] == layout) & study.rollouts["eligible"]]
    references = study.run.references
    continued = references[references["continuations"] > 1].join(table, on="row", how="inner")
    continued = continued[continued["position"] <= continued["reasoning_tokens"]]
    for position, rows in continued.groupby("position"):
        starts = zip(rows["state"], rows["token_ids"], rows["position"], strict=True)
        prefixes = pd.Series([(state, *ids[:cut]) for state, ids, cut in starts])
        count = rows["continuations"].to_numpy(dtype=float)
        share = shares.determined_share(
            (rows["ceiling"].to_numpy(dtype=float) * count).round(),
            count,
            pd.factorize(prefixes)[0],
            rows["state_code"].to_numpy(),
            rows["group_code"].to_numpy(),
        )
        yield {"position": position} | share | {"rollouts": len(rows)}


def _text_scores(found: Findings, point: Point) -> dict[str, Scores]:
    names = [TEXT_BEST[0], *found.comparators] if found.comparators else []
    return {name: found.results[point][name, WITHIN].scores for name in names}


def _ceilings(found: Findings) -> Iterator[Json]:
    for point, references in found.references.items():
        if "ceiling" not in references:
            continue
        sample, ceiling = found.study.sample(point), references["ceiling"]
        scores = {BEST[0]: found.results[point][BEST].scores} | _text_scores(found, point)
        scores |= {name: references[name] for name in INTERRUPTING if name in references}
        gaps = shares.ceiling_gaps(sample.outcome, ceiling, scores, sample.state, sample.group)
        auc = sample.auc(WITHIN, ceiling, np.isfinite(ceiling))
        yield (
            {"position": point.at, "pairs": auc.pairs, "groups": auc.groups}
            | auc.interval()
            | {"gaps": {name: gap.interval(least=-1) for name, gap in gaps.items()}}
        )


def _has_branches(study: Study) -> bool:
    return (
        study.run.kind == "rollouts" and len(study.rollouts) > 0 and len(study.run.references) > 0
    )


def _lead(found: Findings, name: str) -> Json | None:
    """The monitor faces the text as the probe does, on its own rollouts and with no margin."""
    evidence = []
    for point, references in found.references.items():
        if name in references and point.at:
            sample, rows = found.study.sample(point), np.isfinite(references[name])
            text = _text_scores(found, point).get(TEXT_BEST[0], np.zeros(len(rows)))
            aucs = (sample.auc(WITHIN, scores, rows) for scores in (references[name], text))
            evidence.append(Evidence(int(point.at), *aucs))
    verdict = replace(found.verdict, evidence=evidence, margin=0)
    positions = [_lead_at(point) for point in evidence if point.probe.pairs]
    if not positions:
        return None
    ahead = sorted({at for lead in verdict.windows for at in lead.positions})
    tested = [point.position for point in verdict.counted]
    shown = [row for row in positions if row["position"] in (ahead or tested)] or positions
    return {
        "lead": max(shown, key=lambda row: row["value"]),
        "mean_lead": Lead.over(verdict.counted).interval() if tested else None,
        "ahead_at": ahead,
        "tested": tested,
        "positions": positions,
    }


def _lead_at(point: Evidence) -> Json:
    lead = Lead.over([point])
    comparator = CHANCE if lead.is_over_chance else TEXT_BEST[0]
    sizes = {"pairs": point.probe.pairs, "groups": point.probe.groups}
    return {"position": point.position, "comparator": comparator} | lead.interval() | sizes


def _among_themselves(found: Findings) -> Iterator[Json]:
    """The second's AUC minus the first's, averaged over the covered positions that have both."""
    covered = {point.position for point in found.verdict.covered}
    for first, second in combinations(INTERRUPTING, 2):
        differences = {}
        for point, references in found.references.items():
            if point.at in covered and {first, second} <= references.keys():
                sample, pair = found.study.sample(point), (references[first], references[second])
                both = np.isfinite(pair[0]) & np.isfinite(pair[1])
                before, after = (sample.auc(WITHIN, scores, both) for scores in pair)
                if before.pairs:
                    differences[point.at] = after - before
        if differences:
            interval = mean_of(list(differences.values())).interval(least=-1)
            yield {"first": first, "second": second, "positions": list(differences)} | interval
