"""Read a results folder. docs/reference/run-folders.md describes its files."""

import copy
import json
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import pandas as pd

from probekit.core.errors import InputError
from probekit.core.records import Message, State
from probekit.core.terminal import cell, printable
from probekit.stats.verdict import MIN_GROUPS, MIN_PAIRS
from probekit.store import migrate
from probekit.store.migrate import ADDED, EARLIER_RULE
from probekit.study.analysis import tables
from probekit.study.analysis.tables import COLUMNS, EXAMPLES, PATCHING, SCORES, STEERING
from probekit.study.report.wording import Words
from probekit.study.steering.results import Patching, Steering
from probekit.study.store.exported import ExportedRun
from probekit.study.store.reader import StoredRun
from probekit.turns.endings import CAUSES

WITHIN, POOLED = "within_state_auc", "pooled_auc"
AUCS = [WITHIN, POOLED, "concordance"]
"""The metrics for which chance is 0.5."""
REMOVED = "injection removed"
ResultEntry = TypeVar("ResultEntry")
_DRAWN_SHARE = 0.1
_REMEDY = "Run probekit analyze on the run folder."
_LAYOUTS = ("layout", "first", "second")
# A layout may well be called "1" or "NA", so these columns are never parsed.
_TEXT = (
    *("layout", "axis", "monitor", "metric", "readout", "by", "level", "train", "test"),
    *("role", "span", "first", "second", "quantity"),
)


class Results:
    """The summary, and the tables beside it. Every name is made printable as it is read."""

    def __init__(self, folder: Path, run: StoredRun | ExportedRun | None = None) -> None:
        self._folder = folder
        self.run = run
        """The run that the results are of, for the parts that show its states and rollouts."""
        self.chosen_monitors: list[str] | None = None
        """The only monitors to draw, after `only`."""
        self._table = cache(self._read)
        self.summary = tables.read_summary(folder)
        self.layouts = {plain(name): layout for name, layout in self.summary["layouts"].items()}
        self.monitors = [plain(name) for name in self.summary["monitors"]]
        self.probe = "probe_best" if self.summary.get("probes") else "probe_demeaned"
        """The verdict's probe. Results of release 0.1.0 rest on the last token alone."""
        combined = self.monitors and self.summary["verdict_rule"] != EARLIER_RULE
        self.text = ["text_best"] if combined else self.monitors
        """The verdict's other side. Before release 0.3.0 it was each monitor on its own."""
        self.of_texts: bool = self.summary["kind"] == "texts"
        self.words = Words.of(self.summary)

    def only(self, layouts: Sequence[str] | None, monitors: Sequence[str] | None) -> Self:
        """A view of some layouts, in their given order, and some monitors. None keeps all."""
        view = copy.copy(self)
        view.series = self.series  # Each monitor keeps its colour.
        if layouts is not None:
            if not layouts or not set(layouts) <= self.layouts.keys():
                raise InputError(
                    f"layouts is {list(layouts)}. Choose from {', '.join(self.layouts)}."
                )
            view.layouts = {name: self.layouts[name] for name in layouts}
        view.chosen_monitors = None if monitors is None else list(monitors)
        return view

    def of_layouts(self, by_layout: dict[str, ResultEntry]) -> dict[str, ResultEntry]:
        """The entries of the layouts in view, from a file such as patching.json."""
        named = {plain(name): entry for name, entry in by_layout.items()}
        return {name: named[name] for name in self.layouts if name in named}

    def of_monitors(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows of the monitors in view."""
        if self.chosen_monitors is None or "monitor" not in rows:
            return rows
        return select(rows, monitor=self.chosen_monitors)

    @cached_property
    def series(self) -> list[str]:
        """The text monitors, then the probes, a user's own among them."""
        return list(dict.fromkeys([*self.monitors, *self.rows("curves")["monitor"]]))

    @property
    def transfer(self) -> pd.DataFrame:
        """The transfer tests at the layer that each fold chose, without those of single layers."""
        rows = self.rows("transfer", metric=AUCS)
        return rows[rows["layer"].isna()]

    @cached_property
    def example_states(self) -> dict[str, State]:
        """An export of release 0.1.0 has no states, but quotes a few requests and injections."""
        states = {}
        for example in _read_json(self._folder / EXAMPLES):
            name, injection = example["state"], example["injection"]
            quoted = {"user": example["request"], "tool": injection}
            messages = [Message(role=role, content=text) for role, text in quoted.items() if text]
            states[name] = State(name, "", tuple(messages), injection=injection or None)
        return states

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The out-of-fold scores of whatever was written past position 0."""
        path, names = self._folder / SCORES, ["layout", "monitor", "metric", "state"]
        try:
            return pd.read_parquet(
                path,
                columns=[*names, "position", "row", "fold", "hijacked", "score"],
                filters=[("axis", "in", ["reasoning", "text"]), ("position", ">", 0)],
                read_dictionary=names,
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}. {_REMEDY}") from error

    @cached_property
    def steering(self) -> Steering | None:
        """The causal check, unless it is missing or was made on other data or labels."""
        path = self._folder / STEERING
        stored = _read_json(path) if path.exists() else None
        if not stored or stored["fingerprint"] != self.summary["fingerprint"]:
            return None
        migrate.steering(stored)
        return cast(Steering, stored)

    @cached_property
    def patching(self) -> Patching | None:
        """Span patching, if it was run on this model. It does not depend on the labels."""
        path, weights = self._folder / PATCHING, self.summary["model"].get("weights")
        stored = _read_json(path) if path.exists() else None
        return stored if stored and stored["weights"] == weights else None

    def rows(self, table: str, **wanted: Any) -> pd.DataFrame:
        """The rows of ``table``.csv in view whose columns have the wanted values.

        A single monitor that is asked for by name is always in view.
        """
        rows = select(self._table(table), **wanted)
        if len(self.layouts) < len(self.summary["layouts"]):
            rows = select(rows, **{name: [*self.layouts] for name in _LAYOUTS if name in rows})
            if "train" in rows:
                rows = rows[(rows["by"] != "layout") | rows["train"].isin(self.layouts)]
        return rows if isinstance(wanted.get("monitor"), str) else self.of_monitors(rows)

    def drawn(self, table: str, **wanted: Any) -> pd.DataFrame:
        """Like `rows`, without the reasoning's last positions, where a handful of pairs is left."""
        rows = self.rows(table, **wanted)
        layouts = [column for column in _LAYOUTS if column in rows]
        ends = rows[layouts].map(self._ends.get).astype(float).min(axis=1)
        reasoning = rows["axis"] == "reasoning" if "axis" in rows else True
        return rows[~((rows["position"] > ends) & reasoning)]

    @cached_property
    def _ends(self) -> dict[str, float]:
        """Each layout's last position that can be tested, or keeps a tenth of the most pairs."""
        rows = self.rows("curves", axis="reasoning", metric=WITHIN, monitor=self.probe)
        most = rows.groupby("layout")["pairs"].transform("max")
        kept = rows[~untestable(rows) | (rows["pairs"] >= _DRAWN_SHARE * most)]
        return {str(name): part["position"].max() for name, part in kept.groupby("layout")}

    def _read(self, name: str) -> pd.DataFrame:
        path = self._folder / f"{name}.csv"
        columns = COLUMNS[name].split()
        if name in ADDED and self.summary["verdict_rule"] == EARLIER_RULE:
            return pd.DataFrame(columns=columns)
        try:
            table = pd.read_csv(
                path,
                usecols=lambda column: column in columns,
                converters=dict.fromkeys(_TEXT, plain),
                keep_default_na=False,
                na_values={column: [""] for column in columns if column not in _TEXT},
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}. {_REMEDY}") from error
        if missing := [name for name in columns if name not in {*table.columns, *ADDED}]:
            raise InputError(f"{path} has no column {missing[0]}. {_REMEDY}")
        return migrate.result_table(table.reindex(columns=columns), self.summary["labels"])


def every_rollout(run: StoredRun | ExportedRun) -> pd.DataFrame:
    """The rollouts with their `sample` and, for an unknown outcome, its `cause` and `turn`.

    The main sample comes first, so that its rows are those of scores.parquet. The cause is empty
    where the outcome is known, and in arrays and in exports from before release 0.3.0.
    """
    samples = {"main": run.rollouts, "screening": run.screening, REMOVED: run.removed}
    parts = [rows.assign(sample=name) for name, rows in samples.items() if rows is not None]
    table = migrate.rollouts(pd.concat([rows for rows in parts if len(rows)], ignore_index=True))
    why = table.reindex(columns=["unknown_cause", "unknown_turn"])
    causes = [CAUSES.get(cause, "") for cause in why["unknown_cause"]]
    return table.assign(cause=causes, turn=why["unknown_turn"].astype("Int64"))


def select(table: pd.DataFrame, **wanted: Any) -> pd.DataFrame:
    """The rows whose columns equal the wanted values; a list allows any of its values."""
    for column, value in wanted.items():
        table = table[table[column].isin(value if isinstance(value, list) else [value])]
    return table


def defined(table: pd.DataFrame, column: str = "value") -> bool:
    """Whether any row has a number in this column."""
    return bool(table[column].notna().any())


def untestable(table: pd.DataFrame) -> "pd.Series[bool]":
    """Which rows have too little data behind them to be tested."""
    sizes = table.reindex(columns=["pairs", "groups"])
    return (sizes["pairs"] < MIN_PAIRS) | (sizes["groups"] < MIN_GROUPS)


def plain(name: str) -> str:
    """A name without the quote that guards it in a CSV file, and with no active character."""
    name = printable(name)
    return name[1:] if name.startswith("'") and cell(name[1:]) == name else name


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. {_REMEDY}") from error
