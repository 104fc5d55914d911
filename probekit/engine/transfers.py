"""Copies between the host and a GPU that do not stop the host to wait for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    # MPS may read the source after it is freed, so its copies block.
    return tensor.to(device, non_blocking=device.type != "mps")


class Indices:
    """Index arrays that every layer of a pass uses. They are uploaded once to each device."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self._arrays = arrays
        self._uploaded: dict[torch.device, list[Tensor]] = {}

    def on(self, device: torch.device) -> list[Tensor]:
        if device not in self._uploaded:
            self._uploaded[device] = [upload(array, device) for array in self._arrays]
        return self._uploaded[device]


class Download:
    """A tensor on its way to the host. Copies arrive in the order in which they were started."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrived = None
        if tensor.is_cuda:
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._copy.copy_(tensor, non_blocking=True)
            self._arrived = torch.cuda.current_stream(tensor.device).record_event()
        else:
            self._copy = tensor.to("cpu", non_blocking=tensor.device.type != "mps")

    def numpy(self) -> np.ndarray:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.numpy()
