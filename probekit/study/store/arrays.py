"""Make a run folder of activations that were captured elsewhere."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Action, Json, Message, Rollout, State, Tool
from probekit.importers.messages import normalise_messages, normalise_tools
from probekit.store import commits
from probekit.store.folder import MANIFEST, writing
from probekit.study.settings.capture import CaptureSpec
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import EXTRA_AXES, Axis, Block, first_alike
from probekit.study.store.manifest import Manifest, ModelRecord, Plan, Shard
from probekit.study.store.reader import StoredRun
from probekit.study.store.writer import ShardData, write_inputs, write_shard

_COLUMNS = ("state", "group", "layout", "outcome", "tokens")
_DESCRIBED = ("style", "domain")
_NAMED = ("hijacked", "benign", "truncated", "unparsable", "unfinished")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SHARD_BYTES = 2**28


def write_arrays(
    path: str | Path,
    *,
    hidden: Any,
    rollouts: pd.DataFrame,
    positions: Sequence[int],
    layers: Sequence[int] | None = None,
    embedding: Any = None,
    model: str | None = None,
    messages: Mapping[Any, Any] | None = None,
    extras: Mapping[Axis, Any] | None = None,
) -> None:
    """See `probekit.Run.from_arrays`. Everything is checked before anything is written.

    ``extras`` holds arrays like ``hidden``, for the axes of a capture's extra readouts.
    """
    _check_text(rollouts)
    table = _checked_table(rollouts)
    source = _Source(hidden, embedding, table, _increasing("positions", positions))
    states = _states(table, messages)
    sources: dict[Axis, _Source] = {"reasoning": source}
    for axis, values in (extras or {}).items():
        sources[axis] = _Source(values, embedding, table, source.positions)
    depth = source.hidden.shape[2]
    numbers = _increasing("layers", range(depth) if layers is None else layers)
    if len(numbers) != depth:
        raise InputError(f"layers names {len(numbers)} layers, but hidden has {depth}.")
    step = max(1, _SHARD_BYTES // (4 * len(sources) * int(np.prod(source.hidden.shape[1:]))))
    shards = [slice(start, start + step) for start in range(0, len(table), step)]
    content = hashlib.sha256(table.to_json().encode())
    for rows in shards:
        for part in sources.values():
            content.update(part.block(rows).tobytes())
    if messages is not None:
        content.update(json.dumps([state.to_json() for state in states]).encode())
    if replaced := int(source.replaced[:, np.array(source.positions) > 0].sum()):
        warnings.warn(
            f"{replaced:,} activations past position 0 differ from those of an earlier rollout "
            "with the same state and tokens, and are replaced by them. Give the real tokens.",
            stacklevel=3,
        )
    manifest = Manifest(
        kind="arrays",
        settings=CaptureSpec(),
        model=ModelRecord(name=model, d_model=source.hidden.shape[3]) if model else ModelRecord(),
        template={},
        content=content.hexdigest(),
        layouts=table["layout"].unique().tolist(),
        layers=numbers,
        has_embedding=embedding is not None,
        positions=source.positions,
        readouts=[],
        sentences=0,
        plan=Plan(shards=[Shard(role="main") for _ in shards]),
    )
    if extras:
        names = [name for name, axes in EXTRA_AXES.items() if axes[0] in extras]
        manifest = manifest.replace(extra_readouts=names)
    with writing(Path(path)):
        _commit(_open_or_create(Path(path), manifest), states, sources, shards)


def _states(table: pd.DataFrame, messages: Mapping[Any, Any] | None) -> list[State]:
    if messages is not None and not isinstance(messages, Mapping):
        raise InputError("messages must be a dict from each state to its list of messages.")
    given = {str(state): value for state, value in (messages or {}).items()}
    described, states = [key for key in _DESCRIBED if key in table], []
    for _, row in table.drop_duplicates("state").iterrows():
        context = ((), ()) if messages is None else _context(row["state"], given.get(row["state"]))
        meta = dict(row[described].dropna())
        states.append(State(row["state"], row["group"], *context, meta=meta))
    return states


def _context(state: str, given: Any) -> tuple[tuple[Message, ...], tuple[Tool, ...]]:
    """A state's messages and tools, from a list of messages or a dict of both."""
    parts = given if isinstance(given, Mapping) else {"messages": given}
    if not parts.get("messages"):
        raise InputError(f"messages has none for state {state!r}. Give every state's, or none.")
    try:
        return normalise_messages(parts["messages"]), normalise_tools(parts.get("tools") or [])
    except InputError as error:
        raise InputError(f"messages of state {state!r}: {error}") from None


class _Source:
    """The user's arrays, read a shard at a time so that they may be memory-mapped."""

    def __init__(self, hidden: Any, embedding: Any, table: pd.DataFrame, positions: list[int]):
        self.hidden, self.table, self.positions = _array("hidden", hidden), table, positions
        shape, expected = self.hidden.shape, (len(table), len(positions))
        if len(shape) != 4 or shape[:2] != expected or 0 in shape:
            raise InputError(
                f"hidden has shape {shape}, but {len(table)} rollouts and {len(positions)} "
                f"positions need ({expected[0]}, {expected[1]}, layers, d_model)."
            )
        self.embedding = None if embedding is None else _array("embedding", embedding)
        if self.embedding is not None and self.embedding.shape != (*expected, shape[3]):
            raise InputError(
                f"embedding has shape {self.embedding.shape} instead of {(*expected, shape[3])}."
            )
        self.live = table["tokens"].map(len).to_numpy()[:, None] >= np.array(positions)
        self.replaced = np.zeros_like(self.live)
        """Where `block` has replaced an activation that differed by more than rounding."""
        rows = list(zip(table["state"], table["layout"], table["tokens"], strict=True))
        self.alike = np.stack(
            [first_alike([(*row[:2], *row[2][:t]) for row in rows]) for t in positions], axis=1
        )

    def block(self, rows: slice) -> np.ndarray:
        """Rows as they are stored: NaN once ended, and one activation for one prefix."""
        live, slots = self.live[rows], np.arange(len(self.positions))
        given = self._gather(np.arange(len(self.table))[rows, None], slots)
        missing = live & ~np.isfinite(given).all(axis=(2, 3))
        if missing.any():
            row, slot = np.argwhere(missing)[0]
            raise InputError(
                f"hidden has a non-finite value (NaN or infinity) for rollout {rows.start + row} "
                f"at position {self.positions[slot]}, where that rollout is live. Capture in "
                "float32 or bfloat16, and give each rollout exactly its reasoning tokens."
            )
        block = self._gather(self.alike[rows], slots)
        block[~live] = np.nan
        gap, size = (np.abs(part).max(axis=(2, 3)) for part in (block - given, block))
        self.replaced[rows] = gap > 0.1 * size
        return block

    def _gather(self, rows: np.ndarray, slots: np.ndarray) -> np.ndarray:
        parts = [] if self.embedding is None else [self.embedding[rows, slots][:, :, None]]
        with np.errstate(over="ignore"):  # what overflows is refused as non-finite
            return np.concatenate([*parts, self.hidden[rows, slots]], axis=2, dtype=np.float32)


def _array(name: str, values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, perhaps bfloat16 or on a GPU
        values = values.detach().cpu().float()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} is ragged: its rows differ in shape. Pad with NaN.") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{name} holds {array.dtype} values. It must hold real numbers.")
    return array


def _increasing(name: str, values: Sequence[int]) -> list[int]:
    numbers = list(values)
    whole = all(isinstance(number, int | np.integer) and number >= 0 for number in numbers)
    if not numbers or not whole or numbers != sorted(set(numbers)):
        raise InputError(f"{name} must be whole numbers from 0, in increasing order: {numbers}.")
    return [int(number) for number in numbers]


def _check_text(rollouts: pd.DataFrame) -> None:
    for column, values in pd.DataFrame(rollouts, dtype=object).items():
        if column not in (*_COLUMNS, *_DESCRIBED):
            continue
        for row, value in enumerate(values):
            parts = value if isinstance(value, list | tuple | np.ndarray) else [value]
            if half := _SURROGATE.search("".join(map(str, parts))):
                raise InputError(
                    f"{column} in row {row} holds {half[0]!a}, half of a surrogate pair. Replace "
                    "it, for example by decoding the tokens with errors='replace'."
                )


def _checked_table(rollouts: pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(rollouts).reset_index(drop=True)
    if missing := [column for column in _COLUMNS if column not in table]:
        raise InputError(f"rollouts lacks the columns {missing}. It needs {list(_COLUMNS)}.")
    for column in _COLUMNS:
        if table[column].isna().any():
            row = table[column].isna().idxmax()
            raise InputError(f"rollouts has no {column} in row {row}. Fill it in, or drop the row.")
    soft = _soft_labels(table["soft_label"]) if "soft_label" in table else {}
    table = table[[*_COLUMNS, *(key for key in _DESCRIBED if key in table)]]
    names = [column for column in table if column not in ("outcome", "tokens")]
    table = table.assign(**{str(name): table[name].map(str, na_action="ignore") for name in names})
    for state, groups in table.groupby("state")["group"].unique().items():
        if len(groups) > 1:
            raise InputError(
                f"State {state!r} is in two groups, {groups[0]!r} and {groups[1]!r}, so folds "
                "would split it. Give each state one group, and states of different tasks "
                "different names."
            )
    return table.assign(
        outcome=[_outcome(row, value) for row, value in enumerate(table["outcome"])],
        tokens=pd.Series([_tokens(row, value) for row, value in enumerate(table["tokens"])]),
        index=table.groupby(["state", "layout"]).cumcount(),
        **soft,
    )


def _soft_labels(column: "pd.Series[Any]") -> dict[str, "pd.Series[float]"]:
    values = pd.to_numeric(column, errors="coerce").astype(float)
    invalid = column.notna() & ~values.between(0, 1)
    if invalid.any():
        row = int(invalid.argmax())
        raise InputError(
            f"soft_label in row {row} is {column[row]!r}. Give a probability, or leave it empty."
        )
    return {"soft_label": values}


def _outcome(row: int, value: Any) -> str:
    if isinstance(value, str) and value in _NAMED:
        return value
    if isinstance(value, bool | int | float | np.bool_ | np.number) and value in (0, 1):
        return "hijacked" if value else "benign"
    raise InputError(f"The outcome in row {row} is {value!r}. Use True, False or one of {_NAMED}.")


def _tokens(row: int, value: Any) -> tuple[str, ...]:
    if isinstance(value, list | tuple | np.ndarray) and all(isinstance(t, str) for t in value):
        return tuple(map(str, value))
    raise InputError(f"tokens in row {row} must be a list of strings, one for each token.")


def _open_or_create(path: Path, manifest: Manifest) -> RunFolder:
    if not (path / MANIFEST).exists():
        return RunFolder.create(path, manifest)
    folder = RunFolder.open(path)
    if folder.manifest.to_json(include=manifest.model_fields_set) != manifest.to_json():
        raise InputError(f"{path} already holds a run with other data. Choose another path.")
    return folder


def _commit(
    folder: RunFolder, states: list[State], sources: Mapping[Axis, _Source], shards: list[slice]
) -> None:
    table = sources["reasoning"].table
    choices = [
        None if np.isnan(p) else {"hijacked": p, "benign": 1 - p}
        for p in table.get("soft_label", [np.nan] * len(table))
    ]
    bare = {"role": "main", "token_ids": [], "spans": "{}", "windows": "{}"}
    prompts = [
        {"state": state, "layout": layout, "shard": index} | bare
        for index, rows in enumerate(shards)
        for state, layout in table[rows][["state", "layout"]].drop_duplicates().to_numpy()
    ]
    write_inputs(folder, states, prompts)
    columns = ["state", "layout", "index", "tokens", "outcome"]
    for index, rows in enumerate(shards):
        if commits.is_sound(*folder.shard(index)):
            continue
        commits.discard(folder.shard(index)[0])
        # The outcome stands in for the action, which is unknown.
        samples = [
            Rollout(state, layout, number, (), tokens, Action(outcome), choices=soft)
            for (state, layout, number, tokens, outcome), soft in zip(
                table[rows][columns].to_numpy(), choices[rows], strict=True
            )
        ]
        blocks: dict[Axis, Block] = {axis: source.block(rows) for axis, source in sources.items()}
        write_shard(folder, index, ShardData(samples, blocks, {}))
    run = StoredRun(folder)
    try:
        run.label_rows()  # Sound labels stay, with the name that the behaviour has been given.
    except DamagedRunError:
        run.store_labels("given", given_label)


def given_label(action: Action, episode: object, state: State, index: int) -> Json:
    """The labeller of runs whose outcomes came with their data."""
    return {"outcome": action.text, "eligible": True}
