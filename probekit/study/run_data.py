"""The part of `Run` that reads what a run folder holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from probekit.core.errors import InputError
from probekit.store.folder import RUN_AGAIN
from probekit.store.transactions import recover
from probekit.study.store.capture import Hidden, Layer
from probekit.study.store.exported import ExportedRun, is_exported
from probekit.study.store.reader import StoredRun

if TYPE_CHECKING:
    import xarray as xr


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
        """A row for each rollout, with its `state`, `group`, `layout`, `reasoning` and `outcome`.

        A run of texts has a row for each text, with its `text`, `label` and `dataset`.
        """
        return _readable(self._tables.rollouts)

    @property
    def screening(self) -> pd.DataFrame | None:
        """Like `rollouts`, for the screening sample of every state. None without screening."""
        table = self._tables.screening
        return None if table is None else _readable(table)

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
        return self._stored.hidden(layout, layer, position, extra)

    def activations(
        self,
        layout: str | Sequence[str] | None = None,
        layers: Layer | Sequence[Layer] | None = None,
        positions: int | Sequence[int] | None = None,
        *,
        extra: str | None = None,
    ) -> "xr.DataArray":
        """Give many layers and positions as one labelled array, which is read when it is used.

        Select from it with `sel`, and only that part is read. `load()` keeps it in memory.

        Args:
            layout: One or several of `layouts`. The default is all.
            layers: One or several of `layers`, and `"embedding"`. The default is all of `layers`.
            positions: One or several of `positions`. The default is all.
            extra: Read an extra readout instead, as in `hidden`.

        Returns:
            A float32 xarray [rollout, position, layer, d_model], with NaN where a rollout has
                ended. `rollout` is the row of `rollouts`, and has its `state`, `group`, `layout`,
                `outcome` and `eligible` beside it, or a text's `group`, `dataset` and `label`.

        Examples:
            >>> states = run.activations()
            >>> dict(states.sizes)
            {'rollout': 400, 'position': 1, 'layer': 2, 'd_model': 8}
            >>> states.sel(layer=1, position=1).groupby("outcome").mean().shape
            (2, 8)
        """
        from probekit.study.store.labelled import labelled_hidden

        run = self._stored
        return labelled_hidden(
            run,
            _chosen(layout, run.layouts),
            _chosen(layers, run.layers),
            _chosen(positions, run.positions),
            extra,
        )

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


def _chosen(given: Any, everything: list[Any]) -> list[Any]:
    return everything if given is None else list(np.array(given, dtype=object).ravel())


def _readable(table: pd.DataFrame) -> pd.DataFrame:
    """A stored table as users see it: with its tokens joined, and without its shards."""
    column = "text" if "dataset" in table else "reasoning"
    joined = table["tokens"].map("".join).astype(str)
    return table.drop(columns="shard", errors="ignore").assign(**{column: joined})
