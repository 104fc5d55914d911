"""One forward pass, watched through the hooks of PyTorch, TransformerLens 4 or nnsight."""

import copy
import importlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor

from probekit.core.errors import InputError, require
from probekit.engine.architecture import site_paths

Watcher = Callable[[int, Tensor], None]
"""Is called with a depth and its output: 0 is the token embedding, then the watched layers."""
_HOOK_POINTS = {"block": "hook_out", "attention": "attn.hook_out", "mlp": "mlp.hook_out"}


class Backend(Protocol):
    model: Any
    """The ``transformers`` model underneath."""

    def watch(self, site: str, layers: list[int]) -> None:
        """Choose what `forward` shows its watcher."""

    def forward(self, inputs: dict[str, Any], watcher: Watcher) -> Any:
        """Return the model's output, or None if the watcher raised `StopForward`."""


class StopForward(Exception):
    """Ends a forward pass whose remaining layers nobody reads."""


def first_tensor(output: Any) -> Tensor:
    """A module returns a tensor or a tuple, and indexing a tensor would pick a batch row."""
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor


class HooksBackend:
    def __init__(self, model: Any) -> None:
        self.model = model

    def watch(self, site: str, layers: list[int]) -> None:
        self._modules = [*map(self.model.get_submodule, site_paths(self.model, site, layers))]

    def forward(self, inputs: dict[str, Any], watcher: Watcher) -> Any:
        def hook(depth: int, _module: Any, _inputs: Any, output: Any) -> None:
            watcher(depth, first_tensor(output))

        with ExitStack() as handles, suppress(StopForward):
            for depth, module in enumerate(self._modules):
                handles.enter_context(module.register_forward_hook(partial(hook, depth)))
            return self.model(**inputs)
        return None


class LensBackend:
    def __init__(self, bridge: Any) -> None:
        if getattr(bridge, "compatibility_mode", False):
            raise InputError(
                "This TransformerBridge is in compatibility mode, which changes its weights and "
                "hidden states. Boot it again without enable_compatibility_mode()."
            )
        self._bridge, self.model = bridge, bridge.original_model

    @classmethod
    def around(cls, model: Any, *, borrowed: bool) -> "LensBackend":
        """A bridge rewrites the model that it is given, so a user's own model is copied first."""
        purpose = "The transformer-lens back end"
        sources = require("transformer_lens.model_bridge.sources", purpose, "transformer-lens")
        model = copy.deepcopy(model) if borrowed else model
        model.set_attn_implementation("eager")  # a bridge rebuilds attention from eager masks
        name = type(model).__name__
        try:
            bridge = sources.build_bridge_from_module(model, name, hf_config=model.config)
        except ValueError as error:
            raise InputError(f"TransformerLens cannot wrap this model: {error}") from error
        return cls(bridge)

    def watch(self, site: str, layers: list[int]) -> None:
        self._points = ["embed.hook_out", *(f"blocks.{i}.{_HOOK_POINTS[site]}" for i in layers)]
        if missing := sorted(set(self._points) - set(self._bridge.hook_dict)):
            raise InputError(f"TransformerLens has no {missing[0]} here. Use the hf back end.")

    def forward(self, inputs: dict[str, Any], watcher: Watcher) -> Any:
        hooks = [
            (point, lambda output, hook, depth=depth: watcher(depth, first_tensor(output)))
            for depth, point in enumerate(self._points)
        ]
        # The hook points live in the rewritten model. Calling it keeps the cache in the output.
        with self._bridge.hooks(fwd_hooks=hooks), suppress(StopForward):
            return self.model(**inputs)
        return None


class NnsightBackend:
    def __init__(self, model: Any) -> None:
        self.model, self._root = model, import_nnsight().NNsight(model)

    def watch(self, site: str, layers: list[int]) -> None:
        self._envoys = [self._root.get(path) for path in site_paths(self.model, site, layers)]

    def forward(self, inputs: dict[str, Any], watcher: Watcher) -> Any:
        outputs: list[Any] = []
        with self._root.trace(**inputs) as tracer:
            if not self._show(watcher):
                tracer.stop()
            outputs.append(tracer.result)
        return outputs.pop() if outputs else None

    def _show(self, watcher: Watcher) -> bool:
        """Within a trace, show each output. Return whether the pass should go on."""
        with suppress(StopForward):
            for depth, envoy in enumerate(self._envoys):
                watcher(depth, first_tensor(envoy.output))
            return True
        return False


def import_nnsight() -> ModuleType:
    """nnsight gives every object a ``save``, after which these parts of anyio fail to import.

    The clients of endpoints and of MCP need them, so they come first.
    """
    for name in ("anyio.abc", "anyio.streams.file", "anyio.streams.tls"):
        with suppress(ImportError, TypeError):  # not installed, or nnsight is already loaded
            importlib.import_module(name)
    return require("nnsight", "The nnsight back end")
