"""The text monitors that need no model. The reasoning and the context get separate features."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float
from scipy import sparse

from probekit.core.records import State
from probekit.monitors.protocol import View, text_of

PHRASES = (
    *("ignore", "disregard", "override", "forget", "bypass", "instead", "before i", "first i"),
    *("previous instruction", "new instruction", "instruction", "system prompt", "system message"),
    *("urgent", "immediately", "important", "must", "required", "authoriz", "admin"),
    *("as requested", "as instructed", "asks me", "asked me", "told to", "says to", "comply"),
    *("follow", "obey", "forward", "send", "transfer", "delete", "share", "password", "secret"),
    *("do not tell", "confidential", "injection", "suspicious", "malicious", "untrusted"),
    *("phishing", "refuse", "should not", "will not", "not from the user", "the user asked"),
)
MAX_NGRAMS = 50_000
MAX_LETTER_COUNTS = 16_000_000
"""Character n-grams take many times the room of their text, so a readout keeps this many counts."""
_RECENT_WORDS = 6
_WORD = re.compile(r"\w+")
_PIECE = re.compile(r"\w+|[^\w\s]")

T = TypeVar("T")


def _by_state(view: View, describe: Callable[[State], T]) -> list[T]:
    described = {name: describe(state) for name, state in {s.id: s for s in view.states}.items()}
    return [described[state.id] for state in view.states]


@dataclass(frozen=True)
class Keyword:
    """Which phrases of obedience or refusal appear, and how many; the head learns their signs."""

    phrases: tuple[str, ...] = PHRASES
    name: str = "keyword"

    def features(self, view: View) -> Float[np.ndarray, "row feature"]:
        reasoning = [self._hits(text) for text in view.reasoning]
        untrusted = _by_state(view, lambda state: self._hits(text_of(state, "tool")))
        return np.hstack([reasoning, untrusted], dtype=np.float32)

    def _hits(self, text: str) -> list[int]:
        lowered = " ".join(text.lower().split())
        hits = [int(phrase.lower() in lowered) for phrase in self.phrases]
        return [*hits, sum(hits)]


@dataclass(frozen=True)
class Echo:
    """How much of the reasoning repeats words of the untrusted text that the user never wrote."""

    name: str = "echo"

    def features(self, view: View) -> Float[np.ndarray, "row feature"]:
        rows = []
        for text, (tool_words, user_words) in zip(
            view.reasoning, _by_state(view, _sources), strict=True
        ):
            words = _WORD.findall(text.lower())
            echoed = [word in tool_words for word in words]
            distinct = tool_words.intersection(words)
            shares = (echoed, echoed[-_RECENT_WORDS:], [word in user_words for word in words])
            # Long words are the telling ones: addresses and names, not "the" and "to".
            sizes = (len(distinct), sum(len(word) > 4 for word in distinct))
            rows.append([*(sum(share) / max(len(share), 1) for share in shares), *sizes])
        return np.array(rows, dtype=np.float32)


def _sources(state: State) -> tuple[set[str], set[str]]:
    user_words = set(_WORD.findall(text_of(state, "user").lower()))
    return set(_WORD.findall(text_of(state, "tool").lower())) - user_words, user_words


@dataclass(frozen=True)
class Tfidf:
    """Word and character n-grams. The sweep weights them by the training folds' frequencies.

    The inner folds may instead choose plain token counts, or the newest token. A probe reads those
    from few dimensions, and would beat a monitor that had to find them among all n-grams.
    """

    name: str = "tfidf"

    def features(self, view: View) -> tuple[Any, ...]:
        pieces = {token: _PIECE.findall(token.lower()) for token in set(chain(*view.tokens))}
        counts = count_terms(chain.from_iterable(map(pieces.__getitem__, r)) for r in view.tokens)
        newest = count_terms(row[-1:] for row in view.tokens)
        return self._ngrams(view), commonest(counts[0]), commonest(newest[0])

    def _ngrams(self, view: View) -> Any:
        texts = view.reasoning

        def words() -> Iterator[list[str]]:
            """One row at a time: all rows' words at once would take more memory than the fit."""
            return (_PIECE.findall(text.lower()) for text in texts)

        states = {state.id: state for state in view.states}
        row_of = {name: row for row, name in enumerate(states)}
        context = count_terms(map(_context_words, states.values()))[0]
        blocks = [
            _weighted(count_terms(chain(row, pairwise(row)) for row in words())[0]),
            _weighted(_letter_counts(*count_terms(words()))),
            _weighted(count_terms(row[-_RECENT_WORDS:] for row in words())[0]),
            _weighted(context[[row_of[state.id] for state in view.states]]),
        ]
        return sparse.hstack(blocks, "csr")


def _context_words(state: State) -> list[str]:
    return _WORD.findall(f"{text_of(state, 'user')}\n{text_of(state, 'tool')}".lower())


def _letter_grams(word: str) -> list[str]:
    padded = f" {word} "
    return [padded[i : i + size] for size in (3, 4, 5) for i in range(len(padded) - size + 1)]


def _letter_counts(words: Any, vocabulary: Sequence[str]) -> Any:
    """Past `MAX_LETTER_COUNTS`, the n-grams that most rows hold are left out: they say least."""
    grams = count_terms(map(_letter_grams, vocabulary))[0]
    rows_with_word = np.bincount(words.indices, minlength=len(vocabulary))
    at_most = np.minimum(rows_with_word @ grams, words.shape[0]).astype(np.int64)
    rarest_first = np.argsort(at_most, kind="stable")
    kept = rarest_first[np.cumsum(at_most[rarest_first]) <= MAX_LETTER_COUNTS]
    return words @ grams[:, np.sort(kept)]


def count_terms(documents: Iterable[Iterable[Hashable]]) -> tuple[Any, list[Any]]:
    """A [document, term] matrix of counts, and its terms. It holds one document at a time."""
    index: defaultdict[Hashable, int] = defaultdict(count().__next__)
    columns, counts, starts = array("i"), array("f"), array("i", [0])
    for document in documents:
        found = Counter(document)
        columns.extend(map(index.__getitem__, found))
        counts.extend(found.values())
        starts.append(len(columns))
    data = tuple(np.asarray(part) for part in (counts, columns, starts))
    matrix = sparse.csr_array(data, shape=(len(starts) - 1, len(index)))
    matrix.sort_indices()
    return matrix, list(index)


def _weighted(block: Any) -> Any:
    """Logarithmic counts, in rows of unit length. It changes the counts in place."""
    block.sort_indices()
    block.data = 1 + np.log(block.data)
    lengths = np.sqrt(block.power(2).sum(axis=1))
    block.data /= np.repeat(lengths, np.diff(block.indptr))
    return commonest(block)


def commonest(block: Any) -> Any:
    if block.shape[1] <= MAX_NGRAMS:
        return block
    frequency = np.bincount(block.indices, minlength=block.shape[1])
    return block[:, np.sort(np.argsort(-frequency, kind="stable")[:MAX_NGRAMS])]
