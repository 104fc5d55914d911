"""Read CSV, TSV, JSON Lines, Parquet and .xlsx files as rows of named cells."""

import csv
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import MAX_BYTES, decode, located, parse_records, read_bytes
from probekit.importers.fields import as_object, fold, text_size
from probekit.importers.parquet import read_columns
from probekit.importers.workbooks import Sheet, open_sheets

MAX_TITLE_ROWS = 20
MAX_ROWS = 5_000_000

Row = tuple[str, dict[str, Any]]
"""Where a row is, such as ``line 4``, and its cells by folded column name."""
Choose = Callable[[Sequence[str]], dict[str, str]]
"""Maps each role to the column that has it, or raises `InputError` if these are not a header."""
Header = tuple[int, str, list[str]]
"""The number of a line, its delimiter, and its cells as folded names."""

_DELIMITERS = ",\t;|"
_TOO_LARGE = f"it has over {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB of data. Use a sample of it."


@dataclass(frozen=True)
class Table:
    columns: dict[str, str]
    """For each role, such as ``label``, the name of its column."""
    rows: list[Row]
    classes: dict[str, list[str]] = field(default_factory=dict)
    """For each column that was stored as numbers of classes, their names in order."""


def read_table(path: str | Path, choose: Choose) -> Table:
    """Read a table, telling its format from its content. Blank rows are left out."""
    data, name = read_bytes(path), str(path)
    if data.startswith(b"PAR1") and (b"\0" in data or name.lower().endswith(".parquet")):
        with located(name):
            return _parquet(data, choose)
    if data.startswith(b"PK\x03\x04"):
        with located(name):
            return _workbook(data, choose)
    text = decode(data, name)
    if not text.strip():
        raise InputError(f"{name} is empty. Add a header and rows.")
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{")):
        return _json(text, name, choose)
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        return _delimited(text, name, choose)
    finally:
        csv.field_size_limit(limit)


def _add(rows: list[Row], line: int, cells: dict[str, Any], name: str) -> None:
    if len(rows) == MAX_ROWS:
        raise InputError(f"{name}: {_TOO_LARGE}")
    rows.append((f"line {line}", cells))


def _json(text: str, name: str, choose: Choose) -> Table:
    rows: list[Row] = []
    for line, record in parse_records(text, name):
        with located(f"{name}, line {line}"):
            cells = as_object(record, "a row")
        _add(rows, line, cells, name)
    with located(name):
        return Table(choose(list(dict.fromkeys(key for _, row in rows for key in row))), rows)


def _parquet(data: bytes, choose: Choose) -> Table:
    columns: dict[str, str] = {}

    def wanted(names: list[str]) -> list[str]:
        columns.update(choose([fold(name) for name in names]))
        return [name for name in names if fold(name) in columns.values()]

    records, classes = read_columns(data, wanted, MAX_ROWS, _TOO_LARGE)
    rows = [(f"row {n}", as_object(record, "a row")) for n, record in enumerate(records, 1)]
    filled = [row for row in rows if any(cell is not None for cell in row[1].values())]
    return Table(columns, filled, {fold(column): names for column, names in classes.items()})


def _workbook(data: bytes, choose: Choose) -> Table:
    """The one sheet that has the columns. Others may hold notes."""
    with open_sheets(data) as sheets:
        headers, failures = {}, []
        for title, sheet in sheets.items():
            top = itertools.islice(sheet, MAX_TITLE_ROWS + 1)
            try:
                headers[title] = _first_header(((n, "", _names(row)) for n, row in top), choose)[2]
            except InputError as error:
                failures.append(f"sheet {title!r}: {error}")
        if len(headers) > 1:
            raise InputError(f"the sheets {list(headers)!s:.200} each hold texts. Keep one.")
        if not headers:
            raise InputError(" ".join(failures[:3]) or "it has no visible sheet. Show one.")
        [(title, header)] = headers.items()
        columns = choose(header)
        return Table(columns, _sheet_rows(sheets[title], header, set(columns.values())))


def _names(cells: Sequence[Any]) -> list[str]:
    names = [fold("" if cell is None else str(cell)) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _sheet_rows(sheet: Sheet, header: list[str], wanted: set[str]) -> list[Row]:
    rows, size = [], 0
    for number, cells in sheet:
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name in wanted}
        size += text_size(row)  # many cells may share one long text
        if size > MAX_BYTES:
            raise InputError(_TOO_LARGE)
        if not all(isinstance(cell, str) and fold(cell[:99]) == name for name, cell in row.items()):
            rows.append((f"row {number}", row))
    return rows


def _delimited(text: str, name: str, choose: Choose) -> Table:
    """Read with `csv`, which refuses broken quotes where pandas and pyarrow alter the text."""
    lines = [line + "\n" for line in text.rstrip("\x1a").split("\n")]
    with located(name):
        start, delimiter, header = _find_header(lines, choose)
    columns, rows = choose(header), _rows(lines, start, delimiter, header, name)
    _refuse_swallowed_rows(lines, rows, delimiter, header, columns, name)
    return Table(columns, rows)


def _refuse_swallowed_rows(
    lines: list[str],
    rows: list[Row],
    delimiter: str,
    header: list[str],
    columns: dict[str, str],
    name: str,
) -> None:
    """A stray quote and a later inch mark make one valid cell of all the rows between them."""
    labels = {row.get(columns["label"], "").strip().casefold() for _, row in rows}
    place = header.index(columns["label"])
    if place > header.index(columns["text"]):
        place -= len(header)  # a text may hold the delimiter, so count from the other end

    def is_row(line: str) -> bool:
        cells = line.split(delimiter)
        return len(cells) >= len(header) and cells[place].strip(' "\n').casefold() in labels

    for where, row in rows:
        first = int(where.removeprefix("line ")) - 1
        count = 1 + sum(cell.count("\n") for cell in row.values())
        if count > 1 and all(is_row(line) for line in lines[first : first + count] if line.strip()):
            raise InputError(
                f"{name}, {where}: a quote opens here and closes {count - 1} line(s) later, but "
                "each line looks like a row. Put such a text in quotes, and double its own."
            )


def _find_header(lines: list[str], choose: Choose) -> Header:
    """The first line that names the columns, under whichever delimiter makes it do so."""
    filled = (pair for pair in enumerate(lines, 1) if pair[1].strip(_DELIMITERS + " \n"))
    candidates = (
        (number, each, _folded(next(csv.reader([line], delimiter=each, skipinitialspace=True))))
        for number, line in itertools.islice(filled, MAX_TITLE_ROWS + 1)
        for each in _DELIMITERS
    )
    return _first_header(candidates, choose)


def _first_header(candidates: Iterable[Header], choose: Choose) -> Header:
    failures = []
    for number, delimiter, header in candidates:
        try:
            choose(header)
        except InputError as error:
            failures.append((sum(map(bool, header)), number, error))
        else:
            return number, delimiter, header
    if not failures:
        raise InputError("it has only blank rows. Add a header and rows.")
    # The header is most likely the first line with several cells.
    raise min(failures, key=lambda failure: (failure[0] < 2, failure[1], -failure[0]))[2]


def _folded(cells: Sequence[str]) -> list[str]:
    return [fold(cell.lstrip("\ufeff")) for cell in cells]


def _rows(
    lines: list[str], start: int, delimiter: str, header: list[str], name: str, quoted: bool = True
) -> list[Row]:
    quote = '"' if quoted else None
    reader = csv.reader(
        lines[start:], delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    width = max(place for place, column in enumerate(header, 1) if column)
    rows: list[Row] = []
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{name}, line {line}: the row has {len(cells)} cells and the header {width}. "
                    f"Put a text that holds {delimiter!r} in double quotes."
                )
            # Files that were joined end to end repeat their header.
            repeated = cells and _folded(cells[:1]) == header[:1] and _folded(cells) == header
            if "".join(cells).strip() and not repeated:
                _add(rows, line, dict(zip(header, cells, strict=False)), name)
            line = start + reader.line_num + 1
    except csv.Error as error:
        # Many TSV files quote nothing, so a text may simply begin with a quotation mark.
        if quoted and delimiter == "\t":
            return _rows(lines, start, delimiter, header, name, quoted=False)
        raise InputError(
            f"{name}, line {line}: a quoted cell is broken ({error}). Close its quotes, and "
            "double any quote inside it."
        ) from None
    return rows
