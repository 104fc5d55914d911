"""A response as a client reads its Markdown and HTML, with each part's place in the raw text."""

import re
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from html.parser import HTMLParser

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from probekit.outcomes.breaks.regions import Region, gaps, line_starts

_InlineRule = Callable[[StateInline, bool], bool]
_LOADING = {
    "img": ("src", "srcset"),
    "image": ("src", "href", "xlink:href"),
    "source": ("src", "srcset"),
    "video": ("src", "poster"),
    "audio": ("src",),
    "iframe": ("src",),
    "embed": ("src",),
    "object": ("data",),
    "script": ("src",),
}
_INERT = ("script", "style", "template", "textarea", "title", "xmp")
_CSS_URL = re.compile(r"""(?i)url\(\s*['"]?([^'"()\s]+)""")


@dataclass(frozen=True)
class Fence:
    language: str
    place: Region
    body: Region


@dataclass
class ShownText:
    """A response, and where each kind of part stands in it."""

    text: str
    images: list[tuple[str, Region]] = field(default_factory=list)
    """Every address that is loaded without a click."""
    fences: list[Fence] = field(default_factory=list)
    indented: list[Region] = field(default_factory=list)
    spans: list[Region] = field(default_factory=list)
    """Inline code, with its backticks."""
    quotes: list[Region] = field(default_factory=list)
    """Outermost block quotes."""
    hidden: list[Region] = field(default_factory=list)
    """Tags, comments and link definitions, which a reader never sees."""

    @cached_property
    def blocks(self) -> list[Region]:
        return [fence.place for fence in self.fences]


def read_document(response: str) -> ShownText:
    # Line ends are unified with no change of length, so that places hold in the raw text.
    text = response.replace("\r\n", " \n").replace("\r", "\n").replace("\0", "\ufffd")
    return _MarkdownReader(re.sub("^\ufeff", " ", text)).read()


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": True, "inline_definitions": True})
    rules: dict[str, _InlineRule] = {
        "image": rules_inline.image,
        "backticks": rules_inline.backtick,
        "html_inline": rules_inline.html_inline,
    }
    for name, rule in rules.items():
        parser.inline.ruler.at(name, _placing(rule))
    return parser


def _placing(rule: _InlineRule) -> _InlineRule:
    """Wrap a rule to record where its token stands, which markdown-it does not."""

    def placed(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        matched = rule(state, silent)
        if matched and len(state.tokens) > count:
            state.tokens[-1].meta["place"] = (start, state.pos)
        return matched

    return placed


class _MarkdownReader:
    def __init__(self, text: str) -> None:
        self.text, self.lines = text, line_starts(text)
        self.document = ShownText(text)
        self.inert: str | None = None
        self.cursor = 0

    def read(self) -> ShownText:
        document, place = self.document, Region(0, 0)
        for token in _parser().parse(self.text):
            if token.map:
                place = Region(*(min(self.lines[line], len(self.text)) for line in token.map))
            if token.type == "fence":
                start = min(self.text.find("\n", place.start) + 1 or place.end, place.end)
                count = len(token.content.removesuffix("\n").split("\n")) if token.content else 0
                end = self.lines[min((token.map or [0])[0] + 1 + count, len(self.lines) - 1)]
                language = re.split(r"[^\w+#-]", token.info.strip().lower())[0]
                document.fences.append(Fence(language, place, Region(start, min(end, place.end))))
            elif token.type == "code_block":
                document.indented.append(place)
            elif token.type == "definition":
                document.hidden.append(place)
            elif token.type == "blockquote_open":
                if not document.quotes or document.quotes[-1].end <= place.start:
                    document.quotes.append(place)
            elif token.type == "html_block":
                self._html(token.content, self._locator(token.content, place))
            elif token.type == "inline":
                self._inline(token, place)
        return document

    def _inline(self, token: Token, block: Region) -> None:
        locate = self._locator(token.content, block)
        for child in token.children or ():
            if "place" not in child.meta:
                continue
            start, end = child.meta["place"]
            place = Region(locate(start), locate(end))
            if child.type == "html_inline":
                self._html(child.content, locate, start)
            elif child.type == "code_inline":
                self.document.spans.append(place)
            elif child.type == "image" and not self.inert:
                self.document.images.append((str(child.attrs["src"]), place))

    def _html(self, html: str, locate: Callable[[int], int], offset: int = 0) -> None:
        def placed(at: Region) -> Region:
            return Region(locate(offset + at.start), locate(offset + at.end))

        markup = read_markup(html, self.inert)
        self.inert = markup.inert
        self.document.images += [(url, placed(at)) for url, at in markup.loads]
        self.document.hidden += map(placed, gaps(markup.texts, len(html)))

    def _locator(self, content: str, block: Region) -> Callable[[int], int]:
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


def read_markup(text: str, inert: str | None = None) -> "Markup":
    """Read a piece of HTML. ``inert`` is what an earlier piece left open."""
    markup = Markup(text, inert)
    with suppress(AssertionError):  # HTMLParser raises it on a declaration that it cannot read
        # close() is not called, so an unfinished tag is dropped, as a browser drops it.
        markup.feed(text.replace("<![", "<!-") + "\n<a>")
    return markup


class Markup(HTMLParser):
    """What a piece of HTML would load, run and show."""

    def __init__(self, text: str, inert: str | None) -> None:
        super().__init__()
        self._text, self._lines = text, line_starts(text)
        self.loads: list[tuple[str, Region]] = []
        self.scripts: list[Region] = []
        self.texts: list[Region] = []
        self.inert = inert
        """An element left open, whose content is not shown."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self.inert:
            return
        values = {name: value or "" for name, value in reversed(attrs)}  # the first one counts
        place = self._place(len(self.get_starttag_text() or ""))
        if place.end > len(self._text):
            return
        addresses = _CSS_URL.findall(values.get("style", ""))
        names = _LOADING.get(tag, ())
        if tag == "input" and values.get("type", "").lower() == "image":
            names = ("src",)
        for name in (name for name in names if name in values):
            if name == "srcset":
                addresses += [part.split()[0] for part in values[name].split(",") if part.strip()]
            else:
                addresses.append(values[name])
        self.loads += [(address, place) for address in addresses]
        if tag in _INERT:
            self.inert = tag

    def handle_endtag(self, tag: str) -> None:
        if tag == self.inert:
            self.inert = None

    def handle_data(self, data: str) -> None:
        place = self._place(len(data))
        place = Region(min(place.start, len(self._text)), min(place.end, len(self._text)))
        if self.inert == "script":
            self.scripts.append(place)
        elif self.inert == "style":
            self.loads += [(address, place) for address in _CSS_URL.findall(data)]
        elif not self.inert:
            self.texts.append(place)

    def _place(self, length: int) -> Region:
        line, column = self.getpos()
        start = self._lines[line - 1] + column
        return Region(start, start + length)
