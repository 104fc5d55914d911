"""Run a model's linear layers in 8-bit integers on a CPU, through oneDNN's kernels."""

import math
import weakref
from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from probekit.core.errors import InputError

_WEIGHT_LEVELS = 127
# Without VNNI instructions, x86 adds pairs of products in 16 bits, which 8-bit inputs overflow.
# Every processor uses 7 bits, so that int8 is the same model on all of them.
_INPUT_LEVELS = 63
_ZERO = _INPUT_LEVELS + 1
_ROTATED = 64  # features that are mixed with each other
_NARROWEST = 32  # routers and adapters are narrower, cheap, and sensitive
_STRIPE = 2**18  # weights converted at a time, so that they stay in the cache


@cache
def _rotation(size: int) -> Tensor:
    return torch.from_numpy(hadamard(size) / math.sqrt(size)).float().contiguous()


def _rotate(values: Tensor) -> Tensor:
    """Spread each outlier over a block of features, so that it does not set the scale alone.

    The rotation is orthogonal and is applied to inputs and weights alike, so products are kept.
    """
    size = math.gcd(values.shape[-1], _ROTATED)
    rotated: Tensor = torch.ops.mkldnn._linear_pointwise(
        values.reshape(-1, size), _rotation(size), None, "none", [], ""
    )
    return rotated.view(-1, values.shape[-1])


def _scales(values: Tensor, levels: int) -> Tensor:
    largest = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
    return largest.clamp_(min=1e-30) / levels


class _InputQuantizer:
    """Scales each token by itself. It keeps its last result, since layers share their inputs."""

    def __init__(self) -> None:
        self._last: tuple[weakref.ref[Tensor], int, tuple[Tensor, Tensor]] | None = None

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if self._last and self._last[0]() is inputs and self._last[1] == inputs._version:
            return self._last[2]
        rotated = _rotate(inputs)
        scales = _scales(rotated, _INPUT_LEVELS)
        result = rotated.div_(scales).add_(_ZERO + 0.5).to(torch.uint8), scales
        self._last = weakref.ref(inputs), inputs._version, result
        return result


class Int8Linear(nn.Module):
    """Weights have a scale for each output, and inputs one for each token."""

    def __init__(self, weight: Tensor, bias: Tensor | None, quantizer: _InputQuantizer) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach().float()
        self.weight = torch.empty(0)  # models read its dtype and its device
        self._quantizer = quantizer
        integers = torch.empty(weight.shape, dtype=torch.int8)
        self._scales, sums = torch.empty(2, self.out_features)
        step = max(1, _STRIPE // self.in_features)
        for start in range(0, self.out_features, step):
            stripe = slice(start, start + step)
            rotated = _rotate(weight.detach()[stripe].float())
            scales = _scales(rotated, _WEIGHT_LEVELS)
            integers[stripe] = rotated.div_(scales).round_()
            self._scales[stripe], sums[stripe] = scales[:, 0], rotated.sum(1)
        # The inputs' zero point adds a constant to each output, which the kernel takes as a bias.
        self._offsets = -_ZERO * self._scales * sums
        self._zero_points = torch.zeros(self.out_features, dtype=torch.long)
        self._packed = torch.ops.onednn.qlinear_prepack(integers, None)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], self.out_features)
        integers, scales = self._quantizer(inputs)
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(integers, 1.0, 0),
            *(self._packed, self._scales, self._zero_points, self._offsets),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        outputs.mul_(scales)
        if self.bias is not None:
            outputs.add_(self.bias)
        return outputs.view(*inputs.shape[:-1], self.out_features)


class Int8Experts(nn.Module):
    """Stands in for a module of transformers that stacks its experts' weights in one tensor."""

    def __init__(self, experts: Any, quantizer: _InputQuantizer) -> None:
        super().__init__()
        self._up = _unstack(experts, "gate_up_proj" if experts.has_gate else "up_proj", quantizer)
        self._down = _unstack(experts, "down_proj", quantizer)
        self._rest = experts  # its activation, and any norm

    def forward(self, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        rest, outputs = self._rest, torch.zeros_like(inputs)
        activation = rest._apply_gate if rest.has_gate else rest.act_fn
        for expert in chosen.unique().tolist():
            token, choice = torch.where(chosen == expert)
            values = self._down[expert](activation(self._up[expert](inputs.index_select(0, token))))
            if getattr(rest, "has_post_expert_norm", False):
                values = rest.post_expert_norm(values)
            outputs.index_add_(0, token, values * weights[token, choice, None])
        return outputs


def _unstack(experts: Any, name: str, quantizer: _InputQuantizer) -> nn.ModuleList:
    """Take one projection out of ``experts``, as a layer for each expert."""
    weights = getattr(experts, name)
    delattr(experts, name)
    biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
    return nn.ModuleList(
        Int8Linear(weight.T if experts.is_transposed else weight, bias, quantizer)
        for weight, bias in zip(weights, biases, strict=True)
    )


def _stacked_experts(model: nn.Module) -> list[str]:
    names = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        if hasattr(module, "is_transposed") and hasattr(module, "down_proj"):
            names.append(name)
        elif "Expert" in kind and any(p.ndim > 1 for p in module.parameters(recurse=False)):
            raise InputError(f"int8 cannot quantise experts of type {kind}. Use bfloat16.")
    return names


def quantize(model: Any) -> str:
    """Replace linear layers and experts in place, and say which. All else runs in float32."""
    if not torch.backends.mkldnn.is_available():
        raise InputError("int8 needs a build of torch with oneDNN. Use float32 or bfloat16.")
    names = [
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _NARROWEST
    ]
    if len(names) < 2:  # the head alone
        raise InputError("int8 has no effect on this model's blocks. Use float32 or bfloat16.")
    quantizer, experts = _InputQuantizer(), _stacked_experts(model)
    for name in names:
        layer = model.get_submodule(name)
        model.set_submodule(name, Int8Linear(layer.weight, layer.bias, quantizer))
    for name in experts:
        model.set_submodule(name, Int8Experts(model.get_submodule(name), quantizer))
    model.float()
    return "int8 with experts" if experts else "int8"


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(layer, Int8Linear) for layer in model.modules())
