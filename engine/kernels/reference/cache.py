"""Writes to a layer's KV cache and reads from it, in torch. This defines the rounding of an FP8 cache."""

from __future__ import annotations

import torch
from torch import Tensor

from thinkgate.engine.kernels.types import FP8_CODES, FP8_MAX, LayerCache


def store(cache: LayerCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Each is [slots, KV heads, head size]. FP8 rounds to the nearest, saturates, and need not keep a NaN."""
    for memory, new, scale in (cache.keys, keys, cache.key_scale), (cache.values, values, cache.value_scale):
        if memory.dtype == FP8_CODES:
            new = (new.float() * (1 / scale)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(FP8_CODES)
        memory[slots] = new.to(memory.dtype)


def load(cache: LayerCache, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and the values of these slots."""

    def read(memory: Tensor, scale: float) -> Tensor:
        found = memory.index_select(0, slots)
        return (found.view(torch.float8_e4m3fn).float() * scale if found.dtype == FP8_CODES else found).to(
            dtype
        )

    return read(cache.keys, cache.key_scale), read(cache.values, cache.value_scale)
