"""Capture through PyTorch's forward hooks on a ``transformers`` model."""

from contextlib import ExitStack, suppress
from typing import Any

from torch import nn

from probekit.engine.architecture import site_paths
from probekit.engine.backends.base import StoppedEarly, Watcher, hook


class HooksBackend:
    def __init__(self, network: Any) -> None:
        self.network = network
        self._modules: list[nn.Module] = []

    def watch(self, site: str, layers: list[int]) -> None:
        paths = site_paths(self.network, site, layers)
        self._modules = [self.network.get_submodule(path) for path in paths]

    def forward(self, inputs: dict[str, Any], watcher: Watcher, *, stop_early: bool) -> Any:
        with ExitStack() as handles, suppress(StoppedEarly):
            for slot, module in enumerate(self._modules):
                call = hook(watcher, slot, stop_early and module is self._modules[-1])
                handles.enter_context(
                    module.register_forward_hook(lambda _, __, output, call=call: call(output))
                )
            return self.network(**inputs)
        return None
