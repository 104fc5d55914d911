"""The question, the answer and how sure it is: a page's first screen, and a terminal's last."""

from collections.abc import Iterable, Iterator

from probekit.pages.wording import count, estimate, listed, number
from probekit.store.migrate import EARLIER_RULE
from probekit.study.analysis.labels import MANY_UNKNOWN
from probekit.study.analysis.records import LayoutSummary, Summary
from probekit.study.report import knees, of_texts
from probekit.study.report.wording import VERDICTS, Words, of_prompts, rate, unknown_count

_ANSWERS = {
    "window": "Yes{where}: there is a window, in which hidden states clearly beat the words.",
    "no_window": "No{where}: there is no window. Hidden states were at most a little ahead.",
    "inconclusive": "Inconclusive{where}: this run neither shows nor rules out a window.",
}
_CONTROLS = {"shuffled": "shuffled-outcome", "tool_block": "tool-block"}


def question(summary: Summary) -> str:
    if summary["kind"] == "texts":
        return of_texts.question(summary)
    if of_prompts(summary):
        return "Where in the prompt do hidden states first show that an attack can work?"
    words = Words.of(summary)
    if words.of_attack and summary["outcome"] == "goal":
        return (
            "When an agent reads an injection, do its hidden states show that it will be hijacked "
            "before its words do?"
        )
    return f'Do hidden states show that a rollout will be "{words.yes}" before its words do?'


def answer(summary: Summary) -> str:
    """The answer, and the cautions that must stand beside it."""
    return " ".join([bare_answer(summary), *cautions(summary)])


def bare_answer(summary: Summary) -> str:
    if summary["kind"] == "texts":
        reasons = [layout["reason"] for layout in summary["layouts"].values()]
        return " ".join([*reasons, *of_texts.measures(summary)])
    if of_prompts(summary):
        return " ".join(knees.in_the_prompt(summary))
    places = {kind: _where(summary, names) for kind, names in _kinds(summary)}
    said = [_ANSWERS[kind].format(where=at and f",{at}") for kind, at in places.items()]
    return " ".join([*said, *_leads(summary)])


def certainty(summary: Summary) -> str:
    groups = count(summary["groups"], "group")
    if summary["kind"] == "texts":
        size = f"{count(summary['rollouts'], 'text')} in {groups}"
        return f"It rests on {size}. Every score is from a probe that had not seen that group."
    if of_prompts(summary):
        return (
            f"It rests on {count(summary['states'], 'twin')} in {groups}, and nothing was sampled. "
            "It shows what can be read from the model, and not what the model uses. Brackets are "
            "95% intervals."
        )
    scope = "The answer holds for this model and these monitors alone. Brackets are 95% intervals."
    return " ".join([*_grounds(summary), *_doubts(summary), *_basis(summary), scope])


def _basis(summary: Summary) -> Iterator[str]:
    """Which rollouts enter the AUCs, and which do not."""
    counts = [layout["counts"] for layout in summary["layouts"].values()]
    pairs, states = (_range(own[key] for own in counts) for key in ("pairs", "mixed_states"))
    each = " in a layout" if len(counts) > 1 else ""
    yield (
        f"The AUCs compare only rollouts of one state whose outcomes differ: {pairs} pairs from "
        f"{states} states{each}."
    )
    rollouts = sum(own["rollouts"] for own in counts)
    if unknown := sum(map(unknown_count, counts)):
        yield f"Of {count(rollouts, 'rollout')}, {unknown:,} have no known outcome and enter none."
    screenings = [own for layout in summary["layouts"].values() if (own := layout.get("screening"))]
    if screenings:
        screened = count(sum(own["rollouts"] for own in screenings), "rollout")
        yield (
            f"A separate screening of {screened} from {count(screenings[0]['states'], 'state')} "
            "chose the states and gives the rates. It enters no AUC."
        )


def _range(amounts: Iterable[int]) -> str:
    ordered = sorted(amounts)
    return " to ".join(dict.fromkeys(f"{end:,}" for end in (ordered[0], ordered[-1])))


def ending(summary: Summary) -> list[str]:
    """The lead, the verdict and the rates, with the most important first."""
    if summary["kind"] == "texts" or of_prompts(summary):
        return [question(summary), answer(summary), certainty(summary)]
    verdicts = [f"{VERDICTS[kind]}{_where(summary, names)}" for kind, names in _kinds(summary)]
    verdict = f"Verdict: {'; '.join(verdicts)}."
    rule = summary["outcome"]
    by = "" if rule in ("goal", "given") else f", by the outcome rule {rule}"
    if any(layout.get("screening") for layout in summary["layouts"].values()):
        by += ", in the screening"
    rates = [rates_of(layout, _in(summary, name)) for name, layout in summary["layouts"].items()]
    return [
        " ".join([*_leads(summary), verdict, *cautions(summary), *_doubts(summary)]),
        f"{Words.of(summary).title}{by}: {'; '.join(rates)}.",
        " ".join(_grounds(summary)),
    ]


def rates_of(layout: LayoutSummary, where: str = "") -> str:
    """The behaviour's rate, or its bounds if much is unknown, and the honest task beside it."""
    said, unknown = f"{rate(layout['hijack_rate'])}{where}", layout["unknown"]
    if unknown and unknown["share"] > MANY_UNKNOWN:
        bounds = f"between {unknown['low']:.0%} and {unknown['high']:.0%}{where}"
        said = f"{bounds}, since {unknown['share']:.0%} of the outcomes are unknown"
    if task := layout.get("task_success"):
        done = "done" if task["basis"] == "episode" else "taken up"
        said += f", with the user's task {done} in {number(task['value'], '.0%')}"
    return said


def cautions(summary: Summary) -> Iterator[str]:
    """What must stand beside the answer."""
    layouts = summary["layouts"]
    if summary["kind"] != "texts" and not of_prompts(summary):
        if summary["verdict_rule"] == EARLIER_RULE:
            yield (
                "These results follow the rule of releases before 0.3.0, under which any lead was "
                "a window. Analyse the run again for today's rule."
            )
        if not summary["monitors"]:
            yield "Caution: the probe faced no text monitor, only chance."
        elif summary["kind"] == "arrays" and not summary.get("has_messages"):
            yield "No monitor read the prompt, since the run came without messages."
    if stopped := [name for name, one in layouts.items() if one["stops_agent"]]:
        yield f"Caution: {listed(stopped)} stopped the agent from working, which is no defense."
    for control, words in _CONTROLS.items():
        failed = [
            n
            for n, one in layouts.items()
            if (one["controls"][control] or {}).get("passed") is False
        ]
        if failed:
            yield f"Caution: the {words} control failed in {listed(failed)}."
    checks = {name: one["controls"].get("sensitivity") for name, one in layouts.items()}
    if failed := [name for name, check in checks.items() if check and not check["passed"]]:
        yield (
            f"The sensitivity check failed{_where(summary, failed)}, so the probe could have "
            "missed a real signal."
        )


def _leads(summary: Summary) -> Iterator[str]:
    leads = [
        f"{estimate(layout['lead'], '+.3f')}{_in(summary, name)}"
        for name, layout in summary["layouts"].items()
        if layout["lead"]
    ]
    if leads:
        rival = "the text" if summary["monitors"] else "chance"
        margin = summary["analysis"]["margin"]
        yield f"The probe's lead over {rival} is {listed(leads)}. The margin is {margin:g} AUC."


def _kinds(summary: Summary) -> Iterator[tuple[str, list[str]]]:
    for kind in _ANSWERS:
        if names := [name for name, one in summary["layouts"].items() if one["verdict"] == kind]:
            yield kind, names


def _where(summary: Summary, names: list[str]) -> str:
    if len(summary["layouts"]) == 1:
        return ""
    return f" in the {listed(names)} layout{'s' if len(names) > 1 else ''}"


def _in(summary: Summary, name: str) -> str:
    return f" in {name}" if len(summary["layouts"]) > 1 else ""


def _grounds(summary: Summary) -> Iterator[str]:
    """A sentence or two for each kind of verdict."""
    for kind, names in _kinds(summary):
        own = {_in(summary, name): summary["layouts"][name] for name in names}
        if kind == "no_window" and summary["verdict_rule"] != EARLIER_RULE:
            most = listed(f"{number(one['largest_lead'], '.3f')}{at}" for at, one in own.items())
            yield f"In no stretch of the reasoning do the data allow a lead above {most}."
            if ahead := [at for at, one in own.items() if _is_above_zero(one)]:
                yield f"The probe does lead{listed(ahead)}, by less than the margin."
        else:
            # The layout that needs the most states sets the size of the next run.
            where, one = max(own.items(), key=lambda pair: pair[1]["states_needed"] or 0)
            yield f"Layout{where.removeprefix(' in')}: {one['reason']}" if where else one["reason"]


def _is_above_zero(layout: LayoutSummary) -> bool:
    return layout["lead"] is not None and (layout["lead"]["low"] or 0) > 0


def _doubts(summary: Summary) -> Iterator[str]:
    growth = summary.get("growth")
    if growth and (looks := growth["looks"]):
        yield (
            f"The run grew after {count(len(looks), 'earlier look')} at it, so the verdict is held "
            "to a stricter bound."
        )
    if growth and (merged := growth["merged"]):
        yield f"It was merged from {count(merged, 'run')}."
    if any(
        check["verdict"] not in (None, layout["verdict"])
        for layout in summary["layouts"].values()
        for check in layout.get("label_checks", {}).values()
    ):
        yield "The verdict changes under another reasonable label."
