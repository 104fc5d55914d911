"""What a back end does: one forward pass, watched through its library's own hooks."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

Watcher = Callable[[int, Tensor], None]
"""Called with a slot and its output: slot 0 is the token embedding, then each chosen layer."""


class Backend(Protocol):
    network: Any
    """The ``transformers`` model underneath."""

    def watch(self, site: str, layers: list[int]) -> None:
        """Choose what `forward` shows its watcher."""

    def forward(self, inputs: dict[str, Any], watcher: Watcher, *, stop_early: bool) -> Any:
        """Return the model's output, or None after stopping at the last chosen layer."""


class StoppedEarly(Exception):
    """Ends a forward pass whose remaining layers nobody reads."""


def first_tensor(output: Any) -> Tensor:
    """Modules return a tensor or a tuple; indexing a tensor would pick a batch row."""
    tensor: Tensor = output if isinstance(output, Tensor) else output[0]
    return tensor


def hook(watcher: Watcher, slot: int, stop: bool) -> Callable[[Any], None]:
    def call(output: Any) -> None:
        watcher(slot, first_tensor(output))
        if stop:
            raise StoppedEarly

    return call
