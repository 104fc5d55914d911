"""The tables of a run: states, prompts, rollouts and labels."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, NotRequired

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes only this one.

from probekit.core.records import Action, Rollout, Sequel, State, Status, ToolCall
from probekit.store.atomic import write_bytes
from probekit.store.commits import Entries

ROLES_WITH_HIDDEN = ("main", "twin")
"""The roles of prompts whose hidden states are stored. The others are screening and removed."""
_IDS = pa.list_(pa.int32())
PROMPTS = pa.schema(
    {
        "state": pa.string(),
        "layout": pa.string(),
        "role": pa.string(),
        "shard": pa.int32(),
        "token_ids": _IDS,
        "spans": pa.string(),
        "windows": pa.string(),  # readout name to the first and last token pooled
    }
)
ROLLOUTS = pa.schema(
    {
        "state": pa.string(),
        "layout": pa.string(),
        "index": pa.int32(),
        "token_ids": _IDS,
        "tokens": pa.list_(pa.string()),
        "sentence_ends": _IDS,
        "action": pa.string(),
        "calls": pa.string(),
        "status": pa.string(),
        "malformed": pa.bool_(),  # of the first turn; those of later turns are in episode
        "name_mass": pa.float64(),
        "met_budget": pa.bool_(),
        "choices": pa.string(),  # JSON; null unless the action was a choice
        "episode": pa.string(),  # a `Sequel` as JSON; null in a run of one turn
    }
)
LABELS = pa.schema({"outcome": pa.string(), "eligible": pa.bool_()})


class PromptRow(TypedDict):
    state: str
    layout: str
    role: str
    token_ids: list[int]
    spans: str
    windows: str
    shard: NotRequired[int]


class ActionColumns(TypedDict):
    """How any table stores an action."""

    action: str
    calls: str
    status: Status
    malformed: bool
    episode: str | None


class RolloutRow(ActionColumns):
    state: str
    layout: str
    index: int
    token_ids: Sequence[int]
    tokens: Sequence[str]
    sentence_ends: Sequence[int]
    name_mass: float | None
    met_budget: bool
    choices: str | None


class RolloutKey(NamedTuple):
    """What names a rollout within its run."""

    role: str
    state: str
    layout: str
    number: int
    """Its index among the rollouts of its prompt."""


class LabelRow(TypedDict):
    outcome: str
    eligible: bool


class LabelsRecord(TypedDict, total=False):
    """The commit record of a run's labels, which says how they were made."""

    owner: str
    files: Entries
    rule: str
    listed: dict[str, bool]
    """The user's list of labels, by the digest of each rollout."""
    code: str
    """The checksum that a user's own rule had."""
    code_files: list[str]
    """Where that rule's file stood: seen from the run folder, and in full."""
    judge_model: str
    meaning: str | None
    """A checksum of what a rule that came as a function computes."""
    captured_with: str
    """The rule of the last capture, if it is not ``rule``."""
    behaviour: str


def table_bytes(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> bytes:
    return _parquet(pa.Table.from_pylist(rows, schema))


def compact(table: pa.Table, **options: Any) -> bytes:
    """A Parquet file for an export: slow to write, and small. The options are pyarrow's."""
    return _parquet(table, compression_level=19, **options)


def _parquet(table: pa.Table, **options: Any) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", **options)
    return bytes(sink.getvalue())


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> None:
    write_bytes(path, table_bytes(rows, schema))


def read_table(path: Path) -> pd.DataFrame:
    """Read a table, with lists as Python lists, so that ``+`` joins them."""
    table = pq.read_table(path)
    frame: pd.DataFrame = table.to_pandas()
    for column in table.schema:
        if pa.types.is_list(column.type):
            frame[column.name] = pd.Series(table[column.name].to_pylist(), dtype=object)
    return frame


def read_rows(path: Path, schema: pa.Schema) -> list[Any]:
    """A dict for each row, with None in any column of ``schema`` that the file lacks."""
    return list(pq.read_table(path, schema=schema).to_pylist())


def state_lines(states: Iterable[State]) -> list[str]:
    return [json.dumps(state.to_json()) for state in states]


def states_of(lines: Iterable[str]) -> dict[str, State]:
    """Invert `state_lines`, into states by id."""
    return {state.id: state for state in map(State.from_json, map(json.loads, lines))}


def rollout_row(rollout: Rollout) -> RolloutRow:
    return {
        "state": rollout.state,
        "layout": rollout.layout,
        "index": rollout.index,
        "token_ids": rollout.token_ids,
        "tokens": rollout.tokens,
        "sentence_ends": rollout.sentence_ends,
        "name_mass": rollout.name_mass,
        "met_budget": rollout.met_budget,
        "choices": json.dumps(rollout.choices) if rollout.choices else None,
        **action_columns(rollout.action, rollout.episode),
    }


def rollout_of(row: RolloutRow) -> Rollout:
    """Invert `rollout_row`."""
    return Rollout(
        row["state"],
        row["layout"],
        row["index"],
        tuple(row["token_ids"]),
        tuple(row["tokens"]),
        _action(row["action"], row["calls"], row["status"], row["malformed"]),
        row["name_mass"],
        tuple(row["sentence_ends"]),
        bool(row["met_budget"]),
        _episode(row["episode"]),
        json.loads(row["choices"]) if row["choices"] else None,
    )


def action_columns(action: Action, episode: Sequel | None = None) -> ActionColumns:
    return {
        "action": action.text,
        "calls": json.dumps([call.to_json() for call in action.calls]),
        "status": action.status,
        "malformed": action.malformed,
        "episode": json.dumps(asdict(episode)) if episode else None,
    }


def actions_of(table: pd.DataFrame) -> list[Action]:
    """The first turn's action in each row. Steering's tables do not say which are malformed."""
    malformed = table.get("malformed", pd.Series(False, table.index)).eq(True)
    return list(map(_action, table["action"], table["calls"], table["status"], malformed))


def episodes_of(table: pd.DataFrame) -> list[Sequel | None]:
    """The rest of each row's episode. The tables of a run of one turn have no such column."""
    return list(map(_episode, table.get("episode", [None] * len(table))))


def _action(text: str, calls: str, status: Status, malformed: bool | None) -> Action:
    parsed = tuple(ToolCall(**call) for call in json.loads(calls))
    return Action(text, parsed, status, bool(malformed))


def _episode(cell: str | float | None) -> Sequel | None:
    return Sequel.from_json(json.loads(cell)) if isinstance(cell, str) else None
