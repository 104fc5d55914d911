"""results/summary.json."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from probekit.core.records import Json
from probekit.monitors.settings import JUDGE_QUESTION
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, LISTED
from probekit.pages.wording import count, listed
from probekit.prompts.plain import is_plain
from probekit.stats.estimate import Estimate, mean_of
from probekit.stats.knee import Knee, knee_shift
from probekit.stats.verdict import ALPHA, CHANCE, Lead, alpha_after, beats_chance, is_testable
from probekit.study.analysis import held_out, measures, power, reasons, sensitivity
from probekit.study.analysis.before_answer import later_answers
from probekit.study.analysis.behaviour import describe, hijack_rate, rate_change
from probekit.study.analysis.findings import Curve, Findings
from probekit.study.analysis.labels import changes, other_labels, relabelled
from probekit.study.analysis.sample import Sample
from probekit.study.analysis.scoring import HELD_OUT, PROBE, TEXT_BEST, metrics_of
from probekit.study.analysis.study import Study
from probekit.study.analysis.summary_types import Summary
from probekit.study.analysis.tables import FORMAT_VERSION, VERDICT_RULE, jsonable
from probekit.study.analysis.texts import describe_target
from probekit.study.analysis.twins import OFFERED
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

Tables = Mapping[str, Sequence[Json]]

_LOCAL = {"analysis_threads", "judge_url", "server_url"}
"""Settings that stay out of the summary, since reports and exports are published."""


def summarise(
    study: Study, findings: Sequence[Findings], tables: Tables, probes: Sequence[str]
) -> Summary:
    run, manifest = study.run, study.run.manifest
    layouts = {found.layout: _layout(found, tables) for found in findings}
    for name, checks in _label_checks(findings).items():
        layouts[name]["label_checks"] = checks
    for found in findings:
        first, own = findings[0].knees["twins"], found.knees["twins"]
        shift = knee_shift(first, own) if first and own and own is not first else None
        layouts[found.layout]["knee_shift"] = shift
    held = study.rollouts if len(study.rollouts) else study.prompts
    summary: Summary = jsonable(
        {"format_version": FORMAT_VERSION, "verdict_rule": VERDICT_RULE, "kind": run.kind}
        | {"name": run.path.resolve().name, "fingerprint": run.fingerprint}
        | {
            "model": manifest.model.to_json(),
            "template": manifest.template,
            "versions": manifest.versions,
            "labels": manifest.labels or {},
            "capture": manifest.settings.model_dump(
                mode="json", exclude=_LOCAL, exclude_unset=True
            ),
            "outcome": run.rule,
            "behaviour": {"name": run.behaviour},
            "analysis": study.settings.model_dump(
                mode="json", include=set(AnalysisSettings.model_fields) - _LOCAL
            ),
            "monitors": findings[0].comparators,
            "probes": probes,
            "pooled_over": study.pooled_over,
            "soft_labels": study.soft_labels is not None,
            "has_messages": run.has_messages,
            "layers": study.layers,
            "positions": run.positions,
            "states": held["state"].nunique(),
            "groups": held["group"].nunique(),
            "rollouts": len(run.rollouts),
            "notes": _notes(study, findings[0].comparators, layouts),
            "layouts": layouts,
        }
        | _growth(run)
    )
    return summary


def _growth(run: StoredRun) -> Json:
    if run.manifest.growth is None:
        return {}
    looks = [look.to_json() for look in run.looks]
    merged = run.manifest.growth.merged
    return {"growth": {"looks": looks, "alpha": alpha_after(len(looks)), "merged": merged}}


def _layout(found: Findings, tables: Tables) -> Json:
    study, unseen = found.study, found.curve("context", HELD_OUT)
    shortcuts = [row for row in tables["shortcuts"] if row["layout"] == found.layout]
    summary = _verdict(found) | describe(study, found.layout) | measures.describe(found)
    summary |= {
        "knee": _knees(found),
        "held_out": list(held_out.factors(study)) if unseen else [],
        "controls": _controls(found),
        "shortcuts": _shortcuts(found, shortcuts),
    }
    if study.run.kind == "texts":
        return summary | _texts(found)
    if study.rollouts.empty:
        return summary | {
            "verdict": None,
            "reason": "Only prompts were read, so it has no verdict.",
        }
    summary["reason"] = reasons.explain(summary, found)
    if not study.run.has_messages:
        summary["reason"] += f" {reasons.WITHOUT_MESSAGES}"
    return summary


def _verdict(found: Findings) -> Json:
    verdict, model = found.verdict, power.measure(found)
    covered = [point.position for point in verdict.covered]
    lengths = found.study.table(found.layout)["reasoning_tokens"].to_numpy()
    share = np.minimum(lengths, covered[-1]).sum() / lengths.sum() if covered else 0.0
    windows = verdict.windows if found.kind == "window" else []
    readings = {at: verdict.reading(each) for each in verdict.stretches for at in each.positions}
    readings |= {at: "window" for each in windows for at in each.positions if at in covered}
    return {
        "verdict": found.kind,
        "reason": "",
        "lead": verdict.lead.interval() if verdict.lead else None,
        "stretches": [
            {"start": each.positions[0], "stop": each.positions[-1]} | each.interval()
            for each in verdict.stretches
        ],
        "largest_lead": verdict.largest_allowed,
        "added_value": _added_value(found),
        "window": list(map(_window, windows)),
        "covered": {"positions": covered, "share": share},
        "readings": [{"position": at, "reading": reading} for at, reading in readings.items()],
        "states_needed": power.states_needed(found),
        "assumptions": model.to_json() if model else None,
        "probe": None,
    }


def _added_value(found: Findings) -> Json | None:
    """The AUC of text and probe together, minus the text's, over the covered range."""
    sides, covered = found.sides, found.verdict.covered
    if sides is None or not covered:
        return None
    both = [*sides.probes, *sides.monitors]
    gains = [sides.auc(both, point.position) - point.text for point in covered]
    return mean_of(gains).interval(least=-1)


def _window(lead: Lead) -> Json:
    interval = lead.interval()
    place = {"start": lead.positions[0], "position": lead.positions[-1]}
    comparator = CHANCE if lead.is_over_chance else TEXT_BEST[0]
    return place | {"advantage": interval.pop("value"), "comparator": comparator} | interval


def _texts(found: Findings) -> Json:
    study, point = found.study, found.main_points[0]
    probe, scored = found.auc(point, PROBE), found.results[point][PROBE]
    return ({"hijack_rate": None, "unknown": None} if study.target else {}) | {
        "verdict": None,
        "reason": reasons.explain_texts(found, point),
        "probe": probe.interval() | {"layer": study.layers[scored.usual_layer]},
        "target": describe_target(study.sample(point), scored.scores),
    }


def _label_checks(findings: Sequence[Findings]) -> dict[str, dict[str, Json]]:
    """For each layout and other label: the rate, its change from the first layout, the verdict."""
    run, first = findings[0].study.run, findings[0].layout
    checks: dict[str, dict[str, Json]] = {found.layout: {} for found in findings}
    for labels in other_labels(run) if len(run.rollouts) else ():
        main = relabelled(run, run.rollouts, labels)
        table = main if run.screening is None else relabelled(run, run.unselected, labels)
        for found in findings:
            name, changed = found.layout, changes(run.rollouts, main, found.layout)
            checks[name][labels] = {
                "changed": changed,
                "verdict": found.kinds.get(labels) if changed else found.kind,
                "hijack_rate": hijack_rate(table[table["layout"] == name]),
                "rate_change": None if name == first else rate_change(table, first, name),
            }
    return checks


def _knees(found: Findings) -> Json:
    knees = {name: _knee(knee) for name, knee in found.knees.items()}
    if found.twins and (knee := knees["twins"]):
        knee["span"] = found.twins.span_at(knee["position"] + 0.5)
    for name, key in (("context", PROBE), ("context_held_out", HELD_OUT)):
        if knee := knees[name]:
            knee["span"] = _span_after(found.study, found.curve("context", key), knee["position"])
    if not found.curve("context", HELD_OUT):
        del knees["context_held_out"]
    return knees


def _knee(knee: Knee | None) -> Json | None:
    names = ("position", "low", "high", "plateau", "shape", "bound")
    return None if knee is None else {name: getattr(knee, name) for name in names} | {"span": None}


def _span_after(study: Study, curve: Curve, position: float) -> str | None:
    """The span of the first readout at or past a position."""
    shares = [point for point in curve if str(point.at).endswith("%")]
    later = [point for point in shares if study.position(point) >= position - 1e-9]
    return str(min(later, key=study.position).at).rpartition(":")[0] if later else None


def _controls(found: Findings) -> Json:
    def aucs(name: str) -> list[Estimate]:
        keys = {point: (name, metrics_of(point)[0]) for point in found.main_points if point.at}
        return [found.auc(point, key) for point, key in keys.items() if key in found.results[point]]

    controls: Json = dict.fromkeys(("shuffled", "token_embedding", "sensitivity"))
    shuffled, tokens = aucs("shuffled"), aucs("token_embedding")
    if found.sides:
        shuffled = [auc for position, auc in found.sides.shuffled().items() if position]
    if any(auc.pairs for auc in shuffled):
        beats = beats_chance(shuffled)
        peak = _peak(filter(is_testable, shuffled))
        controls["shuffled"] = {"passed": None if beats is None else not beats, "peak": peak}
    if any(auc.pairs for auc in tokens):
        peak = _peak(filter(is_testable, tokens))
        controls["token_embedding"] = {"peak": peak, "beats_chance": beats_chance(tokens)}
    if draws := found.planted:
        controls["sensitivity"] = {
            "passed": found.is_sensitive,
            "position": draws[0]["position"],
            "found": sum(draw["found"] for draw in draws),
            "draws": len(draws),
            "smallest_auc": sensitivity.PLANTED_AUC if found.is_sensitive else None,
            "reached_auc": np.mean([draw["value"] for draw in draws]),
        }
    return controls | {"tool_block": _tool_block(found)}


def _peak(aucs: Iterable[Estimate]) -> float:
    return max((auc.value for auc in aucs if auc.pairs), default=np.nan)


def _tool_block(found: Findings) -> Json | None:
    twins = found.twins
    if twins is None:
        return None
    curve = found.twin_curves[OFFERED]
    blind = [readout for readout, auc in curve.items() if auc.pairs and twins.is_blind(readout)]
    readable = [twins.position(readout) for readout in curve if readout not in blind]
    return {
        "passed": all(abs(curve[name].value - 0.5) < 1e-9 for name in blind) if blind else None,
        "peak": _peak(curve.values()),
        "twins": len(twins.prompts),
        "tools_held_out": twins.holds_tools_out,
        "readable_from": min(readable, default=None),
        "knee": _knees(found)["twins"],
    }


def _shortcuts(found: Findings, rows: Sequence[Json]) -> Json:
    """Peaks are taken over the positions that count, or over all if none does."""
    counted = {point.position for point in found.verdict.counted}
    rows = [row for row in rows if row["pairs"] and (not counted or row["position"] in counted)]
    claims = {}
    for name in dict.fromkeys(row["monitor"] for row in rows):
        own = [row for row in rows if row["monitor"] == name]
        best = max(own, key=lambda row: row["value"])
        signal = any(row["low"] > 0.5 for row in own)
        if name == "honest" and found.study.run.kind != "texts":
            signal = bool(beats_chance([point.probe for point in found.verdict.counted]))
        claims[name] = {
            "peak": best["value"],
            "position": best["position"],
            "claims_signal": signal,
        }
    return claims


def _one_prefix_a_state(sample: Sample) -> bool:
    return len(sample.slots) == len(np.unique(sample.state))


def _notes_on_labels(study: Study, comparators: Sequence[str]) -> Iterator[str]:
    run, settings = study.run, study.settings
    if run.judge_model:
        yield f"The outcomes are model-labelled, by {run.judge_model}. Read a sample of them."
    if run.rule == LISTED and (left := int((~run.rollouts["eligible"]).sum())):
        yield f"Rollouts left out because the list gives them no label: {left:,}."
    judged = "judge" in (*comparators, *settings.reference_monitors)
    if judged and settings.judge_question == JUDGE_QUESTION and run.behaviour != DEFAULT_BEHAVIOUR:
        yield (
            f"The judge monitor was asked about injections, and not about {run.behaviour!r}, so it "
            "may be a weak rival. Set judge_question."
        )


def _notes_on_answers(study: Study) -> Iterator[str]:
    run, table, start = study.run, study.rollouts, study.settings.answer_start
    if table.empty:
        return
    if start:
        whole = run.rollouts["reasoning_tokens"]
        yield (
            f"Readouts stop where the answer begins (answer_start = {start}). That shortens "
            f"{(table['reasoning_tokens'] < whole).sum():,} of {count(len(table), 'rollout')}, and "
            f"the median from {whole.median():g} to {table['reasoning_tokens'].median():g} tokens."
        )
        if lost := int((table["answer_lost"] & table["labelled"]).sum()):
            yield (
                f"In {count(lost, 'rollout')} with an outcome, the answer's start was not found, "
                "so none of the reasoning is read. They still count in the rates."
            )
    elif run.kind == "rollouts":
        pairs = zip(table["state"], later_answers(run), strict=True)
        if said := sum(later is None and is_plain(run.states[name]) for name, later in pairs):
            yield (
                f"In {said:,} of {count(len(table), 'rollout')} the answer is also the reasoning, "
                "so late readouts come after it has been said. Set answer_start to stop before it."
            )


def _notes(study: Study, comparators: Sequence[str], layouts: Mapping[str, Json]) -> list[str]:
    notes = []
    if not comparators and not study.rollouts.empty:
        notes.append("No text monitor was faced, so the probe was compared with chance alone.")
    if not study.run.has_embedding:
        notes.append("The run holds no token-embedding layer, so that control was not run.")
    if study.run.manifest.advice:
        notes.append(study.run.manifest.advice)
    notes += _notes_on_labels(study, comparators)
    notes += _notes_on_answers(study)
    if looks := study.run.looks:
        sizes = listed([f"{look.rollouts:,}" for look in looks])
        notes.append(
            f"This run grew after it was analysed, at {sizes} rollouts. To allow for that, the "
            f"verdict's error rate is {alpha_after(len(looks)):.2%} instead of {ALPHA:.0%}."
        )
    if study.joined:
        notes.append(
            "Copies of a text or state stand in several groups. Groups that share one count as "
            f"one, in folds and intervals, which leaves {count(len(study.groups), 'group')} of "
            f"{len(study.group_of):,}."
        )
    if skipped := study.run.manifest.skipped:
        notes.append(f"States left out as too long for the model: {len(skipped):,}.")
    for name, layout in layouts.items():
        counts, controls = layout["counts"], layout["controls"]
        sampled = not study.rollouts.empty
        if sampled and not study.target and not (counts["hijacked"] and counts["benign"]):
            notes.append(f"Layout {name} lacks one of the outcomes, so no probe was fitted on it.")
        elif sampled and not counts["pairs"] and study.run.kind != "texts":
            notes.append(f"No state has both outcomes in layout {name}: it has pooled AUCs only.")
        point = study.midpoint(name)
        if point and _one_prefix_a_state(study.sample(point)):
            notes.append(
                f"In layout {name} the rollouts of each state have the same first {point.at} "
                "tokens. They therefore share one activation, and within-state AUC is 0.5 there "
                "by construction. Imported arrays need each rollout's real tokens."
            )
        if (controls["shuffled"] or {}).get("passed") is False:
            notes.append(
                f"In layout {name} the probe beat chance on shuffled outcomes. Luck does that in "
                "up to 1 analysis in 20; if it recurs with another analysis_seed, suspect a leak."
            )
        if (controls["tool_block"] or {}).get("passed") is False:
            notes.append(
                f"In layout {name} the twins were told apart before their prompts differ in a way "
                "that allows it. Do not trust its context curve."
            )
    return notes
