"""Read a table as rows of named cells: CSV, TSV, JSON, Parquet, .xlsx, or one in memory."""

import csv
import io
import json
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from probekit.core.errors import InputError
from probekit.core.files import MAX_BYTES, decode, located, parse_records, read_bytes
from probekit.importers.fields import as_object, fold, text_size

MAX_TITLE_ROWS = 20
MAX_ROWS = 5_000_000
MAX_WORKBOOK_BYTES = 2**28
MAX_SHEET_COLUMNS = 256

_MAX_SHEET_ROWS = 2**20  # a sheet has no more in Excel
_PARQUET_BATCH = 2**16
_DELIMITERS = ",\t;|"
_TOO_LARGE = f"it has over {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB of data. Use a sample of it."

TableRow = tuple[int, dict[str, Any]]
"""The number of a row or a line, and its cells by folded column name."""
Choose = Callable[[Sequence[str]], dict[str, str]]
"""Maps each role to the column that has it, or raises `InputError` if these are not a header."""


class TextTable(NamedTuple):
    columns: dict[str, str]
    """For each role, such as ``label``, the name of its column."""
    rows: list[TableRow]
    unit: str = "row"
    """What the rows' numbers count: ``row`` or ``line``."""
    classes: Sequence[str] = ()
    """The names of the labels in order, if they were stored as numbers of classes."""


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str = ""


def read_table(path: str | Path, choose: Choose) -> TextTable:
    """Read a file, whose first bytes tell its format. Blank rows are left out."""
    data, name, suffix = read_bytes(path), str(path), Path(path).suffix.lower()
    with located(name):
        if data.startswith(b"PAR1") and (b"\0" in data or suffix == ".parquet"):
            return _read_parquet(data, choose)
        if data.startswith(b"PK\x03\x04"):
            return _read_workbook(data, choose)
    text = decode(data, name)
    if not text.strip():
        raise InputError(f"{name} is empty. Add a header and rows.")
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{")):
        rows = _limited(_json_rows(text, name), name)
        with located(name):
            columns = choose(list(dict.fromkeys(key for _, cells in rows for key in cells)))
        return TextTable(columns, rows, "line")
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        return _read_delimited(text, name, choose)
    finally:
        csv.field_size_limit(limit)


def read_frame(given: Any, choose: Choose) -> TextTable:
    """Read a DataFrame, a Hugging Face Dataset or a list of dicts. Rows are counted from 0."""
    frame = pd.DataFrame(given, dtype=object) if isinstance(given, list) else given
    classes = {}
    if not isinstance(frame, pd.DataFrame):
        frame = given.to_pandas() if hasattr(given, "__len__") else None
        features = getattr(given, "features", None) or {}
        classes = {key: kind.names for key, kind in features.items() if hasattr(kind, "int2str")}
    if not isinstance(frame, pd.DataFrame):
        raise InputError("it is a stream. Load the rows that you want into a Dataset first.")
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)  # The groups may stand in the index.
    header = [fold(str(name)) for name in frame.columns]
    columns = choose(header)
    names = list(dict.fromkeys(columns.values()))
    frame = frame.iloc[:, [header.index(name) for name in names]]
    values = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    rows = [(number, dict(zip(names, row, strict=True))) for number, row in enumerate(values)]
    return _with_class_names(columns, rows, classes)


def _with_class_names(
    columns: dict[str, str], rows: list[TableRow], classes: Mapping[str, list[str]]
) -> TextTable:
    """Put names in place of the numbers of classes, which two data sets may assign differently."""
    classes = {fold(column): names for column, names in classes.items()}
    for column in classes.keys() & columns.values():
        by_number = dict(enumerate(classes[column]))  # -1, for no label, becomes empty.
        for _, cells in rows:
            if not isinstance(cells[column], str):
                cells[column] = by_number.get(cells[column])
    return TextTable(columns, rows, classes=classes.get(columns["label"], ()))


def _limited(rows: Iterable[TableRow], name: str) -> list[TableRow]:
    kept = list(islice(rows, MAX_ROWS + 1))
    if len(kept) > MAX_ROWS:
        raise InputError(f"{name}: {_TOO_LARGE}")
    return kept


def _json_rows(text: str, name: str) -> Iterator[TableRow]:
    for line, record in parse_records(text, name):
        with located(f"{name}, line {line}"):
            yield line, as_object(record, "a row")


def _find_header(candidates: Iterable[_Header], choose: Choose) -> _Header:
    """The first candidate that names the columns. Those above it are titles."""
    failures = []
    for header in candidates:
        try:
            choose(header.names)
        except InputError as error:
            # To explain a failure, take the first line with several cells, split into the most.
            width = sum(map(bool, header.names))
            failures.append(((width < 2, header.line, -width), error))
        else:
            return header
    if not failures:
        raise InputError("it has only blank rows. Add a header and rows.")
    raise min(failures, key=lambda failure: failure[0])[1]


def _read_delimited(text: str, name: str, choose: Choose) -> TextTable:
    """Read with `csv`, which refuses broken quotes where pandas and pyarrow alter the text."""
    lines = [line + "\n" for line in text.rstrip("\x1a").split("\n")]
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \n"))
    candidates = (
        _Header(number, _folded(cells), delimiter)
        for number, line in islice(filled, MAX_TITLE_ROWS + 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    )
    with located(name):
        header = _find_header(candidates, choose)
    rows = _limited(_delimited_rows(lines, header, name), name)
    table = TextTable(choose(header.names), rows, "line")
    _refuse_swallowed_rows(table, lines, header, name)
    return table


def _folded(cells: Sequence[str]) -> list[str]:
    return [fold(cell.lstrip("\ufeff")) for cell in cells]


def _delimited_rows(lines: list[str], header: _Header, name: str) -> Iterator[TableRow]:
    start, names, delimiter = header
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    width = max(place for place, column in enumerate(names, 1) if column)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{name}, line {line}: the row has {len(cells)} cells and the header {width}. "
                    f"Put a text that holds {delimiter!r} in double quotes."
                )
            # Files that were joined end to end repeat their header.
            repeated = _folded(cells[:1]) == names[:1] and _folded(cells) == names
            if "".join(cells).strip() and not repeated:
                yield line, dict(zip(names, cells, strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: a quoted cell is broken ({error}). Close its quotes, and "
            "double any quote inside it. A text that begins with a quote needs quotes around it."
        ) from None


def _refuse_swallowed_rows(table: TextTable, lines: list[str], header: _Header, name: str) -> None:
    """Refuse the valid cell that a stray quote and a later inch mark make of the rows between."""
    labels = {cells.get(table.columns["label"], "").strip().casefold() for _, cells in table.rows}
    width, place = len(header.names), header.names.index(table.columns["label"])
    if place > header.names.index(table.columns["text"]):
        place -= width  # a text may hold the delimiter, so count from the other end

    def is_row(line: str) -> bool:
        cells = line.split(header.delimiter)
        return len(cells) >= width and cells[place].strip(' "\n').casefold() in labels

    for first, cells in table.rows:
        breaks = sum(cell.count("\n") for cell in cells.values())
        if breaks and all(map(is_row, filter(str.strip, lines[first - 1 : first + breaks]))):
            raise InputError(
                f"{name}, line {first}: a quote opens here and closes {breaks} line(s) later, but "
                "each line looks like a row. Put such a text in quotes, and double its own."
            )


def _read_workbook(data: bytes, choose: Choose) -> TextTable:
    """Read an .xlsx file. A formula stands as the value that was last computed for it."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise InputError(f"it unpacks to over {MAX_WORKBOOK_BYTES >> 20} MiB. Save it as CSV.")
        # The library warns of styles and extensions that it leaves out, and we read only values.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            with closing(book):
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                return _read_sheets({sheet.title: _sheet_rows(sheet) for sheet in visible}, choose)
    except InputError:
        raise
    except Exception as error:  # Damage shows as the errors of zip, XML or the library itself.
        raise InputError(
            f"it is not an .xlsx workbook, or is damaged ({error!s:.100}). Save it as .xlsx or CSV."
        ) from None


def _read_sheets(sheets: dict[str, Iterator[tuple[int, list[Any]]]], choose: Choose) -> TextTable:
    """Read the one sheet that has the columns. Others may hold notes."""
    headers, failures = {}, []
    for title, sheet in sheets.items():
        top = (_Header(n, _sheet_names(cells)) for n, cells in islice(sheet, MAX_TITLE_ROWS + 1))
        try:
            headers[title] = _find_header(top, choose).names
        except InputError as error:
            failures.append(f"sheet {title!r}: {error}")
    if len(headers) > 1:
        raise InputError(f"the sheets {list(headers)!s:.200} each hold texts. Keep one.")
    if not headers:
        raise InputError(" ".join(failures[:3]) or "it has no visible sheet. Show one.")
    [(title, names)] = headers.items()
    columns, rows, size = choose(names), [], 0
    for number, cells in sheets[title]:  # It goes on below the header.
        named = zip(names, cells, strict=False)
        row = {name: cell for name, cell in named if name in columns.values()}
        size += text_size(row)  # many cells may share one long text
        if size > MAX_BYTES:
            raise InputError(_TOO_LARGE)
        repeated = (isinstance(cell, str) and fold(cell[:99]) == name for name, cell in row.items())
        if not all(repeated):
            rows.append((number, row))
    return TextTable(columns, rows)


def _sheet_names(cells: Sequence[Any]) -> list[str]:
    names = [fold("" if cell is None else str(cell)) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """The number and the values of each row that is not blank."""
    from openpyxl.utils.escape import unescape

    def value_of(cell: Any) -> Any:
        if cell.value is not None and cell.data_type == "e":
            return float("nan")  # an error such as #N/A is no text, and is refused as an empty cell
        if isinstance(cell.value, str):
            return unescape(cell.value).replace("\r\n", "\n") if cell.value.strip() else None
        return cell.value

    sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    for number, cells in enumerate(sheet.iter_rows(max_col=MAX_SHEET_COLUMNS), 1):
        if number > _MAX_SHEET_ROWS:
            raise InputError(f"the sheet {sheet.title!r} has over {_MAX_SHEET_ROWS:,} rows.")
        values = [value_of(cell) for cell in cells]
        if any(value is not None for value in values):
            yield number, values


def _read_parquet(data: bytes, choose: Choose) -> TextTable:
    try:
        file = pq.ParquetFile(io.BytesIO(data))
        schema = file.schema_arrow
        columns = choose([fold(name) for name in schema.names])
        names = [name for name in schema.names if fold(name) in columns.values()]
        for name in names:
            if pa.types.is_nested(kind := schema.field(name).type):
                raise InputError(f"the column {name!r} is a {kind!s:.60}. Give one text or number.")
        if file.metadata.num_rows > MAX_ROWS or _expands_too_far(data, file.metadata, names):
            raise InputError(_TOO_LARGE)
        records = file.read(names).to_pylist()
    except MemoryError:
        raise InputError(_TOO_LARGE) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"the Parquet file is damaged ({error}). Copy it again.") from None
    rows: list[TableRow] = [(n, as_object(record, "a row")) for n, record in enumerate(records, 1)]
    table = _with_class_names(columns, rows, _parquet_classes(schema.metadata or {}))
    filled = [(n, cells) for n, cells in rows if any(cell is not None for cell in cells.values())]
    return table._replace(rows=filled)


def _parquet_classes(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """The names behind each ClassLabel column, which Hugging Face stores with the schema."""
    try:
        about = json.loads(metadata.get(b"huggingface", "{}"))
        return {
            column: list(map(str, feature["names"]))
            for column, feature in about.get("info", {}).get("features", {}).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(
            "the class names in the Parquet file are damaged. Copy it again."
        ) from None


def _expands_too_far(data: bytes, metadata: Any, names: Sequence[str]) -> bool:
    """Whether the columns exceed the limit. The stated size counts a shared text only once."""
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    chunks = [group.column(number) for group in groups for number in range(metadata.num_columns)]
    chunks = [chunk for chunk in chunks if chunk.path_in_schema in names]
    if sum(chunk.total_uncompressed_size for chunk in chunks) > MAX_BYTES:
        return True
    # Texts can be measured through their dictionary. Under other encodings, and for bytes of a
    # fixed length, each row may be as large as its whole chunk, so few are read at a time.
    unbounded = [
        chunk.total_uncompressed_size
        for chunk in chunks
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY"
        or {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"} & set(chunk.encodings)
    ]
    batch_size = min(_PARQUET_BATCH, max(1, MAX_BYTES // 4 // max([1, *unbounded])))
    delta = {chunk.path_in_schema for chunk in chunks if "DELTA" in " ".join(chunk.encodings)}
    file = pq.ParquetFile(io.BytesIO(data), read_dictionary=[n for n in names if n not in delta])
    size = 0
    for batch in file.iter_batches(batch_size, columns=names):
        for column in batch.columns:
            if pa.types.is_dictionary(column.type):
                lengths = pc.binary_length(column.dictionary).take(column.indices)
                size += pc.sum(lengths).as_py() or 0
            else:
                size += column.nbytes
        if size > MAX_BYTES:
            return True
    return False
