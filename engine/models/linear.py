"""Turns a stored matrix into the fastest product that the device has for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.operands import Matrix
from engine.models.interface import LoadOptions

Linear = Callable[[Tensor], Tensor]
"""[tokens, inputs] to [tokens, outputs]."""

_SMALLEST_PACKED = 1 << 19
"""A matrix with fewer weights stays in the CPU's cache, where oneDNN costs more to call than it saves."""


def linear(matrix: Matrix, options: LoadOptions) -> Linear:
    weight = matrix.dequantized().to(options.dtype)
    packable = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if packable and weight.numel() >= _SMALLEST_PACKED:
        return _packed(weight, matrix.bias)
    return partial(functional.linear, weight=weight, bias=matrix.bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    """BLAS rearranges the weights on every call, which is most of the cost of a few tokens. Do it once."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, packed, bias, "none", [], "")
