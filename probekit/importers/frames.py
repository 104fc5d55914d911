"""Read a table that is already in memory: a DataFrame, a Hugging Face Dataset, or rows."""

from typing import Any

import pandas as pd

from probekit.core.errors import InputError
from probekit.importers.fields import fold
from probekit.importers.tables import Choose, Table


def read_frame(given: Any, choose: Choose) -> Table:
    """Rows are counted from 0, as `iloc` counts them."""
    frame = _as_frame(given)
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)  # The groups may stand in the index.
    header = [fold(str(name)) for name in frame.columns]
    columns = choose(header)
    frame = frame.iloc[:, [header.index(name) for name in dict.fromkeys(columns.values())]]
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    names = list(dict.fromkeys(columns.values()))
    rows = [(f"row {n}", dict(zip(names, row, strict=True))) for n, row in enumerate(cells)]
    return Table(columns, rows, {fold(key): kept for key, kept in _class_names(given).items()})


def _class_names(given: Any) -> dict[str, list[str]]:
    """The names behind each column of a Dataset that stores its classes as numbers."""
    features = {} if isinstance(given, pd.DataFrame) else getattr(given, "features", None) or {}
    return {name: kind.names for name, kind in features.items() if hasattr(kind, "int2str")}


def _as_frame(given: Any) -> pd.DataFrame:
    if isinstance(given, pd.DataFrame):
        return given
    if isinstance(given, list):
        return pd.DataFrame(given, dtype=object)
    frame = given.to_pandas() if hasattr(given, "__len__") else None
    if not isinstance(frame, pd.DataFrame):
        raise InputError("it is a stream. Load the rows that you want into a Dataset first.")
    # Two data sets may number the same classes differently. -1, for no label, becomes empty.
    named = _class_names(given).items()
    return frame.assign(**{key: frame[key].map(dict(enumerate(names))) for key, names in named})
