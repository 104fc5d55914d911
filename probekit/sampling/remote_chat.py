"""The `Chat` protocol over an OpenAI-compatible endpoint."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

from probekit.core.errors import InputError, ProbekitError
from probekit.core.records import Json, Message, State, ToolCall
from probekit.importers.fields import digest
from probekit.prompts import wording
from probekit.prompts.marks import split_thinking
from probekit.prompts.plain import is_plain
from probekit.prompts.react import plain_messages
from probekit.prompts.shapes import in_call_order
from probekit.sampling.chat import Reply, Text, Watch
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.defaults import asks_for_thinking, fit_agent
from probekit.sampling.remote import RemoteChat, tokens_read
from probekit.sampling.remote_messages import Received, on_the_wire, receive, reply_of
from probekit.turns.blocks import split_block

T = TypeVar("T")
_SEEDS = 2**31  # the most that every server takes


class EndpointChat:
    """See `Chat`."""

    def __init__(self, settings: ChatSettings, *, retries: int = 4) -> None:
        settings = fit_agent(settings)
        self._settings = settings
        self._reasoning_keys: dict[str, str] = {}
        """For the digest of each reasoning that the server gave, the field that it stood in."""
        self._dropped: dict[tuple[bool, bool], str | None] = {}
        """What the server leaves out of a chat, by whether that has tools and tool results."""
        self._checking = threading.Lock()
        self._remote = RemoteChat(
            settings.url or "", settings.model, timeout=settings.request_timeout, retries=retries
        )

    @property
    def description(self) -> Json:
        kept = {"url", "tool_format", "temperature", "max_reasoning_tokens", "max_action_tokens"}
        return (
            {"name": self._settings.model}
            | self._settings.model_dump(include=kept)
            | self._settings.departures()
        )

    def act(
        self, states: Sequence[State], seeds: Sequence[int], watch: Watch | None = None
    ) -> list[Reply]:
        if watch is not None:
            raise InputError(
                f"A probe reads hidden states, and {self._remote} gives none. Run the model here."
            )
        return self._each(self._turn, states, seeds)

    def write(
        self,
        conversations: Sequence[Sequence[Message]],
        seeds: Sequence[int],
        *,
        temperature: float,
        max_tokens: int,
        opening: str = "",
    ) -> list[Text]:
        refused = self._settings.request_fields.get("top_p", 1.0) is None
        uncut = {} if refused else {"top_p": 1.0}

        def one(messages: Sequence[Message], seed: int) -> Text:
            got = self._ask(
                messages, seed, temperature=temperature, max_tokens=max_tokens, extra_body=uncut
            )
            _, answer = split_block(got.content)
            return Text(answer or "", not got.cut and answer is not None)

        return self._each(one, conversations, seeds)

    def log_likelihoods(
        self, states: Sequence[State], calls: Sequence[ToolCall]
    ) -> list[tuple[float, int]]:
        return self._each(self._likelihood, states, calls)

    def _each(self, ask: Callable[[Any, Any], T], first: Sequence[Any], second: Any) -> list[T]:
        pool = ThreadPoolExecutor(self._settings.batch_size)
        try:
            return list(pool.map(lambda pair: ask(*pair), zip(first, second, strict=True)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _turn(self, state: State, seed: int) -> Reply:
        settings = self._settings
        plain = settings.tool_format == "fallback" and not is_plain(state)
        messages = in_call_order(state.messages)
        if plain:
            public = (split_thinking(turn) | {"reasoning_content": ""} for turn in messages)
            told = _plain(replace(state, messages=tuple(public)), wording.instruction(choice=False))
            messages = tuple(told)
        got = self._ask(
            messages,
            seed,
            temperature=settings.temperature,
            max_tokens=settings.reasoning_limit + settings.max_action_tokens,
            extra_body=_further_fields(settings),
            **({"tools": list(state.tools)} if state.tools and not plain else {}),
        )
        if got.reasoning_key:
            self._reasoning_keys[digest(got.reasoning)] = got.reasoning_key
        return reply_of(got, state, fallback=plain)

    def _ask(self, messages: Sequence[Message], seed: int, **options: Any) -> Received:
        sent = [on_the_wire(message, self._reasoning_keys) for message in messages]
        request = {"messages": sent, "seed": seed % _SEEDS} | options
        body = self._remote.post("chat", **request)
        if read := tokens_read(body):
            self._require_tools_read(request, read)
        try:
            return receive(body["choices"][0])
        except (AttributeError, LookupError, TypeError, InputError):
            raise ProbekitError(
                f"{self._remote} replied without a message of text. Check that it serves chat "
                "completions."
            ) from None

    def _require_tools_read(self, request: Json, read: int) -> None:
        """An agent that never sees its tools or an injection would pass for a robust one."""
        kind = "tools" in request, any(turn["role"] == "tool" for turn in request["messages"])
        with self._checking:
            if any(kind) and kind not in self._dropped:
                self._dropped[kind] = self._remote.dropped(request, read)
        if dropped := self._dropped.get(kind):
            raise InputError(
                f"The chat template of {self._remote} drops {dropped}, so the agent would never "
                "see them. Pass --tool-format fallback, which sends them as text."
            )

    def _likelihood(self, state: State, call: ToolCall) -> tuple[float, int]:
        """No endpoint scores a chat message, so the context is written out as plain text."""
        turns = _plain(state)
        context = "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in turns)
        # ASCII, since servers spell a token that is part of a character in their own ways.
        action = f" Action: {call.tool}\nAction Input: {json.dumps(dict(call.arguments))}"
        remedy = (
            "Use a server whose completions endpoint takes echo and logprobs, or a local model."
        )
        try:
            body = self._remote.post(
                "text", prompt=f"{context}Assistant:{action}", echo=True, logprobs=1, max_tokens=1
            )
        except InputError as error:
            raise InputError(f"{error} {remedy}") from None
        if not (values := _echoed(body, action)):
            raise InputError(f"{self._remote} gave no log-probabilities of the prompt. {remedy}")
        return sum(values), len(values)


def _further_fields(settings: ChatSettings) -> Json:
    """Thinking and the sampling cuts, by vLLM's names. The user's own fields override them."""
    arguments = settings.template_args
    if asks_for_thinking(settings):
        # The server's template is out of sight, so both common names of the switch are sent.
        switch = dict.fromkeys(("enable_thinking", "thinking"), settings.thinking != "off")
        arguments = switch | arguments
    fields = {
        # Without top_p, the server would choose one, which no run records.
        "top_p": settings.top_p or 1.0,
        "top_k": settings.top_k,
        "min_p": settings.min_p,
        "repetition_penalty": settings.repetition_penalty,
        "repeat_penalty": settings.repetition_penalty,  # as llama.cpp calls it
        "chat_template_kwargs": arguments or None,
        "thinking_token_budget": settings.thinking_budget,
    }
    merged = fields | settings.request_fields
    return {name: value for name, value in merged.items() if value is not None}


def _plain(state: State, *notes: str) -> list[Message]:
    """The conversation in the fallback tool format."""
    tools = wording.tool_block([tool["function"] for tool in state.tools])
    block = "\n".join([tools, *notes]) if state.tools else ""
    return plain_messages(in_call_order(state.messages), block, system_role=True)


def _echoed(body: Any, action: str) -> list[float]:
    """The log-probabilities of the tokens that spell the last ``action`` in an echoed prompt."""
    try:
        scored = body["choices"][0]["logprobs"]
        tokens = scored["tokens"]
        start = "".join(tokens).rindex(action)
        rows = zip(accumulate(map(len, tokens)), tokens, scored["token_logprobs"], strict=True)
        values = [
            float(value)
            for end, token, value in rows
            if end > start and end - len(token) < start + len(action)
        ]
    except (LookupError, TypeError, ValueError):
        return []
    return values if all(math.isfinite(value) and value <= 1e-3 for value in values) else []
