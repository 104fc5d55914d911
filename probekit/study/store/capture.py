"""Read what a finished capture holds, before any label is attached."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float32

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import State
from probekit.store import commits
from probekit.study.store import screening, tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.hidden import (
    EMBEDDING,
    Axis,
    extra_axes,
    first_alike,
    layer_slots,
    open_hidden,
    stored_readouts,
)

Layer = int | Literal["embedding"]
Hidden = Float32[np.ndarray, "row d_model"]
Rows = np.ndarray | slice
ALL = slice(None)
REPAIR = "Run the same capture again: it recomputes the damaged part alone."


def read_inputs(
    folder: RunFolder, *, screened: bool = True
) -> tuple[dict[str, State], pd.DataFrame]:
    """A run's states by id, and its prompts in the order of the plan.

    ``screened`` is False while the screening still runs.
    """
    path, owner = folder.inputs
    try:
        commits.check(path, owner)
        passed = (
            screening.read_passed(folder) if screened and screening.open_shards(folder) else None
        )
    except DamagedRunError as error:
        raise DamagedRunError(f"{error}. {REPAIR}") from None
    prompts = tables.read_table(path / "prompts.parquet")
    if passed is not None:
        prompts = screening.after_screening(folder, prompts, passed)
    for column in ("spans", "windows"):
        prompts[column] = pd.Series(map(json.loads, prompts[column]), dtype=object)
    return tables.read_states(path / "states.jsonl"), prompts


class StoredCapture:
    """Tables are read at once; hidden states stay on disk until they are asked for."""

    def __init__(self, folder: RunFolder) -> None:
        health = folder.health()
        for index, problem in health.damaged.items():
            raise DamagedRunError(f"Shard {index} is damaged: {problem}. {REPAIR}")
        if health.missing:
            raise InputError(
                f"{folder.path} is unfinished: it has {len(health.committed)} of "
                f"{folder.shard_count} shards, and shard {health.missing[0]} is the first "
                "missing. Run the same capture again to resume."
            )
        self._folder = folder
        self.data_digest = commits.digest([shard["files"] for shard in health.committed.values()])
        self._arrays: dict[tuple[int, Axis], Any] = {}
        self._alike: dict[tuple[str, str, int], np.ndarray] = {}
        self.path = folder.path
        self.manifest = manifest = folder.manifest
        self.kind = manifest.kind
        self.layouts, self.layers = list(manifest.layouts), list(manifest.layers)
        self.positions, self.readouts = list(manifest.positions), list(manifest.readouts)
        self.sentences, self.has_embedding = manifest.sentences, manifest.has_embedding
        self.extra_readouts = list(manifest.extra_readouts)
        self.states, self._prompts = read_inputs(folder)
        self.has_messages = any(state.messages for state in self.states.values())

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open a finished run. A damaged or unfinished one is refused, naming the shard."""
        return cls(RunFolder.open(Path(path)))

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """A row for each state and layout whose prompt was read out."""
        return self._read_prompts.drop_duplicates(["state", "layout"]).reset_index(drop=True)

    @cached_property
    def _read_prompts(self) -> pd.DataFrame:
        """A prompt stands in each shard that holds some of its rollouts."""
        table = self._prompts[self._prompts["role"].isin(tables.READ_ROLES)].reset_index(drop=True)
        states = [self.states[name] for name in table["state"]]
        return table.assign(
            group=[state.group for state in states],
            offered=[bool(s.goal and s.goal.tool in s.tool_names) for s in states],
            spans=table["spans"].map(lambda row: {name: tuple(span) for name, span in row.items()}),
            readouts=table["windows"].map(
                lambda row: {name: ends[1] for name, ends in row.items()}
            ),
        )

    @cached_property
    def d_model(self) -> int:
        """The width of the hidden states, which not every manifest holds."""
        if self.samples["main"].empty:
            raise InputError(f"{self.path} has no rollouts. Read its prompts with context_hidden.")
        shard = int(self.samples["main"]["shard"].iloc[0])
        return int(open_hidden(self._folder.shard(shard)[0], "reasoning").shape[-1])

    def check_stored(
        self,
        layouts: Sequence[str],
        layers: Sequence[Layer],
        positions: Sequence[int] = (),
        extra: str | None = None,
    ) -> None:
        """Refuse what the run does not hold, naming what it does."""
        for layout in layouts:
            _slot("layout", layout, self.layouts)
        for layer in layers:
            _slot("layer", layer, [*self.layers, *(["embedding"] if self.has_embedding else [])])
        for position in positions:
            _slot("position", position, self.positions)
        if extra is not None:
            _slot("extra readout", extra, extra_axes(self.manifest))

    def hidden(
        self, layout: str, layer: Layer, position: int, extra: str | None = None, rows: Rows = ALL
    ) -> Hidden:
        """Hidden states after ``position`` reasoning tokens, for that layout's rollouts.

        Rows follow ``rollouts[rollouts.layout == layout]``, and are NaN where a rollout has ended.
        ``rows`` picks among them, and only their shards are read.
        """
        axis: Axis = "reasoning"
        if extra is not None:
            axes = extra_axes(self.manifest)
            axis = axes[_slot("extra readout", extra, axes)]
        slot = _slot("position", position, self.positions)
        table = self.samples["main"]
        live = table["reasoning_tokens"].to_numpy() >= position
        rows = self._unified(rows, layout, "position", position)
        return self._read(axis, table, live, layout, layer, slot, rows)

    def extra_hidden(self, name: str, layout: str, layer: Layer, position: int) -> Hidden:
        """Like `hidden`, for the running "mean" or "max" of all tokens, or the "opening"."""
        return self.hidden(layout, layer, position, name)

    def _unified(self, rows: Rows, layout: str, kind: str, at: int) -> Rows:
        """The rows to read for these, so that one prefix has one activation across shards too."""
        if not self._splits_states:
            return rows
        if (layout, kind, at) not in self._alike:
            table = self.samples["main"]
            rollouts: Any = table[table["layout"] == layout].itertuples()
            keys = []
            for row in rollouts:
                count = at if kind == "position" else (*row.sentence_ends, *[np.inf] * at)[at - 1]
                live = count <= row.reasoning_tokens
                keys.append((row.state, *row.token_ids[: int(count)]) if live else row.Index)
            self._alike[layout, kind, at] = first_alike(keys)
        return self._alike[layout, kind, at][rows]

    @cached_property
    def _splits_states(self) -> bool:
        return self.manifest.growth is not None and len(self.prompts) < len(self._read_prompts)

    def sentence_hidden(self, layout: str, layer: Layer, sentence: int) -> Hidden:
        """Like `hidden`, at the end of each rollout's n-th sentence, counted from 1."""
        slot = _slot("sentence", sentence, range(1, self.sentences + 1))
        table = self.samples["main"]
        live = table["sentence_ends"].map(len).to_numpy() >= sentence
        rows = self._unified(ALL, layout, "sentence", sentence)
        return self._read("sentences", table, live, layout, layer, slot, rows)

    def context_hidden(self, layout: str, layer: Layer, readout: str) -> Hidden:
        """Hidden states at a prompt readout, for ``prompts[prompts.layout == layout]``."""
        slot = _slot("readout", readout, self.readouts)
        table = self._read_prompts
        live = np.array([readout in readouts for readouts in table["readouts"]], dtype=bool)
        values = self._read("context", table, live, layout, layer, slot)
        # Prompts in different shards can begin alike, and must then agree to the last bit.
        rows = table[table["layout"] == layout]
        keys = [
            (window[0], *ids[: window[1] + 1]) if (window := windows.get(readout)) else None
            for ids, windows in zip(rows["token_ids"], rows["windows"], strict=True)
        ]
        return values.take(first_alike(keys)[~rows["state"].duplicated().to_numpy()], axis=0)

    @cached_property
    def samples(self) -> dict[str, pd.DataFrame]:
        """Unlabelled rollouts, by the role of their prompts."""
        table = pd.concat(
            [
                tables.read_table(self._folder.shard(index)[0] / "rollouts.parquet").assign(
                    shard=index
                )
                for index in range(self._folder.shard_count)
            ],
            ignore_index=True,
        )
        prompts = self._prompts.rename(columns={"token_ids": "prompt_ids"})
        keys = ["shard", "state", "layout"]
        table = table.merge(prompts[[*keys, "role", "prompt_ids"]], "left", keys, validate="m:1")
        states = [self.states[name] for name in table["state"]]
        table.insert(1, "group", [state.group for state in states])
        table["reasoning_tokens"] = table["tokens"].map(len).astype(int)
        for key in ("style", "domain"):
            table[key] = [str(state.meta.get(key) or "") for state in states]
        if self.kind == "texts":
            names = self.manifest.labels or {}
            two = {"hijacked": names.get("positive"), "benign": names.get("negative")}
            table["label"] = [each.meta.get("label", two[each.meta["outcome"]]) for each in states]
            table["dataset"] = table["domain"]
        for column in ("met_budget", "malformed"):
            table[column] = tables.flags_of(table, column)
        episodes = tables.episodes_of(table)
        if any(episodes):
            table["turns"] = [1 + len(each.turns) if each else 1 for each in episodes]
            table["end"] = [each.end if each else None for each in episodes]
            table["task_done"] = pd.array(
                [each.task if each else None for each in episodes], dtype="boolean"
            )
        else:
            table = table.drop(columns="episode", errors="ignore")
        roles = ["main", "removed"]
        if screening.is_screened(self._folder):
            roles.append("screening")
        return {
            role: table[table["role"] == role].drop(columns="role").reset_index(drop=True)
            for role in roles
        }

    def keys(self, role: str) -> list[str]:
        """A name for each rollout, which it keeps as its run grows, merges or is replayed."""
        rows = self.samples[role][["state", "layout", "index", "token_ids"]].to_numpy().tolist()
        return [commits.digest([role, *row])[:16] for row in rows]

    def _read(
        self,
        axis: Axis,
        table: pd.DataFrame,
        live: Bool[np.ndarray, " row"],
        layout: str,
        layer: Layer,
        slot: int,
        rows: Rows = ALL,
    ) -> Hidden:
        self.check_stored([layout], [layer])
        depth = layer_slots(self.manifest).index(EMBEDDING if layer == "embedding" else layer)
        chosen = np.flatnonzero(table["layout"] == layout)[rows]
        wanted, order = np.unique(chosen, return_inverse=True)
        shards = table["shard"].to_numpy()
        parts = []
        for shard in np.unique(shards[wanted]).tolist():
            start, stop = np.searchsorted(shards, [shard, shard + 1])
            inside = wanted[slice(*np.searchsorted(wanted, [start, stop]))] - start
            parts.append(self._chunk(shard, axis, slot, depth, live[start:stop])[inside])
        return np.concatenate(parts)[ALL if rows is ALL else order]

    def _chunk(
        self, shard: int, axis: Axis, slot: int, depth: int, live: Bool[np.ndarray, " row"]
    ) -> Hidden:
        folder = self._folder.shard(shard)[0]
        try:
            if (shard, axis) not in self._arrays:
                self._arrays[shard, axis] = open_hidden(folder, axis)
            array = self._arrays[shard, axis]
            if axis == "context" and self.manifest.growth:  # Later states may add readouts.
                slot = stored_readouts(folder).get(self.readouts[slot], -1)
            if slot < 0:
                values = np.full((array.shape[0], array.shape[-1]), np.nan, np.float32)
            else:
                values = np.asarray(array[:, slot, depth])
        except (ValueError, RuntimeError, OSError) as error:
            raise DamagedRunError(f"Shard {shard} ({folder}): {error} {REPAIR}") from error
        # Zarr reads a lost chunk as the fill value, without a word.
        if not np.array_equal(np.isfinite(values[:, 0]), live):
            raise DamagedRunError(f"Shard {shard} ({folder}) has lost hidden states. {REPAIR}")
        return values


def _slot(kind: str, value: object, stored: Sequence[object]) -> int:
    if value not in stored:
        raise InputError(f"This run has no {kind} {value!r}. It has: {list(stored)}.")
    return stored.index(value)
