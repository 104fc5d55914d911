"""A table of plain text, for a page or the terminal to escape."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

_PROSE = 140  # characters in a cell
_MOST_LABELS = 5
Mark = Literal["", "good", "bad", "note"]


class Marked(str):
    """A cell's text, parts of which a page highlights. Anywhere else it is plain text."""

    parts: list[tuple[str, Mark]]

    def __new__(cls, parts: Iterable[tuple[str, Mark]]) -> Self:
        parts = list(parts)
        marked = super().__new__(cls, "".join(text for text, _ in parts))
        marked.parts = parts
        return marked


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    folded: bool = False

    @property
    def has_prose(self) -> bool:
        """Whether some cell is too long for a column, so that a page gives each row a card."""
        cells = (cell for row in self.rows for cell in row)
        return len(self.header) > 2 and any(len(cell) > _PROSE or "\n" in cell for cell in cells)

    @property
    def label_columns(self) -> int:
        """How many leading columns it takes to tell the rows apart. A page keeps them in view."""
        for columns in range(1, min(len(self.header), _MOST_LABELS + 1)):
            if len({tuple(row[:columns]) for row in self.rows}) == len(self.rows):
                return columns
        return 1

    def without_constant(self) -> tuple[str, "Table"]:
        """A first label that all rows share, to be said once, and the table without it."""
        if self.label_columns == 1 or len({row[0] for row in self.rows}) > 1:
            return "", self
        rest = replace(self, header=self.header[1:], rows=[row[1:] for row in self.rows])
        return f"{self.header[0]}: {self.rows[0][0]}", rest

    @property
    def text(self) -> str:
        cells = (cell for row in (self.header, *self.rows) for cell in row)
        return "\n".join([self.title, *cells, self.note])


def side_by_side(
    title: str, columns: Mapping[str, Mapping[str, str | None]], missing: str, note: str = ""
) -> Table:
    """A table from each column's facts by name. A fact that no column has is left out."""
    rows = []
    for fact in dict.fromkeys(fact for column in columns.values() for fact in column):
        cells = [column.get(fact) for column in columns.values()]
        if any(cell is not None for cell in cells):
            rows.append([fact, *(missing if cell is None else cell for cell in cells)])
    return Table(title, ["", *columns], rows, note)
