"""Read labelled texts for plain probing."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.core.files import located
from probekit.importers.fields import fold, near_miss, wording_digest
from probekit.importers.tables import Choose, TextTable, read_frame, read_table
from probekit.importers.text_labels import (
    LabelSummary,
    TextLabels,
    read_labels,
    refuse_doubtful_numbers,
)

MAX_DATASETS = 64
# A column with the role's own name wins. Failing that, exactly one of these must be there.
_OTHER_NAMES = {
    "text": ("prompt", "sentence", "statement", "content", "message", "input"),
    "label": ("labels", "class", "target", "outcome"),
    "group": ("groups", "group_id"),
    "id": (),
}


@dataclass(frozen=True)
class Texts:
    """Labelled texts, in the order of their files."""

    ids: tuple[str, ...]
    texts: tuple[str, ...]
    labels: TextLabels
    """True for the positive one of two labels. Otherwise each text's class, or its number."""
    groups: tuple[str, ...]
    datasets: tuple[str, ...]
    """Each text's data set, or "" where there is only one."""
    about: LabelSummary


def read_texts(
    source: str | Path | Mapping[str, Any],
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    dataset_column: str | None = None,
    label_type: str = "binary",
    positive: str | None = None,
) -> Texts:
    """Read a CSV, TSV, JSON Lines, Parquet or .xlsx file, or several files or tables by name."""
    sources = source if isinstance(source, Mapping) else {"": source}
    asked = {"text": text_column, "label": label_column, "group": group_column, "id": None}
    if dataset_column:
        asked["dataset"] = dataset_column
    several = len(sources) > 1
    cells: dict[str, list[str]] = defaultdict(list)  # by role, over all the tables
    places: list[str] = []
    source_names: list[str] = []
    origins, grouped = [], {}
    for name, data in sources.items():
        origin = str(data) if isinstance(data, str | Path) else f"texts[{name!r}]"
        table = _table(data, origin, functools.partial(_choose_columns, asked))
        for role in table.columns:
            cells[role] += _column(table, role, origin)
        if label_type == "number":
            with located(origin):
                refuse_doubtful_numbers(table)
        prefix = f"{origin}, " if several else ""
        places += [f"{prefix}{table.unit} {number}" for number, _ in table.rows]
        source_names += [name if several else ""] * len(table.rows)
        origins.append(origin)
        grouped["group" in table.columns] = origin
        if len(table.classes) == 2 and positive not in table.classes:
            first, second = table.classes
            positive = {"0": first, "1": second, None: second}.get(positive, positive)
    if len(grouped) > 1:
        raise InputError(
            f"{grouped[True]} has groups and {grouped[False]} has none. Give groups to all or none."
        )
    with located(", ".join(origins)):
        labels, about = read_labels(cells["label"], places, label_type, positive)
        datasets = _datasets(cells["dataset"] or source_names)
    texts, ids = cells["text"], cells["id"]
    groups = cells["group"] or ["text-" + wording_digest(text) for text in texts]
    if len(set(ids) - {""}) < len(texts):
        ids = [f"row-{number}" for number in range(1, len(texts) + 1)]
    return Texts(tuple(ids), tuple(texts), labels, tuple(groups), datasets, about)


def _table(data: Any, origin: str, choose: Choose) -> TextTable:
    if isinstance(data, str | Path):
        table = read_table(data, choose)
    else:
        with located(origin):
            table = read_frame(data, choose)
    if not table.rows:
        raise InputError(f"{origin} has a header but no rows. Add the texts.")
    return table


def _datasets(names: Sequence[str]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}  # "Cities" and "cities" must not pass for two data sets.
    for name in dict.fromkeys(names):
        spellings.setdefault(name.casefold(), name)
    if len(spellings) > MAX_DATASETS:
        raise InputError(
            f"there are {len(spellings):,} data sets, and at most {MAX_DATASETS} are handled. "
            "Join some, or give that column as --group-column."
        )
    return tuple(spellings[name.casefold()] for name in names)


def _choose_columns(asked: Mapping[str, str | None], header: Sequence[str]) -> dict[str, str]:
    """The column of each role. ``asked`` has the name that the user gave it, if any."""
    columns = {}
    for role, name in asked.items():
        wanted = fold(name or role)
        others = () if name or wanted in header else _OTHER_NAMES[role]
        matches = [column for column in header if column == wanted or column in others]
        if len(matches) > 1 and role != "id":
            raise InputError(
                f"the columns {matches} could each be the {role}. "
                f"Give them different names, and choose one with --{role}-column."
            )
        if matches:
            columns[role] = matches[0]
        elif name or role in ("text", "label"):
            raise InputError(
                f"no column is called {name or role!r}, only {list(header)!s:.200}. "
                f"Name the right one with --{role}-column, or add a header row."
            )
    # Passed over, a column of groups would let a probe be tested on the tasks that it learnt.
    for column in header:
        if "group" not in columns and column not in columns.values() and _looks_like_groups(column):
            raise InputError(
                f"the column {column!r} looks like the groups. Name it with --group-column, or "
                "give it another name if it is not."
            )
    if columns["label"] in (columns["text"], columns.get("group"), columns.get("dataset")):
        raise InputError(f"the column {columns['label']!r} has two roles. Choose another for one.")
    return columns


def _looks_like_groups(column: str) -> bool:
    words = re.findall("[a-z]+", column)
    misspelt = any(len(word) < 6 and near_miss(word, ("group",)) for word in words)
    return misspelt or "group" in column or "grp" in words


def _column(table: TextTable, role: str, origin: str) -> Iterator[str]:
    """The cells of one role as text. Only an id may be empty."""
    column = table.columns[role]
    for number, cells in table.rows:
        value = cells.get(column)
        if isinstance(value, float) and math.isnan(value):
            value = None
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        # CSV files gain outer spaces easily, and a trailing one would become the probed token.
        text = "" if value is None else str(value).strip()
        if role != "id" and (problem := _problem(value, text)):
            place = f"{origin}, {table.unit} {number}"
            raise InputError(f"{place}: the {role} (column {column!r}) {problem}.")
        yield text


def _problem(value: Any, text: str) -> str | None:
    if isinstance(value, dict | list | tuple | bytes | np.ndarray):
        return f"is a {type(value).__name__}. Give one text or number"
    if not text:
        return "is empty. Fill it in, or remove the row"
    if re.search("[\ud800-\udfff]", text):
        return "holds half of a surrogate pair. Remove that character"
    return None
