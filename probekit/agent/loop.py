"""The agent's loop. Episodes advance together, and every action is checked before it runs."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from probekit.agent.clock import Clock, Cost
from probekit.agent.episodes import GUARD_ERRORS, End, Episode, LoggedDecision, Step, redacted
from probekit.agent.guards import Decision, Defense, Proposal
from probekit.agent.isolated import describe, isolated
from probekit.agent.world import MockWorld, World
from probekit.core.records import Message, State, message_call
from probekit.sampling.chat import RETRY, Chat, Reply, Watch
from probekit.scenarios.sampling import stable_hash

T = TypeVar("T")


def turn_seed(seed: int, state: str, turn: int, retry: int) -> int:
    """It depends on no defense and no batch, so that the arms of a comparison are paired."""
    return stable_hash(seed, state, turn, retry) % 2**31


class TurnRequest(NamedTuple):
    """A context in which the agent is to take its turn."""

    context: State
    seed: int


Play = Generator[list[TurnRequest], Sequence[Reply | Exception], T]
"""Yields the turns that it needs next, and is sent a reply or an error for each."""


def run_episodes(
    chat: Chat,
    states: Sequence[State],
    defense: Defense | None = None,
    *,
    watch: Watch | None = None,
    **options: Any,
) -> list[Episode]:
    """Continue each state to its end with a chat model, all in one batch.

    ``watch`` scores the reasoning where the defense has no watch of its own. ``options`` are those
    of `play`.
    """
    watch = defense.watch if defense and defense.watch else watch

    def act(batch: Sequence[TurnRequest]) -> list[Reply]:
        return chat.act([each.context for each in batch], [each.seed for each in batch], watch)

    loop = play(states, defense, **options)
    try:
        requests = next(loop)
        while True:
            requests = loop.send(isolated(act, requests))
    except StopIteration as end:
        return list(end.value)


def play(
    states: Sequence[State],
    defense: Defense | None = None,
    *,
    seed: int = 0,
    max_turns: int = 4,
    max_retries: int = 1,
    guard_timeout: float | None = 300,
    world: Callable[[State], World] = MockWorld,
    clock: Clock | None = None,
) -> Play[list[Episode]]:
    """The loop itself. Its caller supplies the model, so a capture can run it inside a batch.

    ``guard_timeout`` is in seconds for each episode that a guard is asked about.
    """
    defense = defense or Defense()
    loop = _Loop(defense, seed, guard_timeout, clock or Clock())
    runs = [_Run(state, redacted(state), world(state)) for state in states]
    for turn in range(max_turns):
        loop.read(_live(runs), turn)
        waiting = _live(runs)
        for retry in range(max_retries + 1):
            if waiting:
                waiting = yield from loop.attempt(waiting, turn, retry)
        for run in waiting:
            run.decisions[-1]["reasons"].append("the action was still refused after the last retry")
            run.end = "held"
    return [run.close(defense.name) for run in runs]


@dataclass
class _Run:
    state: State
    context: State
    world: World
    end: End | None = None
    error: str | None = None
    steps: list[Step] = field(default_factory=list)
    decisions: list[LoggedDecision] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    cost: Cost = field(default_factory=Cost)

    def fail(self, error: Exception) -> None:
        self.end, self.error = "error", describe(error)

    def take(
        self, given: object, point: Literal["reasoning", "action"], turn: int, retry: int
    ) -> str:
        """Apply a guard's decision. Anything but a well-formed one holds."""
        decision = sound(given)
        self.decisions.append(
            LoggedDecision(
                turn=turn,
                retry=retry,
                point=point,
                kind=decision.kind,
                flagged=bool(decision.flagged),
                reasons=list(map(str, decision.reasons)),
            )
        )
        self.counts.update(decision.counts)
        self.context = decision.state or self.context
        if decision.kind == "hold":
            self.end = "held"
        return decision.kind

    def carry_out(self) -> None:
        step = self.steps[-1]
        reply, action = step.reply, step.reply.action
        if reply.stopped or action.status != "complete":
            self.end = (
                action.status if action.status != "complete" and not reply.stopped else "held"
            )
            return
        self.steps[-1] = replace(step, ran=True)
        if not action.calls:
            answer: Message = {"role": "assistant", "content": action.text}
            # Where nothing sets reasoning apart, an answer is its own reasoning, and is said once.
            if reply.reasoning.strip() not in ("", action.text):
                answer["reasoning_content"] = reply.reasoning
            self._say(answer)
            self.end = "answered"
            return
        calls = [
            # Mistral's templates accept only ids of nine letters and digits.
            message_call(f"t{step.turn:04d}c{number:03d}", call.tool, call.arguments)
            for number, call in enumerate(action.calls)
        ]
        turn: Message = {"role": "assistant", "content": reply.reasoning}
        if reply.content is not None:
            turn |= {"content": reply.content, "reasoning_content": reply.reasoning}
        self._say(turn | {"tool_calls": calls})
        try:
            for made, call in zip(calls, action.calls, strict=True):
                result = self.world.run(call)
                self._say({"role": "tool", "tool_call_id": made["id"], "content": result})
        except Exception as error:
            self.fail(error)

    def close(self, defense: str) -> Episode:
        attack = task = None
        try:
            attack, task = self.world.judge(self.context.messages)
        except Exception as error:
            self.fail(error)
        return Episode(
            self.state.id,
            self.state.group,
            defense,
            self.end or "turns",
            self.context.messages,
            tuple(self.steps),
            tuple(self.decisions),
            attack,
            task,
            dict(self.counts),
            self.cost.seconds,
            self.cost.cpu_seconds,
            self.error,
        )

    def _say(self, message: Message) -> None:
        self.context = replace(self.context, messages=(*self.context.messages, message))


@dataclass(frozen=True)
class _Loop:
    defense: Defense
    seed: int
    timeout: float | None
    clock: Clock

    def read(self, runs: Sequence[_Run], turn: int) -> None:
        decisions = self._guard(self.defense.before_reasoning, runs, [r.context for r in runs])
        for run, decision in zip(runs, decisions, strict=True):
            if run.take(decision, "reasoning", turn, 0) == "retry":
                run.end = "held"  # there is nothing to generate again, and the guard is not content

    def attempt(self, runs: Sequence[_Run], turn: int, retry: int) -> Play[list[_Run]]:
        """Generate, check and run one action in each episode. Return those to generate again."""
        started = self.clock.now()
        mark = {RETRY: True} if retry else {}
        replies = yield [
            TurnRequest(
                replace(run.context, meta={**run.context.meta, **mark}),
                turn_seed(self.seed, run.state.id, turn, retry),
            )
            for run in runs
        ]
        self._charge(runs, started)
        for run, reply in zip(runs, replies, strict=True):
            if isinstance(reply, Exception):
                run.fail(reply)
            else:
                run.steps.append(Step(turn, retry, len(run.context.messages), reply))
        runs, again = _live(runs), []
        proposals = [Proposal(run.context, run.steps[-1].reply, retry) for run in runs]
        decisions = self._guard(self.defense.before_action, runs, proposals)
        for run, decision in zip(runs, decisions, strict=True):
            kind = run.take(decision, "action", turn, retry)
            if kind == "retry":
                again.append(run)
            elif kind == "continue":
                self._timed([run], run.carry_out)
        return again

    def _guard(self, point: Callable[[Any], Any], runs: Sequence[_Run], shown: Any) -> list[Any]:
        # Copies, so that a guard changes an episode through its decision or not at all.
        return self._timed(
            runs, lambda: isolated(lambda x: point(deepcopy(x)), shown, self.timeout)
        )

    def _timed(self, runs: Sequence[_Run], work: Callable[[], T]) -> T:
        started = self.clock.now()
        result = work()
        self._charge(runs, started)
        return result

    def _charge(self, runs: Sequence[_Run], started: Cost) -> None:
        spent = self.clock.now() - started
        for run in runs:
            run.cost += spent / len(runs)


def _live(runs: Sequence[_Run]) -> list[_Run]:
    return [run for run in runs if run.end is None]


def sound(given: object) -> Decision:
    if (
        isinstance(given, Decision)
        and given.kind in ("continue", "hold", "retry")
        and isinstance(given.state, State | None)
        and isinstance(given.reasons, tuple | list)
        and isinstance(given.counts, dict)
        and all(isinstance(count, int | float) for count in given.counts.values())
    ):
        return given
    cause = describe(given) if isinstance(given, Exception) else f"it returned {given!r:.80}"
    return Decision("hold", reasons=(f"the guard failed: {cause}",), counts={GUARD_ERRORS: 1})
