"""PEFT adapters: find one among a model's files, and say what it changes."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_json, read_text
from probekit.core.records import Json
from probekit.engine.settings import HubSettings

# Where the adapter came from and how it was trained, none of which changes an output.
_PROVENANCE = {
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping"),
    *("inference_mode", "init_lora_weights", "lora_dropout", "task_type"),
}


def adapter_config(settings: HubSettings) -> Json | None:
    """The settings of the adapter in a model's folder or repository, if it has one."""
    from transformers.utils.peft_utils import find_adapter_config_file

    try:
        file = find_adapter_config_file(settings.model, revision=settings.revision)
    except (OSError, ValueError):  # loading the model says what is wrong with its name
        return None
    return dict(parse_json(read_text(Path(file)))) if file else None


def require_peft(settings: HubSettings) -> None:
    """Without peft, transformers loads the base model and ignores the adapter."""
    if adapter_config(settings) is not None and find_spec("peft") is None:
        raise InputError(
            f"{settings.model} holds an adapter, which needs peft. Install it: pip install peft"
        )


def inside_peft(model: Any) -> Any:
    """The transformers model into which a PeftModel has put its adapter's layers."""
    for config in model.peft_config.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError(
                "This adapter acts through virtual or invocation tokens, which probekit's prompts "
                "cannot carry. Use an adapter that changes the layers alone, such as LoRA."
            )
    return model.get_base_model()


def adapter_state(model: Any) -> list[object]:
    """All that decides an adapter's effect beside its weights. It is empty without an adapter."""
    configs = [
        {
            key: sorted(value) if isinstance(value, set) else value
            for key, value in config.to_dict().items()
            if key not in _PROVENANCE and value
        }
        for config in getattr(model, "peft_config", {}).values()
    ]
    layers = [
        [layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None)]
        for layer in model.modules()
        if hasattr(layer, "adapter_layer_names")
    ]
    return [*configs, *layers]
