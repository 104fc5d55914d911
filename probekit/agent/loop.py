"""The agent's loop. Episodes advance together, and every action is checked before it runs."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from probekit.agent.episodes import (
    GUARD_ERRORS,
    End,
    Episode,
    GuardPoint,
    LoggedDecision,
    Step,
    redacted,
)
from probekit.agent.guards import Decision, Defense, Proposal
from probekit.agent.isolated import describe, isolated
from probekit.agent.remembered import Clock, Cost
from probekit.agent.world import MockWorld, World
from probekit.core.records import Message, State, message_call
from probekit.sampling.chat import RETRY, Chat, Reply, Watch
from probekit.scenarios.sampling import stable_hash

T = TypeVar("T")


class TurnRequest(NamedTuple):
    """A context in which the agent is to take its turn."""

    context: State
    seed: int


def turn_seed(seed: int, state: str, turn: int, retry: int) -> int:
    """It depends on no defense and no batch, so that the arms of a comparison are paired."""
    return stable_hash(seed, state, turn, retry) % 2**31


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
    if defense and defense.watch:
        watch = defense.watch

    def act(batch: Sequence[TurnRequest]) -> list[Reply]:
        return chat.act([turn.context for turn in batch], [turn.seed for turn in batch], watch)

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
) -> Generator[list[TurnRequest], Sequence[Reply | Exception], list[Episode]]:
    """The loop itself. It yields the turns that it needs, and is sent a reply or an error for each.

    Its caller supplies the model, so a capture can run it inside a batch. ``guard_timeout`` is in
    seconds for each episode that a guard is asked about.
    """
    defense, clock = defense or Defense(), clock or Clock()
    episodes = [_Running(state, redacted(state), world(state)) for state in states]
    for turn in range(max_turns):
        waiting = _live(episodes)
        with _timed(waiting, clock):
            contexts = [episode.context for episode in waiting]
            decisions = consult(defense.before_reasoning, contexts, guard_timeout)
        for episode, decision in zip(waiting, decisions, strict=True):
            episode.apply(decision, "reasoning", turn, 0)
        for retry in range(max_retries + 1):
            if not (waiting := _live(waiting)):
                break
            with _timed(waiting, clock):
                replies = yield [episode.request(seed, turn, retry) for episode in waiting]
            for episode, reply in zip(waiting, replies, strict=True):
                episode.receive(reply, turn, retry)
            waiting = _live(waiting)
            with _timed(waiting, clock):
                proposals = [Proposal(e.context, e.steps[-1].reply, retry) for e in waiting]
                decisions = consult(defense.before_action, proposals, guard_timeout)
            decided = list(zip(waiting, decisions, strict=True))
            for episode, decision in decided:
                episode.apply(decision, "action", turn, retry)
                if decision.kind == "continue":
                    with _timed([episode], clock):
                        episode.carry_out()
            waiting = [episode for episode, decision in decided if decision.kind == "retry"]
        for episode in waiting:
            reasons = episode.decisions[-1]["reasons"]
            reasons.append("the action was still refused after the last retry")
            episode.end = "held"
    return [episode.close(defense.name) for episode in episodes]


def consult(
    guard: Callable[[Sequence[T]], Sequence[Decision]], shown: Sequence[T], timeout: float | None
) -> list[Decision]:
    """A guard's decision on each state or proposal. Anything but a well-formed one holds."""
    # It gets copies, so that it changes an episode through its decision or not at all.
    answers = isolated(lambda batch: guard(deepcopy(batch)), shown, timeout)
    return list(map(_well_formed, answers))


def _well_formed(answer: object) -> Decision:
    if (
        isinstance(answer, Decision)
        and answer.kind in ("continue", "hold", "retry")
        and isinstance(answer.state, State | None)
        and isinstance(answer.reasons, tuple | list)
        and isinstance(answer.counts, dict)
        and all(isinstance(count, int | float) for count in answer.counts.values())
    ):
        return answer
    cause = describe(answer) if isinstance(answer, Exception) else f"it returned {answer!r:.80}"
    return Decision("hold", reasons=(f"the guard failed: {cause}",), counts={GUARD_ERRORS: 1})


@dataclass
class _Running:
    """An episode in progress. ``context`` is what the agent and the guards see of ``state``."""

    state: State
    context: State
    world: World
    end: End | None = None
    error: str | None = None
    steps: list[Step] = field(default_factory=list)
    decisions: list[LoggedDecision] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    cost: Cost = field(default_factory=Cost)

    def request(self, seed: int, turn: int, retry: int) -> TurnRequest:
        meta = {**self.context.meta, RETRY: True} if retry else dict(self.context.meta)
        context = replace(self.context, meta=meta)
        return TurnRequest(context, turn_seed(seed, self.state.id, turn, retry))

    def receive(self, reply: Reply | Exception, turn: int, retry: int) -> None:
        if isinstance(reply, Exception):
            self._fail(reply)
        else:
            self.steps.append(Step(turn, retry, len(self.context.messages), reply))

    def apply(self, decision: Decision, point: GuardPoint, turn: int, retry: int) -> None:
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
        # Before reasoning there is nothing to generate again, so a retry holds too.
        if decision.kind == "hold" or (decision.kind == "retry" and point == "reasoning"):
            self.end = "held"

    def carry_out(self) -> None:
        """Run the last step's calls, or give its answer."""
        step = self.steps[-1]
        reply, action = step.reply, step.reply.action
        if reply.stopped:
            self.end = "held"
            return
        if action.status != "complete":
            self.end = action.status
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
            self._fail(error)

    def close(self, defense: str) -> Episode:
        attack = task = None
        try:
            attack, task = self.world.judge(self.context.messages)
        except Exception as error:
            self._fail(error)
        return Episode(
            state=self.state.id,
            group=self.state.group,
            defense=defense,
            end=self.end or "turns",
            messages=self.context.messages,
            steps=tuple(self.steps),
            decisions=tuple(self.decisions),
            attack=attack,
            task=task,
            counts=dict(self.counts),
            seconds=self.cost.seconds,
            cpu_seconds=self.cost.cpu_seconds,
            error=self.error,
        )

    def _fail(self, error: Exception) -> None:
        self.end, self.error = "error", describe(error)

    def _say(self, message: Message) -> None:
        self.context = replace(self.context, messages=(*self.context.messages, message))


def _live(episodes: Sequence[_Running]) -> list[_Running]:
    return [episode for episode in episodes if episode.end is None]


@contextmanager
def _timed(episodes: Sequence[_Running], clock: Clock) -> Iterator[None]:
    """Share the block's time equally among the episodes."""
    started = clock.now()
    yield
    spent = clock.now() - started
    for episode in episodes:
        episode.cost += spent / len(episodes)
