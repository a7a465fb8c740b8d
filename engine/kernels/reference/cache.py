"""Writes to a layer's KV cache and reads from it, in torch. This defines the rounding of an FP8 cache."""

from __future__ import annotations

import torch
from torch import Tensor

from thinkgate.engine.kernels.types import FP8_CODES, FP8_MAX, LayerCache


def store(cache: LayerCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Each is [slots, KV heads, head size]. FP8 rounds to the nearest, saturates, and need not keep a NaN."""
    for memory, new, scale in (cache.keys, keys, cache.key_scale), (cache.values, values, cache.value_scale):
        memory[slots] = encoded(new, memory.dtype, scale)


def load(cache: LayerCache, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and the values of these slots."""
    keys = decoded(cache.keys.index_select(0, slots), cache.key_scale)
    return keys.to(dtype), decoded(cache.values.index_select(0, slots), cache.value_scale).to(dtype)


def encoded(values: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """As a cache of this dtype holds them."""
    if dtype != FP8_CODES:
        return values.to(dtype)
    return (values.float() * (1 / scale)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(FP8_CODES)


def decoded(stored: Tensor, scale: float) -> Tensor:
    return stored.view(torch.float8_e4m3fn).float() * scale if stored.dtype == FP8_CODES else stored
