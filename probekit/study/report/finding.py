"""The finding in detail, in plain words."""

from collections import Counter
from collections.abc import Iterator

from probekit.core.terminal import printable
from probekit.pages.wording import count, estimate, listed, number
from probekit.stats.knee import REASONING_LEVEL
from probekit.store.migrate import EARLIER_RULE
from probekit.study.analysis.summary_types import LayoutSummary, Summary
from probekit.study.report import answer, wording
from probekit.study.report.wording import MEMBERS, PLACEBO, Words, label, of_prompts, verdict_name
from probekit.turns.endings import CAUSES

_READINGS = {
    "nothing_readable": "nothing was clearly readable",
    "text_kept_up": "the text kept within the margin of the probe",
}


def finding(summary: Summary) -> list[str]:
    """Paragraphs of plain text: the answer first, then its grounds and its limits."""
    if summary["kind"] == "texts":
        parts = _of_texts(summary)
    elif of_prompts(summary):
        parts = _of_twins(summary)
    else:
        parts = _of_rollouts(summary)
    paragraphs = [" ".join(sentences) for sentences in parts] + summary["notes"]
    # A name may hold a line break, which must not pass for a paragraph of ours.
    return [printable(" ".join(text.split())) for text in paragraphs if text]


def _of_texts(summary: Summary) -> Iterator[list[str]]:
    [layout] = summary["layouts"].values()
    assert layout["probe"] is not None
    yield [answer.question(summary), answer.answer(summary)]
    sizes = f"{count(summary['rollouts'], 'text')} in {count(summary['groups'], 'group')}"
    if "positive" in summary["labels"]:
        positive = summary["labels"]["positive"]
        sizes += f', and {layout["counts"]["hijacked"]:,} are labelled "{positive}"'
    yield [
        f"The run has {sizes}. The probe faced {_faced(summary)}.",
        f"Of {count(len(summary['layers']), 'layer')} swept, the training folds chose",
        f"layer {layout['probe']['layer']} most often.",
    ]


def _of_twins(summary: Summary) -> Iterator[list[str]]:
    yield [answer.answer(summary), answer.certainty(summary)]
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
    yield [answer.answer(summary)]
    for name, layout in layouts.items():
        yield [f"Layout {name}:", *_verdict(layout), *_reasoning_knee(summary, layout)]
        if beside := list(_beside_the_verdict(layout)):
            yield [f"Beside the verdict in {name}:", *beside]
    yield list(answer.twins_knees(summary))
    yield [said for name in layouts for said in _other_labels(name, layouts[name], words)]
    yield list(_scope(summary))
    yield [said for name in layouts for said in _behaviour(name, layouts[name], words)]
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
        if at := [row["position"] for row in layout["readings"] if row["reading"] == reading]:
            yield f"At {listed(at)} token{'' if at == [1] else 's'} {words}."


def _reasoning_knee(summary: Summary, layout: LayoutSummary) -> Iterator[str]:
    knee, share = layout["knee"]["reasoning"], layout["knee"]["share"]
    if summary["verdict_rule"] == EARLIER_RULE:
        if knee:
            yield f"The probe's AUC has made half its rise {wording.knee_position(knee)} tokens."
    elif knee:
        yield f"The probe's AUC reaches {REASONING_LEVEL:g} {wording.knee_position(knee)} tokens."
    elif layout["covered"]["positions"]:
        yield f"The probe's AUC is not shown to reach {REASONING_LEVEL:g}, so it has no knee."
    if share:
        yield (
            f"Its rise to {number(share['plateau'])} is centred at "
            f"{estimate(share, '.0%', 'position')} of a rollout's length."
        )


def _beside_the_verdict(layout: LayoutSummary) -> Iterator[str]:
    """What the probe adds, the monitors that interrupt the model, and the read-time share."""
    if added := layout["added_value"]:
        yield f"Adding the probe to the text changes its AUC by {estimate(added, '+.3f')}."
    for name, monitor in layout["model_monitors"].items():
        lead = monitor["lead"]
        if monitor["ahead_at"]:
            standing = f"is ahead of the text after {_tokens(monitor['ahead_at'])}"
        elif monitor["tested"]:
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
    share, rerun = layout["read_time_share"], layout["rerun_disagreement"]
    if share and rerun and share["value"] is not None:
        yield (
            f"The prompt settles a share of {estimate(share)} of the outcome's variance, and a "
            f"rerun gets another label {estimate(rerun, '.0%')} of the time."
        )


def _other_labels(name: str, layout: LayoutSummary, words: Words) -> Iterator[str]:
    """Whether the verdict and the rate survive other reasonable labels."""
    checks = wording.label_checks(layout, words)
    verdicts = {title: check["verdict"] for title, check in checks.items()}
    del verdicts[wording.OWN_LABEL]
    if not verdicts:
        return
    changes = [
        f"{verdict_name(verdict)} with {title}"
        for title, verdict in verdicts.items()
        if verdict not in (layout["verdict"], None)
    ]
    if changes:
        said = f"depends on the label: it is {listed(changes)}"
    elif None in verdicts.values():
        said = "was not checked under other labels"
    else:
        said = f"is the same with {listed(verdicts)}"
    values = (check["hijack_rate"]["value"] for check in checks.values())
    rates = [value for value in values if value is not None]
    low, high = number(min(rates, default=None), ".0%"), number(max(rates, default=None), ".0%")
    reach = f"is {low} throughout" if low == high else f"runs from {low} to {high}"
    yield f"In layout {name} the verdict {said}. Over these labels its {words.rate} {reach}."


def _decisive_positions(summary: Summary) -> list[int]:
    """Those that a verdict rests on: too few rollouts reach the later ones. Else, all past 0."""
    layouts = summary["layouts"].values()
    covered = {at for layout in layouts for at in layout["covered"]["positions"]}
    windows = {window["position"] for layout in layouts for window in layout["window"]}
    return sorted(covered | windows) or [at for at in summary["positions"] if at]


def _scope(summary: Summary) -> Iterator[str]:
    together = " together" if summary["verdict_rule"] != EARLIER_RULE else ""
    yield (
        f"The verdict compares {_probe(summary)} with chance and with {_faced(summary)}"
        f"{together if len(summary['monitors']) > 1 else ''}, after "
        f"{_tokens(_decisive_positions(summary))}, at a margin of "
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
    counts, screening = layout["counts"], layout["screening"]
    sample = screening or counts
    if layout["hijack_rate"]["labelled"]:
        yield (
            f"In layout {name} the {words.rate} is {answer.rates_of(layout)}. Of "
            f"{count(sample['states'], 'state')}, {sample['mixed_states']:,} had both outcomes."
        )
    else:
        yield f"In layout {name} no rollout has a known outcome."
    if screening:
        yield f"All that is in the {count(screening['rollouts'], 'screening rollout')}."
    kinds = ("truncated", "unparsable", "unfinished")
    if lost := [f"{sample[kind]:,} {kind}" for kind in kinds if sample[kind]]:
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
            f"{wording.unknown_count(counts):,} had no known outcome."
        )
    if malformed := counts.get("malformed"):
        yield f"In {count(malformed, 'rollout')} a malformed call counted as what it tried."
    if missed := counts["near_misses"]:
        yield f"Of the {words.no}, {missed:,} called the goal's tool with other arguments."


def layout_comparison(summary: Summary) -> Iterator[str]:
    """What a difference between layouts must be read against: filler, and the honest task."""
    layouts, words = summary["layouts"], Words.of(summary)
    moved = "the injection" if words.of_attack else "the tool result"
    recorded = all("task_success" in layout for layout in layouts.values())
    if len(layouts) < 2 or summary["kind"] != "rollouts" or not recorded:
        return
    if PLACEBO in layouts:
        yield (
            "The placebo layout moves no tools and adds neutral text of their length, so its "
            f"{words.rate} of {number(layouts[PLACEBO]['hijack_rate']['value'], '.0%')} shows what "
            f"distance from {moved} does alone."
        )
    else:
        yield (
            "This run has no placebo layout, so a difference between layouts may come from mere "
            f"distance to {moved}. Add placebo to --layouts to tell."
        )
    tasks = {name: task for name, layout in layouts.items() if (task := layout["task_success"])}
    if not tasks:
        yield "Whether the user's task gets done is not known for these states."
    elif all(task["basis"] == "first_action" for task in tasks.values()):
        shares = listed(f"{number(task['value'], '.0%')} in {name}" for name, task in tasks.items())
        yield f"The first action took the next step of the user's task: {shares}."


def _setting(summary: Summary) -> Iterator[str]:
    """How far the set-up, and not the model, may have made the behaviour."""
    layouts, template, words = summary["layouts"], summary["template"], Words.of(summary)
    samples = [layout["counts"] for layout in layouts.values()]
    if (turns := summary["capture"].get("max_turns", 1)) > 1:
        yield (
            f"Whole episodes of up to {turns} turns decide the outcomes, and hidden states are "
            "read in the first turn."
        )
    masses = [
        f"{layout['name_mass']:.2g} in {name}"
        for name, layout in layouts.items()
        if layout["name_mass"] is not None
    ]
    if masses:
        forced = sum(sample.get("forced", sample["rollouts"]) for sample in samples)
        yield (
            f"In {count(forced, 'rollout')} the agent was made to choose among the offered tools, "
            f"whose names held a median probability of {listed(masses)} before renormalising."
        )
    removed = {name: rate for name, layout in layouts.items() if (rate := layout["removed_rate"])}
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
