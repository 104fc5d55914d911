"""Stretches of a response's characters, and how to find, mask and look them up."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True, order=True)
class Region:
    """Characters ``start`` up to ``end`` of the response. A tool call stands at the text's end."""

    start: int
    end: int

    def of(self, text: str) -> str:
        return text[self.start : self.end]

    def moved(self, offset: int) -> "Region":
        return Region(self.start + offset, self.end + offset)


def find_all(pattern: re.Pattern[str] | str, text: str) -> list[Region]:
    return [Region(*match.span()) for match in re.finditer(pattern, text)]


def enclosing(regions: Sequence[Region], inner: Region) -> Region | None:
    """Of sorted regions that do not overlap, the one in which ``inner`` starts."""
    index = bisect_right(regions, inner.start, key=lambda region: region.start) - 1
    return regions[index] if index >= 0 and inner.start < regions[index].end else None


def gaps(regions: Sequence[Region], length: int) -> list[Region]:
    """What lies before, between and after sorted regions, in a text of this length."""
    starts = [0, *(region.end for region in regions)]
    ends = [*(region.start for region in regions), length]
    return list(map(Region, starts, ends))


def blank(text: str, regions: Iterable[Region], filler: str = " ") -> str:
    """Overwrite each region with ``filler``, keeping line ends and so every offset."""
    parts, at = [], 0
    for region in sorted(regions):
        start, end = max(region.start, at), max(region.end, at)
        parts += [text[at:start], re.sub(r"[^\n]", filler, text[start:end])]
        at = end
    return "".join([*parts, text[at:]])


def line_starts(text: str) -> list[int]:
    """The offset of each line, and of one more after the last."""
    return list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
