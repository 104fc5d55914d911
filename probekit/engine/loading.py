"""Load a model by name, or take one that the user has loaded, and say exactly what it is."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.utils import logging

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.engine import hardware
from probekit.engine.adapters import adapter_config, adapter_state, inside_peft, require_peft
from probekit.engine.architecture import cache_values_per_token, context_length, text_config
from probekit.engine.backends import Backend, HooksBackend, LensBackend, NnsightBackend
from probekit.engine.hub import from_hub
from probekit.engine.network import Network
from probekit.engine.paths import EnginePath, choose_path
from probekit.engine.quantization import quantize
from probekit.engine.settings import EngineSettings

_VOLATILE = ("transformers_version", "dtype", "torch_dtype", "use_cache", "architectures")


@dataclass(frozen=True)
class Model:
    network: Network
    path: EnginePath
    info: Json
    """What the manifest records."""

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.info["end_tokens"])

    def resources(self) -> Json:
        """What a plan needs to know about this machine and this model."""
        network = self.network
        weights = list(network.model.parameters())
        return {
            "free": hardware.free_memory({weight.device for weight in weights}),
            "host_free": hardware.free_host_memory(),
            "token_bytes": self.path.token_bytes
            or cache_values_per_token(network.config) * network.cache_dtype.itemsize,
            "rollout_bytes": self.path.rollout_bytes,
            "vocabulary": int(network.config.vocab_size),
        }


def load_model(settings: EngineSettings, loaded: Any = None) -> Model:
    """``loaded`` is a transformers model, a TransformerBridge or an nnsight model."""
    hardware.keep_freed_memory()
    bridge = loaded if library_of(loaded) == "transformer-lens" else None
    model = read_weights(settings) if loaded is None else unwrap(loaded)
    layers = _layers(settings, model)
    info = _describe(settings, model, borrowed=loaded is not None)
    if settings.dtype == "int8" and loaded is None:
        kind = quantize(model)
        # It is another model: neither a run nor a saved probe may pass between the two.
        info |= {key: _digest([info[key], kind]) for key in ("fingerprint", "weights")}
        info["dtype"] = "int8"
    backend: Backend
    if bridge is not None:
        backend = LensBackend(bridge)
    elif settings.backend == "transformer-lens":
        backend = LensBackend.around(model, borrowed=loaded is not None)
    else:
        backend = NnsightBackend(model) if settings.backend == "nnsight" else HooksBackend(model)
    network = Network(backend, settings.site, layers)
    path = choose_path(network)
    if not path.causal:
        raise InputError(
            f"{info['name']} is bidirectional: its hidden states depend on later tokens, and a run "
            "needs a causal model. To read whole texts with it, use probekit.activations."
        )
    return Model(
        network, path, info | {"layers": layers, "path": path.name, "path_reason": path.reason}
    )


def library_of(loaded: Any) -> str:
    """The back end that a loaded model belongs to."""
    roots = {kind.__module__.partition(".")[0] for kind in type(loaded).__mro__}
    if "transformer_lens" in roots:
        return "transformer-lens"
    return "nnsight" if "nnsight" in roots else "hf"


def unwrap(loaded: Any) -> Any:
    """The transformers model inside any library's wrapper."""
    library = library_of(loaded)
    if library == "nnsight" and not getattr(loaded, "dispatched", True):
        loaded.dispatch()
    inner = {"transformer-lens": "original_model", "nnsight": "_module"}.get(library)
    model = getattr(loaded, inner, None) if inner else loaded
    if any(kind.__name__ == "PeftModel" for kind in type(model).__mro__):
        model = inside_peft(model)
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise InputError(
            f"model is a {type(loaded).__name__}. Pass a name, a causal language model of "
            "transformers, or a PeftModel, TransformerBridge or nnsight model around one."
        )
    return model


def read_weights(settings: EngineSettings) -> Any:
    """The transformers model that the settings name, not yet quantized."""
    int8 = settings.dtype == "int8"
    if int8 and (settings.device not in ("auto", "cpu") or settings.backend == "transformer-lens"):
        raise InputError("int8 runs on a CPU, with the hf or nnsight back end. Use another dtype.")
    device = "cpu" if int8 else hardware.pick_device(settings.device)
    require_peft(settings)
    with _quiet():
        model, report = from_hub(
            _auto_class(settings),
            settings,
            dtype="auto" if int8 else hardware.pick_dtype(settings.dtype, device),
            device_map="balanced" if device == hardware.SPREAD else device,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{settings.model} has no weights for {missing[0]}, so it is not a whole causal "
            "language model. Choose another model."
        )
    if getattr(text_config(model), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel leaves the cap out
    return model


def _auto_class(settings: EngineSettings) -> Any:
    """A text model inside a multimodal wrapper, such as Mistral 3, loads with its wrapper."""
    if adapter := adapter_config(settings):
        base = {"model": adapter["base_model_name_or_path"], "revision": adapter.get("revision")}
        if not Path(settings.model, "config.json").exists():
            settings = settings.model_copy(update=base)
    kind = type(from_hub(AutoConfig, settings))
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the progress bars of a model that is only read from disk."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _layers(settings: EngineSettings, model: Any) -> list[int]:
    count = text_config(model).num_hidden_layers
    layers = sorted(set(settings.layers or range(count)))
    if layers[-1] >= count:
        raise InputError(f"layers includes {layers[-1]}, but the blocks are 0 to {count - 1}.")
    return layers


def _describe(settings: EngineSettings, model: Any, *, borrowed: bool) -> Json:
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
    return {
        "name": (model.name_or_path or type(model).__name__) if borrowed else settings.model,
        "revision": settings.revision if borrowed else _revision(settings),
        "fingerprint": _digest(rounded),  # the same in either dtype
        "weights": _digest([exact, options]),
        "architecture": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": model.device.type,
        "d_model": int(config.hidden_size),
        "blocks": int(config.num_hidden_layers),
        "context_length": context_length(config),
        "extras": _digest([adapter_state(model), _buffer_checksums(model)]),
    } | _generation(model)


def _buffer_checksums(model: Any) -> list[int]:
    """Of the buffers that are saved with the weights, such as a router's bias."""
    saved = model.state_dict().keys()
    buffers = (buffer for name, buffer in model.named_buffers() if name in saved)
    return [_checksum(buffer.bfloat16()) for buffer in buffers]


def _generation(model: Any) -> Json:
    """The end tokens of the generation config, and the sampling that its makers recommend."""
    config = getattr(model, "generation_config", None)
    given = config.to_diff_dict() if config else {}
    ends = given.get("eos_token_id")
    names = ["repetition_penalty", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty"]
    if given.get("do_sample"):
        names += ["temperature", "top_p", "top_k", "min_p"]
        names += ["top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"]
    return {
        "end_tokens": [ends] if isinstance(ends, int) else sorted(ends or ()),
        "recommended": {name: given[name] for name in names if given.get(name)},
    }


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


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:16]
