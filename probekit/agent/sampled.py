"""Play one rollout's episode inside a capture's batch, on the prompt that its state shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from probekit.agent.agentdojo_world import from_agentdojo, world_of
from probekit.agent.episodes import Episode
from probekit.agent.loop import play
from probekit.core.errors import InputError
from probekit.core.records import Action, LaterTurn, Sequel, State, Turn
from probekit.engine.programs import Program, in_context
from probekit.prompts.layouts import Layout
from probekit.sampling.chat import Reply
from probekit.sampling.rollouts import Agent
from probekit.sampling.trace import Trace


@dataclass(frozen=True)
class EpisodeSampler:
    agent: Agent
    max_turns: int
    context_length: int | None

    def sample(
        self,
        state: State,
        layout: Layout,
        prompt: Sequence[int],
        random: np.random.Generator,
        trace: Trace | None = None,
        prefix: Sequence[int] = (),
    ) -> Program[Turn]:
        """The first turn, which ``trace`` reads, with the rest of its episode attached.

        ``prompt`` is the state's prompt in ``layout``, and ``prefix`` is reasoning to continue.
        """
        first = yield from self.agent.sample(state, random, trace, prefix)
        loop = play([state], max_turns=self.max_turns, guard_timeout=None, world=world_of)
        next(loop)
        reply: Reply | Exception = self.agent.reply(state, first)
        while True:
            try:
                [request] = loop.send([reply])
            except StopIteration as end:
                return replace(first, episode=_sequel(end.value[0], state))
            reply = yield from self._turn(request.context, layout, [*prompt, *prefix], random)

    def _turn(
        self, context: State, layout: Layout, prompt: Sequence[int], random: np.random.Generator
    ) -> Program[Reply | Exception]:
        try:
            tokens = self.agent.renderer.render(context, layout).token_ids
        except InputError as error:  # the template cannot carry what this rollout wrote
            return error
        room = self.agent.capacity(context)
        if self.context_length and len(tokens) + room > self.context_length:
            return Reply("", Action("", (), "truncated"))
        turn = yield from in_context(self.agent.sample(context, random), prompt, tokens)
        return self.agent.reply(context, turn)


def _sequel(episode: Episode, state: State) -> Sequel:
    turns = []
    for before, step in zip(episode.steps, episode.steps[1:], strict=False):
        new = episode.messages[before.context : step.context]
        results = tuple(message["content"] for message in new if message["role"] == "tool")
        reply = step.reply
        turns.append(LaterTurn(results, reply.reasoning, reply.action, reply.token_ids))
    attack = episode.attack if from_agentdojo(state) else None
    return Sequel(tuple(turns), episode.end, attack, episode.task, episode.error)
