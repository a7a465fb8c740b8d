"""Turns stored matrices into the fastest linear layer that the device has for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import Kernels, kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix, Matrix4Bit, merge, same_layout
from thinkgate.engine.kernels.quantize import quantize
from thinkgate.engine.kernels.types import Fusion
from thinkgate.engine.modeling.base import LoadOptions

_FEW_TOKENS = range(1, 65)


class Linear(Protocol):
    def __call__(self, inputs: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""

    def rows(self, outputs: Tensor) -> Tensor:
        """[count] to [count, inputs]: those outputs' weights, as an embedding reads them. Not for 4-bit weights."""

    def quantized(self, scheme: Quantization) -> Linear:
        """A copy with rounded weights. Those that have 4 bits already are shared."""


def linear(parts: Sequence[AnyMatrix], options: LoadOptions) -> Linear:
    """One layer whose outputs are those of `parts`, in turn."""
    kernels, first = kernels_for(options.device), parts[0]
    layer: Linear
    if not same_layout(parts):
        return JoinedLinear([linear([part], options) for part in parts])
    if isinstance(first, Matrix4Bit) and first.input_order is not None:
        by_column = replace(cast(Matrix4Bit, merge(parts)), input_order=None)
        return JoinedLinear([linear([by_column], options)], first.input_order)
    if kernels.pack:
        layer = kernels.pack(parts, options.dtype)
    elif isinstance(matrix := merge(parts), Matrix4Bit):
        layer = QuantizedLinear(matrix, kernels)
    elif stays_fp8(matrix, options):
        layer = Fp8Linear(matrix, kernels)
    else:
        layer = DenseLinear(widened(matrix, options), kernels)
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
    """int8 or 4-bit weights. Its inputs keep their precision."""

    matrix: AnyMatrix
    kernels: Kernels

    def __call__(self, inputs: Tensor, fusion: Fusion | None = None) -> Tensor:
        return self.kernels.quantized_gemm(inputs, self.matrix, fusion or Fusion())

    def rows(self, outputs: Tensor) -> Tensor:
        assert isinstance(self.matrix, Matrix)
        return self.matrix.rows(outputs)

    def quantized(self, scheme: Quantization) -> Linear:
        if isinstance(self.matrix, Matrix4Bit):
            return self
        return QuantizedLinear(quantize(self.matrix, scheme), self.kernels)


@dataclass(frozen=True)
class JoinedLinear:
    """Layers side by side that cannot share a GEMM, or one whose inputs are gathered first."""

    layers: list[Linear]
    input_order: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs if self.input_order is None else inputs.index_select(1, self.input_order)
        outputs = [layer(inputs) for layer in self.layers]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def rows(self, outputs: Tensor) -> Tensor:
        raise TypeError("An embedding is one matrix of floats or int8.")

    def quantized(self, scheme: Quantization) -> Linear:
        return replace(self, layers=[layer.quantized(scheme) for layer in self.layers])


def stays_fp8(matrix: Matrix, options: LoadOptions) -> bool:
    """Whether the device can multiply by this matrix as it is stored. An FP8 instruction takes 32 inputs."""
    if matrix.scales is None or kernels_for(options.device).fp8_gemm is None:
        return False
    groups = matrix.scales.shape[-1]
    return groups == 1 or matrix.weight.shape[-1] // groups % 32 == 0


def widened(matrix: AnyMatrix, options: LoadOptions) -> Matrix:
    return Matrix(matrix.dequantized().to(options.dtype), None, matrix.bias)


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
