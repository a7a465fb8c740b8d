"""Turns a stored matrix into the fastest product that the device has for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.operands import Fold, Matrix
from engine.kernels.suite import Kernels, kernels_for
from engine.models.interface import LoadOptions

Linear = Callable[[Tensor], Tensor]
"""[tokens, inputs] to [tokens, outputs]."""

_SMALLEST_PACKED = 1 << 19
"""A matrix with fewer weights stays in the CPU's cache, where oneDNN costs more to call than it saves."""


@dataclass(frozen=True)
class Int8Linear:
    """A draft's matrix, rounded to int8 with a scale for each output. Its inputs keep their precision."""

    matrix: Matrix
    kernels: Kernels

    def __call__(self, inputs: Tensor, fold: Fold | None = None) -> Tensor:
        return self.kernels.folded_product(inputs, self.matrix, fold or Fold())


def linear(matrix: Matrix, options: LoadOptions) -> Linear:
    kernels = kernels_for(options.device)
    if options.quantization == "int8":
        return Int8Linear(_to_int8(matrix), kernels)
    if kernels.fp8_product and stays_fp8(matrix, options):
        fp8_product = kernels.fp8_product
        return lambda inputs: fp8_product(inputs, matrix)
    weight = matrix.dequantized().to(options.dtype)
    packable = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if packable and weight.numel() >= _SMALLEST_PACKED:
        return _packed(weight, matrix.bias)
    return partial(functional.linear, weight=weight, bias=matrix.bias)


def stays_fp8(matrix: Matrix, options: LoadOptions) -> bool:
    """Whether the device can multiply by this matrix as it is stored. An FP8 instruction takes 32 inputs."""
    if matrix.scales is None or kernels_for(options.device).fp8_product is None:
        return False
    groups = matrix.scales.shape[-1]
    return groups == 1 or matrix.weight.shape[-1] // groups % 32 == 0


def _to_int8(matrix: Matrix) -> Matrix:
    weight = matrix.dequantized()
    scales = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / 127
    return Matrix((weight / scales).round_().to(torch.int8), scales, matrix.bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    """BLAS rearranges the weights on every call, which is most of the cost of a few tokens. Do it once."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, packed, bias, "none", [], "")
