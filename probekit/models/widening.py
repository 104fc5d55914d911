"""Multiply bfloat16 at float32's speed on processors that lack bfloat16 instructions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FEWEST_ROWS = 4  # below this, converting the weights costs more than it saves
_STRIPE = 2**20  # weights converted at a time, so that they are still in the cache when used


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


@contextmanager
def widened(model: nn.Module) -> Iterator[None]:
    """Widen the model's ordinary linear layers for a while. Weights stay in bfloat16."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and layer.weight.dtype == torch.bfloat16
        and "forward" not in vars(layer)  # another library has wrapped it
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_widened, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
