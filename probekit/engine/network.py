"""A model whose forward pass returns only the hidden states and logits that were asked for."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Float32
from torch import Tensor

from probekit.core.errors import InputError
from probekit.engine.architecture import cache_name, text_config
from probekit.engine.backends import Backend, StopForward
from probekit.engine.hardware import has_fast_bfloat16
from probekit.engine.products import faster_products
from probekit.engine.quantization import is_quantized
from probekit.engine.transfers import Download, Indices, upload

Hidden = Float32[np.ndarray, "token depth d_model"]
"""Depth 0 is the token embedding, and the watched layers follow it."""


class HiddenCopy(Download):
    """Hidden states on their way to the host, so that sampling need not wait for them."""

    def numpy(self) -> Hidden:
        hidden = super().numpy()
        if not torch.from_numpy(hidden).sum().isfinite():
            raise non_finite("hidden states")
        return hidden


@dataclass(frozen=True)
class Output:
    """Of one forward pass."""

    copy: HiddenCopy
    logits: Float[Tensor, "batch token vocabulary"] | None
    cache: Any

    @property
    def hidden(self) -> Hidden:
        return self.copy.numpy()


class Network:
    """A model behind a back end's hooks. Here the hidden states leave the model."""

    def __init__(self, backend: Backend, site: str, layers: list[int]) -> None:
        backend.watch(site, layers)
        self.backend = backend
        self.model = backend.model
        self.config = text_config(self.model)
        self.layers = layers
        self.shape = (1 + len(layers), int(self.config.hidden_size))
        """One token's [depth, d_model]."""
        self.device: torch.device = self.model.device
        dtype, quantized = self.model.dtype, is_quantized(self.model)
        if self.device.type == "cpu" and (dtype == torch.bfloat16 or quantized):
            dtype = torch.bfloat16 if has_fast_bfloat16("cpu") else torch.float32
        # float16 cannot hold the value that masks a key.
        self.cache_dtype: torch.dtype = torch.float32 if dtype == torch.float16 else dtype
        self.exact = self.model.dtype == torch.float32 and not quantized
        """Whether two ways to compute one pass agree to float32's rounding."""
        self._on_several_devices = len({weight.device for weight in self.model.parameters()}) > 1
        self.on_pass: Callable[[int], None] = lambda tokens: None
        """Is told how many tokens each forward pass took."""
        self.cache_name = cache_name(self.model)
        self._selects_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters

    @contextmanager
    def running(self, attention: str | None = None) -> Iterator[None]:
        """Set the model up for inference, and leave it as it was found."""
        with ExitStack() as undo:
            for module in self.model.modules():
                if module.training:
                    undo.callback(setattr, module, "training", True)
                    module.training = False
            if attention:
                undo.callback(
                    setattr, self.config, "_attn_implementation", self.config._attn_implementation
                )
                self.config._attn_implementation = attention
            undo.enter_context(faster_products(self.model))
            undo.enter_context(torch.no_grad())
            yield

    def tensor(self, values: Any) -> Tensor:
        return upload(values, self.device)

    def forward(
        self, inputs: dict[str, Any], keep: Sequence[int], logits: Sequence[int] | None
    ) -> Output:
        """Run the model once.

        ``keep`` indexes the flattened batch; ``logits`` indexes the sequence. With None for
        ``logits``, the pass ends at the last watched layer.
        """
        columns: Any = None if logits is None else np.array(logits, dtype=np.int64)
        # On several GPUs, a tensor would move to the first, and then index the last.
        if logits is not None and not self._on_several_devices:
            columns = self.tensor(columns)
        hidden, scores, cache = self.compute(inputs, Indices(np.array(keep, np.int64)), columns)
        self.on_pass(inputs["input_ids"].numel())
        return Output(HiddenCopy(hidden.float()), scores, cache)

    def compute(
        self, inputs: dict[str, Any], keep: Indices | None, logits: Any
    ) -> tuple[Tensor, Tensor | None, Any]:
        """The device's part of `forward`: hidden states, logits and cache. None keeps all."""
        kept: dict[int, Tensor] = {}

        def watcher(depth: int, output: Tensor) -> None:
            if output.shape[-1] != self.shape[1]:
                raise InputError("This model's embedding and blocks differ in width.")
            rows = output.reshape(-1, self.shape[1])
            # Either makes a copy, which a model that goes on in place cannot change.
            rows = rows.index_select(0, *keep.on(rows.device)) if keep else rows.clone()
            kept[depth] = rows.to(self.device)
            if logits is None and depth == len(self.layers):
                raise StopForward

        if logits is not None and self._selects_logits:
            inputs = inputs | {"logits_to_keep": logits}
        output = self.backend.forward(inputs, watcher)
        hidden = torch.stack([kept[depth] for depth in range(self.shape[0])], 1)
        if logits is None:
            return hidden, None, None
        scores = output.logits if self._selects_logits else output.logits[:, logits]
        return hidden, scores, getattr(output, self.cache_name, None)


def non_finite(what: str) -> InputError:
    return InputError(f"The model gave non-finite {what}. Check its weights, or run it in float32.")
