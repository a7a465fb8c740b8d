"""Rounds a matrix to 8 or 4 bits, in torch. A GPU runs this, and it defines what the C quantizer computes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.matrices import INT4_GROUP_SIZE, AnyMatrix, Matrix, Matrix4Bit, int4_parameters

_REFITS = 3
_TINY = 1e-12
_SLICE_WEIGHTS = 1 << 24  # Bounds the float32 temporaries.


def quantize(matrix: Matrix, scheme: Quantization) -> AnyMatrix:
    outputs, inputs = matrix.weight.shape
    step, rounded = max(_SLICE_WEIGHTS // inputs, 1), _to_int8 if scheme == "int8" else _to_int4
    slices = [rounded(matrix.rows(slice(first, first + step)).float()) for first in range(0, outputs, step)]
    weight, parameters = map(torch.cat, zip(*slices, strict=True))
    if scheme == "int8":
        return Matrix(weight, parameters, matrix.bias)
    return Matrix4Bit(weight, parameters, inputs, matrix.bias)


def _to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1, keepdim=True).clamp_min(_TINY) / 127
    return (weight / scales).round_().to(torch.int8), scales


def _to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = functional.pad(weight, (0, -weight.shape[1] % INT4_GROUP_SIZE)).unflatten(
        1, (-1, INT4_GROUP_SIZE)
    )
    scales, zeros = _fit_int4(groups)
    parameters = scales.view(torch.int32) & ~0xFF | (zeros * 16).round().int()
    low, high = _levels(groups, *int4_parameters(parameters)).to(torch.uint8).chunk(2, -1)
    return (low | high << 4).flatten(1), parameters[..., 0]


def _fit_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero point: from its range, then by least squares on the levels that those give."""
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    scales = ((high - low) / 15).clamp_min(_TINY)
    zeros, total, size = -low / scales, groups.sum(-1, keepdim=True), groups.shape[-1]
    for _ in range(_REFITS):
        levels = _levels(groups, scales, zeros)
        sums, squares, products = (
            each.sum(-1, keepdim=True) for each in (levels, levels**2, levels * groups)
        )
        spread = size * squares - sums**2
        fitted = (size * products - sums * total) / spread.clamp_min(1)
        fitted_zeros = (sums - total / fitted.clamp_min(_TINY)) / size
        usable = (spread > 0) & (fitted > _TINY) & (fitted_zeros >= 0) & (fitted_zeros <= 15)
        scales, zeros = fitted.where(usable, scales), fitted_zeros.where(usable, zeros)
    return scales, zeros


def _levels(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (groups / scales + zeros).clamp_(0, 15).round_()
