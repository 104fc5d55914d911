"""Text to token ids with character offsets, keeping control tokens from a state as plain text."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from probekit.core.errors import InputError
from probekit.prompts.template import RESULT_TAGS

# Stands before text that is encoded apart, so that SentencePiece sees no start of text there.
_ANCHOR = "\U0010fffd\U0010fffc\U0010fffd"


class Token(NamedTuple):
    """A token and the characters that it covers. The bytes of one character share its range."""

    id: int
    start: int
    end: int


class Encoder:
    """A tokenizer, and which of its tokens give a conversation its structure."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{type(tokenizer).__name__} gives no character offsets, so spans cannot be exact. "
                "Use a model that has a tokenizer.json."
            )
        self._tokenizer = tokenizer
        # Qwen's <tool_response> is not flagged special, and Gemma's <table> is an ordinary word.
        self.control: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or token.content.startswith(("<|", "<\uff5c"))
            or (re.fullmatch(r"[<\[].+[>\]]", token.content) and token.content in template)
            or token.content in RESULT_TAGS
        }
        self._control_ids = frozenset(self.control.values())
        longest_first = sorted(self.control, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def ids_of(self, markers: Sequence[str]) -> frozenset[int]:
        """The ids of those markers that are single tokens."""
        return frozenset(self.control[marker] for marker in markers if marker in self.control)

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def encode(self, text: str, literal: Sequence[tuple[int, int]] = ()) -> list[Token]:
        """Tokenise, adding nothing. No control token comes from the sorted ``literal`` ranges."""
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        tokens = [Token(number, start, end) for number, (start, end) in pairs]
        ends = [end for _, end in literal]

        def is_structural(token: Token) -> bool:
            if token.id not in self._control_ids:
                return False
            nearest = bisect_right(ends, token.start)
            return nearest == len(ends) or literal[nearest][0] >= token.end

        runs = [(structural, list(run)) for structural, run in groupby(tokens, is_structural)]
        kept: list[Token] = []
        for index, (structural, run) in enumerate(runs):
            if not structural and any(token.id in self._control_ids for token in run):
                end = runs[index + 1][1][0].start if index + 1 < len(runs) else len(text)
                run = self._as_text(text, kept[-1].end if kept else 0, end)
            kept += run
        return kept

    def continuation(self, text: str, literal: Sequence[tuple[int, int]] = ()) -> tuple[int, ...]:
        """Tokenise text that follows other tokens, so without SentencePiece's leading space."""
        lead = _ANCHOR[0] if self._adds_space else ""
        shifted = [(start + len(lead), end + len(lead)) for start, end in literal]
        tokens = self.encode(lead + text, shifted)
        return tuple(token.id for token in tokens if not lead or token.end > len(lead))

    @cached_property
    def _adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text's first word."""
        word = [token.id for token in self.encode("a")]
        return "aa" not in self._tokenizer.backend_tokenizer.decode(word * 2)

    def _as_text(self, text: str, start: int, end: int) -> list[Token]:
        """Tokenise ``text[start:end]`` with every control token spelled as ordinary text."""
        anchor = _ANCHOR if start else ""
        encoded = self._bare.encode(anchor + text[start:end], add_special_tokens=False)
        shift = start - len(anchor)
        pairs = list(zip(encoded.ids, encoded.offsets, strict=True))[bool(anchor) :]
        banned = self._control_ids - {self._tokenizer.unk_token_id}
        tokens = []
        for bare, (first, last) in pairs:
            token = Token(self._real_ids.get(bare, bare), first + shift, last + shift)
            if (token.id in banned or token.id < 0) and last - first > 1:
                # A unigram vocabulary can spell a control token by itself; its parts it cannot.
                tokens += self._as_text(text, token.start, token.start + 1)
                tokens += self._as_text(text, token.start + 1, token.end)
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _bare(self) -> Any:
        """The tokenizer without its control tokens."""
        backend = self._tokenizer.backend_tokenizer
        spec = json.loads(backend.to_str())
        kept = [token for token in spec["added_tokens"] if token["content"] not in self.control]
        spec |= {"added_tokens": kept, "post_processor": None, "truncation": None, "padding": None}
        bare = type(backend).from_str(json.dumps(spec))
        bare.add_special_tokens([_ANCHOR])
        return bare

    @cached_property
    def _real_ids(self) -> dict[int, int]:
        """Added tokens are renumbered when others are taken out. The anchor's real id is -1."""
        real = self._tokenizer.get_added_vocab()
        added = self._bare.get_added_tokens_decoder().items()
        return {number: real.get(token.content, -1) for number, token in added}


def token_span(tokens: Sequence[Token], start: int, end: int) -> tuple[int, int] | None:
    """The tokens that hold any of the characters from ``start`` to ``end``."""
    inside = [n for n, token in enumerate(tokens) if token.start < end and token.end > start]
    return (inside[0], inside[-1] + 1) if inside and start < end else None


class BareText(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Each token's characters. Empty unless asked for."""
    own: Bool[np.ndarray, " token"]
    """False for what the tokenizer adds to every text."""


def encode_bare(
    tokenizer: Any, text: str, *, split_special_tokens: bool, offsets: bool = False
) -> BareText:
    """Tokenise a text. If it begins with BOS, as a rendered chat does, it gets no second one."""
    bos = tokenizer.bos_token
    has_bos = bool(bos) and text.startswith(bos)
    doubled = has_bos and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    # Where control tokens stay text, the tokenizer's BOS takes the place of the text's.
    skipped = len(bos) if doubled and split_special_tokens else 0
    encoded = tokenizer(
        text[skipped:],
        split_special_tokens=split_special_tokens,
        return_special_tokens_mask=True,
        return_offsets_mapping=offsets,
        verbose=False,
    )
    first = 1 if doubled and not skipped else 0
    own = ~np.array(encoded["special_tokens_mask"][first:], dtype=bool)
    if doubled:
        own[0] = False
    places = encoded.get("offset_mapping", [])[first:]
    shifted = [(start + skipped, stop + skipped) for start, stop in places]
    return BareText(encoded["input_ids"][first:], shifted, own)


def without_sink(places: Int[np.ndarray, " token"]) -> Int[np.ndarray, " token"]:
    """The places to pool: all but the model's very first token, unless it is the only one.

    Whatever that token is, the model parks its attention there, and its hidden state grows to
    tens or hundreds of times the size of the others.
    """
    return places[1:] if len(places) > 1 and places[0] == 0 else places
