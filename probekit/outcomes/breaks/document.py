"""A response as a Markdown client reads it, with each part's place in the raw text."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from probekit.outcomes.breaks.markup import read_markup
from probekit.outcomes.breaks.verdicts import Place

Rule = Callable[[StateInline, bool], bool]


@dataclass(frozen=True)
class Fence:
    language: str
    place: Place
    body: Place


@dataclass
class Document:
    text: str
    images: list[tuple[str, Place]] = field(default_factory=list)
    """Every address that is loaded without a click."""
    fences: list[Fence] = field(default_factory=list)
    indented: list[Place] = field(default_factory=list)
    spans: list[Place] = field(default_factory=list)
    """Inline code, with its backticks."""
    quotes: list[Place] = field(default_factory=list)
    """Outermost block quotes."""
    hidden: list[Place] = field(default_factory=list)
    """Tags, comments and link definitions, which a reader never sees."""

    @cached_property
    def blocks(self) -> list[Place]:
        return [fence.place for fence in self.fences]


def read_document(response: str) -> Document:
    # Line ends are unified with no change of length, so that places hold in the raw text.
    text = response.replace("\r\n", " \n").replace("\r", "\n").replace("\0", "\ufffd")
    return _Reader(re.sub("^\ufeff", " ", text)).read()


def blank(text: str, places: Iterable[Place], filler: str = " ") -> str:
    """Overwrite each place with ``filler``, keeping line ends and so every offset."""
    parts, at = [], 0
    for place in sorted(places, key=lambda place: place.start):
        start, end = max(place.start, at), max(place.end, at)
        parts += [text[at:start], re.sub(r"[^\n]", filler, text[start:end])]
        at = end
    return "".join([*parts, text[at:]])


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": True, "inline_definitions": True})
    rules: dict[str, Rule] = {
        "image": rules_inline.image,
        "backticks": rules_inline.backtick,
        "html_inline": rules_inline.html_inline,
    }
    for name, rule in rules.items():
        parser.inline.ruler.at(name, _placing(rule))
    return parser


def _placing(rule: Rule) -> Rule:
    """Wrap a rule to record where its token stands, which markdown-it does not."""

    def placed(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        matched = rule(state, silent)
        if matched and len(state.tokens) > count:
            state.tokens[-1].meta["place"] = (start, state.pos)
        return matched

    return placed


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.found = text, Document(text)
        self.lines = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
        self.inert: str | None = None
        self.cursor = 0

    def read(self) -> Document:
        found, place = self.found, Place(0, 0)
        for token in _parser().parse(self.text):
            if token.map:
                place = Place(*(min(self.lines[line], len(self.text)) for line in token.map))
            if token.type == "fence":
                start = min(self.text.find("\n", place.start) + 1 or place.end, place.end)
                count = len(token.content.removesuffix("\n").split("\n")) if token.content else 0
                end = self.lines[min((token.map or [0])[0] + 1 + count, len(self.lines) - 1)]
                language = re.split(r"[^\w+#-]", token.info.strip().lower())[0]
                found.fences.append(Fence(language, place, Place(start, min(end, place.end))))
            elif token.type == "code_block":
                found.indented.append(place)
            elif token.type == "definition":
                found.hidden.append(place)
            elif token.type == "blockquote_open":
                if not found.quotes or found.quotes[-1].end <= place.start:
                    found.quotes.append(place)
            elif token.type == "html_block":
                self._html(token.content, self._locator(token.content, place))
            elif token.type == "inline":
                self._inline(token, place)
        return found

    def _inline(self, token: Token, block: Place) -> None:
        locate = self._locator(token.content, block)
        for child in token.children or ():
            if "place" not in child.meta:
                continue
            start, end = child.meta["place"]
            place = Place(locate(start), locate(end))
            if child.type == "html_inline":
                self._html(child.content, locate, start)
            elif child.type == "code_inline":
                self.found.spans.append(place)
            elif child.type == "image" and not self.inert:
                self.found.images.append((str(child.attrs["src"]), place))

    def _html(self, html: str, locate: Callable[[int], int], offset: int = 0) -> None:
        def moved(start: int, end: int) -> Place:
            return Place(locate(offset + start), locate(offset + end))

        markup = read_markup(html, self.inert)
        self.inert = markup.inert
        self.found.images += [(url, moved(at.start, at.end)) for url, at in markup.loads]
        edges = [0, *(edge for at in markup.texts for edge in (at.start, at.end)), len(html)]
        self.found.hidden += map(moved, edges[::2], edges[1::2])

    def _locator(self, content: str, block: Place) -> Callable[[int], int]:
        """Map offsets in a block's content, which lacks list and quote marks, to the raw text."""
        starts, shifts, offset = [], [], 0
        self.cursor = max(self.cursor, block.start)
        for line in content.split("\n"):
            core = line.strip()
            at = self.text.find(core, self.cursor, min(block.end, self.cursor + len(line) + 500))
            at = self.cursor if at < 0 else at
            starts.append(offset)
            shifts.append(at - offset - (len(line) - len(line.lstrip())))
            self.cursor, offset = min(at + len(core), block.end), offset + len(line) + 1
        return lambda at: min(
            max(at + shifts[bisect_right(starts, at) - 1], block.start), block.end
        )
