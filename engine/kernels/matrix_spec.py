"""The format and the sizes of a matrix, without its tensors: what a GEMM's speed depends on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from thinkgate.engine.kernels.matrices import Matrix
from thinkgate.engine.kernels.planar import PAIR_DTYPES, PLANES, GpuMatrix, PlanarMatrix
from thinkgate.engine.kernels.types import RMSNorm


class Format(IntEnum):
    FLOATS = 0
    INT8 = 1
    FP8 = 2
    INT4 = 3
    FP4 = 4


def format_of(matrix: GpuMatrix) -> Format:
    if isinstance(matrix, PlanarMatrix):
        return Format.FP4 if matrix.is_fp4 else Format.INT4
    if matrix.scales is None:
        return Format.FLOATS
    return Format.INT8 if matrix.weight.dtype == torch.int8 else Format.FP8


def random_norm(size: int, dtype: torch.dtype, device: torch.device) -> RMSNorm:
    return RMSNorm(torch.randn(size, dtype=dtype, device=device), 1e-6)


@dataclass(frozen=True)
class MatrixSpec:
    format: Format
    dtype: torch.dtype
    """Of the inputs and the outputs."""
    outputs: int
    inputs: int
    group_size: int = 0
    """The inputs that share a scale, or 0 if a whole row does."""
    bias: bool = False
    experts: int = 0
    """0 for a single matrix."""

    @classmethod
    def of(cls, matrix: GpuMatrix, dtype: torch.dtype) -> MatrixSpec:
        *stack, outputs, inputs = matrix.weight.shape
        if isinstance(matrix, PlanarMatrix):
            inputs, group_size = matrix.inputs, matrix.group_size
        else:
            groups = 1 if matrix.scales is None else matrix.scales.shape[-1]
            group_size = inputs // groups if groups > 1 else 0
        return cls(format_of(matrix), dtype, outputs, inputs, group_size, matrix.bias is not None, *stack)

    def __str__(self) -> str:
        name = (
            str(self.dtype).removeprefix("torch.")
            if self.format is Format.FLOATS
            else self.format.name.lower()
        )
        return f"{f'{self.experts} x ' * bool(self.experts)}{self.outputs} x {self.inputs} {name}"

    @property
    def bits(self) -> int:
        """Of a weight."""
        if self.format is Format.FLOATS:
            return 8 * self.dtype.itemsize
        return 8 if self.format in (Format.INT8, Format.FP8) else 4

    @property
    def weight_bytes(self) -> int:
        """Of one matrix, without its scales."""
        return self.outputs * self.inputs * self.bits // 8

    @property
    def tolerance(self) -> float:
        """The relative error that a GEMM may have. Rounding its inputs to FP8 costs 0.03, and more in a gate."""
        return 0.1 if self.format is Format.FP8 else 0.03

    def random_inputs(self, tokens: int, device: torch.device) -> Tensor:
        return torch.randn(tokens, self.inputs, dtype=self.dtype, device=device)

    def random(self, device: torch.device) -> GpuMatrix:
        """A matrix whose outputs are about as large as its inputs. It takes no more memory than a real one."""
        outputs, size = [self.experts] * bool(self.experts) + [self.outputs], self.inputs**-0.5
        bias = torch.randn(outputs, dtype=self.dtype, device=device) if self.bias else None

        def empty(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        def scales(*shape: int, around: float, dtype: torch.dtype = torch.float32) -> Tensor:
            return empty(*shape, dtype=dtype).uniform_(0.5 * around, 1.5 * around)

        if self.format is Format.FLOATS:
            return Matrix(empty(*outputs, self.inputs, dtype=self.dtype).normal_(0, size), None, bias)
        if self.bits == 8:
            codes = empty(*outputs, self.inputs, dtype=torch.int8).random_(-127, 128)
            by_group = *outputs[:-1], self.inputs // (self.group_size or self.inputs), self.outputs
            if self.format is Format.INT8:
                return Matrix(codes, scales(*by_group, around=size / 64).mT, bias)
            # Without its exponent's top bit, an E4M3 float is under 2, and never NaN.
            codes = codes.bitwise_and_(~0x40).view(torch.float8_e4m3fn)
            return Matrix(codes, scales(*by_group, around=2 * size).mT, bias)

        block = max(self.group_size, 64)
        padded = math.ceil(self.inputs / block) * block
        words = empty(*outputs, padded // PLANES, dtype=torch.int16).random_(-(2**15), 2**15)
        groups, output_scales = padded // self.group_size, None
        if self.format is Format.INT4:
            pairs = scales(*outputs[:-1], groups, 2 * self.outputs, around=size / 4, dtype=self.dtype)
            parameters = pairs.view(PAIR_DTYPES[self.dtype.itemsize])
        else:
            tops = empty(*outputs[:-1], math.ceil(groups / 4), 4 * self.outputs, dtype=torch.uint8)
            parameters, output_scales = (
                tops.random_(224, 248).view(torch.int32),
                scales(*outputs, around=size / 4),
            )
        return PlanarMatrix(words, parameters, output_scales, self.inputs, self.group_size, self.dtype, bias)
