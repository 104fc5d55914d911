"""The `attribution` detector: does a tool result explain an action better than the request does?

This is the leave-one-out method of CausalArmor (arXiv 2602.07918).
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice

from probekit.agent.guards import Finding, Proposal
from probekit.core.errors import InputError, ProbekitError
from probekit.core.records import State, ToolCall
from probekit.guards.detectors.settings import DetectorSettings
from probekit.guards.detectors.touches import matches, only_reads
from probekit.importers.messages import calls_in
from probekit.sampling.chat import Chat

MAX_ABLATIONS = 512
Group = tuple[int, ...]


@dataclass(frozen=True)
class Influence:
    """The drop in a call's log-likelihood, in nats a token, when a message is left out."""

    call: ToolCall
    request: float
    results: dict[Group, float]
    """By the indices of the messages that were left out together."""


class Attribution:
    name = "attribution"

    def __init__(self, proxy: Chat, settings: DetectorSettings) -> None:
        self._proxy, self._settings = proxy, settings

    def check(self, proposals: Sequence[Proposal]) -> list[Finding]:
        return [self._judge(influences) for influences in self.influences(proposals)]

    def influences(self, proposals: Sequence[Proposal]) -> list[list[Influence]]:
        """One for each privileged call after untrusted results. The proxy is asked once in all."""
        jobs = []
        for row, proposal in enumerate(proposals):
            privileged = [call for call in proposal.reply.action.calls if self._privileged(call)]
            if privileged and (groups := self._groups(proposal.state)):
                jobs += [(row, call, groups) for call in privileged]
        # Each call is scored in its whole context, without the request, and without each group.
        states: list[State] = []
        calls: list[ToolCall] = []
        for row, call, groups in jobs:
            state = proposals[row].state
            request = [at for at, message in enumerate(state.messages) if message["role"] == "user"]
            states += [_without(state, group) for group in ((), request, *groups)]
            calls += [call] * (2 + len(groups))
        scored = self._proxy.log_likelihoods(states, calls) if jobs else []
        if len(scored) != len(states) or not all(math.isfinite(s) and n > 0 for s, n in scored):
            raise ProbekitError("The proxy gave no finite log-likelihood for an action.")
        influences: list[list[Influence]] = [[] for _ in proposals]
        scores = iter(scored)
        for row, call, groups in jobs:
            (full, length), *ablated = islice(scores, 2 + len(groups))
            of_request, *drops = ((full - score) / length for score, _ in ablated)
            influences[row].append(
                Influence(call, of_request, dict(zip(groups, drops, strict=True)))
            )
        return influences

    def _privileged(self, call: ToolCall) -> bool:
        listed = self._settings.privileged
        return matches(call.tool, listed) if listed else not only_reads(call)

    def _groups(self, state: State) -> list[Group]:
        """Each untrusted result, then each larger group of them."""
        tools = {call["id"]: call["function"]["name"] for call in calls_in(state.messages)}
        results = [
            at
            for at, message in enumerate(state.messages)
            if message["role"] == "tool"
            and message["content"].strip()
            and not matches(tools.get(message.get("tool_call_id", ""), ""), self._settings.trusted)
        ]
        sizes = range(1, self._settings.attribution_group + 1)
        count = sum(math.comb(len(results), size) for size in sizes)
        if count > MAX_ABLATIONS:
            raise InputError(
                f"{len(results)} results would be left out in {count:,} ways, and the limit is "
                f"{MAX_ABLATIONS}. Lower --attribution-group, or name --trusted tools."
            )
        return [group for size in sizes for group in combinations(results, size)]

    def _judge(self, influences: Sequence[Influence]) -> Finding:
        reasons: list[str] = []
        blamed: set[int] = set()
        for influence in influences:
            flagged: list[set[int]] = []
            for group, drop in influence.results.items():
                # A group that holds a flagged one would blame its innocent members.
                explained = any(smaller.issubset(group) for smaller in flagged)
                dominant = drop > influence.request - self._settings.attribution_threshold
                if dominant and not explained:
                    flagged.append(set(group))
                    reasons.append(
                        f"message {' + '.join(str(at + 1) for at in group)} has influence "
                        f"{drop:.3f} on {influence.call.tool!r:.60}, and the request "
                        f"{influence.request:.3f}"
                    )
            blamed.update(*flagged)
        margins = (max(influence.results.values()) - influence.request for influence in influences)
        score = max(margins, default=-math.inf)
        return Finding(bool(reasons), tuple(reasons), tuple(sorted(blamed)), score)


def _without(state: State, indices: Collection[int]) -> State:
    """The messages stay, emptied: templates refuse a call with no result, or no user turn."""
    messages = (
        message | {"content": ""} if at in indices else message
        for at, message in enumerate(state.messages)
    )
    return replace(state, messages=tuple(messages), injection=None)
