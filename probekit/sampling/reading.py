"""Pass chosen tokens through a model, and pool their hidden states."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.core.records import ModelInfo
from probekit.engine import hardware, paths
from probekit.engine.architecture import context_length
from probekit.engine.backends import HooksBackend, LensBackend
from probekit.engine.hub import load_tokenizer
from probekit.engine.loading import Model, library_of, load_model, unwrap
from probekit.engine.network import Network
from probekit.engine.scheduler import PROMPT_ROWS, Job, run_jobs
from probekit.prompts.chosen_tokens import Chosen, Pooling
from probekit.prompts.encoding import without_sink
from probekit.sampling.settings import ModelSettings

# Plain passes over so little cost less than the trials that choose a faster path.
_FEW_INPUTS, _FEW_TOKENS = 8, 512


def described(model: Any, *, int8: bool = False) -> tuple[Any, ModelInfo]:
    """The model, loaded if it was only named, and the record of it that a manifest would hold."""
    if not isinstance(model, str | Path):
        return model, load_model(ModelSettings(), model).info
    named = load_model(settings_of(model, int8=int8))
    return named.network.model, named.info


def settings_of(name: str | Path, *, int8: bool = False) -> ModelSettings:
    """How a model that is only named is loaded."""
    dtype = "float32" if hardware.pick_device("auto") == "cpu" else "auto"
    return ModelSettings.parse({"model": str(name), "dtype": "int8" if int8 else dtype})


def tokenizer_of(model: Any) -> Any:
    if getattr(model, "tokenizer", None) is not None:
        return model.tokenizer
    name = model if isinstance(model, str | Path) else unwrap(model).name_or_path
    if not name:
        raise InputError("This model was not loaded by name. Pass its tokenizer as tokenizer=.")
    return load_tokenizer(ModelSettings(model=str(name)))


def watch(loaded: Any, site: str, layers: list[int], chosen: Sequence[Chosen]) -> Model:
    """Unlike `load_model`, this takes no fingerprint, which would read every weight."""
    bridged = library_of(loaded) == "transformer-lens"
    network = Network(
        LensBackend(loaded) if bridged else HooksBackend(unwrap(loaded)), site, layers
    )
    if len(chosen) <= _FEW_INPUTS and sum(len(one.ids) for one in chosen) <= _FEW_TOKENS:
        return Model(
            network, paths.EnginePath("uncached", causal=False), {}
        )  # not known to be causal
    return Model(network, paths.choose_path(network), {})


def check_fit(chosen: Sequence[Chosen], network: Network) -> None:
    limit = context_length(network.config)
    for number, one in enumerate(chosen):
        if limit and len(one.ids) > limit:
            raise InputError(
                f"Input {number} needs {len(one.ids):,} tokens, but the model's context holds "
                f"{limit:,}. Shorten it: probekit never cuts a text."
            )
        if max(one.ids) >= network.config.vocab_size:
            raise InputError(f"Input {number} has a token that the model lacks. Use its tokenizer.")


def read(
    model: Model, chosen: Sequence[Chosen], layers: list[int], pooling: Pooling, batch_size: int
) -> Iterator[np.ndarray]:
    """For each input in turn, an array [row, layer, d_model]: its tokens, or the one pooled."""
    depths = [1 + model.network.layers.index(layer) for layer in layers]  # 0 is the embedding.
    within = "max" if pooling == "max" else "mean"
    for start in range(0, len(chosen), batch_size):
        batch = chosen[start : start + batch_size]
        jobs = [Job[None](one.ids, _windows(one.places, pooling)) for one in batch]
        pooled, _ = run_jobs(model, jobs, batch_size * PROMPT_ROWS, sampler=None, pooling=within)
        for job, windows in zip(jobs, pooled, strict=True):
            hidden = windows[:, depths]
            if pooling == "max":
                hidden = hidden.max(axis=0, keepdims=True)
            elif pooling == "mean":
                sizes = [last - first + 1 for first, last in job.windows]
                hidden = np.average(hidden, axis=0, weights=sizes, keepdims=True)
            yield hidden.astype(np.float32, copy=False)


def _windows(places: np.ndarray, pooling: Pooling) -> list[tuple[int, int]]:
    """The stretches that the model pools by itself, each as its first and its last token."""
    if pooling in ("mean", "max"):
        places = without_sink(places)
        stretches = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        return [(int(stretch[0]), int(stretch[-1])) for stretch in stretches]
    single = {"first": places[:1], "last": places[-1:]}.get(pooling, places)
    return [(place, place) for place in single.tolist()]
