"""Say exactly which model gave a run's hidden states, so that no other can pass for it."""

import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from probekit.core.errors import InputError
from probekit.core.records import Json, ModelInfo
from probekit.engine.adapters import adapter_state
from probekit.engine.architecture import context_length, text_config
from probekit.engine.settings import EngineSettings

_VOLATILE = ("transformers_version", "dtype", "torch_dtype", "use_cache", "architectures")


def describe(settings: EngineSettings, model: Any, *, borrowed: bool) -> ModelInfo:
    """``borrowed`` says that the user loaded the model, so the settings do not name it."""
    config = text_config(model)
    options = {
        key: value
        for key, value in config.to_diff_dict().items()
        if key not in _VOLATILE and not key.startswith("_")
    }
    with torch.no_grad():
        weights = list(model.parameters())
        exact = rounded = [_checksum(weight) for weight in weights]
        if model.dtype != torch.bfloat16:
            rounded = [_checksum(weight.bfloat16()) for weight in weights]
    generation = getattr(model, "generation_config", None)
    sampling = generation.to_diff_dict() if generation else {}
    ends = sampling.get("eos_token_id")
    return {
        "name": (model.name_or_path or type(model).__name__) if borrowed else settings.model,
        "revision": settings.revision if borrowed else _revision(settings),
        "fingerprint": short_digest(rounded),  # the same in either dtype
        "weights": short_digest([exact, options]),
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
        "d_model": int(config.hidden_size),
        "blocks": int(config.num_hidden_layers),
        "context_length": context_length(config),
        "extras": short_digest([adapter_state(model), _buffer_checksums(model)]),
        "end_tokens": [ends] if isinstance(ends, int) else sorted(ends or ()),
        "recommended": _recommended(sampling),
    }


def _buffer_checksums(model: Any) -> list[int]:
    """Of the buffers that are saved with the weights, such as a router's bias."""
    saved = model.state_dict().keys()
    buffers = (buffer for name, buffer in model.named_buffers() if name in saved)
    return [_checksum(buffer.bfloat16()) for buffer in buffers]


def _recommended(given: Json) -> dict[str, float]:
    """The settings of a generation config that have an effect on sampling."""
    names = ["repetition_penalty", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty"]
    if given.get("do_sample"):
        names += ["temperature", "top_p", "top_k", "min_p"]
        names += ["top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"]
    return {name: given[name] for name in names if given.get(name)}


def _revision(settings: EngineSettings) -> str | None:
    """The commit that the weights came from: the name of its folder in the hub's cache."""
    if Path(settings.model).exists():
        return None
    cached = try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)
    return Path(cached).parent.name if isinstance(cached, str) else settings.revision


def _checksum(weight: torch.Tensor) -> int:
    if weight.is_meta:
        raise InputError("Part of the model is offloaded. Use a smaller dtype or more GPUs.")
    return zlib.crc32(weight.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)


def short_digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:16]
