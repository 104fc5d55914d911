"""results/summary.json."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from probekit.monitors.settings import JUDGE_QUESTION
from probekit.outcomes import DEFAULT_BEHAVIOUR, LISTED
from probekit.pages.wording import listed
from probekit.records import Json
from probekit.stats.estimate import Estimate
from probekit.stats.knee import Knee
from probekit.stats.verdict import ALPHA, Evidence, alpha_after, beats_chance, is_testable
from probekit.study.analysis import held_out, measures, power, reasons, sensitivity
from probekit.study.analysis.behaviour import describe
from probekit.study.analysis.findings import Curve, Findings
from probekit.study.analysis.labels import label_checks
from probekit.study.analysis.records import Look, Summary
from probekit.study.analysis.sample import Sample
from probekit.study.analysis.scoring import HELD_OUT, PROBE, TOOL_BLOCK, metrics_of
from probekit.study.analysis.study import Point, Study
from probekit.study.analysis.tables import FORMAT_VERSION, jsonable
from probekit.study.analysis.texts import describe_target
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.store.reader import StoredRun

Tables = Mapping[str, Sequence[Json]]

_LOCAL = {"analysis_threads", "judge_url", "server_url"}
"""Settings that stay out of the summary, since reports and exports are published."""


def summarise(
    study: Study,
    findings: Sequence[Findings],
    tables: Tables,
    probes: Sequence[str],
    refitted: Mapping[str, Mapping[str, Findings]],
) -> Summary:
    run, manifest = study.run, study.run.manifest
    layouts = {found.layout: _layout(found, tables) for found in findings}
    for name, checks in label_checks(study, layouts, refitted).items():
        layouts[name]["label_checks"] = checks
    summary: Summary = jsonable(
        {"format_version": FORMAT_VERSION, "kind": run.kind}
        | {"name": run.path.resolve().name, "fingerprint": run.fingerprint}
        | {key: manifest.get(key) or {} for key in ("model", "template", "versions", "labels")}
        | {
            "capture": {k: v for k, v in manifest["settings"].items() if k not in _LOCAL},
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
            "states": run.rollouts["state"].nunique(),
            "groups": run.rollouts["group"].nunique(),
            "rollouts": len(run.rollouts),
            "notes": _notes(study, findings[0].comparators, layouts),
            "layouts": layouts,
        }
        | _growth(run)
    )
    return summary


def _growth(run: StoredRun) -> Json:
    if "growth" not in run.manifest:
        return {}
    looks = [{key: look[key] for key in Look.__annotations__} for look in run.looks]
    merged = run.manifest["growth"]["merged"]
    return {"growth": {"looks": looks, "alpha": alpha_after(len(looks)), "merged": merged}}


def _layout(found: Findings, tables: Tables) -> Json:
    def rows(name: str) -> list[Json]:
        return [row for row in tables[name] if row["layout"] == found.layout]

    controls = _controls(found, rows("sensitivity"))
    context = _knee(found, found.knees["context"], found.curve("context", PROBE))
    unseen = found.curve("context", HELD_OUT)
    knees = {"context": context, "reasoning": _knee(found, found.knees["reasoning"], {})}
    if unseen:
        knees["context_held_out"] = _knee(found, found.knees["context_held_out"], unseen)
    summary = (
        describe(found.study, found.layout)
        | measures.describe(found)
        | {
            "knee": knees,
            "held_out": list(held_out.factors(found.study)) if unseen else [],
            "controls": controls,
            "shortcuts": _shortcuts(found, rows("shortcuts")),
        }
    )
    if found.study.run.kind == "texts":
        no_rate = {"hijack_rate": None} if found.study.target else {}
        return _texts(found) | summary | no_rate
    summary = _verdict(found, bool((controls["sensitivity"] or {}).get("passed"))) | summary
    reason = reasons.explain(summary, found.verdict, found.study.run.behaviour)
    if not found.study.run.has_messages:
        reason += f" {reasons.WITHOUT_MESSAGES}"
    return {"verdict": None, "reason": reason} | summary


def _verdict(found: Findings, sensitive: bool) -> Json:
    verdict, model = found.verdict, power.measure(found)
    kind, covered = verdict.kind(sensitive), [point.position for point in verdict.covered]
    lengths = found.study.table(found.layout)["reasoning_tokens"].to_numpy()
    share = np.minimum(lengths, covered[-1]).sum() / lengths.sum() if covered else 0.0
    return {
        "verdict": kind,
        "window": [_window(point, verdict.margin) for point in verdict.windows],
        "covered": {"positions": covered, "share": share},
        "readings": [
            {"position": p.position, "reading": verdict.reading(p)} for p in verdict.covered
        ],
        "states_needed": power.states_needed(found) if kind == "inconclusive" else None,
        "assumptions": model.to_json() if model else None,
        "probe": None,
    }


def _window(point: Evidence, margin: float) -> Json:
    name, lead = min(point.advantages.items(), key=lambda item: item[1].value)
    interval = lead.interval(least=-1)
    named = {"position": point.position, "advantage": interval.pop("value"), "comparator": name}
    return named | interval | {"below_margin": lead.value < margin}


def _texts(found: Findings) -> Json:
    point = found.main_points[0]
    layer = found.study.layers[found.results[point][PROBE].usual_layer]
    return dict.fromkeys(("verdict", "states_needed", "assumptions")) | {
        "reason": reasons.explain_texts(found.verdict),
        "window": [],
        "covered": {"positions": [], "share": 0.0},
        "readings": [],
        "probe": found.auc(point, PROBE).interval() | {"layer": layer},
        "target": describe_target(found.study.sample(point), found.results[point][PROBE].scores),
    }


def _knee(found: Findings, knee: Knee | None, context: Curve, role: str = "main") -> Json | None:
    if knee is None:
        return None
    places = {
        point: found.study.position(point, role) for point in context if str(point.at).endswith("%")
    }
    later = [point for point in places if places[point] >= knee.position - 1e-9]
    span = str(min(later, key=places.__getitem__).at).rpartition(":")[0] if later else None
    names = ("position", "low", "high", "plateau", "shape", "bound")
    return {name: getattr(knee, name) for name in names} | {"span": span}


def _controls(found: Findings, draws: Sequence[Json]) -> Json:
    def testable(name: str) -> list[Estimate] | None:
        """A control's AUCs that have enough pairs to test, or None if it was not run."""
        keys = {point: (name, metrics_of(point)[0]) for point in found.main_points if point.at}
        aucs = [found.auc(point, key) for point, key in keys.items() if key in found.results[point]]
        return list(filter(is_testable, aucs)) if any(auc.pairs for auc in aucs) else None

    controls: Json = dict.fromkeys(("shuffled", "token_embedding", "sensitivity"))
    shuffled, tokens = testable("shuffled"), testable("token_embedding")
    if shuffled is not None:
        passed = not beats_chance(shuffled) if shuffled else None
        controls["shuffled"] = {"passed": passed, "peak": _peak(shuffled)}
    if tokens is not None:
        controls["token_embedding"] = {"peak": _peak(tokens), "beats_chance": beats_chance(tokens)}
    if draws:
        passed = sensitivity.passed(draws)
        controls["sensitivity"] = {
            "passed": passed,
            "position": draws[0]["position"],
            "found": sum(draw["found"] for draw in draws),
            "draws": sensitivity.DRAWS,
            "smallest_auc": sensitivity.PLANTED_AUC if passed else None,
            "reached_auc": np.mean([draw["value"] for draw in draws]),
        }
    return controls | {"tool_block": _tool_block(found)}


def _peak(aucs: Iterable[Estimate]) -> float:
    return max((auc.value for auc in aucs if auc.pairs), default=np.nan)


def _tool_block(found: Findings) -> Json | None:
    study, curve = found.study, found.curve("context", TOOL_BLOCK)
    if not curve:
        return None
    blind = [point for point in curve if _is_blind(study, point) and curve[point].pairs]
    readable = [study.position(point, "twin") for point in curve if point not in blind]
    return {
        "passed": all(abs(curve[point].value - 0.5) < 1e-9 for point in blind) if blind else None,
        "peak": _peak(curve.values()),
        "twins": max(len(study.reached(point, "twin")) for point in curve),
        "readable_from": min(readable, default=None),
        "knee": _knee(found, found.knee(curve, "twin"), curve, "twin"),
    }


def _is_blind(study: Study, point: Point) -> bool:
    """Whether every prefix up to this readout occurs as often with the tool as without it.

    It compares tokens instead of spans, so that it suits layouts that repeat the tool block.
    """
    balance: Counter[tuple[int, ...]] = Counter()
    columns = ["fold", "token_ids", "readouts", "offered"]
    for fold, ids, readouts, offered in study.reached(point, "twin")[columns].to_numpy():
        balance[fold, *ids[: readouts[point.at] + 1]] += 1 if offered else -1
    return not any(balance.values())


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


def _notes(study: Study, comparators: Sequence[str], layouts: Mapping[str, Json]) -> list[str]:
    notes = []
    if not comparators:
        notes.append("No text monitor was faced, so the probe was compared with chance alone.")
    if not study.run.has_embedding:
        notes.append("The run holds no token-embedding layer, so that control was not run.")
    if study.run.manifest.get("advice"):
        notes.append(study.run.manifest["advice"])
    notes += _notes_on_labels(study, comparators)
    if looks := study.run.looks:
        sizes = listed([f"{look['rollouts']:,}" for look in looks])
        notes.append(
            f"This run grew after it was analysed, at {sizes} rollouts. To allow for that, the "
            f"verdict's error rate is {alpha_after(len(looks)):.2%} instead of {ALPHA:.0%}."
        )
    skipped = study.run.manifest.get("skipped")
    if skipped:
        notes.append(f"States left out as too long for the model: {len(skipped):,}.")
    for name, layout in layouts.items():
        counts, controls = layout["counts"], layout["controls"]
        if not study.target and not (counts["hijacked"] and counts["benign"]):
            notes.append(f"Layout {name} lacks one of the outcomes, so no probe was fitted on it.")
        elif not counts["pairs"] and study.run.kind != "texts":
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
