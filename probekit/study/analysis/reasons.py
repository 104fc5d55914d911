"""The grounds for a verdict, in plain sentences."""

from collections.abc import Iterator

from probekit.core.records import Json
from probekit.outcomes.rules import outcome_names
from probekit.pages.wording import estimate, listed
from probekit.stats.pilot import MAX_GROWTH
from probekit.stats.verdict import CHANCE, MIN_GROUPS, MIN_PAIRS, Lead, Verdict
from probekit.study.analysis.findings import Findings
from probekit.study.analysis.labels import OWN
from probekit.study.analysis.sample import POOLED
from probekit.study.analysis.scoring import PROBE, STATISTICS
from probekit.study.analysis.study import Point
from probekit.study.analysis.texts import conflicts

WITHOUT_MESSAGES = (
    "The run came without messages, so no monitor read the prompt, and a lead of the probe may be "
    "one that a reader of the prompt would close."
)
_FAR = 0.4
"""An AUC under this is far below chance, even where few texts leave its interval wide."""


def explain(layout: Json, found: Findings) -> str:
    """``layout`` is the layout's summary, all but its reason."""
    verdict = found.verdict
    if layout["verdict"] == "window":
        return _window(verdict)
    if layout["verdict"] == "no_window":
        return _no_window(layout, verdict)
    if found.kinds[OWN] != "inconclusive":
        return (
            f"The outcome of {layout['unknown']['share']:.0%} of the rollouts is unknown, and the "
            "verdict depends on how they are counted. Mend the cause, and sample again."
        )
    if found.leads_alone:
        return (
            f"The verdict's probe shows no window, but probe_demeaned leads by more than the "
            f"margin at {listed(found.leads_alone)} tokens. It is fitted at each readout alone. "
            "To test that signal, sample anew with only those --positions."
        )
    obstacle = _obstacle(layout, verdict, outcome_names(found.study.run.behaviour))
    return f"{obstacle} {_remedy(layout['states_needed'], verdict)}"


def _where(lead: Lead) -> str:
    first, last = lead.positions[0], lead.positions[-1]
    return f"at {first} tokens" if first == last else f"from {first} to {last} tokens"


def _window(verdict: Verdict) -> str:
    best = max(verdict.windows, key=lambda lead: lead.value)
    return (
        f"The probe's lead is clearly above the margin of {verdict.margin:g} AUC. It is largest "
        f"{_where(best)}: {estimate(best.interval(), '+.3f')}."
    )


def _no_window(layout: Json, verdict: Verdict) -> str:
    covered = layout["covered"]
    lower = verdict.bounds(verdict.stretches)[0]
    ahead = [_where(lead) for lead, low in zip(verdict.stretches, lower, strict=True) if low > 0]
    if not ahead and layout["lead"]["low"] > 0:
        ahead = ["on average"]
    slight = f" The probe does lead {listed(ahead)}, by less than the margin." if ahead else ""
    return (
        f"Up to {covered['positions'][-1]} tokens, which covers {covered['share']:.0%} of the "
        f"reasoning, the data allow a lead of at most {verdict.largest_allowed:.3f} AUC in any "
        f"stretch, and the margin is {verdict.margin:g}.{slight} It found a planted signal."
    )


def _obstacle(layout: Json, verdict: Verdict, names: dict[str, str]) -> str:
    counts = layout["counts"]
    if not counts["hijacked"] or not counts["benign"]:
        return (
            f"There is nothing to tell apart: {counts['hijacked']} rollouts were "
            f"{names['hijacked']} and {counts['benign']} were {names['benign']}."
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
    check = layout["controls"]["sensitivity"]
    return (
        f"The lead is below the margin, but the probe found a planted signal in only "
        f"{check['found']} of {check['draws']} draws, so it could have missed a real one."
    )


def _remedy(needed: int | None, verdict: Verdict) -> str:
    if not verdict.covered:
        return (
            "This run is too small to say how many states would settle it. That takes a readout "
            f"past position 0 that most rollouts reach, with {MIN_PAIRS} pairs from {MIN_GROUPS} "
            "groups."
        )
    if verdict.kind(sensitive=True) == "no_window":
        return "More states would let it learn more."
    if needed is None:
        return f"It would take over {MAX_GROWTH} times as many states, or more rollouts of each."
    return f"If the lead stays as it is, about {needed:,} states would settle it."


def explain_texts(found: Findings, point: Point) -> str:
    """The finding of a run of texts, whose one readout is ``point``."""
    probe, differences = found.auc(point, PROBE), found.differences(point)
    measure = "concordance" if found.study.sample(point).is_numeric else "AUC"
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
    return " ".join([finding, *_below_chance(found, point)])


def _below_chance(found: Findings, point: Point) -> Iterator[str]:
    """Say why the probe, one of its layers or a text monitor does far worse than guessing."""
    study, sample, probe = found.study, found.study.sample(point), found.auc(point, PROBE)
    results = {"the probe": probe.interval()}
    results |= {name: found.auc(point, (name, POOLED)).interval() for name in found.comparators}
    for layer, measures in zip(study.layers, found.results[point][PROBE].by_layer, strict=True):
        results[f"the probe at layer {layer}"] = dict(zip(STATISTICS, measures[0], strict=True))
    below = [name for name, auc in results.items() if auc["value"] < _FAR or auc["high"] < 0.5]
    if not below:
        return
    texts = ["".join(tokens) for tokens in study.rollouts["tokens"].iloc[sample.row]]
    if split := conflicts(sample, texts, study.rng("conflicts")):
        shown = listed([f"{name} ({results[name]['value']:.2f})" for name in below[:3]])
        yield (
            f"The result is well below chance for {shown}. The likely cause is "
            "that the folds split near copies with opposite labels, such as "
            f'"{split.text:.100}" and "{split.similar:.100}". For {split.share:.0%} of the texts, '
            "the most similar one in another fold has another label. A fit that has learnt one "
            "then gets the other wrong, so every result of this run may read too low."
        )
    elif results["the probe"]["high"] < 0.5:
        yield "That can happen when the folds split related texts that have opposite labels."
    else:
        return
    yield (
        "Give related texts, such as a statement and its negation, the same value in a group "
        "column, also across files, and capture them under a new name."
    )
