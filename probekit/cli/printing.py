"""Print to the terminal, where untrusted text must stay text."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import rich.box
import rich.console
import rich.table

from probekit.core.terminal import printable
from probekit.pages.table import Table
from probekit.pages.wording import NEXT

_ENDING_LINES = 10
_WRAPPER = textwrap.TextWrapper(100, break_on_hyphens=False)  # A flag must stay in one piece.


def print_lines(*lines: str) -> None:
    print(printable("\n".join(lines)))


def print_report(
    page: Path, finding: Iterable[str], tables: Iterable[Table] = (), ending: Sequence[str] = ()
) -> None:
    for paragraph in finding:
        print(_WRAPPER.fill(printable(paragraph)), end="\n\n")
    print_tables(tables)
    print_ending(ending, f"Report: {page}")


def print_ending(paragraphs: Sequence[str], last: str) -> None:
    """At most ten lines. What does not fit gives way, but never the next command or ``last``."""
    commands = [text for text in paragraphs if text.startswith(NEXT)]
    prose = (" ".join(printable(text).split()) for text in paragraphs if text not in commands)
    lines = [line for text in prose for line in _WRAPPER.wrap(text)]
    room = _ENDING_LINES - len(commands) - 1
    if len(lines) > room:
        lines[room - 1 :] = ["... and more in the report."]
    print_lines(*lines, *(text.replace("\n", "\\n") for text in (*commands, last)))


def print_tables(tables: Iterable[Table]) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    for table in tables:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in table.header:
            grid.add_column(printable(name), overflow="fold")
        for row in table.rows:
            grid.add_row(*map(printable, row))
        console.print(printable(table.title), grid)
        print(_WRAPPER.fill(printable(table.note)), end="\n\n" if table.note else "\n")
