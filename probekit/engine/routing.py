"""Hold a mixture's choice of experts still, so that two passes can be compared."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FixedRouting(TorchFunctionMode):
    """Within it, every router picks its first experts, whatever their scores.

    Below float32, a last digit decides between experts that nearly tie, and the choice changes a
    token's hidden state as much as a fault would.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        chooser = _first if function in (torch.topk, Tensor.topk) else function
        return chooser(*arguments, **options or {})


def _first(input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> Any:
    """`torch.topk` of scores that fall along ``dim``, but with the values of ``input``."""
    falling = torch.ones_like(input, dtype=torch.float32).cumsum(dim).neg()
    indices = falling.topk(k, dim).indices
    return torch.return_types.topk((input.gather(dim, indices), indices))
