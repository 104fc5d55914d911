"""Rendered text whose characters know which span they belong to, and the edits that layouts make.

Layouts edit the rendered text, not the messages: many templates raise on an added message, drop
it, or strip earlier reasoning because of it.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self, get_args

from probekit.core.errors import InputError
from probekit.core.records import State
from probekit.prompts.settings import Place
from probekit.prompts.template import json_text

# Labels that start with an underscore are bookkeeping, and never become spans.
CONTENT = "_content"
"""Text that came from the state, in which a control token is only text."""
PADDING = "_padding"
"""The white space that the template writes only because of the tool block."""
GENERATION = "_generation"
"""The opening of the agent's turn."""

_GAP = "_gap"
"""The white space that sets off added text."""
_IN_RESULT = "_in_result"
"""What was added at the end of the last tool result, inside its quotes or tags."""
_ESCAPED = "_escaped"
"""What was added inside a JSON string, and is spelled as JSON spells it."""
_CLOSES_JSON_STRING = re.compile(r'(?:\\[fnrt]|\\u[0-9a-f]{4}|[^\S\n])*"')

SEPARATOR = "\n\n"
_NEUTRAL = (
    "The river runs slowly through the valley and the hills on both sides are covered in grass. "
    "In spring the water is high and by late summer the stones along the bank are dry. "
    "A path follows the shore as far as an old bridge where the trees grow close together. "
    "Clouds drift in from the west during the afternoon and the light turns soft and grey. "
    "Further down the land is flat and the fields reach all the way to the sea. "
    "The nights there are cool and mist often lies on the meadows until the sun is up. "
)


class TextPiece(NamedTuple):
    """A piece of a prompt's text, and the spans that cover it."""

    text: str
    labels: frozenset[str] = frozenset()

    def escaped(self) -> "TextPiece":
        """The piece as it must stand inside a JSON string."""
        return TextPiece(json_text(self.text)[1:-1], self.labels | {_ESCAPED})

    def unescaped(self) -> "TextPiece":
        if _ESCAPED not in self.labels:
            return self
        return TextPiece(json.loads(f'"{self.text}"'), self.labels - {_ESCAPED})


def labelled_ranges(pieces: Iterable[TextPiece], *labels: str) -> list[tuple[int, int]]:
    """The (start, end) of each unbroken run of characters that carry any of the labels."""
    ranges, start = [], 0
    for inside, run in groupby(pieces, lambda piece: not piece.labels.isdisjoint(labels)):
        end = start + sum(len(piece.text) for piece in run)
        if inside:
            ranges.append((start, end))
        start = end
    return ranges


@dataclass(frozen=True)
class Draft:
    """A prompt before it is tokenised. Each edit returns a new draft.

    A place is ``before_`` or ``after_`` and one of ``system``, ``user`` and ``tool_result`` (the
    last of each), ``end_of_tool_result`` for inside that result's quotes or tags, ``native`` for
    just after the tool block, or ``end`` for after the last message.
    """

    state: State
    pieces: tuple[TextPiece, ...]
    turn_ends: tuple[str, ...]
    """The markers with which the template closes a turn."""
    count_tokens: Callable[[str], int]

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def spans(self) -> dict[str, tuple[int, int]]:
        """Span name to (first character, past the last), for the last span of each kind."""
        names = {name for piece in self.pieces for name in piece.labels if name[0] != "_"}
        return {name: self.ranges(name)[-1] for name in sorted(names)}

    def ranges(self, *labels: str) -> list[tuple[int, int]]:
        return labelled_ranges(self.pieces, *labels)

    def labelled(self, start: int, end: int, label: str) -> Self:
        """Add a label to a stretch of characters."""
        inside = (TextPiece(text, labels | {label}) for text, labels in self._slice(start, end))
        return self._splice(start, end, inside)

    def insert(self, text: str, place: Place, span: str = "inserted") -> Self:
        """Add text, as a span of its own."""
        if not span.isidentifier() or span[0] == "_" or span == "tail":
            raise InputError(f"{span!r} cannot name a span. Use a word, such as 'reminder'.")
        gap = TextPiece(SEPARATOR, frozenset({_GAP}))
        return self._put([TextPiece(text, frozenset({span}))], place, gap)

    def copy_tools(self, place: Place) -> Self:
        """Repeat the tool block. The later copy is the ``tools`` span."""
        if "tools" not in self.spans:
            return self
        return self._put(self._slice(*self.spans["tools"]), place, self._gap(PADDING))

    def move_tools(self, place: Place) -> Self:
        """Move the tool block, with the white space that set it off."""
        if "tools" not in self.spans:
            return self
        start, end = self.ranges("tools", PADDING)[-1]
        if start <= self._offset(place) <= end:
            return self
        block = self._slice(*self.spans["tools"])
        return self._splice(start, end, ())._put(block, place, self._gap(PADDING))

    def add_placebo(self, place: Place) -> Self:
        """Add neutral text with as many tokens as the tool block, as the span ``placebo``."""
        if "tools" not in self.spans:
            return self
        wanted = self.count_tokens(self.text[slice(*self.spans["tools"])])
        words = _NEUTRAL.split()
        words *= wanted // len(words) + 1
        fitting = bisect_right(
            range(1, wanted + 1), wanted, key=lambda n: self.count_tokens(" ".join(words[:n]))
        )
        text = " ".join(words[: max(fitting, 1)])
        # The next word may take several tokens; an article takes one in any vocabulary.
        text += " a" * (wanted - self.count_tokens(text))
        return self._put([TextPiece(text, frozenset({"placebo"}))], place, self._gap(_GAP))

    def _gap(self, label: str) -> TextPiece:
        """The white space that sets the tool block off, for it or its placebo in another place."""
        around = self._slice(*self.ranges("tools", PADDING)[-1])
        padding = "".join(piece.unescaped().text for piece in around if PADDING in piece.labels)
        return TextPiece(padding or SEPARATOR, frozenset({label}))

    def _put(self, block: list[TextPiece], place: Place, gap: TextPiece) -> Self:
        at = self._offset(place)
        pieces = [*block, gap] if place.startswith("before") else [gap, *block]
        # The tool block may come out of a JSON string, as well as go into one.
        pieces = [piece.unescaped() for piece in pieces]
        if self._is_in_json_string(at):
            pieces = [piece.escaped() for piece in pieces]
        if place == "end_of_tool_result":
            pieces = [TextPiece(text, labels | {_IN_RESULT}) for text, labels in pieces]
        return self._splice(at, at, pieces)

    def _is_in_json_string(self, offset: int) -> bool:
        """Whether the template wrote the text around ``offset`` as JSON, which a quote ends."""
        templated = (piece.text for piece in self._slice(offset, None) if not piece.labels)
        return _CLOSES_JSON_STRING.match("".join(templated)) is not None

    def _offset(self, place: Place) -> int:
        """The character before which text goes that is put at ``place``."""
        if place not in get_args(Place):
            raise InputError(f"{place!r} is not a place. Use one of {', '.join(get_args(Place))}.")
        if place == "end" or (place == "after_tool_result" and "tool_result" not in self.spans):
            ends = (end for _, end in self.ranges(CONTENT, *self.spans))
            return self._turn_end(max(ends, default=0))
        spelled = {"native": "after_tools", "end_of_tool_result": "inside_tool_result"}
        side, _, span = spelled.get(place, place).partition("_")
        if span not in self.spans:
            raise InputError(
                f"State {self.state.id!r} has no {span} span, so nothing can stand at {place}. "
                "Use another layout, or leave the state out."
            )
        start, end = self.spans[span]
        if side == "before":
            return start
        if side == "inside" or span != "tool_result":
            return end
        # A result is wrapped in quotes or tags, and what follows it must not seem part of it.
        return self._turn_end(dict(self.ranges(_IN_RESULT)).get(end, end))

    def _turn_end(self, offset: int) -> int:
        """Where the turn closes whose content ends at ``offset``."""
        if not self.turn_ends:
            return offset
        text = self.text
        fences = (CONTENT, GENERATION, PADDING, _GAP, "tools")
        later = [start for label in fences for start, end in self.ranges(label) if start < end]
        later += [text.find(marker, offset) for marker in self.turn_ends]
        turn_end = min((start for start in later if start >= offset), default=len(text))
        # An empty result without quotes or tags keeps its white space after what is added.
        if (offset, offset) in self.ranges(CONTENT) and not text[offset:turn_end].strip():
            return offset
        return turn_end

    def _slice(self, start: int, end: int | None) -> list[TextPiece]:
        pieces, at = [], 0
        for text, labels in self.pieces:
            part = text[max(start - at, 0) : None if end is None else max(end - at, 0)]
            # An empty span goes with the text before it.
            if part or (labels and not text and start < at and (end is None or at <= end)):
                pieces.append(TextPiece(part, labels))
            at += len(text)
        return pieces

    def _splice(self, start: int, end: int, pieces: Iterable[TextPiece]) -> Self:
        return replace(self, pieces=(*self._slice(0, start), *pieces, *self._slice(end, None)))
