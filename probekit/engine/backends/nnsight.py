"""Capture through nnsight's traces."""

import importlib
from contextlib import suppress
from types import ModuleType
from typing import Any

from probekit.core.errors import require
from probekit.engine.architecture import site_paths
from probekit.engine.backends.base import Watcher, first_tensor


def import_nnsight() -> ModuleType:
    """nnsight gives every object a ``save``, after which these parts of anyio fail to import.

    The clients of endpoints and of MCP need them, so they come first.
    """
    for name in ("anyio.abc", "anyio.streams.file", "anyio.streams.tls"):
        with suppress(ImportError, TypeError):  # not installed, or nnsight is already loaded
            importlib.import_module(name)
    return require("nnsight", "The nnsight back end")


class NnsightBackend:
    def __init__(self, network: Any) -> None:
        self.network = network
        self._root = import_nnsight().NNsight(network)
        self._envoys: list[Any] = []

    def watch(self, site: str, layers: list[int]) -> None:
        self._envoys = [self._root.get(path) for path in site_paths(self.network, site, layers)]

    def forward(self, inputs: dict[str, Any], watcher: Watcher, *, stop_early: bool) -> Any:
        outputs: list[Any] = []
        with self._root.trace(**inputs) as tracer:
            for slot, envoy in enumerate(self._envoys):
                watcher(slot, first_tensor(envoy.output))
            if stop_early:
                tracer.stop()
            outputs.append(tracer.result)
        return outputs.pop() if outputs else None
