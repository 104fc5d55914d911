"""What a piece of HTML would load, by the standard library's parser."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import accumulate

from probekit.outcomes.breaks.verdicts import Place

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


@dataclass
class Markup:
    loads: list[tuple[str, Place]] = field(default_factory=list)
    scripts: list[Place] = field(default_factory=list)
    texts: list[Place] = field(default_factory=list)
    """What a reader sees."""
    inert: str | None = None
    """An element left open, whose content is not shown."""


def read_markup(text: str, inert: str | None = None) -> Markup:
    parser = _Parser(text, inert)
    with suppress(AssertionError):  # HTMLParser raises it on a declaration that it cannot read
        # close() is not called, so an unfinished tag is dropped, as a browser drops it.
        parser.feed(text.replace("<![", "<!-") + "\n<a>")
    return parser.found


class _Parser(HTMLParser):
    def __init__(self, text: str, inert: str | None) -> None:
        super().__init__()
        self.found, self._text = Markup(inert=inert), text
        self._lines = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self.found.inert:
            return
        values = {name: value or "" for name, value in reversed(attrs)}  # the first one counts
        place = self._place(len(self.get_starttag_text() or ""))
        if place.end > len(self._text):
            return
        addresses = _CSS_URL.findall(values.get("style", ""))
        names = _LOADING.get(tag, ())
        if tag == "input" and values.get("type", "").lower() == "image":
            names = ("src",)
        for name in filter(values.__contains__, names):
            if name == "srcset":
                addresses += [part.split()[0] for part in values[name].split(",") if part.strip()]
            else:
                addresses.append(values[name])
        self.found.loads += [(address, place) for address in addresses]
        if tag in _INERT:
            self.found.inert = tag

    def handle_endtag(self, tag: str) -> None:
        if tag == self.found.inert:
            self.found.inert = None

    def handle_data(self, data: str) -> None:
        place = self._place(len(data))
        place = Place(min(place.start, len(self._text)), min(place.end, len(self._text)))
        if self.found.inert == "script":
            self.found.scripts.append(place)
        elif self.found.inert == "style":
            self.found.loads += [(address, place) for address in _CSS_URL.findall(data)]
        elif not self.found.inert:
            self.found.texts.append(place)

    def _place(self, length: int) -> Place:
        line, column = self.getpos()
        start = self._lines[line - 1] + column
        return Place(start, start + length)
