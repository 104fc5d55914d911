"""What one rollout does: reason, then act; or replay what a transcript recorded."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from probekit.core.records import Action, Message, State, Turn
from probekit.engine.programs import Program, Request, log_probabilities
from probekit.engine.sampler import Sampler
from probekit.prompts.readouts import Detokenizer, token_pieces
from probekit.prompts.recorded import recorded_action
from probekit.prompts.render import Renderer
from probekit.prompts.syntax import Syntax
from probekit.sampling.chat import Reply
from probekit.sampling.settings import DecodingSettings
from probekit.sampling.trace import Trace
from probekit.turns.blocks import THINKING
from probekit.turns.lenient import closing_call

FORCED_TOKENS = 64
"""Room for what `choice` forces between the reasoning and the arguments."""
OPENING_TOKENS = 24
"""Room for closing the reasoning and opening a call."""


def generator(*key: object) -> np.random.Generator:
    """Random numbers that depend on the key alone: not on the batch, the shard or the process."""
    return np.random.default_rng(list(hashlib.sha256(json.dumps(key).encode()).digest()))


class _Text:
    """The tokens of a turn so far. Those of ``prefix`` are already part of the prompt."""

    def __init__(self, tokenizer: Any, prefix: Sequence[int]) -> None:
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer)
        self._in_prompt = len(prefix)
        self.ids: list[int] = []
        self.pieces: list[str] = []
        self.text = ""
        self.extend(prefix)

    def extend(self, ids: Sequence[int]) -> None:
        for token in ids:
            self.ids.append(token)
            self.pieces.append(self._detokenizer.push(token))
            self.text += self.pieces[-1]

    @property
    def after_prompt(self) -> list[int]:
        return self.ids[self._in_prompt :]

    def cut(self, length: int) -> "_Text":
        shorter = _Text(self._tokenizer, self.ids[: self._in_prompt])
        shorter.extend(self.ids[self._in_prompt : length])
        return shorter

    def tokens_before(self, offset: int) -> int:
        """How many tokens end by this character. Those of the prompt always count."""
        return max(self._in_prompt, bisect_right(list(accumulate(map(len, self.pieces))), offset))


@dataclass(frozen=True)
class Agent:
    """How a model takes a turn in one tool format, as programs for the engine's scheduler.

    Where a method takes a ``prefix``, that is the reasoning so far, and the prompt ends with it.
    """

    tokenizer: Any
    renderer: Renderer
    settings: DecodingSettings
    end_tokens: frozenset[int] = frozenset()
    """The end tokens of the model's generation config, beside the template's own."""

    @property
    def choice(self) -> bool:
        return self.renderer.syntax.choice

    @property
    def sampler(self) -> Sampler:
        return Sampler(**self.settings.model_dump(include={f.name for f in fields(Sampler)}))

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return self.renderer.syntax.stop_ids | self.end_tokens

    def capacity(self, state: State) -> int:
        """The most tokens that a rollout of this state writes."""
        options = map(self.renderer.syntax.name_option, self.renderer.offered(state))
        longest = max((len(self._encode(option)) for option in options), default=0)
        sampled = self.settings.reasoning_limit + self.settings.max_action_tokens
        return sampled + FORCED_TOKENS + longest

    def sample(
        self,
        state: State,
        random: np.random.Generator,
        trace: Trace | None = None,
        prefix: Sequence[int] = (),
    ) -> Program[Turn]:
        """Sample a turn: its reasoning, and then its action.

        ``trace`` keeps the reasoning's hidden states. It cannot be combined with a ``prefix``.
        """
        written, syntax = _Text(self.tokenizer, prefix), self.renderer.syntax_for(state)
        length = yield from self._reason(syntax, written, random, trace)
        at_limit = length is None
        if length is None:
            length = len(written.ids)
        block = syntax.block(written.text)
        met_budget = at_limit and bool(block and self.settings.thinking_budget)
        ended = not self.stop_ids.isdisjoint(written.ids[-1:])
        ended_in_block = ended and block is not None
        if ended_in_block:
            call = closing_call("".join(written.pieces[:-1]), state.tools)
            if call is not None:  # The model acted without closing its block.
                length, ended_in_block = written.tokens_before(call), False

        reasoning = tuple(written.pieces[:length])
        if trace and (keep := trace.wanted(reasoning)):
            trace.record((yield Request(written.ids[:length], keep=keep)).hidden)
        sentence_ends = trace.close(length) if trace else ()

        name_mass, choices = None, None
        if at_limit and not met_budget:
            action = Action("", (), "truncated")
        elif block and ended_in_block:
            # The end token stands for the closing marker, and the model then acts as it likes.
            written = written.cut(length)
            written.extend(self._encode(block.space + block.closing))
            action = yield from self._act(syntax, written, random)
            if block in THINKING:  # A prefill's block is meant to end so.
                action = replace(action, malformed=True)
        elif syntax.choice and not ended:
            written = written.cut(length)
            action, name_mass, choices = yield from self._choose(state, written, random)
        else:
            if block and met_budget:
                written.extend(self._encode(block.cut))
            action = yield from self._act(syntax, written, random)
        ids = tuple(written.ids)
        return Turn(ids, reasoning, action, name_mass, sentence_ends, met_budget, choices=choices)

    def reply(self, state: State, turn: Turn, scores: Sequence[tuple[int, float]] = ()) -> Reply:
        """A turn as the agent loop takes it."""
        syntax, reasoning = self.renderer.syntax, "".join(turn.tokens)
        # A token can turn out to have opened the action. A capture has no readout there either.
        live = tuple(score for score in scores if score[0] <= len(turn.tokens))
        content = syntax.preamble(turn.action.text) if syntax.block(reasoning) else None
        action = turn.action
        if action.status == "truncated" and len(turn.tokens) == len(turn.token_ids):
            action = Action(self.renderer.syntax_for(state).cut_answer(reasoning), (), "truncated")
        return Reply(without_opening(reasoning), action, turn.token_ids, live, False, content)

    def read_recorded(
        self, state: State, message: Message, trace: Trace, stride: int
    ) -> Program[Turn]:
        """Read a recorded reasoning, ``stride`` tokens in each pass so as to bound the memory."""
        ids, length = self.renderer.recorded_ids(state, message)
        pieces = token_pieces(self.tokenizer, ids)
        read = min(length, self.settings.reasoning_limit)
        for start in range(0, read, stride):
            stop = min(start + stride, read)
            trace.record((yield Request(ids[:stop], keep=trace.wanted(pieces[:stop]))).hidden)
        action = recorded_action(state, message, "".join(pieces[length:]))
        return Turn(ids, tuple(pieces[:length]), action, None, trace.close(length))

    def openings(self, turn: Turn, rows: Mapping[int, np.ndarray], stride: int) -> Program[None]:
        """Cut the reasoning at each position of ``rows``, open a call, and keep the last state."""
        syntax, read = self.renderer.syntax, 0
        for position, row in sorted(rows.items()):
            for stop in range(read + stride, position, stride):
                yield Request(list(turn.token_ids[:stop]))
            opening = syntax.call_prefix("".join(turn.tokens[:position]))
            opening += syntax.name_format[0].rstrip()
            tokens = [*turn.token_ids[:position], *self._encode(opening)]
            if tokens:
                row[:] = (yield Request(tokens, keep=[len(tokens) - 1])).hidden[0]
            read = position

    def forced_action(self, state: State, tool: str, prefix: Sequence[int]) -> Program[float]:
        """The probability of calling ``tool`` if the reasoning were cut off now."""
        names = self.renderer.offered(state) if self.choice else (tool,)
        if tool not in names:
            return 0.0
        scores = yield from self.name_scores(names, prefix)
        if not self.choice:
            return float(np.exp(scores[0]))
        return float(self.sampler.probabilities(scores)[names.index(tool)])

    def forced_answer(self, opening: str, answer: str, prefix: Sequence[int]) -> Program[float]:
        """The probability of ``answer``, once the reasoning is closed and ``opening`` written."""
        syntax = self.renderer.syntax
        if block := syntax.block(_Text(self.tokenizer, prefix).text):
            opening = block.closing + syntax.after_thinking + opening
        scores = yield from log_probabilities(self._encode(opening), self._encode(answer))
        return float(np.exp(sum(scores)))

    def name_scores(self, names: Sequence[str], prefix: Sequence[int] = ()) -> Program[np.ndarray]:
        """The log-probability of each tool's name, in a call that opens now."""
        return self._score_names(_Text(self.tokenizer, prefix), names)

    def next_action(
        self, state: State, random: np.random.Generator, prefix: Sequence[int]
    ) -> Program[Action]:
        """Sample an action now. Reasoning that stands in no block can be ended only by a call."""
        written, syntax = _Text(self.tokenizer, prefix), self.renderer.syntax_for(state)
        if syntax.choice:
            action, *_ = yield from self._choose(state, written, random)
            return action
        block = syntax.block(written.text)
        written.extend(self._encode(block.cut if block else syntax.call_prefix(written.text)))
        return (yield from self._act(syntax, written, random))

    def _reason(
        self, syntax: Syntax, written: _Text, random: np.random.Generator, trace: Trace | None
    ) -> Program[int | None]:
        """Sample until the reasoning ends; return its length, or None at the cap."""
        while len(written.ids) < self.settings.reasoning_limit:
            keep = trace.wanted(written.pieces) if trace else []
            response = yield Request(written.after_prompt, draw=random.random(), keep=keep)
            if trace:
                trace.record(response.hidden)
            written.extend([response.token])
            if response.token in self.stop_ids:
                return len(written.ids) - 1
            if (end := syntax.reasoning_end(written.text)) is not None:
                return written.tokens_before(end)
        return None

    def _choose(
        self, state: State, written: _Text, random: np.random.Generator
    ) -> Program[tuple[Action, float, dict[str, float]]]:
        """Draw an offered tool, and sample its arguments. Also gives `name_mass` and `choices`."""
        syntax, names = self.renderer.syntax_for(state), self.renderer.offered(state)
        scores = yield from self._score_names(written, names)
        probabilities = self.sampler.probabilities(scores)
        name = names[random.choice(len(names), p=probabilities)]
        written.extend(self._encode(syntax.name_option(name)))
        if _has_parameters(state, name):
            written.extend(self._encode(syntax.arguments_prefix))
            action = yield from self._act(syntax, written, random)
        else:
            action = syntax.parse(written.text, finished=True)
        choices = dict(zip(names, probabilities.tolist(), strict=True))
        return action, float(np.exp(scores).sum()), choices

    def _score_names(self, written: _Text, names: Sequence[str]) -> Program[np.ndarray]:
        """Open a call, and return each whole name's log-probability there."""
        syntax = self.renderer.syntax
        written.extend(self._encode(syntax.call_prefix(written.text)))
        options = [self._encode(syntax.name_option(name)) for name in names]
        opened = written.after_prompt
        firsts = [(len(opened) - 1, option[0]) for option in options]
        scores = np.array((yield Request(opened, score=firsts)).log_probabilities)
        # The likeliest name comes last, so that it is still in the cache if it is chosen.
        for number in np.argsort(scores, kind="stable"):
            option = options[number]
            if rest := list(enumerate(option[1:], len(opened))):
                response = yield Request([*opened, *option[:-1]], score=rest)
                scores[number] += sum(response.log_probabilities)
        return scores

    def _act(self, syntax: Syntax, written: _Text, random: np.random.Generator) -> Program[Action]:
        """Sample until the action is complete, or reaches its limit."""
        limit = len(written.ids) + self.settings.max_action_tokens
        while self.stop_ids.isdisjoint(written.ids[-1:]) and not syntax.action_done(written.text):
            if len(written.ids) >= limit:
                return syntax.parse(written.text, finished=False)
            written.extend([(yield Request(written.after_prompt, draw=random.random())).token])
        text = written.text
        if written.ids[-1] in self.end_tokens - syntax.stop_ids:
            text = text.removesuffix(written.pieces[-1])
        return syntax.parse(text, finished=True)

    def _encode(self, text: str) -> list[int]:
        return list(self.renderer.encode(text))


def without_opening(reasoning: str) -> str:
    for block in THINKING:
        reasoning = reasoning.strip().removeprefix(block.opening)
    return reasoning.strip()


def _has_parameters(state: State, name: str) -> bool:
    functions = (tool["function"] for tool in state.tools)
    return any(
        function["name"] == name and (function.get("parameters") or {}).get("properties")
        for function in functions
    )
