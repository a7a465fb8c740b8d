"""Copies between the host and the device that never make the host wait, until it asks for a result."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.platform import Platform


def upload(values: NDArray[Any], into: Tensor, platform: Platform) -> Tensor:
    """Queue a copy. `values` may be changed at once."""
    staging = platform.pinned(values.shape, into.dtype)
    staging.numpy()[...] = values
    return into.copy_(staging, non_blocking=True)


def to_device(values: Any, dtype: type[np.generic], platform: Platform) -> Tensor:
    array = np.asarray(values, dtype)
    into = torch.empty(array.shape, dtype=getattr(torch, dtype.__name__), device=platform.device)
    return upload(array, into, platform)


class Download:
    """A tensor on its way to the host. The device may overwrite the original with later work."""

    def __init__(self, tensor: Tensor, platform: Platform) -> None:
        self._copy = platform.pinned(tensor.shape, tensor.dtype)
        self._copy.copy_(tensor, non_blocking=True)
        self._await_arrival = platform.record_event()

    def wait(self) -> NDArray[Any]:
        self._await_arrival()
        return self._copy.numpy()
