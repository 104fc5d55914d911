"""One shard's hidden states, as a Zarr v3 group that xarray opens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from jaxtyping import Float32
from zarr.codecs import BloscCodec, Crc32cCodec

from probekit.study.store.manifest import Manifest

STORE = "hidden.zarr"
EMBEDDING = -1
"""The token-embedding layer's number in a store's ``layer`` coordinate."""

Axis = Literal["reasoning", "sentences", "context", "mean", "max", "opening"]
EXTRA_AXES: dict[str, tuple[Axis, ...]] = {"pooled": ("mean", "max"), "opening": ("opening",)}
"""The arrays, each shaped like ``reasoning``, that each of a run's extra readouts adds."""
Block = Float32[np.ndarray, "row readout layer d_model"]

_DIMENSIONS: dict[Axis, tuple[str, str]] = {
    "reasoning": ("rollout", "position"),
    "mean": ("rollout", "position"),
    "max": ("rollout", "position"),
    "opening": ("rollout", "position"),
    "sentences": ("rollout", "sentence"),
    "context": ("prompt", "readout"),
}
# The byte shuffle turns bfloat16's zero bytes, and the NaN of ended rollouts, into long runs.
_CODECS = (BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec())


def write_hidden(folder: Path, blocks: Mapping[Axis, Block], manifest: Manifest) -> None:
    """A file per readout and a chunk per layer: a sweep's cell is one small read in each shard."""
    group = zarr.create_group(folder / STORE, attributes={"readouts": manifest.readouts})
    for name, values in (("layer", layer_slots(manifest)), ("position", manifest.positions)):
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
            dimension_names=[*_DIMENSIONS[axis], "layer", "d_model"],
            config={"write_empty_chunks": True},
        )


def open_hidden(folder: Path, axis: Axis) -> "zarr.Array[Any]":
    return zarr.open_array(folder / STORE / axis, mode="r", zarr_format=3)


def stored_readouts(folder: Path) -> dict[str, int]:
    """The slot of each prompt readout in a shard's ``context``."""
    names: Any = zarr.open_group(folder / STORE, mode="r", zarr_format=3).attrs["readouts"]
    return {name: slot for slot, name in enumerate(names)}


def extra_axes(manifest: Manifest) -> list[Axis]:
    return [axis for name in manifest.extra_readouts for axis in EXTRA_AXES[name]]


def layer_slots(manifest: Manifest) -> Sequence[int]:
    """What stands along a store's layer dimension."""
    return [EMBEDDING, *manifest.layers] if manifest.has_embedding else manifest.layers


def first_alike(keys: Sequence[object]) -> np.ndarray:
    """For each key, the index of its first occurrence.

    Rows that have read the same tokens must get one activation: rounding noise follows the batch
    order, and a probe can read that order from it.
    """
    first: dict[object, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)], dtype=np.intp)
