"""Turns stored matrices into the fastest linear layer that the device has for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import Kernels, kernels_for
from thinkgate.engine.kernels.quantize import quantize
from thinkgate.engine.kernels.types import Fusion, Int4Matrix, Matrix, merged_bias
from thinkgate.engine.models.base import LoadOptions

_FEW_TOKENS = range(1, 65)


class Linear(Protocol):
    def __call__(self, inputs: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""

    def rows(self, outputs: Tensor) -> Tensor:
        """[count] to [count, inputs]: those outputs' weights, as an embedding reads them. Not for int4."""

    def quantized(self, scheme: Quantization) -> Linear:
        """A copy with rounded weights. Not for int4."""


def linear(parts: Sequence[Matrix], options: LoadOptions) -> Linear:
    """One layer whose outputs are those of `parts`, in turn."""
    kernels = kernels_for(options.device)
    layer: Linear
    if kernels.pack:
        layer = kernels.pack(parts, options.dtype)
    elif stays_fp8(matrix := merge(parts), options):
        layer = Fp8Linear(matrix, kernels)
    else:
        layer = DenseLinear(Matrix(matrix.dequantized().to(options.dtype), None, matrix.bias), kernels)
    return layer.quantized(options.quantization) if options.quantization else layer


@dataclass(frozen=True)
class DenseLinear:
    matrix: Matrix
    kernels: Kernels

    def __call__(self, inputs: Tensor) -> Tensor:
        weight = self.matrix.weight
        gemm = _blas_gemm if weight.is_cpu and weight.dtype == torch.float32 else functional.linear
        return gemm(inputs, weight, self.matrix.bias)

    def rows(self, outputs: Tensor) -> Tensor:
        return self.matrix.rows(outputs)

    def quantized(self, scheme: Quantization) -> Linear:
        return QuantizedLinear(quantize(self.matrix, scheme), self.kernels)


class Fp8Linear(DenseLinear):
    def __call__(self, inputs: Tensor) -> Tensor:
        assert self.kernels.fp8_gemm is not None
        return self.kernels.fp8_gemm(inputs, self.matrix)


@dataclass(frozen=True)
class QuantizedLinear:
    """int8 or int4 weights. Its inputs keep their precision."""

    matrix: Matrix | Int4Matrix
    kernels: Kernels

    def __call__(self, inputs: Tensor, fusion: Fusion | None = None) -> Tensor:
        return self.kernels.quantized_gemm(inputs, self.matrix, fusion or Fusion())

    def rows(self, outputs: Tensor) -> Tensor:
        assert isinstance(self.matrix, Matrix)
        return self.matrix.rows(outputs)

    def quantized(self, scheme: Quantization) -> Linear:
        assert isinstance(self.matrix, Matrix)
        return QuantizedLinear(quantize(self.matrix, scheme), self.kernels)


def stays_fp8(matrix: Matrix, options: LoadOptions) -> bool:
    """Whether the device can multiply by this matrix as it is stored. An FP8 instruction takes 32 inputs."""
    if matrix.scales is None or kernels_for(options.device).fp8_gemm is None:
        return False
    groups = matrix.scales.shape[-1]
    return groups == 1 or matrix.weight.shape[-1] // groups % 32 == 0


def merge(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix whose outputs are those of all, in turn."""
    if len(matrices) == 1:
        return matrices[0]
    bias = merged_bias(matrices)
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    if len(scales) == len(matrices):
        return Matrix(torch.cat([matrix.weight for matrix in matrices]), torch.cat(scales), bias)
    dtype = next(matrix.weight.dtype for matrix in matrices if matrix.scales is None)
    return Matrix(torch.cat([matrix.dequantized().to(dtype) for matrix in matrices]), None, bias)


def _blas_gemm(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens BLAS is up to twice as fast with the weights on the left."""
    if len(inputs) not in _FEW_TOKENS:
        return functional.linear(inputs, weight, bias)
    columns, parts = inputs.contiguous().T, math.gcd(len(weight), torch.get_num_threads())
    if len(inputs) == 1 and parts > 1:
        # BLAS may leave a matrix times a vector to one thread, but a batch of them is shared out.
        output = torch.bmm(weight.unflatten(0, (parts, -1)), columns.expand(parts, -1, -1)).view(1, -1)
    else:
        output = torch.mm(weight, columns).T.contiguous()
    return output if bias is None else output.add_(bias)
