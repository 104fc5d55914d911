"""A run's hidden states as one labelled array, which reads only what is selected from it."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from probekit.core.errors import InputError
from probekit.study.store.hidden import Layer
from probekit.study.store.reader import StoredRun

_OF_ROLLOUTS = ("state", "group", "layout", "outcome", "eligible")
_OF_TEXTS = ("group", "dataset", "label")


def labelled_hidden(
    run: StoredRun,
    layouts: Sequence[str],
    layers: Sequence[Layer],
    positions: Sequence[int],
    extra: str | None,
) -> xr.DataArray:
    """See `probekit.Run.activations`."""
    for name, chosen in {"layout": layouts, "layers": layers, "positions": positions}.items():
        if not len(chosen) or len(set(chosen)) < len(chosen):
            raise InputError(f"{name} = {list(chosen)}: name at least one, and each only once.")
    run.check_stored(layouts, layers, positions, extra)
    table = run.rollouts[run.rollouts["layout"].isin(layouts)]
    columns = _OF_TEXTS if run.kind == "texts" else _OF_ROLLOUTS
    coordinates: dict[str, Any] = {
        "rollout": table.index.to_numpy(),
        "position": list(positions),
        "layer": np.array(layers, dtype=object if "embedding" in layers else int),
    } | {name: ("rollout", table[name].to_numpy()) for name in columns}
    stored = _Stored(run, table["layout"].to_numpy(), layers, positions, extra)
    dimensions = ("rollout", "position", "layer", "d_model")
    values = xr.Variable(dimensions, indexing.LazilyIndexedArray(stored))
    return xr.DataArray(values, coordinates, name=extra or "hidden")


class _Stored(BackendArray):
    """Reads through the run, and not from Zarr directly, so that lost chunks are noticed."""

    def __init__(
        self,
        run: StoredRun,
        row_layouts: np.ndarray,
        layers: Sequence[Layer],
        positions: Sequence[int],
        extra: str | None,
    ) -> None:
        self._run, self._layouts, self._extra = run, row_layouts, extra
        self._layers, self._positions = layers, positions
        self.shape = (len(row_layouts), len(positions), len(layers), run.d_model)
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        """``key`` has a number, a slice or an array for each dimension."""
        selected = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        rows, positions, layers, units = map(np.atleast_1d, selected)
        values = np.empty((len(rows), len(positions), len(layers), len(units)), np.float32)
        for layout in set(self._layouts[rows]):
            in_layout = self._layouts == layout
            slots = (np.cumsum(in_layout) - 1)[rows[in_layout[rows]]]
            for (i, position), (j, layer) in product(enumerate(positions), enumerate(layers)):
                place = (layout, self._layers[layer], self._positions[position])
                hidden = self._run.hidden(*place, self._extra, slots)
                values[in_layout[rows], i, j] = hidden.take(units, axis=1)
        return values.reshape([len(indices) for indices in selected if indices.ndim])
