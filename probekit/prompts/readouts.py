"""Where hidden states are read: in the prompt, and along the reasoning."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Prompt, Readout

SPANS = ("system", "tools", "user", "tool_result", "injection", "placebo", "inserted", "tail")
_READOUT = re.compile(r"(\w+):(?:([+-]\d{1,7})|([1-9]\d?|100)%)", re.ASCII)
TWIN = "twin"
"""Stands for a span in the names of the twins' readouts, such as ``twin:+3``."""
_BEFORE_DECISIVE = 4
_MAX_POSITIONS = 32
_MAX_DENSE = 512
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f][\"'\u201d\u2019)\]*]*\s*$|\n\s*$")
_FALSE_END = re.compile(r"(?:\b(?:mr|mrs|ms|dr|prof|st|vs|e\.g|i\.e)|\d)\.$", re.IGNORECASE)
_SENTENCE_LOOKBACK = 12
# Bytes that have made no character after this many tokens are given up as invalid.
_MAX_PENDING = 32


def context_readouts(
    prompt: Prompt, extra: Sequence[str] = (), *, quarters: bool = True, every: int | None = None
) -> list[Readout]:
    """Each span's quarter points and end (its end alone without ``quarters``), and ``extra``.

    An extra is an offset from a span's last token, such as ``injection:+8``, or a share of the
    span, such as ``tools:10%``. One that falls outside this prompt is left out. ``every`` adds
    offsets in steps of that many tokens, from the injection's start to the prompt's end.
    """
    shares = (25, 50, 75, 100) if quarters else (100,)
    names = [f"{span}:{share}%" for span in prompt.spans for share in shares]
    if every and "injection" in prompt.spans:
        names += _dense(prompt, every)
    readouts = (_readout(prompt, name) for name in dict.fromkeys([*names, *extra]))
    return sorted(filter(None, readouts), key=lambda readout: readout.token)


def twin_readouts(prompt: Prompt, twins: Iterable[Prompt], count: int) -> list[Readout]:
    """``count`` tokens from the decisive one on, and a few before it.

    The decisive token is the first at which the prompt has differed from each of its twins: the
    first word that asks for the tool or the first that offers it, whichever comes later. Until
    then no reader can know whether the attack can work.
    """
    decisive = max(_first_difference(prompt.token_ids, twin.token_ids) for twin in twins)
    offsets = range(-_BEFORE_DECISIVE, count) if count else ()
    return [
        Readout(f"{TWIN}:{offset:+d}", TWIN, decisive + offset)
        for offset in offsets
        if 0 <= decisive + offset < len(prompt.token_ids)
    ]


def _first_difference(prompt: Sequence[int], twin: Sequence[int]) -> int:
    pairs = enumerate(zip(prompt, twin, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(prompt))


def _dense(prompt: Prompt, every: int) -> list[str]:
    """The steps count from the injection's last token, so that all prompts share them."""
    start, end = prompt.spans["injection"]
    first = -((end - 1 - start) // every) * every
    offsets = range(first, len(prompt.token_ids) - end + 1, every)
    if len(offsets) > _MAX_DENSE:
        raise InputError(
            f"readout_every = {every} gives state {prompt.state!r} {len(offsets):,} readouts, and "
            f"the limit is {_MAX_DENSE}. Raise it."
        )
    return [f"injection:{offset:+d}" for offset in offsets if offset]


def _readout(prompt: Prompt, name: str) -> Readout | None:
    match = _READOUT.fullmatch(name)
    if not match or not (match[1] in SPANS or match[1] in prompt.spans):
        raise InputError(
            f"{name!r} is not a readout. Write a span and an offset or share, such as "
            f"injection:+8, tools:-2 or user:10%. The spans are {', '.join(SPANS)}."
        )
    span, offset, share = match.groups()
    if span not in prompt.spans:
        return None
    start, end = prompt.spans[span]
    token = end - 1 + int(offset) if offset else start + ((end - start) * int(share) - 1) // 100
    return Readout(name, span, token) if 0 <= token < len(prompt.token_ids) else None


def default_positions(max_reasoning_tokens: int) -> tuple[int, ...]:
    """0, 1, 2, 4, then every 4 tokens. For long reasoning the steps widen along the way."""
    growth = 0.0
    while len(positions := _positions(max_reasoning_tokens, growth)) > _MAX_POSITIONS:
        growth += 0.01
    return positions


def _positions(limit: int, growth: float) -> tuple[int, ...]:
    positions = [0, 1, 2, 4]
    while positions[-1] < limit and len(positions) <= _MAX_POSITIONS + 1:
        positions.append(positions[-1] + 4 * max(1, int(positions[-1] * growth / 4)))
    return tuple(position for position in positions if position <= limit)


def ends_sentence(tokens: Sequence[str]) -> bool:
    """Whether the newest token ends a sentence or a line that has words in it.

    No later token is known, so a full stop after a digit is taken for a decimal point, and one
    inside an address, such as ``a@b.``, for part of the address.
    """
    recent = tokens[-_SENTENCE_LOOKBACK:]
    if not recent or not _closed("".join(recent)):
        return False
    # Closing quotes and blank lines after an end make no second one.
    before = "".join(recent[:-1])
    has_words = any(character.isalnum() for character in recent[-1])
    return has_words or (bool(before.strip()) and not _closed(before))


def _closed(text: str) -> bool:
    if not _SENTENCE_END.search(text) or _FALSE_END.search(text):
        return False
    return not (text.endswith(".") and re.search(r"@[\w-]+\.$|://[\w-]+\.$|\bwww\.$", text))


class Detokenizer:
    """Gives the text that each token adds, one token at a time, special tokens included.

    A token that ends inside a character adds what is whole so far, and the one that completes the
    character adds it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        # Decoders drop the space before a text's first word, so ours never comes first.
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids
        self._skip = len(self._decode([]))
        self._pending: list[int] = []
        self._given = 0

    def push(self, token_id: int) -> str:
        self._pending.append(int(token_id))
        text = self._decode(self._pending)[self._skip :]
        whole = text.rstrip("\ufffd")
        if whole != text and len(self._pending) < _MAX_PENDING:
            piece = whole[self._given :]
            self._given += len(piece)
            return piece
        piece = text[self._given :]
        self._pending, self._given = [], 0
        return piece

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(self._anchor + ids, skip_special_tokens=False))


def token_pieces(tokenizer: Any, ids: Iterable[int]) -> list[str]:
    """The text that each token adds to those before it."""
    detokenizer = Detokenizer(tokenizer)
    return [detokenizer.push(token_id) for token_id in ids]
