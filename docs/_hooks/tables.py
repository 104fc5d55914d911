"""A MkDocs hook that lets style.css stack the cells of a table of prose on a narrow screen."""

import re
from itertools import cycle
from typing import Any

_TABLE = re.compile(r"<table>.*?</table>", re.DOTALL)
_CELL = re.compile(r"<t([hd])\b[^>]*>(.*?)</t\1>", re.DOTALL)
_PROSE = 45  # characters in a cell


def on_page_content(html: str, **_: Any) -> str:
    return _TABLE.sub(lambda table: _labelled(table[0]), html)


def _labelled(table: str) -> str:
    """Give each cell its column's name. A table of numbers stays as it is, and scrolls."""
    cells = [(kind, re.sub(r"<[^>]*>", "", text).strip()) for kind, text in _CELL.findall(table)]
    names = [text.replace('"', "&quot;") for kind, text in cells if kind == "h"]
    if not names or all(len(text) <= _PROSE for _, text in cells):
        return table
    columns = cycle(names)
    table = re.sub(r"<td\b", lambda _: f'<td data-column="{next(columns)}"', table)
    return table.replace("<table>", "<table data-prose>", 1)
