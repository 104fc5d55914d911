"""Read columns of a Parquet file, after measuring what they expand to."""

import io
import json
from collections.abc import Callable, Sequence
from typing import Any

from probekit.core.errors import InputError, require
from probekit.core.files import MAX_BYTES

_BATCH = 2**16


def read_columns(
    data: bytes, choose: Callable[[list[str]], list[str]], max_rows: int, too_large: str
) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """The rows, with those columns that ``choose`` picks, and the names of numbered classes."""
    arrow, parquet = (require(name, "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        names = choose(file.schema_arrow.names)
        for name in names:
            kind = file.schema_arrow.field(name).type
            if arrow.types.is_nested(kind):
                raise InputError(f"the column {name!r} is a {kind!s:.60}. Give one text or number.")
        if file.metadata.num_rows > max_rows or _is_too_large(data, file.metadata, names):
            raise InputError(too_large)
        rows, classes = file.read(names).to_pylist(), _class_names(file.schema_arrow.metadata)
        for name in classes.keys() & names:
            by_number = dict(enumerate(classes[name]))  # -1, for no label, becomes empty.
            for row in rows:
                row[name] = row[name] if isinstance(row[name], str) else by_number.get(row[name])
        return rows, classes
    except MemoryError:
        raise InputError(too_large) from None
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"the Parquet file is damaged ({error}). Copy it again.") from None


def _class_names(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """Hugging Face stores a ClassLabel column as numbers, and its names with the schema."""
    try:
        about = json.loads((metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {}).items()
        return {
            column: list(map(str, feature["names"]))
            for column, feature in features
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(
            "the class names in the Parquet file are damaged. Copy it again."
        ) from None


def _is_too_large(data: bytes, info: Any, names: Sequence[str]) -> bool:
    """The file states its size as encoded, where a text that many rows share counts once."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    groups = [info.row_group(number) for number in range(info.num_row_groups)]
    chunks = [group.column(number) for group in groups for number in range(info.num_columns)]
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
    rows = min(_BATCH, max(1, MAX_BYTES // 4 // max([1, *unbounded]))) if unbounded else _BATCH
    delta = {c.path_in_schema for c in chunks if any("DELTA" in each for each in c.encodings)}
    file = pq.ParquetFile(io.BytesIO(data), read_dictionary=[n for n in names if n not in delta])
    size = 0
    for batch in file.iter_batches(rows, columns=names):
        for column in batch.columns:
            if pa.types.is_dictionary(column.type):
                lengths = pc.binary_length(column.dictionary).take(column.indices)
                size += pc.sum(lengths).as_py() or 0
            else:
                size += column.nbytes
        if size > MAX_BYTES:
            return True
    return False
