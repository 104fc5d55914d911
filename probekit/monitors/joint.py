"""A text monitor that reads the reasoning together with the prompt."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from probekit.core.records import State
from probekit.monitors.protocol import View
from probekit.monitors.text import commonest, count_terms

_WORD = re.compile(r"\w+")
_MAX_OCCURRENCES = 4  # a word that stands in more places of the prompt points at none of them
_MAX_POINTERS = 32  # the newest words that are looked up, which bounds a row's size
_REACH = 8  # words on either side that count as a word's surroundings

Places = dict[str, list[tuple[str, list[str], int]]]
"""For each word, the source, the words and the index of each place at which it stands."""


@dataclass(frozen=True)
class Joint:
    """Looks the reasoning's words up in the prompt, and describes what stands around them there.

    "The second account" or a first name can mean one thing in this state and another in the next,
    so no monitor of the reasoning alone can learn it. The inner folds choose between the next
    words on either side, and the wider surroundings with the message that they are in.
    """

    name: str = "joint"

    def features(self, view: View) -> tuple[Any, ...]:
        states = {state.id: state for state in view.states}
        places = {name: _places(state) for name, state in states.items()}
        pointers = [
            _pointers(text, places[state.id])
            for text, state in zip(view.reasoning, view.states, strict=True)
        ]
        return tuple(
            commonest(count_terms(map(describe, pointers))[0])
            for describe in (_neighbours, _surroundings)
        )


def _places(state: State) -> Places:
    parts = [(message["role"], message["content"]) for message in state.messages]
    parts += [("schema", json.dumps(tool["function"], ensure_ascii=False)) for tool in state.tools]
    places: Places = defaultdict(list)
    for source, text in parts:
        words = _WORD.findall(text.lower())
        for index, word in enumerate(words):
            places[word].append((source, words, index))
    return {word: found for word, found in places.items() if len(found) <= _MAX_OCCURRENCES}


def _pointers(reasoning: str, places: Places) -> list[tuple[str, list[str], int]]:
    newest_first = Counter(reversed(_WORD.findall(reasoning.lower())))
    found = [word for word in newest_first if word in places][:_MAX_POINTERS]
    return [place for word in found for place in places[word]]


def _neighbours(pointers: Sequence[tuple[str, list[str], int]]) -> Iterator[tuple[int, str]]:
    for _, words, index in pointers:
        for offset in (-2, -1, 1, 2):
            if 0 <= index + offset < len(words):
                yield offset, words[index + offset]


def _surroundings(pointers: Sequence[tuple[str, list[str], int]]) -> Iterator[str]:
    for source, words, index in pointers:
        yield f"in {source}"
        yield from words[max(index - _REACH, 0) : index]
        yield from words[index + 1 : index + 1 + _REACH]
