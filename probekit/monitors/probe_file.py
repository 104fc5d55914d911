"""A saved probe's folder: safetensors for its arrays, and JSON for its other fields."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import safetensors.numpy

from probekit.core.errors import InputError
from probekit.core.files import parse_json, read_bytes, read_text
from probekit.core.records import Json
from probekit.store import migrate, outputs, transactions
from probekit.store.atomic import json_bytes
from probekit.store.commits import entry_of

FORMAT_VERSION = 1
_WEIGHTS, _ABOUT = "probe.safetensors", "probe.json"
_ARRAYS = ("weights", "pattern")

T = TypeVar("T")


def write_probe(folder: Path, fields: Json, *, force: bool) -> None:
    """Write a probe's fields. Without ``force``, only a probe of the same run is replaced."""
    about = {name: value for name, value in fields.items() if name not in _ARRAYS}
    arrays = {name: fields[name] for name in _ARRAYS if fields[name] is not None}
    weights = safetensors.numpy.save(arrays)
    header = {"format_version": FORMAT_VERSION, "sha256": _checksum(weights, about)}
    files = {_WEIGHTS: weights, _ABOUT: json_bytes(header | about)}
    outputs.check_folder(folder, about["training"].get("run_id"))
    with transactions.holding(folder):
        replaceable = files if _holds_probe_of(folder, about["training"]) else ()
        earlier = {name: entry_of(folder / name) for name in replaceable}
        outputs.replace_own(folder, files, {}, earlier, force)


def read_probe(folder: Path, build: Callable[..., T]) -> T:
    """Verify a probe's files, and pass its fields to ``build`` by keyword."""
    transactions.recover(folder)
    text, weights = read_text(folder / _ABOUT), read_bytes(folder / _WEIGHTS)
    try:
        about = dict(parse_json(text))
        version = about.pop("format_version")
        if version != FORMAT_VERSION:
            raise ValueError(f"its format version is {version!r}, not {FORMAT_VERSION}")
        if about.pop("sha256") != _checksum(weights, about):
            raise ValueError("it does not match its checksum")
        return build(**migrate.probe(about) | safetensors.numpy.load(weights))
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load the probe in {folder}: {error}. Fit it again.") from None


def _holds_probe_of(folder: Path, training: Json) -> bool:
    """Whether the folder holds a sound probe of the run that this training record names."""
    try:
        earlier = read_probe(folder, lambda training, **_: training)
    except InputError:
        return False
    key = "run_id" if "run_id" in earlier else "run"  # Without an id, the run's fingerprint.
    return bool(earlier.get(key) == training.get(key))


def _checksum(weights: bytes, about: Json) -> str:
    return hashlib.sha256(weights + json.dumps(about, sort_keys=True).encode()).hexdigest()
