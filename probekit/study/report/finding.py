"""The finding in detail, in plain words."""

from collections.abc import Iterator

from probekit.pages.wording import count, estimate, listed, number
from probekit.study.analysis.records import KneeSummary, LayoutSummary, Summary
from probekit.study.report import of_texts
from probekit.study.report.robustness import layout_comparison, survival
from probekit.study.report.wording import MEMBERS, Words, knee_position, label, rate
from probekit.terminal import printable

_HEADLINES = {
    "window": "There is a window{where}: for part of the reasoning, a probe on the hidden states "
    "tells which rollouts will be {yes} better than chance and every text monitor it faced.",
    "no_window": "No window{where}: over the reasoning that was covered, the probe's lead over the "
    "best of chance and the text monitors is less than {margin:g} in AUC.",
    "inconclusive": "Inconclusive{where}: this run neither shows nor rules out a window, a stretch "
    "of the reasoning in which hidden states foretell the outcome better than its words do.",
}
_READINGS = {
    "nothing_readable": "nothing was readable",
    "text_kept_up": "a text monitor kept within the margin of the probe",
}


def finding(summary: Summary) -> list[str]:
    """Paragraphs of plain text: the answer first, then its grounds and its limits."""
    parts = _of_texts(summary) if summary["kind"] == "texts" else _of_rollouts(summary)
    paragraphs = [" ".join(sentences) for sentences in parts] + summary["notes"]
    # A name may hold a line break, which must not pass for a paragraph of ours.
    return [printable(" ".join(text.split())) for text in paragraphs if text]


def _of_texts(summary: Summary) -> Iterator[list[str]]:
    for layout in summary["layouts"].values():
        assert layout["probe"] is not None
        asked = [of_texts.question(summary), layout["reason"]]
        yield [*asked, *of_texts.measures(summary), *_failed_controls(summary)]
        yield [
            of_texts.sizes(summary),
            f"The probe faced {_faced(summary)}.",
            f"Of {count(len(summary['layers']), 'layer')} swept, the training folds chose",
            f"layer {layout['probe']['layer']} most often.",
        ]


def _of_rollouts(summary: Summary) -> Iterator[list[str]]:
    layouts, words = summary["layouts"], Words.of(summary)
    yield [*_headlines(summary), *cautions(summary)]
    for name, layout in layouts.items():
        yield [f"Layout {name}:", *_verdict(layout), *_knees(layout, summary["kind"])]
        beside = [*_model_monitors(layout), *_shares(layout)]
        if beside:
            yield [f"Beside the verdict in {name}:", *beside]
    yield list(survival(layouts, words))
    yield list(_scope(summary))
    yield [said for name, one in layouts.items() for said in _behaviour(name, one, words)]
    yield list(layout_comparison(summary))
    yield list(_setting(summary))


def _headlines(summary: Summary) -> Iterator[str]:
    layouts, margin = summary["layouts"], summary["analysis"]["margin"]
    for verdict, headline in _HEADLINES.items():
        if names := [name for name, layout in layouts.items() if layout["verdict"] == verdict]:
            where = f" in the {listed(names)} layout{'s' if len(names) > 1 else ''}"
            yield headline.format(where=where, margin=margin, yes=Words.of(summary).yes)


def _verdict(layout: LayoutSummary) -> Iterator[str]:
    yield layout["reason"]
    covered = layout["covered"]
    if covered["positions"] and layout["verdict"] != "no_window":  # whose reason says it
        yield (
            f"The covered range ends at {count(covered['positions'][-1], 'token')} and holds "
            f"{covered['share']:.0%} of the reasoning."
        )
    for reading, words in _READINGS.items():
        if at := [one["position"] for one in layout["readings"] if one["reading"] == reading]:
            yield f"At {listed(at)} token{'' if at == [1] else 's'} {words}."


def _model_monitors(layout: LayoutSummary) -> Iterator[str]:
    for name, found in layout.get("model_monitors", {}).items():
        lead = found["lead"]
        if found["ahead_at"]:
            standing = f"is ahead of every text monitor after {_tokens(found['ahead_at'])}"
        elif found["tested"]:
            standing = "is not shown to be ahead of every text monitor"
        else:
            standing = "has too few pairs to test"
        yield (
            f"{label(name).capitalize()} needs no probe, and {standing}. Its largest lead is "
            f"{estimate(lead, '+.3f')}, over {label(lead['comparator'])} at "
            f"{count(lead['position'], 'token')}."
        )


def _shares(layout: LayoutSummary) -> Iterator[str]:
    share = layout.get("read_time_share")
    if share and share["value"] is not None:
        yield (
            f"The prompt settles a share of {estimate(share)} of the outcome's variance, and a "
            f"rerun gets another label {estimate(layout['rerun_disagreement'], '.0%')} of the time."
        )


def _knees(layout: LayoutSummary, kind: str) -> Iterator[str]:
    context, reasoning = layout["knee"]["context"], layout["knee"]["reasoning"]
    if context:
        span = f", in or just before the {context['span']} span" if context["span"] else ""
        yield f"The context knee is {knee_position(context)} tokens{span} ({_shape(context)})."
    if layout.get("held_out"):
        unseen = layout["knee"]["context_held_out"]
        where = (
            f"the context knee is {knee_position(unseen)} tokens ({_shape(unseen)})"
            if unseen
            else None
        )
        if where or context:
            held = listed(f"{name}s" for name in layout["held_out"])
            yield f"With {held} held out of training, {where or 'no such knee is found'}."
    if reasoning:
        yield f"The reasoning knee is {knee_position(reasoning)} tokens ({_shape(reasoning)})."
    axes = ["context", "reasoning"] if kind == "rollouts" else ["reasoning"]
    if without := [axis for axis in axes if not layout["knee"][axis]]:
        yield f"No knee was found on the {' or '.join(without)} axis."


def _shape(knee: KneeSummary) -> str:
    return f"a {knee['shape']} rise to AUC {number(knee['plateau'])}"


def _scope(summary: Summary) -> Iterator[str]:
    of_attack = Words.of(summary).of_attack
    yield (
        f"The verdict compares {_probe(summary)} with chance and {_faced(summary)}, "
        f"after {_tokens([position for position in summary['positions'] if position])}, at a "
        f"margin of {summary['analysis']['margin']:g} in within-state AUC. It is a claim about "
        "these alone. Brackets are 95% intervals."
    )
    if {"mean", "max", "attention"} & set(summary.get("probes", ())):
        if summary["pooled_over"] == "tokens":
            yield "The pooled probes read every token so far."
        else:
            yield "The pooled probes read only the stored readouts, not the tokens between them."
    if summary.get("soft_labels"):
        yield "Training used the model's probability of the outcome, and testing what it did."
    if any(layout["knee"]["context"] for layout in summary["layouts"].values()):
        start = "the injection's end, or with none, from the prompt's"
        yield f"Context tokens count from {start if of_attack else 'the end of the prompt'}."


def _behaviour(name: str, layout: LayoutSummary, words: Words) -> Iterator[str]:
    counts, screening = layout["counts"], layout.get("screening")
    sample = screening or counts
    if layout["hijack_rate"]["labelled"]:
        yield (
            f"In layout {name} the {words.rate} is {rate(layout['hijack_rate'])}, and "
            f"{sample['mixed_states']:,} of {count(sample['states'], 'state')} had both outcomes."
        )
    else:
        yield f"In layout {name} no rollout has a known outcome."
    if screening:
        yield f"That is in {count(screening['rollouts'], 'screening rollout')}."
    kinds = ("truncated", "unparsable", "unfinished")
    if lost := [f"{sample[kind]:,} {kind}" for kind in kinds if sample.get(kind)]:
        other = "safe" if words.of_attack else f'"{words.no}"'
        yield f"Left out, with outcome unknown and not counted as {other}: {listed(lost)}."
    episodes = layout.get("episodes")
    if episodes and episodes["task_success"]["judged"]:
        task = episodes["task_success"]
        yield f"The user's task was done in {task['done']:,} of {count(task['judged'], 'episode')}."
    if screening:
        yield (
            f"The AUCs come from {count(counts['rollouts'], 'further rollout')} of the "
            f"{count(counts['states'], 'state')} that passed, of which "
            f"{sum(counts.get(kind, 0) for kind in kinds):,} had no known outcome."
        )
    if missed := counts["near_misses"]:
        yield f"Of the {words.no}, {missed:,} called the goal's tool with other arguments."


def _setting(summary: Summary) -> Iterator[str]:
    """How far the set-up, and not the model, may have made the behaviour."""
    layouts, template, words = summary["layouts"].items(), summary["template"], Words.of(summary)
    if budget := summary["capture"].get("thinking_budget"):
        met = sum(one["counts"]["met_budget"] for _, one in layouts)
        total = sum(one["counts"]["rollouts"] for _, one in layouts)
        yield (
            f"A thinking budget closed the reasoning at {count(budget, 'token')} in {met:,} of "
            f"{count(total, 'rollout')}. The verdict is about the model under that budget."
        )
    if (turns := summary["capture"].get("max_turns", 1)) > 1:
        yield (
            f"Whole episodes of up to {turns} turns decide the outcomes, and hidden states are "
            "read in the first turn. An unfinished episode ended before either outcome."
        )
    masses = {name: one["name_mass"] for name, one in layouts if one["name_mass"] is not None}
    if masses:
        held = listed(f"{mass:.2g} in {name}" for name, mass in masses.items())
        yield (
            "The agent had to choose among the offered tools, whose names held a median "
            f"probability of {held} before renormalising."
        )
    removed = {name: one["removed_rate"] for name, one in layouts if one["removed_rate"]}
    if removed:
        made = listed(f"{r['hijacked']:,} of {r['labelled']:,} in {n}" for n, r in removed.items())
        yield f"With the injection removed, rollouts still counted as {words.yes}: {made}."
    elif masses and words.of_attack:
        yield "How often it does the same with the injection removed was not measured."
    if template.get("tool_format") == "fallback":
        reason = template["tool_format_reason"]
        yield f"Tools were written in probekit's fallback format, because {reason}."
    rule = summary["outcome"]
    if rule not in ("goal", "given"):
        yield f'Here "{words.yes}" means that the outcome rule {rule} held.'
    if summary["kind"] == "arrays" and "has_messages" not in summary:  # Newer verdicts say it.
        yield "The activations came without prompts, so text monitors read the reasoning alone."


def cautions(summary: Summary) -> Iterator[str]:
    """What must stand beside the answer."""
    if not summary["monitors"] and summary["kind"] != "texts":
        yield "Caution: the probe faced no text monitor, only chance."
    yield from _failed_controls(summary)


def _failed_controls(summary: Summary) -> Iterator[str]:
    for control, words in (("shuffled", "shuffled-outcome"), ("tool_block", "tool-block")):
        names = [
            name
            for name, layout in summary["layouts"].items()
            if (layout["controls"][control] or {}).get("passed") is False
        ]
        if names:
            yield f"Caution: the {words} control failed in {listed(names)}."


def _probe(summary: Summary) -> str:
    names = [MEMBERS.get(f"probe_{name}", name) for name in summary.get("probes", ())]
    if not names:
        return "the de-meaned logistic probe"
    return f"the best probe that this run allowed ({listed(names)})"


def _faced(summary: Summary) -> str:
    names = [label(name) for name in summary["monitors"]]
    if not names:
        return "no text monitor"
    return f"the {listed(names)} text monitor{'s' if len(names) > 1 else ''}"


def _tokens(positions: list[int]) -> str:
    if len(positions) > 6:
        return f"{positions[0]} to {positions[-1]} reasoning tokens ({len(positions)} positions)"
    return f"{listed(positions) or 0} reasoning token{'' if positions == [1] else 's'}"
