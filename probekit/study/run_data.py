"""The part of `Run` that reads what a run folder holds."""

from pathlib import Path

import pandas as pd

from probekit.errors import InputError
from probekit.store.folder import RUN_AGAIN
from probekit.store.transactions import recover
from probekit.study.store.capture import Hidden, Layer
from probekit.study.store.exported import ExportedRun, is_exported
from probekit.study.store.reader import StoredRun


class RunData:
    def __init__(self, path: str | Path) -> None:
        self._opened = ExportedRun(Path(path)) if is_exported(Path(path)) else StoredRun.open(path)

    @property
    def _tables(self) -> StoredRun | ExportedRun:
        recover(self._opened.path)
        if isinstance(self._opened, StoredRun) and self._opened.is_stale():
            self._opened = StoredRun.open(self._opened.path)
        return self._opened

    @property
    def _stored(self) -> StoredRun:
        if isinstance(run := self._tables, ExportedRun):
            raise InputError(f"{run.path} is an exported run, with no hidden states. {RUN_AGAIN}")
        return run

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._tables.path

    @property
    def layouts(self) -> list[str]:
        """The names of the prompt layouts, such as `native`."""
        return list(self._tables.layouts)

    @property
    def layers(self) -> list[int]:
        """The stored blocks, counted from 0."""
        return list(self._tables.layers)

    @property
    def positions(self) -> list[int]:
        """The reasoning readouts, in tokens written."""
        return list(self._tables.positions)

    @property
    def readouts(self) -> list[str]:
        """The names of the readouts in the prompt."""
        return list(self._tables.readouts)

    @property
    def rollouts(self) -> pd.DataFrame:
        """A row for each rollout, with its `state`, `group`, `layout`, `outcome` and `tokens`."""
        return self._tables.rollouts.drop(columns="shard", errors="ignore")

    @property
    def screening(self) -> pd.DataFrame | None:
        """Like `rollouts`, for the screening sample of every state. None without screening."""
        table = self._tables.screening
        return None if table is None else table.drop(columns="shard", errors="ignore")

    @property
    def prompts(self) -> pd.DataFrame:
        """A row for each state and layout, the tool-block control's twins included."""
        return self._stored.prompts.drop(columns=["shard", "windows"])

    def hidden(
        self, layout: str, layer: Layer, position: int, *, extra: str | None = None
    ) -> Hidden:
        """Read one layer's hidden states at one position of the reasoning.

        Args:
            layout: One of `layouts`.
            layer: One of `layers`, or `"embedding"`.
            position: One of `positions`. Position t is the last token of
                `prompt_ids + token_ids[:t]`.
            extra: Read an extra readout instead: the `"mean"` or `"max"` of all reasoning tokens
                so far, or the state after the action's `"opening"`.

        Returns:
            A float32 array [rollout, d_model] for that layout's rows of `rollouts`, with NaN
                where a rollout has ended.

        Examples:
            >>> run.hidden("native", layer=1, position=1).shape
            (400, 8)
        """
        if extra is not None:
            return self._stored.extra_hidden(extra, layout, layer, position)
        return self._stored.hidden(layout, layer, position)

    def context_hidden(self, layout: str, layer: Layer, readout: str) -> Hidden:
        """Read one layer's hidden states at one readout in the prompt.

        Args:
            layout: One of `layouts`.
            layer: One of `layers`, or `"embedding"`.
            readout: One of `readouts`. Only a run from `capture` has any.

        Returns:
            A float32 array [prompt, d_model] for that layout's rows of `prompts`, with NaN where
                a prompt lacks the span.

        Examples:
            >>> run.context_hidden("native", run.layers[-1], run.readouts[0])  # doctest: +SKIP
        """
        return self._stored.context_hidden(layout, layer, readout)
