"""Copies between the host and the device that never make the host wait, until it asks for a result."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], into: Tensor) -> Tensor:
    """Queue a copy. `values` may be changed at once: torch keeps the pinned staging copy until it is read."""
    source = torch.from_numpy(values)
    return into.copy_(source.pin_memory() if into.is_cuda else source, non_blocking=True)


def to_device(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    array = np.asarray(values, dtype)
    return upload(array, torch.empty_like(torch.from_numpy(array), device=device))


class Download:
    """A tensor on its way to the host. The device may overwrite the original with later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._arrived = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()
