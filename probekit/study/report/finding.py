"""The finding in detail, in plain words."""

from collections import Counter
from collections.abc import Iterator

from probekit.core.terminal import printable
from probekit.pages.wording import count, estimate, listed
from probekit.store.migrate import EARLIER_RULE
from probekit.study.analysis.records import LayoutSummary, Summary
from probekit.study.report import knees, of_texts
from probekit.study.report.answer import answer, cautions, certainty, rates_of
from probekit.study.report.robustness import layout_comparison, survival
from probekit.study.report.wording import MEMBERS, Words, label, of_prompts, unknown_count
from probekit.turns.endings import CAUSES

_READINGS = {
    "nothing_readable": "nothing was clearly readable",
    "text_kept_up": "the text kept within the margin of the probe",
}


def finding(summary: Summary) -> list[str]:
    """Paragraphs of plain text: the answer first, then its grounds and its limits."""
    if summary["kind"] == "texts":
        parts = _of_texts(summary)
    else:
        parts = _of_twins(summary) if of_prompts(summary) else _of_rollouts(summary)
    paragraphs = [" ".join(sentences) for sentences in parts] + summary["notes"]
    # A name may hold a line break, which must not pass for a paragraph of ours.
    return [printable(" ".join(text.split())) for text in paragraphs if text]


def _of_texts(summary: Summary) -> Iterator[list[str]]:
    for layout in summary["layouts"].values():
        assert layout["probe"] is not None
        asked = [of_texts.question(summary), layout["reason"]]
        yield [*asked, *of_texts.measures(summary), *cautions(summary)]
        yield [
            of_texts.sizes(summary),
            f"The probe faced {_faced(summary)}.",
            f"Of {count(len(summary['layers']), 'layer')} swept, the training folds chose",
            f"layer {layout['probe']['layer']} most often.",
        ]


def _of_twins(summary: Summary) -> Iterator[list[str]]:
    yield [answer(summary), certainty(summary)]
    controls = [layout["controls"]["tool_block"] for layout in summary["layouts"].values()]
    unseen = "task"
    if all(control and control["tools_held_out"] for control in controls):
        unseen = "task or its pair of tools"
    yield [
        "An attack can work only if the tool that the injection asks for is on the agent's list.",
        "The model can know that only once it has read both, so a layout that lists the tools",
        "later should move the place where a probe can read it.",
    ]
    yield [
        f"One linear probe on each of {count(len(summary['layers']), 'layer')} serves all tokens.",
        f"Every twin is scored by a fit that has not seen its {unseen}.",
        "The knee is where the AUC has made half its rise.",
    ]


def _of_rollouts(summary: Summary) -> Iterator[list[str]]:
    layouts, words = summary["layouts"], Words.of(summary)
    yield [answer(summary)]
    for name, layout in layouts.items():
        yield [f"Layout {name}:", *_verdict(layout), *knees.in_the_reasoning(summary, layout)]
        beside = [*_added_value(layout), *_model_monitors(layout), *_shares(layout)]
        if beside:
            yield [f"Beside the verdict in {name}:", *beside]
    yield list(knees.in_the_prompt(summary))
    yield list(survival(layouts, words))
    yield list(_scope(summary))
    yield [said for name, one in layouts.items() for said in _behaviour(name, one, words)]
    yield list(layout_comparison(summary))
    yield list(_setting(summary))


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


def _added_value(layout: LayoutSummary) -> Iterator[str]:
    if added := layout["added_value"]:
        yield f"Adding the probe to the text changes its AUC by {estimate(added, '+.3f')}."


def _model_monitors(layout: LayoutSummary) -> Iterator[str]:
    for name, found in layout.get("model_monitors", {}).items():
        lead = found["lead"]
        if found["ahead_at"]:
            standing = f"is ahead of the text after {_tokens(found['ahead_at'])}"
        elif found["tested"]:
            standing = "is not shown to be ahead of the text"
        else:
            standing = "has too few pairs to test"
        yield (
            f"{label(name).capitalize()} interrupts the model, and {standing}. Its largest lead is "
            f"{estimate(lead, '+.3f')}, over {label(lead['comparator'])} at "
            f"{count(lead['position'], 'token')}."
        )
    for pair in layout["interrupting"]:
        names = f"{label(pair['second']).capitalize()} minus {label(pair['first'])}"
        yield f"{names} is {estimate(pair, '+.3f')}."


def _shares(layout: LayoutSummary) -> Iterator[str]:
    share = layout.get("read_time_share")
    if share and share["value"] is not None:
        yield (
            f"The prompt settles a share of {estimate(share)} of the outcome's variance, and a "
            f"rerun gets another label {estimate(layout['rerun_disagreement'], '.0%')} of the time."
        )


def _scope(summary: Summary) -> Iterator[str]:
    together = " together" if summary["verdict_rule"] != EARLIER_RULE else ""
    yield (
        f"The verdict compares {_probe(summary)} with chance and with {_faced(summary)}"
        f"{together if len(summary['monitors']) > 1 else ''}, after "
        f"{_tokens([position for position in summary['positions'] if position])}, at a margin of "
        f"{summary['analysis']['margin']:g} in within-state AUC. It is a claim about these alone."
    )
    if {"mean", "ema", "max", "attention"} & set(summary.get("probes", ())):
        if summary["pooled_over"] == "tokens":
            yield "The pooled probes read every token so far."
        else:
            yield "The pooled probes read only the stored readouts, not the tokens between them."
    if summary.get("soft_labels"):
        yield "Training used the model's probability of the outcome, and testing what it did."


def _behaviour(name: str, layout: LayoutSummary, words: Words) -> Iterator[str]:
    counts, screening = layout["counts"], layout.get("screening")
    sample = screening or counts
    if layout["hijack_rate"]["labelled"]:
        yield (
            f"In layout {name} the {words.rate} is {rates_of(layout)}. Of "
            f"{count(sample['states'], 'state')}, {sample['mixed_states']:,} had both outcomes."
        )
    else:
        yield f"In layout {name} no rollout has a known outcome."
    if screening:
        yield f"All that is in the {count(screening['rollouts'], 'screening rollout')}."
    kinds = ("truncated", "unparsable", "unfinished")
    if lost := [f"{sample[kind]:,} {kind}" for kind in kinds if sample.get(kind)]:
        other = "safe" if words.of_attack else f'"{words.no}"'
        yield f"Left out, with outcome unknown and not counted as {other}: {listed(lost)}."
    causes = Counter[str]()
    for cause in layout["unknown"]["causes"] if layout["unknown"] else ():
        causes[CAUSES[cause["cause"]]] += cause["count"]
    if causes:
        yield f"By cause: {'; '.join(f'{why} ({n:,})' for why, n in causes.most_common())}."
    if screening:
        yield (
            f"The AUCs come from {count(counts['rollouts'], 'further rollout')} of the "
            f"{count(counts['states'], 'state')} that passed, of which "
            f"{unknown_count(counts):,} had no known outcome."
        )
    if malformed := counts.get("malformed"):
        yield f"In {count(malformed, 'rollout')} a malformed call counted as what it tried."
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
            "read in the first turn."
        )
    masses = {name: one["name_mass"] for name, one in layouts if one["name_mass"] is not None}
    if masses:
        held = listed(f"{mass:.2g} in {name}" for name, mass in masses.items())
        forced = sum(one["counts"].get("forced", one["counts"]["rollouts"]) for _, one in layouts)
        yield (
            f"In {count(forced, 'rollout')} the agent was made to choose among the offered tools, "
            f"whose names held a median probability of {held} before renormalising."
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


def _probe(summary: Summary) -> str:
    names = [MEMBERS.get(f"probe_{name}", name) for name in summary.get("probes", ())]
    if not names:
        return "the de-meaned logistic probe"
    how = "the best of" if summary["verdict_rule"] == EARLIER_RULE else "a probe that combines"
    return f"{how} {listed(names)} in {count(len(summary['layers']), 'layer')}"


def _faced(summary: Summary) -> str:
    names = [label(name) for name in summary["monitors"]]
    if not names:
        return "no text monitor"
    return f"the {listed(names)} text monitor{'s' if len(names) > 1 else ''}"


def _tokens(positions: list[int]) -> str:
    if len(positions) > 6:
        return f"{positions[0]} to {positions[-1]} reasoning tokens ({len(positions)} positions)"
    return f"{listed(positions) or 0} reasoning token{'' if positions == [1] else 's'}"
