"""Capture through TransformerLens 4's hook points."""

import copy
from contextlib import suppress
from typing import Any

from probekit.core.errors import InputError, require
from probekit.engine.backends.base import StoppedEarly, Watcher, hook

_POINTS = {"block": "hook_out", "attention": "attn.hook_out", "mlp": "mlp.hook_out"}


class LensBackend:
    def __init__(self, bridge: Any) -> None:
        if getattr(bridge, "compatibility_mode", False):
            raise InputError(
                "This TransformerBridge is in compatibility mode, which changes its weights and "
                "hidden states. Boot it again without enable_compatibility_mode()."
            )
        self._bridge = bridge
        self.network = bridge.original_model
        self._points: list[str] = []

    @classmethod
    def around(cls, network: Any, *, borrowed: bool) -> "LensBackend":
        """A bridge rewrites the model that it is given, so a user's own model is copied first."""
        purpose = "The transformer-lens back end"
        sources = require("transformer_lens.model_bridge.sources", purpose, "transformer-lens")
        network = copy.deepcopy(network) if borrowed else network
        network.set_attn_implementation("eager")  # a bridge rebuilds attention from eager masks
        try:
            bridge = sources.build_bridge_from_module(
                network, type(network).__name__, hf_config=network.config
            )
        except ValueError as error:
            raise InputError(f"TransformerLens cannot wrap this model: {error}") from error
        return cls(bridge)

    def watch(self, site: str, layers: list[int]) -> None:
        self._points = ["embed.hook_out", *(f"blocks.{i}.{_POINTS[site]}" for i in layers)]
        for point in set(self._points) - set(self._bridge.hook_dict):
            raise InputError(f"TransformerLens has no {point} here. Use the hf back end.")

    def forward(self, inputs: dict[str, Any], watcher: Watcher, *, stop_early: bool) -> Any:
        calls = [
            hook(watcher, slot, stop_early and point == self._points[-1])
            for slot, point in enumerate(self._points)
        ]
        hooks = [
            (point, lambda output, hook, call=call: call(output))
            for point, call in zip(self._points, calls, strict=True)
        ]
        # The hook points live in the rewritten model. Calling it keeps the cache in the output.
        with self._bridge.hooks(fwd_hooks=hooks), suppress(StoppedEarly):
            return self.network(**inputs)
        return None
