"""How kernels write to an FP8 KV cache and read from it, with or without FP8 instructions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.types import FP8_CODES, FP8_MAX, LayerCache

_FP8_MAX = tl.constexpr(FP8_MAX)


def as_read(cache: LayerCache, gpu: Gpu) -> tuple[Tensor, Tensor, float]:
    """The keys and values as a kernel takes them, and what the results of `widened` must be multiplied by."""
    (keys, factor), (values, _) = readable(cache.keys, gpu), readable(cache.values, gpu)
    return keys, values, factor


def readable(memory: Tensor, gpu: Gpu) -> tuple[Tensor, float]:
    """`as_read`, for one tensor."""
    if memory.dtype != FP8_CODES:
        return memory, 1.0
    return (memory.view(torch.float8_e4m3fn), 1.0) if gpu.has_fp8 else (memory.view(torch.int8), 256.0)


@triton.jit
def widened(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.int8:
        # Moved into the places of a float16, whose exponent has one more bit, the code is its value / 256.
        stored = ((stored.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
    return stored.to(DTYPE)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, inverse_scale: tl.tensor) -> None:
    """Into a cache of any dtype. `reference/cache.py` defines the rounding."""
    if pointers.dtype.element_ty.primitive_bitwidth == 8:
        wide = values.to(tl.float32)
        magnitude = tl.minimum(tl.abs(wide) * inverse_scale, _FP8_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        # Adding 2^14 leaves a small value's last place at that of the subnormals, and rounds there.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
        codes = tl.where(magnitude < 1 / 64, subnormal, normal) | (
            (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
        )
        values = codes.to(tl.int8).to(pointers.dtype.element_ty, bitcast=True)
    tl.store(pointers, values, mask)
