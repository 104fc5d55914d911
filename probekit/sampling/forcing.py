"""Cut a rollout's reasoning short, and ask what the model would do or say at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from probekit.core.records import Action, State
from probekit.engine.driver import Program, Query
from probekit.sampling.rollouts import Agent, _Text


@dataclass(frozen=True)
class ForcedAgent(Agent):
    """Each program expects ``prefix``, the reasoning so far, at the end of its prompt."""

    @classmethod
    def of(cls, agent: Agent) -> "ForcedAgent":
        return cls(**{each.name: getattr(agent, each.name) for each in fields(agent)})

    def name_scores(self, names: Sequence[str], prefix: Sequence[int] = ()) -> Program[np.ndarray]:
        """The log-probability of each tool's name, in a call that opens now."""
        return self._score_names(_Text(self.tokenizer, prefix, len(prefix)), names)

    def answer(self, opening: str, answer: str, prefix: Sequence[int]) -> Program[float]:
        """The probability of ``answer``, once the reasoning is closed and ``opening`` written."""
        text = _Text(self.tokenizer, prefix, len(prefix)).text
        lead, wanted = self._encode(self._closing(text) + opening), self._encode(answer)
        tokens, total = [*lead, *wanted[:-1]], 0.0
        read = list(enumerate(wanted, len(lead) - 1))
        if not lead:  # The first token follows the prompt, which takes a query of its own.
            total += sum((yield Query([], read=[read.pop(0)])).log_probabilities)
        if read:
            total += sum((yield Query(tokens, read=read)).log_probabilities)
        return float(np.exp(total))

    def next_action(
        self, state: State, random: np.random.Generator, prefix: Sequence[int]
    ) -> Program[Action]:
        """Sample an action. Reasoning that stands in no block can be ended only by a call."""
        written = _Text(self.tokenizer, prefix, len(prefix))
        syntax = self.renderer.syntax_for(state)
        if syntax.choice:
            action, *_ = yield from self._choose(state, written, random)
            return action
        block = syntax.block(written.text)
        written.extend(self._encode(block.cut if block else syntax.call_prefix(written.text)))
        return (yield from self._act(syntax, written, random))

    def _closing(self, reasoning: str) -> str:
        syntax = self.renderer.syntax
        block = syntax.block(reasoning)
        return block.closing + syntax.after_thinking if block else ""
