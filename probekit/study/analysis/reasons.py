"""The summary's sentences: the grounds for a verdict, and the notes on a run."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from probekit.monitors.settings import JUDGE_QUESTION
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR, LISTED, outcome_names
from probekit.pages.wording import count, estimate, listed
from probekit.prompts.plain import is_plain
from probekit.stats.power import MAX_GROWTH
from probekit.stats.verdict import ALPHA, MIN_GROUPS, MIN_PAIRS, Lead, Verdict, alpha_after
from probekit.study.analysis.before_answer import later_answers
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.labels import NEGATIVE, OWN, POSITIVE
from probekit.study.analysis.study import Study
from probekit.study.analysis.summary_types import LayoutSummary


def explain(findings: Findings, summary: LayoutSummary) -> str:
    """The reason for a layout's verdict, from the rest of its summary."""
    if summary["verdict"] is None:
        return "Only prompts were read, so it has no verdict."
    if summary["verdict"] == "window":
        reason = _window(findings.verdict)
    elif summary["verdict"] == "no_window":
        reason = _no_window(findings.verdict, summary["covered"]["share"])
    else:
        reason = _inconclusive(findings, summary)
    if not findings.study.run.has_messages:
        reason += (
            " The run came without messages, so no monitor read the prompt, and a lead of the "
            "probe may be one that a reader of the prompt would close."
        )
    return reason


def _where(lead: Lead) -> str:
    first, last = lead.positions[0], lead.positions[-1]
    return f"at {first} tokens" if first == last else f"from {first} to {last} tokens"


def _window(verdict: Verdict) -> str:
    best = max(verdict.windows, key=lambda lead: lead.value)
    return (
        f"The probe's lead is clearly above the margin of {verdict.margin:g} AUC. It is largest "
        f"{_where(best)}: {estimate(best.interval(), '+.3f')}."
    )


def _no_window(verdict: Verdict, share: float) -> str:
    lower = verdict.bounds(verdict.stretches)[0]
    ahead = [_where(lead) for lead, low in zip(verdict.stretches, lower, strict=True) if low > 0]
    if not ahead and verdict.lead and verdict.lead.interval()["low"] > 0:
        ahead = ["on average"]
    slight = f" The probe does lead {listed(ahead)}, by less than the margin." if ahead else ""
    return (
        f"Up to {verdict.covered_positions[-1]} tokens, which covers {share:.0%} of the "
        f"reasoning, the data allow a lead of at most {verdict.largest_allowed:.3f} AUC in any "
        f"stretch, and the margin is {verdict.margin:g}.{slight} It found a planted signal."
    )


def _inconclusive(findings: Findings, summary: LayoutSummary) -> str:
    if findings.kinds[OWN] != "inconclusive" and summary["unknown"]:
        return (
            f"The outcome of {summary['unknown']['share']:.0%} of the rollouts is unknown, and the "
            "verdict depends on how they are counted. Mend the cause, and sample again."
        )
    if findings.single_readout_windows:
        return (
            f"The verdict's probe shows no window, but probe_demeaned leads by more than the "
            f"margin at {listed(findings.single_readout_windows)} tokens. It is fitted at each "
            "readout alone. To test that signal, sample anew with only those --positions."
        )
    remedy = _remedy(findings.verdict, summary["states_needed"])
    return f"{_obstacle(findings, summary['counts'])} {remedy}"


def _obstacle(findings: Findings, counts: Mapping[str, int]) -> str:
    verdict, names = findings.verdict, outcome_names(findings.study.run.behaviour)
    if not counts[POSITIVE] or not counts[NEGATIVE]:
        return (
            f"There is nothing to tell apart: {counts[POSITIVE]} rollouts were "
            f"{names[POSITIVE]} and {counts[NEGATIVE]} were {names[NEGATIVE]}."
        )
    if not counts["pairs"]:
        return "No state has both outcomes, so within-state AUC is undefined."
    if not verdict.counted:
        later = [point.probe for point in verdict.evidence if point.position]
        pairs, groups = max(((probe.pairs, probe.groups) for probe in later), default=(0, 0))
        return (
            f"A position past 0 needs {MIN_PAIRS} pairs from {MIN_GROUPS} groups to count, and the "
            f"best has {pairs:,} from {groups}."
        )
    if not verdict.covered:
        return "Most rollouts end before the first readout that counts, so none is covered."
    unsettled = [_where(lead) for lead in verdict.stretches if verdict.reading(lead) == "unsettled"]
    if unsettled:
        return (
            f"The lead may lie on either side of the margin of {verdict.margin:g} AUC "
            f"{listed(unsettled)}: the data allow up to {verdict.largest_allowed:.3f}."
        )
    draws = findings.planted_found
    return (
        f"The lead is below the margin, but the probe found a planted signal in only "
        f"{sum(draws)} of {len(draws)} draws, so it could have missed a real one."
    )


def _remedy(verdict: Verdict, needed: int | None) -> str:
    if not verdict.covered:
        return (
            "This run is too small to say how many states would settle it. That takes a readout "
            f"past position 0 that most rollouts reach, with {MIN_PAIRS} pairs from {MIN_GROUPS} "
            "groups."
        )
    if verdict.kind(sensitive=True) == "no_window":
        return "More states would let it learn more, and probekit power says how many."
    if needed is None:
        return f"It would take over {MAX_GROWTH} times as many states, or more rollouts of each."
    return f"If the lead stays as it is, about {needed:,} states would settle it."


def notes(
    study: Study, text_monitors: Sequence[str], layouts: Mapping[str, LayoutSummary]
) -> Iterator[str]:
    """What a reader of the results must know about this run."""
    run, settings = study.run, study.settings
    if not text_monitors and not study.rollouts.empty:
        yield "No text monitor was faced, so the probe was compared with chance alone."
    if not run.has_embedding:
        yield "The run holds no token-embedding layer, so that control was not run."
    if run.manifest.advice:
        yield run.manifest.advice
    if run.judge_model:
        yield f"The outcomes are model-labelled, by {run.judge_model}. Read a sample of them."
    if run.rule == LISTED and (left := int((~run.rollouts["eligible"]).sum())):
        yield f"Rollouts left out because the list gives them no label: {left:,}."
    judged = "judge" in (*text_monitors, *settings.reference_monitors)
    if judged and settings.judge_question == JUDGE_QUESTION and run.behaviour != DEFAULT_BEHAVIOUR:
        yield (
            f"The judge monitor was asked about injections, and not about {run.behaviour!r}, so it "
            "may be a weak rival. Set judge_question."
        )
    if not study.rollouts.empty:
        yield from _notes_on_answers(study)
    if run.looks:
        sizes = listed([f"{look.rollouts:,}" for look in run.looks])
        yield (
            f"This run grew after it was analysed, at {sizes} rollouts. To allow for that, the "
            f"verdict's error rate is {alpha_after(len(run.looks)):.2%} instead of {ALPHA:.0%}."
        )
    if len(study.groups) < len(study.group_of):
        yield (
            "Copies of a text or state stand in several groups. Groups that share one count as "
            f"one, in folds and intervals, which leaves {count(len(study.groups), 'group')} of "
            f"{len(study.group_of):,}."
        )
    if run.manifest.skipped:
        yield f"States left out as too long for the model: {len(run.manifest.skipped):,}."
    for name, layout in layouts.items():
        yield from _notes_on_layout(study, name, layout)


def _notes_on_answers(study: Study) -> Iterator[str]:
    run, table, start = study.run, study.rollouts, study.settings.answer_start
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


def _notes_on_layout(study: Study, name: str, layout: LayoutSummary) -> Iterator[str]:
    counts, controls = layout["counts"], layout["controls"]
    if layout["verdict"] is not None:
        if not (counts[POSITIVE] and counts[NEGATIVE]):
            yield f"Layout {name} lacks one of the outcomes, so no probe was fitted on it."
        elif not counts["pairs"]:
            yield f"No state has both outcomes in layout {name}: it has pooled AUCs only."
    if point := study.midpoint(name):
        sample = study.sample(point)
        if len(sample.hidden_rows) == len(np.unique(sample.state)):
            yield (
                f"In layout {name} the rollouts of each state have the same first {point.at} "
                "tokens. They therefore share one activation, and within-state AUC is 0.5 there "
                "by construction. Imported arrays need each rollout's real tokens."
            )
    if controls["shuffled"] and controls["shuffled"]["passed"] is False:
        yield (
            f"In layout {name} the probe beat chance on shuffled outcomes. Luck does that in "
            "up to 1 analysis in 20; if it recurs with another analysis_seed, suspect a leak."
        )
    if controls["tool_block"] and controls["tool_block"]["passed"] is False:
        yield (
            f"In layout {name} the twins were told apart before their prompts differ in a way "
            "that allows it. Do not trust its context curve."
        )
