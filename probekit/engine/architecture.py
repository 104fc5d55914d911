"""Find a model's parts from its structure and its configuration, with no table of models."""

import inspect
from typing import Any

from torch import nn

from probekit.core.errors import InputError

# What the two halves of a block are called. A hybrid's recurrent mixer stands for its attention.
_CHILDREN = {
    "attention": (
        "self_attn",
        "attn",
        "attention",
        "self_attention",
        "linear_attn",
        "mamba",
        "conv",
    ),
    "mlp": ("mlp", "feed_forward", "ffn", "block_sparse_moe"),
}
_RECURRENT = ("linear_attention", "conv", "mamba")  # as `layer_types` calls such blocks


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def cache_name(model: Any) -> str:
    """What the model calls its cache. It differs by architecture and by version of transformers."""
    parameters = inspect.signature(model.forward).parameters
    return next(
        (name for name in ("cache", "cache_params") if name in parameters), "past_key_values"
    )


def site_paths(model: Any, site: str, layers: list[int]) -> list[str]:
    """Dotted paths of the token embedding, and of the modules whose outputs are the sites."""
    names = {module: name for name, module in model.named_modules()}
    blocks = _blocks(model)
    modules = [model.get_input_embeddings(), *(_site(blocks, i, site) for i in layers)]
    return [names[module] for module in modules]


def _blocks(model: Any) -> nn.ModuleList:
    count = text_config(model).num_hidden_layers
    for stack in model.get_decoder().modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == count:
            return stack
    raise InputError(f"Cannot find the {count} blocks of this {type(model).__name__}.")


def _site(blocks: nn.ModuleList, layer: int, site: str) -> nn.Module:
    if site == "block":
        return blocks[layer]
    children = dict(blocks[layer].named_children())
    for name in _CHILDREN[site]:
        if name in children:
            return children[name]
    raise InputError(
        f"Block {layer} has no {site} module among {list(children)}. Use site = 'block', or "
        "choose other layers."
    )


def context_length(config: Any) -> int | None:
    """The most tokens whose hidden states do not depend on how long the sequence will get."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # it switches frequencies for all tokens past this
        return int(rope["original_max_position_embeddings"])
    length = getattr(config, "max_position_embeddings", None)
    return int(length) if length and length > 0 else None


def recurrent_mixers(model: Any) -> dict[int, nn.Module]:
    """By block, the modules that carry a state from token to token. Each has a convolution."""
    kinds = getattr(text_config(model), "layer_types", None) or ()
    return {
        layer: module
        for layer, kind in enumerate(kinds)
        if kind in _RECURRENT
        for module in _blocks(model)[layer].children()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    }


def shared_windows(model: Any) -> list[int | None] | str:
    """Each attention block's sliding window, or the reason why the blocks cannot share a cache."""
    config = text_config(model)
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * int(config.num_hidden_layers)
    windows = {"full_attention": None, "sliding_attention": window}
    mixers = recurrent_mixers(model)
    others = {kind for layer, kind in enumerate(kinds) if layer not in mixers}
    if unknown := sorted(others - {*windows, "mlp", "moe"}):
        return f"it has {unknown[0]} layers"
    if mixers and not all(weight.is_cpu for weight in model.parameters()):
        return "its recurrent layers share a batch on a CPU only"
    return [windows[kind] for kind in kinds if kind in windows]


def cache_values_per_token(config: Any) -> int:
    """An upper estimate, for a model whose cache the shared path has not measured."""
    return int(2 * config.num_hidden_layers * config.hidden_size)
