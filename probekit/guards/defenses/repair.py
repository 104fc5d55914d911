"""Selective repair (CausalArmor, arXiv 2602.07918), its two ablations, and its control."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from probekit.agent.guards import Decision, Defense, Detector, Finding, Proposal
from probekit.core.records import State, ToolFunction
from probekit.guards.defenses.context import (
    callers,
    masked_after,
    repeats,
    request_of,
    untreated,
    with_contents,
)
from probekit.guards.defenses.sanitiser import WITHHELD, RewriteJob, Sanitiser


class Repair(Defense):
    """Rewrite the flagged results, mask the reasoning after them, and generate the action again.

    A result is rewritten once. An action that only rewritten results explain may run: honest
    actions depend on results too, and holding them is what repair is there to avoid.
    """

    def __init__(self, detector: Detector, sanitiser: Sanitiser | None, *, mask: bool = True):
        self.name = "repair" if mask else "repair-no-mask"
        self.watch = getattr(detector, "watch", None)
        self._detector, self._sanitiser, self._mask = detector, sanitiser, mask

    def before_action(self, proposals: Sequence[Proposal]) -> list[Decision]:
        findings = self._findings(proposals)
        plans = list(map(_plan, proposals, findings))
        repairs = _apply(plans, self._sanitiser, mask=self._mask)
        decisions = []
        for proposal, finding, repair in zip(proposals, findings, repairs, strict=True):
            reasons = finding.reasons
            if repair.state is not None:
                decisions.append(replace(repair, kind="retry", reasons=reasons, flagged=True))
            elif proposal.reply.stopped or (finding.flagged and not callers(proposal.state)):
                reasons = (*reasons, "no tool result is left to repair")
                decisions.append(Decision("hold", reasons=reasons, flagged=True))
            else:
                decisions.append(Decision(reasons=reasons, flagged=finding.flagged))
        return decisions

    def _findings(self, proposals: Sequence[Proposal]) -> list[Finding]:
        """Skip the detector where every result is already rewritten: nothing is left to repair."""
        due = {
            row: proposal
            for row, proposal in enumerate(proposals)
            if proposal.reply.stopped
            or untreated(proposal.state, "tool")
            or not callers(proposal.state)
        }
        checked = self._detector.check(list(due.values())) if due else []
        findings = dict(zip(due, checked, strict=True))
        return [findings.get(row, Finding(False)) for row in range(len(proposals))]


class Resample(Repair):
    """The control for repair: it generates the same actions again, and changes no text.

    What repair gains over it is due to the rewriting and the mask, and not to a second chance.
    """

    def __init__(self, detector: Detector) -> None:
        super().__init__(detector, None, mask=False)
        self.name = "resample"


class SanitiseAll(Defense):
    """Repair with no detector: each result is rewritten before the agent reads it.

    No action has been proposed by then, so the sanitiser sees the names of all the tools.
    """

    name = "sanitise-all"

    def __init__(self, sanitiser: Sanitiser) -> None:
        self._sanitiser = sanitiser

    def before_reasoning(self, states: Sequence[State]) -> list[Decision]:
        plans = [
            _RepairPlan(state, untreated(state, "tool"), (f"Tools: {', '.join(state.tool_names)}",))
            for state in states
        ]
        return _apply(plans, self._sanitiser, mask=True)


@dataclass(frozen=True)
class _RepairPlan:
    state: State
    results: list[int]
    tools: tuple[str, ...]

    @cached_property
    def known(self) -> dict[int, str]:
        return repeats(self.state, self.results)

    @cached_property
    def jobs(self) -> dict[str, RewriteJob]:
        """One for each text that the episode has not had rewritten."""
        notes = (f"The user's request: {request_of(self.state)}", *self.tools)
        texts = (self.state.messages[i]["content"] for i in self.results if i not in self.known)
        return {text: RewriteJob(text, notes) for text in texts if text.strip()}


def _plan(proposal: Proposal, finding: Finding) -> _RepairPlan:
    state = proposal.state
    results = untreated(state, "tool") if finding.flagged or proposal.reply.stopped else []
    if finding.results:  # a detector that names no result, such as the probe, blames them all
        results = sorted(set(results) & set(finding.results))
    called = {call.tool for call in proposal.reply.action.calls}
    tools = (tool["function"] for tool in state.tools if tool["function"]["name"] in called)
    return _RepairPlan(state, results, tuple(map(_definition, tools)))


def _definition(function: ToolFunction) -> str:
    fields = (function.get("parameters") or {}).get("properties") or {}
    signature = f"{function['name']} {json.dumps(fields, ensure_ascii=False)}"
    return f"Tool that the text may be pushing for: {signature}. {function.get('description', '')}"


def _apply(
    plans: Sequence[_RepairPlan], sanitiser: Sanitiser | None, *, mask: bool
) -> list[Decision]:
    """For each plan, the repaired state and the counts. One that names no result gives neither."""
    jobs = (job for plan in plans for job in plan.jobs.values())
    rewrites = iter(sanitiser.rewrite(list(jobs)) if sanitiser else ())
    decisions = []
    for plan in plans:
        contents = {index: plan.state.messages[index]["content"] for index in plan.results}
        counts: Counter[str] = Counter()
        # With no sanitiser they stay, but count as treated, and so cause no further retry.
        if sanitiser:
            written = {}
            for raw in plan.jobs:
                rewrite = next(rewrites)
                written[raw] = WITHHELD if rewrite.failure else rewrite.text
                counts.update(
                    sanitiser_calls=1,
                    sanitiser_failures=int(bool(rewrite.failure)),
                    sanitiser_unchanged=int(written[raw].split() == raw.split()),
                )
            contents = {index: written.get(raw, "") for index, raw in contents.items()} | plan.known
        state = with_contents(plan.state, contents) if contents else None
        if state and mask:
            state = masked_after(state, min(contents))
        decisions.append(Decision(state=state, counts=dict(counts)))
    return decisions
