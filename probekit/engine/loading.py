"""Load a model by name, or take one that the user has loaded, and choose how to run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from probekit.core.records import ModelInfo
from probekit.engine import hardware
from probekit.engine.adapters import adapter_config, inside_peft, require_peft
from probekit.engine.architecture import cache_values_per_token, text_config
from probekit.engine.backends import Backend, HooksBackend, LensBackend, NnsightBackend
from probekit.engine.hub import from_hub
from probekit.engine.identity import describe, short_digest
from probekit.engine.network import Network
from probekit.engine.paths import EnginePath, choose_path
from probekit.engine.quantization import quantize
from probekit.engine.settings import EngineSettings


@dataclass(frozen=True)
class Model:
    network: Network
    path: EnginePath
    info: ModelInfo
    """What the manifest records."""

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.info["end_tokens"])

    @property
    def token_bytes(self) -> int:
        """What one token takes in the KV cache."""
        network = self.network
        estimate = cache_values_per_token(network.config) * network.cache_dtype.itemsize
        return self.path.token_bytes or estimate

    def free_memory(self) -> int:
        return hardware.free_memory({weight.device for weight in self.network.model.parameters()})


def load_model(settings: EngineSettings, loaded: Any = None) -> Model:
    """``loaded`` is a transformers model, a TransformerBridge or an nnsight model."""
    hardware.keep_freed_memory()
    bridge = loaded if library_of(loaded) == "transformer-lens" else None
    model = read_weights(settings) if loaded is None else unwrap(loaded)
    layers = _layers(settings, model)
    info = describe(settings, model, borrowed=loaded is not None)
    if settings.dtype == "int8" and loaded is None:
        kind = quantize(model)
        # It is another model: neither a run nor a saved probe may pass between the two.
        info["fingerprint"] = short_digest([info["fingerprint"], kind])
        info["weights"] = short_digest([info["weights"], kind])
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
    with without_progress_bars():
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
def without_progress_bars() -> Iterator[None]:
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
