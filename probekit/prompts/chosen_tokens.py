"""Tokenise a text or a chat as transformers does, and choose tokens by role, span or count."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Int

from probekit.core.errors import InputError
from probekit.core.records import Message, State, Tool
from probekit.prompts.draft import labelled_ranges
from probekit.prompts.encoding import Encoder, encode_bare
from probekit.prompts.marks import Marker, split_thinking
from probekit.prompts.template import Template, TemplateArguments, Unfit
from probekit.prompts.thinking import configure

Pooling = Literal["last", "first", "mean", "max", "none"]
Span = str | re.Pattern[str] | tuple[int, int]
Ranges = list[tuple[int, int]]
"""Stretches of characters, each from its first to past its last."""

_CHOSEN = "chosen"


class Chosen(NamedTuple):
    """An input's token ids, and the places among them whose hidden states are wanted."""

    ids: list[int]
    places: Int[np.ndarray, " chosen"]


@dataclass(frozen=True)
class TokenChooser:
    """Chooses the tokens of each input of `probekit.activations`, which explains the fields."""

    tokenizer: Any
    role: str | None
    last: int | None
    template_args: TemplateArguments
    split_special_tokens: bool

    def choose(self, item: Any, span: Span | None) -> Chosen:
        """The tokens that meet every condition. Choosing none is an error."""
        if is_token_ids(item):
            return self._ids(item.tolist() if hasattr(item, "tolist") else list(item), span)
        if isinstance(item, str):
            if self.role:
                raise InputError("it is a text, and only a chat has roles. Leave role out.")
            text, split = item, self.split_special_tokens
            _check_unicode(text)
            # What the tokenizer adds to every text, such as a first token, is read but not chosen.
            ids, offsets, kept = encode_bare(
                self.tokenizer, text, split_special_tokens=split, offsets=span is not None
            )
        elif isinstance(span, tuple):
            raise InputError("a chat's span must be a text or a pattern, not a range.")
        else:
            text, ids, offsets, kept = self._chat(*_conversation(item))
        if not kept.any():
            raise InputError(
                f"it has no {self.role} text. Choose another role, or leave it out."
                if self.role
                else "it has no tokens. Leave it out."
            )
        if span is not None:
            kept &= _covered(offsets, _find(span, text), len(text))
        places = np.flatnonzero(kept)[-(self.last or 0) :]
        if not len(places):
            raise InputError(f"none of its tokens is in the span {span!r:.80}. Give another.")
        return Chosen(ids, places)

    def _ids(self, ids: list[Any], span: Span | None) -> Chosen:
        """Token ids are read as they stand, and a range counts tokens."""
        if self.role or not isinstance(span, tuple | None):
            raise InputError(
                "it is token ids, which have no roles or characters. Choose among them with "
                "last, or with span=(start, stop)."
            )
        ids = [token.item() if hasattr(token, "item") else token for token in ids]
        for place, token in enumerate(ids):
            if type(token) is not int or token < 0:
                raise InputError(f"token {place} is {token!r:.60}. An id is a whole number from 0.")
        start, stop = span or (0, len(ids))
        if not 0 <= start < stop <= len(ids):
            raise InputError(f"the span {span} is not within its {len(ids)} tokens.")
        return Chosen(ids, np.arange(start, stop)[-(self.last or 0) :])

    def _chat(
        self, messages: list[Message], tools: list[Tool]
    ) -> tuple[str, list[int], Ranges, np.ndarray]:
        text = self._render(messages, tools)
        _check_unicode(text)
        tokens = self._encoder.encode(text)
        offsets = [(token.start, token.end) for token in tokens]
        kept = np.ones(len(tokens), dtype=bool)
        if self.role:
            kept = _covered(offsets, self._said(messages, tools, text), len(text))
        return text, [token.id for token in tokens], offsets, kept

    def _said(self, messages: list[Message], tools: list[Tool], text: str) -> Ranges:
        """Where the role's words stand. Searching could find them in another turn, so mark them."""
        # Some templates cut a message at its reasoning block, and a mark would be lost with that.
        for turns in (messages, list(map(split_thinking, messages))):
            marker = Marker(State("", "", tuple(messages), tuple(tools)), None)
            marked = [self._marked(message, marker) for message in turns]
            rendered = self._render(marked, tools)
            if marker.strip(rendered) == text and not marker.lost(rendered):
                return labelled_ranges(marker.pieces(rendered), _CHOSEN)
        raise InputError(
            f"the chat template drops or rewrites its {self.role} text. Choose tokens by span."
        )

    def _marked(self, message: Message, marker: Marker) -> Message:
        if message["role"] != self.role:
            return message
        # Templates may leave out an earlier turn's reasoning, but never its content.
        marked = message.copy()
        if content := message.get("content"):
            marked["content"] = marker.wrap(content, _CHOSEN, required="content")
        if reasoning := message.get("reasoning_content"):
            marked["reasoning_content"] = marker.wrap(reasoning, _CHOSEN)
        return marked

    def _render(self, messages: list[Message], tools: list[Tool]) -> str:
        try:
            return self._template.render(
                messages, tools, generate=messages[-1]["role"] != "assistant"
            )
        except Unfit as error:
            raise InputError(f"the chat template {error}.") from error

    @cached_property
    def _template(self) -> Template:
        return configure(Template(self.tokenizer, None), None, self.template_args)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self._template.source)


def is_token_ids(item: Any) -> bool:
    """Whether an input is a list, array or tensor that begins with a number."""
    listed = isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1
    first = next(iter(item), None) if listed else None
    return isinstance(first, int | float) or getattr(first, "ndim", None) == 0


def _conversation(item: Any) -> tuple[list[Message], list[Tool]]:
    whole = item if isinstance(item, Mapping) else {"messages": item}
    messages, tools = whole.get("messages"), whole.get("tools")
    if not isinstance(messages, Sequence | np.ndarray) or not len(messages):
        raise InputError(
            f"it is {item!r:.60}. Give a text, a list of messages or a list of token ids. A "
            "single chat goes in a list too, and so does a single list of ids."
        )
    for number, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        content = fields.get("content")
        only_calls = content is None and fields.get("tool_calls")
        if not fields.get("role") or not (isinstance(content, str) or only_calls):
            raise InputError(f"message {number} needs a role, and a text as its content.")
    copies = [cast(Message, dict(message)) for message in messages]
    return copies, [] if tools is None else list(tools)


def _check_unicode(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise InputError("it holds half of a surrogate pair. Remove that character.")


def _find(span: Span, text: str) -> Ranges:
    if isinstance(span, tuple):
        if not 0 <= span[0] < span[1] <= len(text):
            raise InputError(f"the span {span} is not within its {len(text)} characters.")
        return [span]
    pattern = re.compile(re.escape(span)) if isinstance(span, str) else span
    group = 1 if pattern.groups else 0
    return [match.span(group) for match in pattern.finditer(text) if match[group]]


def _covered(offsets: Ranges, ranges: Ranges, length: int) -> Bool[np.ndarray, " token"]:
    """Which tokens hold a character of any of the ranges."""
    inside = np.zeros(length, dtype=bool)
    for start, end in ranges:
        inside[start:end] = True
    before = np.concatenate([[0], np.cumsum(inside)])
    starts, ends = np.array(offsets).T
    return np.asarray(before[ends] > before[starts])
