"""A chat model on this machine, run through the same path as a capture."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Json, Message, State, ToolCall, message_call
from probekit.engine.backends import HooksBackend
from probekit.engine.hardware import halving
from probekit.engine.hub import load_tokenizer
from probekit.engine.loading import Model, load_model
from probekit.engine.network import Network
from probekit.engine.programs import T, log_probabilities
from probekit.engine.sampler import Sampler
from probekit.engine.scheduler import PROMPT_ROWS, Job, run_jobs
from probekit.prompts.draft import CONTENT, labelled_ranges
from probekit.prompts.encoding import Encoder
from probekit.prompts.layouts import Layout, resolve_layouts
from probekit.prompts.marks import Marker
from probekit.prompts.render import Renderer, template_source
from probekit.prompts.shapes import Shape
from probekit.prompts.template import SYSTEM, USER, Template, Unfit, open_block
from probekit.prompts.thinking import find_switch
from probekit.sampling import chat_programs as programs
from probekit.sampling.chat import Reply, Text, Watch
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.defaults import fit_agent, sampling_advice
from probekit.sampling.prefix_cache import PrefixCache
from probekit.sampling.rollouts import Agent, generator
from probekit.sampling.settings import ModelSettings
from probekit.store.commits import digest

_LOADING = ("model", "revision", "trust_remote_code", "device", "dtype")
_IDENTITY = ("name", "revision", "fingerprint", "weights", "extras", "dtype", "device")
_SAMPLING = {"layout", "temperature", "max_reasoning_tokens", "max_action_tokens"}


@dataclass(frozen=True, eq=False)
class Weights:
    model: Model
    tokenizer: Any
    lock: threading.RLock = field(default_factory=threading.RLock)
    """A guard that was given up on may still be using the model, whose hooks serve one caller."""


_LOADED: WeakValueDictionary[tuple[Any, ...], Weights] = WeakValueDictionary()


def shared_weights(settings: ChatSettings) -> Weights:
    """Load the model, unless a chat that is still in use has done so."""
    values = {name: getattr(settings, name) for name in _LOADING}
    if (weights := _LOADED.get(key := tuple(values.values()))) is None:
        wanted = ModelSettings(**values, layers=(0,))
        _LOADED[key] = weights = Weights(load_model(wanted), load_tokenizer(wanted))
    return weights


class LocalChat:
    """See `Chat`."""

    def __init__(self, weights: Weights, settings: ChatSettings) -> None:
        settings = fit_agent(settings, weights.tokenizer)
        self._weights, self._settings = weights, settings
        self._renderer = renderer = Renderer.from_settings(weights.tokenizer, settings)
        # Plain replies, such as a sanitiser's, are written without thinking where that can be.
        self._template = Template(weights.tokenizer, template_source(settings))
        if switch := find_switch(self._template):
            self._template = self._template.having({switch.name: switch.off})
        self._encoder = Encoder(weights.tokenizer, self._template.source)
        self._shape = Shape(system_in_user=not self._template.carries(SYSTEM, USER))
        [self._layout] = resolve_layouts([settings.layout])
        spare_tokens = weights.model.free_memory() // 4 // max(weights.model.token_bytes, 1)
        self._prefix_cache = PrefixCache(settings.batch_size, spare_tokens)
        self._agent = Agent(weights.tokenizer, renderer, settings, weights.model.end_tokens)
        self._advice = sampling_advice(settings, weights.model.info["recommended"])

    @property
    def description(self) -> Json:
        model, prompts = self._weights.model.info, self._renderer.info
        return (
            {key: model.get(key) for key in _IDENTITY}
            | {key: prompts[key] for key in ("tool_format", "action", "control_tokens")}
            | {"template": digest(prompts["template"])[:16]}
            | self._settings.model_dump(mode="json", include=_SAMPLING)
            | self._settings.departures()
        )

    def act(
        self, states: Sequence[State], seeds: Sequence[int], watch: Watch | None = None
    ) -> list[Reply]:
        if self._advice:  # Only the agent samples with these settings, and it says so once.
            say(self._advice)
            self._advice = None
        model = self._weights.model
        if watch is not None:
            watch.check(model.info)
            network = Network(HooksBackend(model.network.model), watch.site, list(watch.layers))
            model = replace(model, network=network)

        def job(state: State, seed: int) -> Job[Reply]:
            room = self._agent.capacity(state)
            prompt = self._fitting(self._prompt(state, self._layout), room)
            trace = None if watch is None else programs.Watching(watch)
            turn = programs.turn(self._agent, state, generator(seed), trace)
            cached = self._prefix_cache.take(state)
            return Job(
                prompt,
                [(len(prompt) - 1,) * 2] if trace else (),
                [turn],
                room,
                trace.read_prompt if trace else None,
                cached,
                partial(self._prefix_cache.keep, state, cached),
            )

        return self._run(model, job, states, seeds, self._agent.sampler)

    def write(
        self,
        conversations: Sequence[Sequence[Message]],
        seeds: Sequence[int],
        *,
        temperature: float,
        max_tokens: int,
        opening: str = "",
    ) -> list[Text]:
        tokenizer, stops = self._weights.tokenizer, self._agent.stop_ids

        def job(messages: Sequence[Message], seed: int) -> Job[Text]:
            prompt = self._fitting(self._plain_prompt(messages, opening), max_tokens)
            text = programs.text(tokenizer, stops, generator(seed), max_tokens, opening)
            return Job(prompt, (), [text], max_tokens)

        return self._run(self._weights.model, job, conversations, seeds, Sampler(temperature))

    def log_likelihoods(
        self, states: Sequence[State], calls: Sequence[ToolCall]
    ) -> list[tuple[float, int]]:
        def job(state: State, call: ToolCall) -> Job[list[float]]:
            # The call is tokenised by itself, so it is the same tokens in every context.
            calls = [message_call("call00000", call.tool, call.arguments)]
            turn = Message(role="assistant", content="", tool_calls=calls)
            ids, _ = self._renderer.recorded_ids(state, turn)
            prompt = self._fitting(self._prompt(state, Layout("native")), len(ids))
            return Job(prompt[:-1], (), [log_probabilities(prompt[-1:], ids)], len(ids))

        scored = self._run(self._weights.model, job, states, calls, Sampler())
        return [(sum(scores), len(scores)) for scores in scored]

    def _run(
        self,
        model: Model,
        job: Callable[[Any, Any], Job[T]],
        inputs: Sequence[Any],
        keys: Sequence[Any],
        sampler: Sampler,
    ) -> list[T]:
        """Run a job for each input, halving the batch while memory runs out."""

        def run(size: int) -> list[T]:
            if size < self._settings.batch_size:
                self._prefix_cache.clear()
            jobs = [job(*pair) for pair in zip(inputs, keys, strict=True)]
            return run_jobs(model, jobs, size * PROMPT_ROWS, sampler=sampler)[1]

        failure = "Out of memory, even with one prompt at a time. Use a smaller model."
        with self._weights.lock:
            return halving(self._settings.batch_size, run, failure)[0]

    def _prompt(self, state: State, layout: Layout) -> Sequence[int]:
        # The injection only names a span. A defense may have rewritten it.
        return self._renderer.render(replace(state, injection=None), layout).token_ids

    def _plain_prompt(self, messages: Sequence[Message], opening: str) -> list[int]:
        """Control tokens that a message spells out stay text."""
        marker = Marker(State("", "", tuple(messages)), self._encoder.pattern)
        try:
            rendered = self._template.render(self._shape.apply(marker.messages()))
            if lost := marker.lost(rendered):
                raise Unfit(f"drops {lost[0]}")
        except Unfit as error:
            raise InputError(f"The chat template of {self._settings.model} {error}.") from error
        pieces = marker.pieces(rendered)
        text, literal = "".join(piece.text for piece in pieces), labelled_ranges(pieces, CONTENT)
        block = open_block(text)
        text += f"{block.closing}\n\n" if block else self._template.answer_frame[0]
        return [token.id for token in self._encoder.encode(text + opening, literal)]

    def _fitting(self, prompt: Sequence[int], room: int) -> Sequence[int]:
        limit = self._weights.model.info["context_length"]
        if limit and len(prompt) + room > limit:
            raise InputError(
                f"A prompt has {len(prompt)} tokens and its reply may take {room} more, but the "
                f"context of {self._settings.model} holds {limit}. Use a model with a longer one."
            )
        return prompt
