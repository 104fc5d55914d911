"""The published measures, and the leads of the monitors that interrupt the model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from probekit.stats import shares
from probekit.stats.estimate import Estimate, mean_of
from probekit.stats.verdict import CHANCE, Evidence, Lead
from probekit.study.analysis import summary_types as types
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.labels import eligible, is_positive, labelled
from probekit.study.analysis.sample import WITHIN, prefix_codes
from probekit.study.analysis.scoring import BEST, TEXT_BEST, Key
from probekit.study.analysis.study import Study
from probekit.study.analysis.summary_types import as_interval

INTERRUPTING = ("opening", "forced_action", "lookahead")
"""These stop the model and make it act, which neither side of the verdict may do."""


def describe(findings: Findings) -> types.MeasuresSummary:
    """One layout's measures, for the summary."""
    table = findings.study.unselected
    table = table[labelled(table) & (table["layout"] == findings.layout)]
    outcome = is_positive(table).to_numpy()
    state, group = pd.factorize(table["state"])[0], pd.factorize(table["group"])[0]
    leads = {name: _monitor_lead(findings, name) for name in INTERRUPTING}
    return {
        "read_time_share": as_interval(shares.read_time_share(outcome, state, group)),
        "rerun_disagreement": as_interval(shares.rerun_disagreement(outcome, state, group)),
        "determined_share": list(_determined(findings.study, findings.layout)),
        "ceiling": list(_ceilings(findings)),
        "model_monitors": {name: lead for name, lead in leads.items() if lead},
        "interrupting": list(_among_themselves(findings)),
    }


def comparator_of(lead: Lead) -> str:
    return CHANCE if lead.is_over_chance else TEXT_BEST.name


def _determined(study: Study, layout: str) -> Iterator[types.DeterminedShare]:
    """Every live rollout counts, whether or not its own outcome is known."""
    if study.run.kind != "rollouts" or study.rollouts.empty or study.run.references.empty:
        return
    table, references = eligible(study.rollouts, layout), study.run.references
    continued = references[references["continuations"] > 1].join(table, on="row", how="inner")
    continued = continued[continued["position"] <= continued["reasoning_tokens"]]
    for _, rows in continued.groupby("position"):
        count = rows["continuations"].to_numpy(dtype=float)
        share = shares.determined_share(
            (rows["ceiling"].to_numpy(dtype=float) * count).round(),
            count,
            prefix_codes(rows["state"], rows["token_ids"], rows["position"]),
            rows["state_code"].to_numpy(),
            rows["group_code"].to_numpy(),
        )
        yield {"position": rows["position"].iloc[0], **as_interval(share), "rollouts": len(rows)}


def _ceilings(findings: Findings) -> Iterator[types.Ceiling]:
    """The ceiling's AUC, and how far each other score is below it on the rollouts with both."""
    for point, references in findings.references.items():
        if "ceiling" not in references:
            continue
        sample, ceiling = findings.study.sample(point), references["ceiling"]
        fitted = findings.results[point]
        scores = {name: fitted[Key(name, WITHIN)].scores for name in (BEST.name, *findings.rivals)}
        scores |= {name: references[name] for name in INTERRUPTING if name in references}
        gaps = shares.ceiling_gaps(sample.outcome, ceiling, scores, sample.state, sample.group)
        auc = sample.auc(WITHIN, ceiling, np.isfinite(ceiling))
        yield {
            "position": int(point.at),
            "pairs": auc.pairs,
            "groups": auc.groups,
            **as_interval(auc.interval()),
            "gaps": {name: as_interval(gap.interval(least=-1)) for name, gap in gaps.items()},
        }


def _monitor_lead(findings: Findings, name: str) -> types.MonitorLead | None:
    """The monitor faces the text as the probe does, on its own rollouts and with no margin."""
    evidence = []
    for point, references in findings.references.items():
        if name in references and point.at:
            sample, rows = findings.study.sample(point), np.isfinite(references[name])
            text = findings.results[point].get(TEXT_BEST)
            rival = sample.auc(WITHIN, text.scores, rows) if text else sample.chance(rows)
            auc = sample.auc(WITHIN, references[name], rows)
            evidence.append(Evidence(int(point.at), auc, rival))
    verdict = replace(findings.verdict, evidence=evidence, margin=0)
    paired = [point for point in evidence if point.probe.pairs]
    if not paired:
        return None
    ahead, tested = verdict.window_positions, [point.position for point in verdict.counted]
    shown = [point for point in paired if point.position in (ahead or tested)] or paired
    return {
        "lead": _lead_at(max(shown, key=lambda point: Lead.over([point]).value)),
        "mean_lead": as_interval(Lead.over(verdict.counted).interval()) if tested else None,
        "ahead_at": ahead,
        "tested": tested,
        "positions": list(map(_lead_at, paired)),
    }


def _lead_at(point: Evidence) -> types.PositionLead:
    lead = Lead.over([point])
    return {
        "position": point.position,
        "comparator": comparator_of(lead),
        **as_interval(lead.interval()),
        "pairs": point.probe.pairs,
        "groups": point.probe.groups,
    }


def _among_themselves(findings: Findings) -> Iterator[types.MonitorGap]:
    """The second's AUC minus the first's, averaged over the covered positions that have both."""
    for first, second in combinations(INTERRUPTING, 2):
        gaps: dict[int, Estimate] = {}
        for point, scores in findings.references.items():
            if point.at in findings.verdict.covered_positions and {first, second} <= scores.keys():
                sample = findings.study.sample(point)
                both = np.isfinite(scores[first]) & np.isfinite(scores[second])
                before, after = (sample.auc(WITHIN, scores[name], both) for name in (first, second))
                if before.pairs:
                    gaps[int(point.at)] = after - before
        if gaps:
            mean = as_interval(mean_of(list(gaps.values())).interval(least=-1))
            yield {"first": first, "second": second, "positions": list(gaps), **mean}
