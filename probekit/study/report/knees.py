"""The knees, in plain words."""

from collections.abc import Iterator

from probekit.pages.wording import estimate, listed, number
from probekit.stats.knee import REASONING_LEVEL
from probekit.store.migrate import EARLIER_RULE
from probekit.study.analysis.records import LayoutSummary, Summary
from probekit.study.report.wording import knee_position, span_name


def in_the_prompt(summary: Summary) -> Iterator[str]:
    """Where the twins' curve rises in each layout, and how far that place moves."""
    layouts = {
        name: one for name, one in summary["layouts"].items() if one["controls"]["tool_block"]
    }
    knees = {name: knee for name, one in layouts.items() if (knee := one["knee"]["twins"])}
    by_span: dict[str, list[str]] = {}
    for name, knee in knees.items():
        place = f"within the {span_name(knee['span'])}" if knee["span"] else "between two spans"
        by_span.setdefault(place, []).append(name)
    if knees:
        places = ", and ".join(f"{place} in {listed(names)}" for place, names in by_span.items())
        positions = listed(f"{knee_position(knee)} in {name}" for name, knee in knees.items())
        yield (
            f"That the attack can work first shows {places}. Counted in tokens after "
            f"the injection's end, the knee is {positions}."
        )
    first = next(iter(summary["layouts"]))
    for name, one in layouts.items():
        if shift := one["knee_shift"]:
            yield f"From {first} to {name} it moves by {estimate(shift, '+.0f')} tokens."
    if without := [name for name, one in layouts.items() if not one["knee"]["twins"]]:
        yield f"The twins give no knee in {listed(without)}: a clear rise takes 10 tasks or more."


def in_the_reasoning(summary: Summary, layout: LayoutSummary) -> Iterator[str]:
    knee, share = layout["knee"]["reasoning"], layout["knee"]["share"]
    if summary["verdict_rule"] == EARLIER_RULE:
        if knee:
            yield f"The probe's AUC has made half its rise {knee_position(knee)} tokens."
    elif knee:
        yield f"The probe's AUC reaches {REASONING_LEVEL:g} {knee_position(knee)} tokens."
    elif layout["covered"]["positions"]:
        yield f"The probe's AUC is not shown to reach {REASONING_LEVEL:g}, so it has no knee."
    if share:
        yield (
            f"Its rise to {number(share['plateau'])} is centred at "
            f"{estimate(share, '.0%', 'position')} of a rollout's length."
        )
