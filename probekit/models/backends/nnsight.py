"""Capture through nnsight's traces."""

from typing import Any

from probekit.errors import require
from probekit.models.architecture import site_paths
from probekit.models.backends.base import Watcher, first_tensor


class NnsightBackend:
    def __init__(self, network: Any) -> None:
        self.network = network
        self._root = require("nnsight", "The nnsight back end").NNsight(network)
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
