"""Faster matrix products for the processors on which torch's own choice is slow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from probekit.engine.hardware import has_fast_bfloat16, has_slow_blas

_FEWEST_ROWS = 4  # below this, converting the weights costs more than it saves
_FEWEST_WEIGHTS = 2**16  # below this, building a kernel for each shape costs more than it saves
_STRIPE = 2**20  # weights converted at a time, so that they are still in the cache when used
_CALLS_BEFORE_PACKING = 32  # packing a weight costs what about this many small calls lose
_PACKED_BYTES = 2**31  # the most memory that packed copies may take
_TYPICAL_ROWS = 128
_MOST_SMALL_ROWS = 384  # with more, a call gains nothing from a packed weight


def _widened(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Products of bfloat16 numbers, summed in float32 and rounded once, as the hardware does it."""
    if inputs.numel() < _FEWEST_ROWS * layer.in_features:
        return linear(inputs, layer.weight, layer.bias)
    wide, step = inputs.float(), max(1, _STRIPE // layer.in_features)
    outputs = inputs.new_empty((*inputs.shape[:-1], layer.out_features))
    for start in range(0, layer.out_features, step):
        stripe = slice(start, start + step)
        bias = None if layer.bias is None else layer.bias[stripe].float()
        outputs[..., stripe] = linear(wide, layer.weight[stripe].float(), bias)
    return outputs


class _Packing:
    """oneDNN's product. It rearranges a weight in every call, unless it is given a packed copy."""

    def __init__(self, layer: nn.Linear, *, packs: bool) -> None:
        self._layer, self._packs = layer, packs
        self._weight: Tensor = layer.weight
        self._calls = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        layer = self._layer
        if not inputs.numel():
            return linear(inputs, layer.weight, layer.bias)
        self._calls += inputs.numel() <= _MOST_SMALL_ROWS * layer.in_features
        if self._packs and self._calls == _CALLS_BEFORE_PACKING:
            self._packs = False
            self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._weight, layer.bias, "none", [], ""
        )
        return outputs


def _suits_onednn(weight: Tensor) -> bool:
    # For a strided view, such as TransformerLens makes, oneDNN has only a very slow kernel.
    if not weight.is_contiguous() or weight.numel() < _FEWEST_WEIGHTS:
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32 and has_slow_blas()


@contextmanager
def faster_products(model: nn.Module) -> Iterator[None]:
    """Reroute the model's ordinary linear layers on a CPU for a while. Their weights stay put."""
    rerouted, room = [], _PACKED_BYTES
    for layer in model.modules():
        # A layer with a forward of its own has been wrapped by another library.
        if type(layer) is not nn.Linear or not layer.weight.is_cpu or "forward" in vars(layer):
            continue
        if layer.weight.dtype == torch.bfloat16 and not has_fast_bfloat16("cpu"):
            vars(layer)["forward"] = partial(_widened, layer)
        elif torch.backends.mkldnn.is_available() and _suits_onednn(layer.weight):
            room -= layer.weight.nbytes
            vars(layer)["forward"] = _Packing(layer, packs=room >= 0)
        else:
            continue
        rerouted.append(layer)
    try:
        yield
    finally:
        for layer in rerouted:
            del vars(layer)["forward"]
