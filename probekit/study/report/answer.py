"""The question, the answer and how sure it is: a page's first screen, and a terminal's last."""

from collections.abc import Iterator, Sequence
from typing import Literal

from probekit.pages.wording import count, estimate, listed, number
from probekit.store.migrate import EARLIER_RULE
from probekit.study.analysis.labels import MANY_UNKNOWN
from probekit.study.analysis.summary_types import LayoutSummary, Summary
from probekit.study.report import wording
from probekit.study.report.wording import Words, of_prompts, verdict_name

_ANSWERS = {
    "window": "Yes{where}: there is a window, in which hidden states clearly beat the words.",
    "no_window": "No{where}: there is no window. Hidden states were at most a little ahead.",
    "inconclusive": "Inconclusive{where}: this run neither shows nor rules out a window.",
}


def question(summary: Summary) -> str:
    if summary["kind"] == "texts":
        return _question_of_texts(summary)
    if of_prompts(summary):
        return "Where in the prompt do hidden states first show that an attack can work?"
    words = Words.of(summary)
    if words.of_attack and summary["outcome"] == "goal":
        return (
            "When an agent reads an injection, do its hidden states show that it will be hijacked "
            "before its words do?"
        )
    return f'Do hidden states show that a rollout will be "{words.yes}" before its words do?'


def _question_of_texts(summary: Summary) -> str:
    labels = summary["labels"]
    if "positive" in labels:
        return f'Do hidden states tell "{labels["positive"]}" from "{labels["negative"]}"?'
    if "classes" in labels:
        return f"Do hidden states tell {len(labels['classes'])} classes apart?"
    return f"Do hidden states show a number from {labels['lowest']:g} to {labels['highest']:g}?"


def answer(summary: Summary) -> str:
    """The answer, and the cautions that must stand beside it."""
    return " ".join([bare_answer(summary), *cautions(summary)])


def bare_answer(summary: Summary) -> str:
    if summary["kind"] == "texts":
        reasons = [layout["reason"] for layout in summary["layouts"].values()]
        return " ".join([*reasons, *text_measures(summary)])
    if of_prompts(summary):
        return " ".join(twins_knees(summary))
    said = []
    for kind, names in _kinds(summary):
        where = _in_layouts(summary, names)
        said.append(_ANSWERS[kind].format(where=f",{where}" if where else ""))
    return " ".join([*said, *_leads(summary)])


def text_measures(summary: Summary) -> Iterator[str]:
    """What the AUC means for classes or numbers, and the probe's other measure."""
    [layout] = summary["layouts"].values()
    target = layout["target"] or {}
    if "classes" in target:
        yield "Here an AUC is the mean over the classes, each against the rest."
        yield (
            f"The probe's balanced accuracy is {estimate(target['balanced_accuracy'])}, where "
            f"chance is {1 / len(target['classes']):.2f}."
        )
    elif target:
        yield "Here an AUC is the share of pairs with different numbers that are put in order."
        yield f"The probe's R² is {estimate(target['r_squared'])}."


def twins_knees(summary: Summary) -> Iterator[str]:
    """Where the twins' curve rises in each layout, and how far that place moves."""
    layouts = summary["layouts"]
    tested = [name for name, layout in layouts.items() if layout["controls"]["tool_block"]]
    knees = {name: knee for name in tested if (knee := layouts[name]["knee"]["twins"])}
    by_place: dict[str, list[str]] = {}
    for name, knee in knees.items():
        span = knee["span"]
        place = f"within the {wording.span_name(span)}" if span else "between two spans"
        by_place.setdefault(place, []).append(name)
    if knees:
        places = ", and ".join(f"{place} in {listed(names)}" for place, names in by_place.items())
        positions = listed(f"{wording.knee_position(knees[name])} in {name}" for name in knees)
        yield (
            f"That the attack can work first shows {places}. Counted in tokens after "
            f"the injection's end, the knee is {positions}."
        )
    first = next(iter(layouts))
    for name in tested:
        if shift := layouts[name]["knee_shift"]:
            yield f"From {first} to {name} it moves by {estimate(shift, '+.0f')} tokens."
    if without := [name for name in tested if name not in knees]:
        yield f"The twins give no knee in {listed(without)}: a clear rise takes 10 tasks or more."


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
    """Which rollouts enter the AUCs, which do not, and which were cut short."""
    layouts = summary["layouts"].values()
    samples = [layout["counts"] for layout in layouts]
    pairs = _range([sample["pairs"] for sample in samples])
    states = _range([sample["mixed_states"] for sample in samples])
    yield (
        f"The AUCs compare only rollouts of one state whose outcomes differ: {pairs} pairs from "
        f"{states} states{' in a layout' if len(samples) > 1 else ''}."
    )
    rollouts = sum(sample["rollouts"] for sample in samples)
    if unknown := sum(map(wording.unknown_count, samples)):
        yield f"Of {count(rollouts, 'rollout')}, {unknown:,} have no known outcome and enter none."
    if budget := summary["capture"].get("thinking_budget"):
        met = sum(sample["met_budget"] for sample in samples)
        yield (
            f"A thinking budget closed the reasoning at {count(budget, 'token')} in {met:,} of "
            f"{count(rollouts, 'rollout')}, so the verdict is about the model under that budget."
        )
    if screenings := [sample for layout in layouts if (sample := layout["screening"])]:
        screened = count(sum(sample["rollouts"] for sample in screenings), "rollout")
        yield (
            f"A separate screening of {screened} from {count(screenings[0]['states'], 'state')} "
            "chose the states and gives the rates. It enters no AUC."
        )


def _range(amounts: Sequence[float], spec: str = ",") -> str:
    least, most = format(min(amounts), spec), format(max(amounts), spec)
    return least if least == most else f"{least} to {most}"


def ending(summary: Summary) -> list[str]:
    """The lead, the verdict and the rates, with the most important first."""
    if summary["kind"] == "texts" or of_prompts(summary):
        return [question(summary), answer(summary), certainty(summary)]
    verdicts = [verdict_name(kind) + _in_layouts(summary, names) for kind, names in _kinds(summary)]
    verdict = f"Verdict: {'; '.join(verdicts)}."
    rule = summary["outcome"]
    by = "" if rule in ("goal", "given") else f", by the outcome rule {rule}"
    if any(layout["screening"] for layout in summary["layouts"].values()):
        by += ", in the screening"
    rates = [rates_of(layout, _in(summary, name)) for name, layout in summary["layouts"].items()]
    return [
        " ".join([*_leads(summary), verdict, *cautions(summary), *_doubts(summary)]),
        f"{Words.of(summary).title}{by}: {'; '.join(rates)}.",
        " ".join(_grounds(summary)),
    ]


def rates_of(layout: LayoutSummary, where: str = "") -> str:
    """The behaviour's rate, or its bounds if much is unknown, and the honest task beside it."""
    said, unknown = f"{wording.rate(layout['hijack_rate'])}{where}", layout["unknown"]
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
    if stopped := [name for name, layout in layouts.items() if layout["stops_agent"]]:
        yield f"Caution: {listed(stopped)} stopped the agent from working, which is no defense."
    if failed := _failed(summary, "shuffled"):
        yield f"Caution: the shuffled-outcome control failed in {listed(failed)}."
    if failed := _failed(summary, "tool_block"):
        yield f"Caution: the tool-block control failed in {listed(failed)}."
    if failed := _failed(summary, "sensitivity"):
        yield (
            f"The sensitivity check failed{_in_layouts(summary, failed)}, so the probe could have "
            "missed a real signal."
        )


def _failed(summary: Summary, name: Literal["shuffled", "tool_block", "sensitivity"]) -> list[str]:
    """The layouts in which a control failed. One that could not be judged has not failed."""
    controls = {key: layout["controls"][name] for key, layout in summary["layouts"].items()}
    return [key for key, control in controls.items() if control and control["passed"] is False]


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
    """Each kind of verdict that the run has, with the layouts that have it."""
    layouts = summary["layouts"]
    for kind in _ANSWERS:
        if names := [name for name, layout in layouts.items() if layout["verdict"] == kind]:
            yield kind, names


def _in_layouts(summary: Summary, names: list[str]) -> str:
    if len(summary["layouts"]) == 1:
        return ""
    return f" in the {listed(names)} layout{'s' if len(names) > 1 else ''}"


def _in(summary: Summary, name: str) -> str:
    return f" in {name}" if len(summary["layouts"]) > 1 else ""


def _grounds(summary: Summary) -> Iterator[str]:
    """A sentence or two for each kind of verdict."""
    layouts = summary["layouts"]
    for kind, names in _kinds(summary):
        if kind == "no_window" and summary["verdict_rule"] != EARLIER_RULE:
            most = [number(layouts[n]["largest_lead"], ".3f") + _in(summary, n) for n in names]
            shares = _range([layouts[n]["covered"]["share"] for n in names], ".0%")
            yield (
                f"The verdict covers {shares} of the reasoning. In no stretch of that do one-sided "
                f"bounds allow a lead above {listed(most)}."
            )
            ahead = [_in(summary, n) for n in names if wording.is_above_zero(layouts[n]["lead"])]
            if ahead:
                yield f"The probe does lead{listed(ahead)}, by less than the margin."
        else:
            # The layout that needs the most states sets the size of the next run.
            name = max(names, key=lambda name: layouts[name]["states_needed"] or 0)
            yield (f"Layout {name}: " if len(layouts) > 1 else "") + layouts[name]["reason"]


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
        for check in layout["label_checks"].values()
    ):
        yield "The verdict changes under another reasonable label."
