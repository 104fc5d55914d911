"""A run's hidden states: in each shard, a Zarr v3 group that xarray opens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from jaxtyping import Bool, Float32, Int
from zarr.codecs import BloscCodec, Crc32cCodec

from probekit.core.errors import DamagedRunError
from probekit.study.store.folder import REPAIR, RunFolder
from probekit.study.store.manifest import Manifest

STORE = "hidden.zarr"
_EMBEDDING = -1
"""The token-embedding layer's number in a store's ``layer`` coordinate."""

Axis = Literal["reasoning", "sentences", "context", "mean", "max", "opening"]
"""The name of an array in a shard. "context" is read in the prompts, and has a row for each."""
EXTRA_AXES: dict[str, tuple[Axis, ...]] = {"pooled": ("mean", "max"), "opening": ("opening",)}
"""The arrays, each shaped like ``reasoning``, that each of a run's extra readouts adds."""
Layer = int | Literal["embedding"]
HiddenRows = Float32[np.ndarray, "row d_model"]
Block = Float32[np.ndarray, "row readout depth d_model"]
"""One shard's hidden states on one `Axis`. Its depths are the embedding, if any, and the layers."""

_DIMENSIONS = {"sentences": ("rollout", "sentence"), "context": ("prompt", "readout")}
# The byte shuffle turns bfloat16's zero bytes, and the NaN of ended rollouts, into long runs.
_CODECS = (BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec())


def write_hidden(folder: Path, blocks: Mapping[Axis, Block], manifest: Manifest) -> None:
    """A file per readout and a chunk per layer: a sweep's cell is one small read in each shard."""
    group = zarr.create_group(folder / STORE, attributes={"readouts": manifest.readouts})
    for name, values in (("layer", _depths(manifest)), ("position", manifest.positions)):
        group.create_array(name, data=np.asarray(values), dimension_names=[name])
    for axis, block in blocks.items():
        if block.size == 0:
            continue
        rows, _, layers, width = block.shape
        group.create_array(
            axis,
            data=block,
            chunks=(rows, 1, 1, width),
            shards=(rows, 1, layers, width),
            compressors=_CODECS,
            fill_value=np.nan,
            dimension_names=[*_DIMENSIONS.get(axis, ("rollout", "position")), "layer", "d_model"],
            config={"write_empty_chunks": True},
        )


class HiddenReader:
    """Reads one layer at one readout, from as few shards as it can."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._arrays: dict[tuple[int, Axis], zarr.Array[Any]] = {}

    def array(self, shard: int, axis: Axis) -> "zarr.Array[Any]":
        if (shard, axis) not in self._arrays:
            path = self._folder.shard(shard)[0] / STORE / axis
            self._arrays[shard, axis] = zarr.open_array(path, mode="r", zarr_format=3)
        return self._arrays[shard, axis]

    def read(
        self,
        axis: Axis,
        readout: int,
        layer: Layer,
        shards: Int[np.ndarray, " all_rows"],
        live: Bool[np.ndarray, " all_rows"],
        rows: Int[np.ndarray, " row"],
    ) -> HiddenRows:
        """Read these ``rows`` of the run's rollouts, or for the "context" of its prompts.

        For each of those, ``shards`` has its shard, in ascending order, and ``live`` whether it
        has this readout.
        """
        depth = _depths(self._folder.manifest).index(_EMBEDDING if layer == "embedding" else layer)
        wanted, order = np.unique(rows, return_inverse=True)
        parts = []
        for shard in np.unique(shards[wanted]).tolist():
            start, stop = np.searchsorted(shards, [shard, shard + 1])
            inside = wanted[slice(*np.searchsorted(wanted, [start, stop]))] - start
            parts.append(self._chunk(shard, axis, readout, depth, live[start:stop])[inside])
        values = np.concatenate(parts)
        return values if np.array_equal(wanted, rows) else values[order]

    def _chunk(
        self, shard: int, axis: Axis, readout: int, depth: int, live: Bool[np.ndarray, " row"]
    ) -> HiddenRows:
        path, manifest = self._folder.shard(shard)[0], self._folder.manifest
        try:
            array = self.array(shard, axis)
            if axis == "context" and manifest.growth:  # Later states may add readouts.
                attributes: Any = zarr.open_group(path / STORE, mode="r", zarr_format=3).attrs
                name, stored = manifest.readouts[readout], attributes["readouts"]
                readout = stored.index(name) if name in stored else -1
            if readout < 0:
                values = np.full((array.shape[0], array.shape[-1]), np.nan, np.float32)
            else:
                values = np.asarray(array[:, readout, depth])
        except (ValueError, RuntimeError, OSError) as error:
            raise DamagedRunError(f"Shard {shard} ({path}): {error} {REPAIR}") from error
        # Zarr reads a lost chunk as the fill value, without a word.
        if not np.array_equal(np.isfinite(values[:, 0]), live):
            raise DamagedRunError(f"Shard {shard} ({path}) has lost hidden states. {REPAIR}")
        return values


def extra_axes(manifest: Manifest) -> list[Axis]:
    return [axis for name in manifest.extra_readouts for axis in EXTRA_AXES[name]]


def _depths(manifest: Manifest) -> Sequence[int]:
    """What stands along a store's layer dimension."""
    return [_EMBEDDING, *manifest.layers] if manifest.has_embedding else manifest.layers


def first_alike(keys: Sequence[object]) -> np.ndarray:
    """For each key, the index of its first occurrence.

    Rows that have read the same tokens must get one activation: rounding noise follows the batch
    order, and a probe can read that order from it.
    """
    first: dict[object, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)], dtype=np.intp)
