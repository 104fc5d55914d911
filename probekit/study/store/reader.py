"""Read a finished run: its tables, their labels, and its hidden states."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from jaxtyping import Int

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.records import Action, Sequel, State
from probekit.outcomes.rules import DEFAULT_BEHAVIOUR
from probekit.store import commits, migrate
from probekit.study.store import references, tables
from probekit.study.store.folder import REPAIR, RunFolder
from probekit.study.store.hidden import (
    Axis,
    HiddenReader,
    HiddenRows,
    Layer,
    extra_axes,
    first_alike,
)
from probekit.study.store.manifest import Look
from probekit.study.store.tables import LabelRow, LabelsRecord
from probekit.study.store.writer import replace_part
from probekit.turns.endings import why_unknown

Rows = np.ndarray | slice
ALL = slice(None)
Labeller = Callable[[Action, Sequel | None, State, int], Mapping[str, Any]]
"""From a first action, the rest of its episode, its state and its index to a row of labels."""


class StoredRun:
    """Tables are read when they are first used, and hidden states each time they are asked for.

    Only what has outcomes needs the labels, so a capture can be opened before it is labelled.
    """

    def __init__(self, folder: RunFolder) -> None:
        health = folder.health()
        if health.damaged:
            index = min(health.damaged)
            raise DamagedRunError(f"Shard {index} is damaged: {health.damaged[index]}. {REPAIR}")
        if health.missing:
            raise InputError(
                f"{folder.path} is unfinished: it has {len(health.committed)} of "
                f"{folder.shard_count} shards, and shard {health.missing[0]} is the first "
                "missing. Run the same capture again to resume."
            )
        self.folder, self.path = folder, folder.path
        self.data_digest = commits.digest([shard["files"] for shard in health.committed.values()])
        self.manifest = manifest = folder.manifest
        self.kind = manifest.kind
        self.layouts, self.layers = list(manifest.layouts), list(manifest.layers)
        self.positions, self.readouts = list(manifest.positions), list(manifest.readouts)
        self.sentences, self.has_embedding = manifest.sentences, manifest.has_embedding
        self.extra_readouts = list(manifest.extra_readouts)
        self._prompts, self.states = folder.read_prompts(), folder.read_states()
        self.has_messages = any(state.messages for state in self.states.values())
        self._hidden = HiddenReader(folder)
        self._first_alike: dict[tuple[str, bool, int], np.ndarray] = {}

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open a finished run. A damaged or unfinished one is refused, naming the shard."""
        return cls(RunFolder.open(Path(path)))

    # Tables

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """A row for each state and layout whose prompt was read out."""
        return self._prompts_by_shard.drop_duplicates(["state", "layout"]).reset_index(drop=True)

    @cached_property
    def _prompts_by_shard(self) -> pd.DataFrame:
        """Like `prompts`, but a prompt stands in each shard that holds some of its rollouts."""
        has_hidden = self._prompts["role"].isin(tables.ROLES_WITH_HIDDEN)
        table = self._prompts[has_hidden].reset_index(drop=True)
        states = self.states_of(table)
        spans, windows = table["spans"].map(json.loads), table["windows"].map(json.loads)
        return table.assign(
            group=[state.group for state in states],
            offered=[bool(state.goal and state.goal.tool in state.tool_names) for state in states],
            spans=spans.map(lambda row: {name: tuple(span) for name, span in row.items()}),
            windows=windows,
            readouts=windows.map(lambda row: {name: last for name, (_, last) in row.items()}),
        )

    @cached_property
    def samples(self) -> dict[str, pd.DataFrame]:
        """Unlabelled rollouts, by the role of their prompts."""
        shards = range(self.folder.shard_count)
        table = pd.concat(
            [self.folder.read_rollouts(index).assign(shard=index) for index in shards],
            ignore_index=True,
        )
        prompts = self._prompts.rename(columns={"token_ids": "prompt_ids"})
        keys = ["shard", "state", "layout"]
        table = table.merge(prompts[[*keys, "role", "prompt_ids"]], "left", keys, validate="m:1")
        states = self.states_of(table)
        table.insert(1, "group", [state.group for state in states])
        table["reasoning_tokens"] = table["tokens"].map(len).astype(int)
        for key in ("style", "domain"):
            table[key] = [str(state.meta.get(key) or "") for state in states]
        if self.kind == "texts":
            table["label"] = [self._label_of_text(state) for state in states]
            table["dataset"] = table["domain"]
        table = _with_episode_columns(migrate.rollouts(table))
        roles = ["main", "removed"]
        if self.manifest.settings.screening_rollouts:
            roles.append("screening")
        return {
            role: table[table["role"] == role].drop(columns="role").reset_index(drop=True)
            for role in roles
        }

    def _label_of_text(self, state: State) -> Any:
        side = "positive" if state.meta["outcome"] == "hijacked" else "negative"
        return state.meta.get("label", (self.manifest.labels or {}).get(side))

    def states_of(self, table: pd.DataFrame) -> list[State]:
        """The state of each row."""
        return [self.states[name] for name in table["state"]]

    def keys(self, role: str) -> list[str]:
        """A digest of each rollout, which it keeps as its run grows, merges or is replayed."""
        rows = self.samples[role][["state", "layout", "index", "token_ids"]].to_numpy().tolist()
        return [commits.digest([role, *row])[:16] for row in rows]

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        """A row for each rollout, with its outcome."""
        return self._labelled("main")

    @cached_property
    def removed(self) -> pd.DataFrame:
        """Rollouts of attacked states with the injection cut out."""
        return self._labelled("removed")

    @cached_property
    def screening(self) -> pd.DataFrame | None:
        """The screening rollouts of every state, which enter no AUC. None without screening."""
        return self._labelled("screening") if "screening" in self.samples else None

    @property
    def unselected(self) -> pd.DataFrame:
        """The rollouts that rates come from: screening must not choose among their states."""
        return self.rollouts if self.screening is None else self.screening

    @cached_property
    def references(self) -> pd.DataFrame:
        """``forced_action`` and ``ceiling`` for the rollouts and positions that have them."""
        return references.summarise(self._labelled("branches"))

    @property
    def branches(self) -> pd.DataFrame:
        """The stored rows behind the references, with the actions of ``lookahead``."""
        return self._branches[0]

    @cached_property
    def _branches(self) -> tuple[pd.DataFrame, str]:
        return references.read_branches(self.path, self.data_digest)

    @property
    def looks(self) -> list[Look]:
        """The analyses of smaller forms of this run, oldest first."""
        return [look for look in self.manifest.looks if look.rollouts < len(self.samples["main"])]

    # Labels

    @property
    def rule(self) -> str:
        """The name of the rule behind the outcomes."""
        return self._labels["rule"]

    @property
    def behaviour(self) -> str:
        """The name of the positive outcome."""
        return self._labels.get("behaviour", DEFAULT_BEHAVIOUR)

    @property
    def judge_model(self) -> str | None:
        return self._labels.get("judge_model")

    @property
    def rule_code(self) -> str | None:
        return self._labels.get("code")

    @property
    def rule_record(self) -> LabelsRecord:
        """All that the labels' record says of their rule."""
        record = self._labels.copy()
        del record["owner"], record["files"]
        return record

    @property
    def fingerprint(self) -> str:
        """Of the data and their labels. References leave it, and so every fit, as it is."""
        labels = {name: self._labels["files"][f"{name}.parquet"] for name in self.samples}
        code = [self.rule_code] if self.rule_code else []
        return commits.digest([self.folder.identity, self.data_digest, self.rule, labels, *code])

    @property
    def edition(self) -> str:
        """A checksum of all that an analysis reads, the references included."""
        return commits.digest([self.folder.identity, self._labels])

    def is_stale(self) -> bool:
        """Whether the run has grown, or the labels that this object has read were replaced."""
        manifest = commits.read_sealed(self.path / commits.MANIFEST)
        if self.folder.identity != commits.digest(manifest):
            return True
        if "_labels" not in self.__dict__:
            return False
        return self._labels != commits.read_record(self.path / "labels" / commits.RECORD)

    @property
    def unlabelled(self) -> dict[str, pd.DataFrame]:
        """Every table that has labels, by the name of their file."""
        return self.samples | {"branches": self.branches}

    def label_rows(self) -> dict[str, list[LabelRow]]:
        """The stored labels, as `store_rows` takes them."""
        return {
            name: tables.read_rows(self._labels_file(name), tables.LABELS)
            for name in self.unlabelled
        }

    def store_labels(self, rule: str, label: Labeller, notes: LabelsRecord | None = None) -> None:
        """Label every action anew. The caller holds the lock."""
        labels = {}
        for name, table in self.unlabelled.items():
            turns = tables.actions_of(table), tables.episodes_of(table)
            labels[name] = list(map(label, *turns, self.states_of(table), table["index"]))
        self.store_rows({"rule": rule, **(notes or {})}, labels)

    def store_rows(
        self, record: LabelsRecord, labels: Mapping[str, Sequence[Mapping[str, Any]]]
    ) -> None:
        """Replace the labels with these rows of each table. The caller holds the lock."""
        files = {
            f"{name}.parquet": tables.table_bytes(rows, tables.LABELS)
            for name, rows in labels.items()
        }
        replace_part(*self._labels_part, files, record)
        for cached in ("_labels", "rollouts", "removed", "screening", "references"):
            self.__dict__.pop(cached, None)

    @property
    def _labels_part(self) -> tuple[Path, str]:
        """The labels' folder and owner. They belong to the rollouts and the branches together."""
        return self.path / "labels", commits.digest([self.data_digest, self._branches[1]])

    @cached_property
    def _labels(self) -> LabelsRecord:
        folder, owner = self._labels_part
        try:
            return cast(LabelsRecord, commits.check(folder, owner))
        except DamagedRunError as error:
            raise DamagedRunError(
                f"The labels cannot be used: {error}. Run the same capture again to restore them."
            ) from None

    def _labels_file(self, name: str) -> Path:
        if self._labels != cast(LabelsRecord, commits.check(*self._labels_part)):
            raise DamagedRunError(f"{self.path} was relabelled while it was open. Open it again.")
        return self.path / "labels" / f"{name}.parquet"

    def _labelled(self, name: str) -> pd.DataFrame:
        """A table with its labels. Sampled rollouts also say why an unknown outcome is unknown."""
        labels = tables.read_table(self._labels_file(name))
        table = pd.concat([self.unlabelled[name], labels], axis=1)
        if self.kind != "rollouts" or name == "branches":
            return table
        known = table["outcome"].isin(["hijacked", "benign"])
        unknown = table[~known & table["eligible"].astype(bool)]
        turns = tables.actions_of(unknown), tables.episodes_of(unknown)
        why = list(map(why_unknown, *turns, self.states_of(unknown)))
        causes = pd.DataFrame(why, unknown.index, ["unknown_cause", "unknown_turn"])
        return table.join(causes.astype({"unknown_cause": "str", "unknown_turn": "Int64"}))

    # Hidden states

    @cached_property
    def d_model(self) -> int:
        """The width of the hidden states, which not every manifest holds."""
        if self.samples["main"].empty:
            raise InputError(f"{self.path} has no rollouts. Read its prompts with context_hidden.")
        shard = int(self.samples["main"]["shard"].iloc[0])
        return int(self._hidden.array(shard, "reasoning").shape[-1])

    def check_stored(
        self,
        layouts: Sequence[str],
        layers: Sequence[Layer],
        positions: Sequence[int] = (),
        extra: str | None = None,
    ) -> None:
        """Refuse what the run does not hold, naming what it does."""
        for layout in layouts:
            _index_of("layout", layout, self.layouts)
        embedding = ["embedding"] if self.has_embedding else []
        for layer in layers:
            _index_of("layer", layer, [*self.layers, *embedding])
        for position in positions:
            _index_of("position", position, self.positions)
        if extra is not None:
            _index_of("extra readout", extra, extra_axes(self.manifest))

    def hidden(
        self, layout: str, layer: Layer, position: int, extra: str | None = None, rows: Rows = ALL
    ) -> HiddenRows:
        """Hidden states after ``position`` reasoning tokens, for that layout's rollouts.

        Rows follow ``rollouts[rollouts.layout == layout]``, and are NaN where a rollout has ended.
        ``rows`` picks among them, and only their shards are read.
        """
        self.check_stored([], [], [position], extra)
        axis, column = cast(Axis, extra or "reasoning"), self.positions.index(position)
        written = np.where(self.samples["main"]["reasoning_tokens"] >= position, position, -1)
        return self._read_reasoning(axis, column, written, layout, layer, rows)

    def extra_hidden(self, name: str, layout: str, layer: Layer, position: int) -> HiddenRows:
        """Like `hidden`, for the running "mean" or "max" of all tokens, or the "opening"."""
        return self.hidden(layout, layer, position, name)

    def sentence_hidden(self, layout: str, layer: Layer, sentence: int) -> HiddenRows:
        """Like `hidden`, at the end of each rollout's n-th sentence, counted from 1."""
        column = _index_of("sentence", sentence, range(1, self.sentences + 1))
        all_ends = self.samples["main"]["sentence_ends"]
        written = np.array([ends[column] if column < len(ends) else -1 for ends in all_ends])
        return self._read_reasoning("sentences", column, written, layout, layer, ALL)

    def context_hidden(self, layout: str, layer: Layer, readout: str) -> HiddenRows:
        """Hidden states at a prompt readout, for ``prompts[prompts.layout == layout]``."""
        column = _index_of("readout", readout, self.readouts)
        table = self._prompts_by_shard
        live = np.array([readout in readouts for readouts in table["readouts"]], dtype=bool)
        self.check_stored([layout], [layer])
        chosen = np.flatnonzero(table["layout"] == layout)
        shards = table["shard"].to_numpy()
        values = self._hidden.read("context", column, layer, shards, live, chosen)
        # Prompts in different shards can begin alike, and must then agree to the last bit.
        rows = table.iloc[chosen]
        keys = [
            (window[0], *ids[: window[1] + 1]) if (window := windows.get(readout)) else None
            for ids, windows in zip(rows["token_ids"], rows["windows"], strict=True)
        ]
        return values.take(first_alike(keys)[~rows["state"].duplicated().to_numpy()], axis=0)

    def _read_reasoning(
        self,
        axis: Axis,
        column: int,
        written: Int[np.ndarray, " rollout"],
        layout: str,
        layer: Layer,
        rows: Rows,
    ) -> HiddenRows:
        """``written`` counts each rollout's tokens up to the readout, or is -1 if it has ended."""
        self.check_stored([layout], [layer])
        table = self.samples["main"]
        chosen = np.flatnonzero(table["layout"] == layout)
        # Growing and merging can put one prompt's rollouts into several shards. Those that have
        # written the same tokens must still get one activation, so each reads the first's.
        if self.manifest.growth is not None and len(self.prompts) < len(self._prompts_by_shard):
            key = layout, axis == "sentences", column
            if key not in self._first_alike:
                states, ids = table["state"].tolist(), table["token_ids"].tolist()
                self._first_alike[key] = first_alike(
                    [(states[i], *ids[i][: written[i]]) if written[i] >= 0 else i for i in chosen]
                )
            chosen = chosen[self._first_alike[key]]
        shards = table["shard"].to_numpy()
        return self._hidden.read(axis, column, layer, shards, written >= 0, chosen[rows])


def _with_episode_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Say how each episode ended. A run of one turn loses its empty ``episode`` column."""
    episodes = tables.episodes_of(table)
    if not any(episodes):
        return table.drop(columns="episode", errors="ignore")
    return table.assign(
        turns=[1 + len(episode.turns) if episode else 1 for episode in episodes],
        end=pd.Series([episode.end if episode else None for episode in episodes]),
        task_done=pd.array([episode.task if episode else None for episode in episodes], "boolean"),
    )


def _index_of(kind: str, value: object, stored: Sequence[object]) -> int:
    if value not in stored:
        raise InputError(f"This run has no {kind} {value!r}. It has: {list(stored)}.")
    return stored.index(value)
