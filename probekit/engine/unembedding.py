"""Read a direction in the residual stream as a change in the next token's logits."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probekit.engine.architecture import site_paths
from probekit.engine.backends.base import first_tensor
from probekit.engine.network import Network


def direction_logits(
    network: Network, directions: Float[np.ndarray, "direction d_model"]
) -> Float[np.ndarray, "direction vocabulary"]:
    """The logits of each direction, scaled to a root mean square of 1.

    A direction takes the place of the last block's output, so the model applies its own final norm
    and head, whatever their kind. Half the difference from the opposite direction's logits is free
    of their biases.
    """
    model = network.model
    scaled = directions / np.sqrt(np.square(directions).mean(axis=1, keepdims=True))
    both = torch.as_tensor(np.concatenate([scaled, -scaled]))

    def overwrite(_: nn.Module, __: Any, output: Any) -> Any:
        hidden = both[:, None].to(first_tensor(output))
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    last = site_paths(model, "block", [network.config.num_hidden_layers - 1])[-1]
    ids = torch.zeros((len(both), 1), dtype=torch.long, device=network.device)
    with network.running(), model.get_submodule(last).register_forward_hook(overwrite):
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    toward, away = np.split(output.logits[:, 0].float().cpu().numpy(), 2)
    return np.asarray((toward - away) / 2)
