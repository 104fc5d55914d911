"""Tokenise a text that goes through no chat template, and say which of its tokens are pooled."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int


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
