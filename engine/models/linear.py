"""Turns a stored matrix into the fastest product that the device has for it."""

from __future__ import annotations

import math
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

_FEW_TOKENS = range(1, 65)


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
    product = _cpu_product if weight.is_cpu and weight.dtype == torch.float32 else functional.linear
    return partial(product, weight=weight, bias=matrix.bias)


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


def _cpu_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens BLAS is up to twice as fast with the weights on the left."""
    if len(inputs) not in _FEW_TOKENS or inputs.dim() != 2:
        return functional.linear(inputs, weight, bias)
    columns, parts = inputs.contiguous().T, math.gcd(len(weight), torch.get_num_threads())
    if len(inputs) == 1 and parts > 1:
        # BLAS may leave a matrix times a vector to one thread, but a batch of them is shared out.
        output = torch.bmm(weight.unflatten(0, (parts, -1)), columns.expand(parts, -1, -1)).view(1, -1)
    else:
        output = torch.mm(weight, columns).T.contiguous()
    return output if bias is None else output.add_(bias)
