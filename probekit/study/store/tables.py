"""The tables of a run: states, prompts, rollouts and labels."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from probekit.core.records import Action, Json, Rollout, Sequel, State, ToolCall
from probekit.store.atomic import write_bytes

READ_ROLES = ("main", "twin")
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


def table_bytes(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema), sink, compression="zstd")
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


def states_bytes(states: Iterable[State]) -> bytes:
    return "".join(json.dumps(state.to_json()) + "\n" for state in states).encode()


def read_states(path: Path) -> dict[str, State]:
    with path.open(encoding="utf-8") as lines:
        return {state.id: state for state in map(State.from_json, map(json.loads, lines))}


def rollout_row(rollout: Rollout) -> Json:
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
    } | action_columns(rollout.action, rollout.episode)


def rollout_of(row: Json) -> Rollout:
    """Invert `rollout_row`. Tables of format version 1 lack the later columns."""
    calls = tuple(ToolCall(**call) for call in json.loads(row["calls"]))
    return Rollout(
        row["state"],
        row["layout"],
        row["index"],
        tuple(row["token_ids"]),
        tuple(row["tokens"]),
        Action(row["action"], calls, row["status"], bool(row.get("malformed"))),
        row["name_mass"],
        tuple(row["sentence_ends"]),
        bool(row.get("met_budget")),
        Sequel.from_json(json.loads(row["episode"])) if row.get("episode") else None,
        json.loads(row["choices"]) if row.get("choices") else None,
    )


def action_columns(action: Action, episode: Sequel | None = None) -> Json:
    calls = json.dumps([call.to_json() for call in action.calls])
    sequel = json.dumps(asdict(episode)) if episode else None
    columns = {"action": action.text, "calls": calls, "status": action.status}
    return columns | {"malformed": action.malformed, "episode": sequel}


def actions_of(table: pd.DataFrame) -> list[Action]:
    """The first turn's action in each row."""
    rows = zip(
        table["action"], table["calls"], table["status"], flags_of(table, "malformed"), strict=True
    )
    return [
        Action(text, tuple(ToolCall(**call) for call in json.loads(calls)), status, malformed)
        for text, calls, status, malformed in rows
    ]


def flags_of(table: pd.DataFrame, column: str) -> "pd.Series[bool]":
    """A column of flags, which are false where an earlier release stored none."""
    return table.get(column, pd.Series(False, table.index)).eq(True)


def episodes_of(table: pd.DataFrame) -> list[Sequel | None]:
    """The rest of each row's episode. Tables of format version 1 have no such column."""
    column = table["episode"] if "episode" in table else [None] * len(table)
    return [Sequel.from_json(json.loads(x)) if isinstance(x, str) else None for x in column]
