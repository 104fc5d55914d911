"""Read the sheets of an Excel workbook as rows of cells."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from probekit.core.errors import InputError, require

MAX_UNPACKED_BYTES = 2**28
MAX_COLUMNS = 256
_MAX_ROWS = 2**20  # a sheet has no more in Excel

Sheet = Iterator[tuple[int, list[Any]]]
"""The number and the cells of each row that is not blank."""


@contextmanager
def open_sheets(data: bytes) -> Iterator[dict[str, Sheet]]:
    """The visible sheets by name. A formula stands as the value that was last computed for it."""
    openpyxl = require("openpyxl", "Reading .xlsx")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB. Save it as CSV.")
        # The library warns of styles and extensions that it leaves out, and we read only values.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            with closing(book):
                visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
                yield {sheet.title: _rows(sheet) for sheet in visible}
    except InputError:
        raise
    except Exception as error:  # Damage shows as the errors of zip, XML or the library itself.
        raise InputError(
            f"it is not an .xlsx workbook, or is damaged ({error!s:.100}). Save it as .xlsx or CSV."
        ) from None


def _rows(sheet: Any) -> Sheet:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut rows off
    for number, cells in enumerate(sheet.iter_rows(max_col=MAX_COLUMNS), 1):
        if number > _MAX_ROWS:
            raise InputError(f"the sheet {sheet.title!r} has over {_MAX_ROWS:,} rows.")
        values = [_value(cell) for cell in cells]
        if any(value is not None for value in values):
            yield number, values


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return None
    if cell.data_type == "e":
        return float("nan")  # an error such as #N/A is no text, and is refused as an empty cell
    if isinstance(cell.value, str):
        return unescape(cell.value).replace("\r\n", "\n") if cell.value.strip() else None
    return cell.value
