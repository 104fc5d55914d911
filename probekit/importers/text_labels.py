"""Read a column of labels as two outcomes, several classes or numbers."""

import math
import re
import unicodedata
from collections.abc import Sequence

from probekit.core.errors import InputError
from probekit.importers.tables import TextTable

MAX_CLASSES = 100
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "positive"), "true") | dict.fromkeys(
    ("false", "f", "no", "n", "0", "negative"), "false"
)
_WHOLE = re.compile(r"(-?\d+)([.,]0+)?(e[+-]?0+)?")  # how spreadsheets and numpy write 0 and 1
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[,.][0-9]{3}")
_UNSAID = re.compile(r"[\s_]|\.$|(?<=\d)[,.](?=000\b)")
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")

TextLabels = tuple[bool, ...] | tuple[str, ...] | tuple[float, ...]
LabelSummary = dict[str, str | float | list[str]]
"""What a run keeps: ``positive`` and ``negative``, ``classes``, or ``lowest`` and ``highest``."""


def read_labels(
    labels: Sequence[str], places: Sequence[str], kind: str, positive: str | None
) -> tuple[TextLabels, LabelSummary]:
    """Each label's value, and their summary. ``places`` say where each stands, for messages."""
    if kind == "number":
        numbers = _numbers(labels, places)
        return numbers, {"lowest": min(numbers), "highest": max(numbers)}
    # 1.000 is the number 1 beside 0.000. Otherwise its mark may set off thousands.
    padded = any(re.fullmatch(r"0[.,]000", label) for label in labels)
    values = [_normalise(label, padded) for label in labels]
    positive = None if positive is None else _normalise(positive, padded)
    names = sorted(set(values))
    if kind == "binary" or len(names) < 2:
        return _binary(values, places, positive)
    if len(names) == 2:  # Two classes are one direction.
        evident = set(names) <= _TRUTH.keys()
        return _binary(values, places, positive or (None if evident else names[1]))
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"there are {len(names):,} classes, and at most {MAX_CLASSES} are handled. Choose "
            "another column with --label-column, or pass --label-type number."
        )
    spellings: dict[str, str] = {}
    for value, place in zip(values, places, strict=True):
        if (first := spellings.setdefault(_UNSAID.sub("", value), value)) != value:
            raise InputError(
                f"the classes {first!r:.60} and {value!r:.60} ({place}) look like one. Spell them "
                "alike, or further apart."
            )
    return tuple(values), {"classes": names}


def _normalise(label: str, padded: bool) -> str:
    label = unicodedata.normalize("NFKC", label).strip().casefold()
    whole = _WHOLE.fullmatch(label)
    return whole[1] if whole and (padded or not _THOUSANDS.fullmatch(label)) else label


def _binary(
    values: Sequence[str], places: Sequence[str], positive: str | None
) -> tuple[tuple[bool, ...], LabelSummary]:
    wanted = positive
    boolean = set(values) <= _TRUTH.keys()
    if boolean:
        values = [_TRUTH[value] for value in values]
        wanted = "true" if wanted is None else _TRUTH.get(wanted, wanted)
    first: dict[str, str] = {}
    for value, place in zip(values, places, strict=True):
        first.setdefault(value, place)
    listing = ", ".join(f"{value[:40]!r} ({place})" for value, place in list(first.items())[:8])
    if len(first) != 2:
        more = " If they are meant, pass --label-type classes or number." if len(first) > 2 else ""
        raise InputError(
            f"probing needs exactly two labels, and there are {len(first)}: {listing}. "
            f"Correct the labels, or choose another column with --label-column.{more}"
        )
    if wanted is None or wanted not in first:
        problem = "neither means true" if positive is None else f"neither is {positive!r}"
        kind = "true and false" if boolean else listing
        raise InputError(f"the labels are {kind}, and {problem}. Name one with --positive-label.")
    [negative] = first.keys() - {wanted}
    return tuple(value == wanted for value in values), {"positive": wanted, "negative": negative}


def refuse_doubtful_numbers(table: TextTable) -> None:
    """Refuse a spreadsheet's row of totals, and labels whose points may mark thousands."""
    last, cells = table.rows[-1]
    text = str(cells[table.columns["text"]])
    if text.casefold().strip(" :") in _SUMMARIES:
        place = f"{table.unit} {last}"
        raise InputError(f"the last row ({place}) looks like a {text!r}. Remove it, or move it up.")
    labels = [(number, cells[table.columns["label"]]) for number, cells in table.rows]
    typed = [(number, label.strip()) for number, label in labels if isinstance(label, str)]
    pointed = [(number, label) for number, label in typed if "." in label]
    if 0 < len(pointed) < len(typed) and all(_THOUSANDS.fullmatch(label) for _, label in pointed):
        number, label = pointed[0]
        raise InputError(
            f"the point in the label {label!r} ({table.unit} {number}) may mark thousands. "
            "Remove such points, or write every label with its decimals, as in 2.0."
        )


def _numbers(labels: Sequence[str], places: Sequence[str]) -> tuple[float, ...]:
    cells = [label.casefold().replace("\N{MINUS SIGN}", "-") for label in labels]
    # A comma is decimal only where no label has a point, and one cannot be marking thousands.
    evident = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in cells)
    if evident and not any("." in cell for cell in cells):
        cells = [cell.replace(",", ".") for cell in cells]
    for cell, label, place in zip(cells, labels, places, strict=True):
        if not _NUMBER.fullmatch(cell) or not math.fabs(float(cell)) < 1e30:
            raise InputError(
                f"the label {label!r:.60} ({place}) is not a plain number. Write it like 1234.5, "
                "with no unit and no mark for thousands."
            )
    numbers = tuple(map(float, cells))
    if len(set(numbers)) < 2:
        raise InputError(f"every label is {numbers[0]:g}. Choose another with --label-column.")
    return numbers
