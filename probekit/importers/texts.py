"""Read labelled texts for plain probing."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.core.files import located
from probekit.core.records import Json
from probekit.importers.fields import fold, near_miss, wording_digest
from probekit.importers.frames import read_frame
from probekit.importers.tables import Choose, Row, Table, read_table
from probekit.importers.text_labels import Labels, read_labels, refuse_doubtful_numbers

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
    labels: Labels
    """True for the positive one of two labels. Otherwise each text's class, or its number."""
    groups: tuple[str, ...]
    datasets: tuple[str, ...]
    """Each text's data set, or "" where there is only one."""
    about: Json
    """The labels: ``positive`` and ``negative``, ``classes``, or ``lowest`` and ``highest``."""
    """Anything in the file that could bias a result, in words."""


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
    asked |= {"dataset": dataset_column} if dataset_column else {}
    cells: dict[str, list[str]] = defaultdict(list)
    origins, grouped = [], {}
    for name, data in sources.items():
        origin = str(data) if isinstance(data, str | Path) else f"texts[{name!r}]"
        table = _table(data, origin, functools.partial(_choose_columns, asked))
        for role, column in table.columns.items():
            cells[role] += [_cell(row, column, role, origin) for row in table.rows]
        if label_type == "number":
            text, label = table.columns["text"], table.columns["label"]
            with located(origin):
                refuse_doubtful_numbers(
                    [(at, str(row[text]), row[label]) for at, row in table.rows]
                )
        several = len(sources) > 1
        cells["place"] += [f"{origin}, {where}" if several else where for where, _ in table.rows]
        cells["source"] += [name if several else ""] * len(table.rows)
        origins.append(origin)
        grouped["group" in table.columns] = origin
        if len(names := table.classes.get(table.columns["label"], [])) == 2:
            numbered = {"0": names[0], "1": names[1], None: names[1]}
            positive = positive if positive in names else numbered.get(positive, positive)
    if len(grouped) > 1:
        raise InputError(
            f"{grouped[True]} has groups and {grouped[False]} has none. Give groups to all or none."
        )
    with located(", ".join(origins)):
        labels, about = read_labels(cells["label"], cells["place"], label_type, positive)
        datasets = _datasets(cells["dataset"] or cells["source"])
    texts, ids = cells["text"], cells["id"]
    text_keys = ["text-" + wording_digest(text) for text in texts]
    groups = cells["group"] or text_keys
    if len(set(ids) - {""}) < len(texts):
        ids = [f"row-{number}" for number in range(1, len(texts) + 1)]
    return Texts(tuple(ids), tuple(texts), labels, tuple(groups), datasets, about)


def _table(data: Any, origin: str, choose: Choose) -> Table:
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
    columns = {}
    for role, name in asked.items():
        own = fold(name or role)
        others = () if name or own in header else _OTHER_NAMES[role]
        found = [column for column in header if column == own or column in others]
        if len(found) > 1 and role != "id":
            raise InputError(
                f"the columns {found} could each be the {role}. "
                f"Give them different names, and choose one with --{role}-column."
            )
        if found:
            columns[role] = found[0]
        elif name or role in ("text", "label"):
            raise InputError(
                f"no column is called {name or role!r}, only {list(header)!s:.200}. "
                f"Name the right one with --{role}-column, or add a header row."
            )
    # Passed over, a column of groups would let a probe be tested on the tasks that it learnt.
    for column in header if "group" not in columns else ():
        if column not in columns.values() and _looks_like_groups(column):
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


def _cell(row: Row, column: str, role: str, path: str | Path) -> str:
    where, cells = row
    value: Any = cells.get(column)
    if isinstance(value, float) and math.isnan(value):
        value = None
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    # CSV files gain outer spaces easily, and a trailing one would become the token that is probed.
    text = "" if value is None else str(value).strip()
    if role == "id":
        return text
    if isinstance(value, dict | list | tuple | bytes | np.ndarray):
        problem = f"is a {type(value).__name__}. Give one text or number"
    elif not text:
        problem = "is empty. Fill it in, or remove the row"
    elif re.search("[\ud800-\udfff]", text):
        problem = "holds half of a surrogate pair. Remove that character"
    else:
        return text
    raise InputError(f"{path}, {where}: the {role} (column {column!r}) {problem}.")
