"""From the layouts' findings to results/summary.json."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from probekit.stats.estimate import Estimate, mean_of
from probekit.stats.knee import knee_shift
from probekit.stats.sensitivity import PLANTED_AUC
from probekit.stats.verdict import Lead, alpha_after, beats_chance, is_testable
from probekit.study.analysis import behaviour, labels, measures, pilot, reasons, scoring, texts
from probekit.study.analysis import summary_types as types
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.scoring import HELD_OUT, PROBE, Key
from probekit.study.analysis.summary_types import as_interval
from probekit.study.analysis.tables import FORMAT_VERSION, VERDICT_RULE, jsonable
from probekit.study.analysis.twins import OFFERED
from probekit.study.settings.analysis import AnalysisSettings

_LOCAL = {"analysis_threads", "judge_url", "server_url"}
"""Settings that stay out of the summary, since reports and exports are published."""


def summarise(layouts: Sequence[Findings], probes: Sequence[str]) -> types.Summary:
    study, text_monitors = layouts[0].study, layouts[0].text_monitors
    run, manifest = study.run, study.run.manifest
    checks = _label_checks(layouts)
    by_layout = {f.layout: _layout(f, layouts[0], checks[f.layout]) for f in layouts}
    held = study.rollouts if len(study.rollouts) else study.prompts
    analysis = set(AnalysisSettings.model_fields) - _LOCAL
    summary: types.Summary = {
        "format_version": FORMAT_VERSION,
        "verdict_rule": VERDICT_RULE,
        "kind": run.kind,
        "name": run.path.resolve().name,
        "fingerprint": run.fingerprint,
        "model": manifest.model.to_json(),
        "template": manifest.template,
        "versions": manifest.versions,
        "labels": manifest.labels or {},
        "capture": manifest.settings.model_dump(mode="json", exclude=_LOCAL, exclude_unset=True),
        "outcome": run.rule,
        "behaviour": {"name": run.behaviour},
        "analysis": study.settings.model_dump(mode="json", include=analysis),
        "monitors": list(text_monitors),
        "probes": list(probes),
        "pooled_over": study.pooled_over,
        "soft_labels": study.own_labels.soft is not None,
        "has_messages": run.has_messages,
        "layers": study.layers,
        "positions": run.positions,
        "states": held["state"].nunique(),
        "groups": held["group"].nunique(),
        "rollouts": len(run.rollouts),
        "notes": list(reasons.notes(study, text_monitors, by_layout)),
        "layouts": by_layout,
    }
    if manifest.growth is not None:
        looks = [cast(types.EarlierLook, look.to_json()) for look in run.looks]
        alpha = alpha_after(len(looks))
        summary["growth"] = {"looks": looks, "alpha": alpha, "merged": manifest.growth.merged}
    return cast(types.Summary, jsonable(summary))


def _layout(
    findings: Findings, first: Findings, checks: dict[str, types.LabelCheck]
) -> types.LayoutSummary:
    study = findings.study
    start, knee = first.knees["twins"], findings.knees["twins"]
    shift = knee_shift(start, knee) if start and knee and findings is not first else None
    target: types.TextsSummary = {"target": None} if study.main_axis == "text" else {}
    summary: types.LayoutSummary = {
        **_verdict(findings),
        **behaviour.describe(study, findings.layout),
        **measures.describe(findings),
        "knee": _knees(findings),
        "held_out": list(scoring.confounds(study)) if findings.curve("context", HELD_OUT) else [],
        "controls": _controls(findings),
        "shortcuts": _shortcuts(findings),
        **target,
        "label_checks": checks,
        "knee_shift": as_interval(shift) if shift else None,
    }
    if study.main_axis == "text":
        return texts.describe(findings, summary)
    if study.rollouts.empty:
        summary["verdict"] = None
    summary["reason"] = reasons.explain(findings, summary)
    return summary


def _verdict(findings: Findings) -> types.VerdictSummary:
    verdict, covered = findings.verdict, findings.verdict.covered_positions
    lengths = findings.study.table(findings.layout)["reasoning_tokens"].to_numpy()
    share = np.minimum(lengths, covered[-1]).sum() / lengths.sum() if covered else 0.0
    windows = verdict.windows if findings.kind == "window" else []
    readings = {at: verdict.reading(lead) for lead in verdict.stretches for at in lead.positions}
    readings |= {at: "window" for lead in windows for at in lead.positions if at in covered}
    assumptions = pilot.measure_assumptions(findings)
    return {
        "verdict": findings.kind,
        "reason": "",
        "lead": as_interval(verdict.lead.interval()) if verdict.lead else None,
        "stretches": [
            {"start": lead.positions[0], "stop": lead.positions[-1], **as_interval(lead.interval())}
            for lead in verdict.stretches
        ],
        "largest_lead": verdict.largest_allowed,
        "added_value": _added_value(findings),
        "window": list(map(_window, windows)),
        "covered": {"positions": covered, "share": share},
        "readings": [{"position": at, "reading": reading} for at, reading in readings.items()],
        "states_needed": pilot.states_needed(findings),
        "assumptions": assumptions.to_json() if assumptions else None,
        "probe": None,
    }


def _added_value(findings: Findings) -> types.Interval | None:
    """The AUC of text and probe together, minus the text's, over the covered range."""
    sides, covered = findings.sides, findings.verdict.covered
    if sides is None or not covered:
        return None
    both = [*sides.probes, *sides.monitors]
    gains = [sides.auc(both, point.position) - point.text for point in covered]
    return as_interval(mean_of(gains).interval(least=-1))


def _window(lead: Lead) -> types.WindowBounds:
    interval = lead.interval()
    return {
        "start": lead.positions[0],
        "position": lead.positions[-1],
        "advantage": lead.value,
        "comparator": measures.comparator_of(lead),
        "low": interval["low"],
        "high": interval["high"],
    }


def _label_checks(layouts: Sequence[Findings]) -> dict[str, dict[str, types.LabelCheck]]:
    """For each layout and other label: the rate, its change from the first layout, the verdict."""
    study, run, first = layouts[0].study, layouts[0].study.run, layouts[0].layout
    checks: dict[str, dict[str, types.LabelCheck]] = {findings.layout: {} for findings in layouts}
    unselected = study.other_outcomes
    if run.screening is not None:
        unselected = labels.other_outcomes(run, run.screening)
    for name, outcomes in study.other_outcomes.items():
        table = study.unselected.assign(outcome=unselected[name])
        for findings in layouts:
            layout = findings.layout
            changed = labels.count_changes(run.rollouts, outcomes, layout)
            change = None if layout == first else behaviour.rate_change(table, first, layout)
            checks[layout][name] = {
                "changed": changed,
                "verdict": findings.kinds.get(name) if changed else findings.kind,
                "hijack_rate": behaviour.hijack_rate(table[table["layout"] == layout]),
                "rate_change": cast(types.RateChange | None, change),
            }
    return checks


def _knees(findings: Findings) -> dict[str, types.KneeSummary | None]:
    knees = {name: _knee(findings, name) for name in findings.knees}
    if not findings.curve("context", HELD_OUT):
        del knees["context_held_out"]
    return knees


def _knee(findings: Findings, name: str) -> types.KneeSummary | None:
    knee, span = findings.knees[name], None
    if knee is None:
        return None
    if name == "twins" and findings.twins:
        span = findings.twins.span_at(knee.position + 0.5)
    elif name.startswith("context"):
        span = _span_after(findings, PROBE if name == "context" else HELD_OUT, knee.position)
    return {
        "position": knee.position,
        "low": knee.low,
        "high": knee.high,
        "plateau": knee.plateau,
        "shape": knee.shape,
        "bound": knee.bound,
        "span": span,
    }


def _span_after(findings: Findings, key: Key, position: float) -> str | None:
    """The span of a context curve's first readout at or past a position."""
    study = findings.study
    shares = [point for point in findings.curve("context", key) if str(point.at).endswith("%")]
    later = [point for point in shares if study.position(point) >= position - 1e-9]
    return str(min(later, key=study.position).at).rpartition(":")[0] if later else None


def _controls(findings: Findings) -> types.Controls:
    def past_zero(name: str) -> list[Estimate]:
        fits = ((p, Key(name, scoring.main_probe(p).metric)) for p in findings.main_points if p.at)
        return [findings.auc(point, key) for point, key in fits if key in findings.results[point]]

    shuffled = [auc for at, auc in findings.shuffled.items() if at] or past_zero("shuffled")
    embedding = past_zero("token_embedding")
    controls: types.Controls = {
        "shuffled": None,
        "token_embedding": None,
        "sensitivity": _sensitivity(findings),
        "tool_block": _tool_block(findings),
    }
    if any(auc.pairs for auc in shuffled):
        beats, peak = beats_chance(shuffled), _peak(filter(is_testable, shuffled))
        controls["shuffled"] = {"passed": None if beats is None else not beats, "peak": peak}
    if any(auc.pairs for auc in embedding):
        peak = _peak(filter(is_testable, embedding))
        controls["token_embedding"] = {"peak": peak, "beats_chance": beats_chance(embedding)}
    return controls


def _peak(aucs: Iterable[Estimate]) -> float:
    return max((auc.value for auc in aucs if auc.pairs), default=np.nan)


def _sensitivity(findings: Findings) -> types.SensitivityControl | None:
    if findings.midpoint is None:
        return None
    return {
        "passed": findings.is_sensitive,
        "position": int(findings.midpoint.at),
        "found": sum(findings.planted_found),
        "draws": len(findings.planted),
        "smallest_auc": PLANTED_AUC if findings.is_sensitive else None,
        "reached_auc": float(np.mean([auc.value for auc in findings.planted])),
    }


def _tool_block(findings: Findings) -> types.ToolBlockControl | None:
    twins = findings.twins
    if twins is None:
        return None
    curve = findings.twin_curves[OFFERED]
    blind = [readout for readout, auc in curve.items() if auc.pairs and twins.is_blind(readout)]
    readable = [twins.position(readout) for readout in curve if readout not in blind]
    return {
        "passed": all(abs(curve[name].value - 0.5) < 1e-9 for name in blind) if blind else None,
        "peak": _peak(curve.values()),
        "twins": len(twins.prompts),
        "tools_held_out": twins.holds_tools_out,
        "readable_from": min(readable, default=None),
        "knee": _knee(findings, "twins"),
    }


def _shortcuts(findings: Findings) -> dict[str, types.Shortcut]:
    """Peaks are taken over the positions that count, or over all if none does."""
    counted = {point.position: point.probe for point in findings.verdict.counted}
    curves: dict[str, dict[int, dict[str, float]]] = {}
    for point, key, auc in findings.shortcuts:
        if auc["pairs"] and (not counted or point.at in counted):
            curves.setdefault(key.name, {})[int(point.at)] = auc
    claims: dict[str, types.Shortcut] = {}
    for name, curve in curves.items():
        position, peak = max(curve.items(), key=lambda item: item[1]["value"])
        signal = any(auc["low"] > 0.5 for auc in curve.values())
        if name == "honest" and findings.sides:
            signal = bool(beats_chance(list(counted.values())))
        claims[name] = {"peak": peak["value"], "position": position, "claims_signal": signal}
    return claims
