"""Turns stored matrices into the fastest linear layer that the device has for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import Kernels, kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix, Matrix4Bit, merge, same_layout
from thinkgate.engine.kernels.planar import GemmMatrix
from thinkgate.engine.kernels.quantize import quantize
from thinkgate.engine.kernels.types import Launch
from thinkgate.engine.modeling.base import LoadOptions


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
    else:
        matrix = merge(parts)
        matrix = matrix if stays_packed(matrix, options) else widened(matrix, options)
        layer = GemmLinear(kernels.arrange(matrix, options.dtype), kernels, options.dtype)
    return layer.quantized(options.quantization) if options.quantization else layer


@dataclass(frozen=True)
class GemmLinear:
    """One matrix, in any format, for `Kernels.gemm`."""

    matrix: GemmMatrix
    kernels: Kernels
    dtype: torch.dtype

    def __call__(self, inputs: Tensor, gated: bool = False) -> Tensor:
        return self.kernels.gemm(inputs, self.matrix, gated, Launch.IN_TURN)

    def rows(self, outputs: Tensor) -> Tensor:
        assert isinstance(self.matrix, Matrix)
        return self.matrix.rows(outputs)

    def quantized(self, scheme: Quantization) -> Linear:
        if not isinstance(self.matrix, Matrix):
            return self
        return replace(self, matrix=self.kernels.arrange(quantize(self.matrix, scheme), self.dtype))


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


def stays_packed(matrix: AnyMatrix, options: LoadOptions) -> bool:
    """Whether the device can multiply by this quantized matrix as it is stored. An FP8 instruction takes 32 inputs."""
    if isinstance(matrix, Matrix4Bit):
        return True
    if matrix.scales is None or not kernels_for(options.device).has_fp8:
        return False
    groups = matrix.scales.shape[-1]
    return groups == 1 or matrix.weight.shape[-1] // groups % 32 == 0


def widened(matrix: AnyMatrix, options: LoadOptions) -> Matrix:
    return Matrix(matrix.dequantized().to(options.dtype), None, matrix.bias)
