"""The files in results/. docs/reference/run-folders.md describes them."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from probekit.core.errors import InputError
from probekit.store import migrate
from probekit.study.analysis.summary_types import Summary

FORMAT_VERSION = 1
VERDICT_RULE = "lead_over_margin"
EXAMPLES, SCORES, STEERING = "examples.json", "scores.parquet", "steering.json"
PATCHING = "patching.json"

Row = Mapping[str, str | float | None]
"""A row of a result table, by column. A column that it lacks is left empty."""

_CURVE = "layout axis position monitor metric value low high pairs groups se readout"
_DETECTION = "monitor target_fpr fpr tpr hijacked benign"
COLUMNS = {
    "curves": _CURVE,
    "sentences": _CURVE,
    "aligned": _CURVE,
    "layers": f"{_CURVE} layer chosen",
    "controls": _CURVE,
    "references": f"{_CURVE} continuations",
    "shortcuts": _CURVE,
    "transfer": f"{_CURVE} by train test layer",
    "differences": f"{_CURVE} window_bound no_window_bound counts covered",
    "rates": "layout by level value low high hijacked labelled truncated unparsable states groups "
    "unfinished",
    "spans": "layout role span start end",
    "comparisons": "first second quantity axis position readout first_value second_value value "
    "low high states",
    "sensitivity": "layout position planted_auc draw value low high found",
    "operating": f"layout position {_DETECTION}",
    "alarms": f"layout {_DETECTION} lead_median lead_q1 lead_q3",
    "choices": "layout axis position readout monitor metric fold layer c variant weight",
}


def read_summary(results: Path) -> Summary:
    path = results / "summary.json"
    try:
        summary = json.loads(path.read_bytes())
        if not isinstance(summary, dict) or summary.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"it is not a summary of format {FORMAT_VERSION}")
        migrate.summary(summary)
    except (OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Run probekit analyze first.") from error
    return cast(Summary, summary)


def jsonable(value: Any) -> Any:
    """The same data in JSON's types, with null for an undefined number."""
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
