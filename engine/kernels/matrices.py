"""Weight matrices as the GEMMs take them: in floats, in 8 bits with scales, or in 4 bits.

Each may also be a stack, with a first dimension for the experts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

INT4_GROUP_SIZE = 64
"""Of `--quantization int4`. A checkpoint's own groups are of 32, 64 or 128."""
FP4_GROUP_SIZE = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    """[..., outputs, inputs]"""
    scales: Tensor | None = None
    """[..., outputs, groups] in float32, for 8-bit weights: each is for an equal run of inputs."""
    bias: Tensor | None = None

    def dequantized(self) -> Tensor:
        if self.scales is None:
            return self.weight
        groups = self.weight.float().unflatten(-1, (self.scales.shape[-1], -1))
        return (groups * self.scales[..., None]).flatten(-2)

    def select(self, index: Tensor | slice | int) -> Matrix:
        """Some outputs, or one expert of a stack."""
        return Matrix(self.weight[index], _at(self.scales, index), _at(self.bias, index))

    def rows(self, outputs: Tensor | slice) -> Tensor:
        """Those outputs' weights, dequantized."""
        return Matrix(self.weight[outputs], _at(self.scales, outputs)).dequantized()


class Encoding(IntEnum):
    """What a 4-bit code means, and what `Matrix4Bit.parameters` holds for each group."""

    INT4 = 1
    """(code - zero point) * scale. One int32: a float32 scale, whose lowest byte is the zero point in sixteenths."""
    MXFP4 = 2
    """An E2M1 float times a scale. One uint8: the scale as an E8M0 float."""
    NVFP4 = 3
    """An E2M1 float times a scale. Two uint8: the scale of each half of the group, as E4M3 floats."""


@dataclass(frozen=True)
class Matrix4Bit:
    weight: Tensor
    """[..., outputs, groups * group size / 2] in uint8: low nibbles hold a group's first half."""
    parameters: Tensor
    """[..., outputs, groups], or twice as many for NVFP4."""
    inputs: int
    """The number of columns. The last group is padded past these."""
    bias: Tensor | None = None
    encoding: Encoding = Encoding.INT4
    output_scales: Tensor | None = None
    """[..., outputs] in float32: one more factor, for NVFP4."""
    input_order: Tensor | None = None
    """[columns]: the input that each column meets, where the groups are not runs of inputs."""

    @property
    def group_size(self) -> int:
        if self.encoding is not Encoding.INT4:
            return FP4_GROUP_SIZE
        return 2 * self.weight.shape[-1] // self.parameters.shape[-1]

    def dequantized(self) -> Tensor:
        """In float32, by input."""
        pairs = self.weight.unflatten(-1, (-1, self.group_size // 2))
        codes = (
            torch.cat([pairs & 15, pairs >> 4], -1).flatten(-2).unflatten(-1, (self.parameters.shape[-1], -1))
        )
        if self.encoding is Encoding.INT4:
            scales, zeros = int4_parameters(self.parameters[..., None])
            weight = (codes - zeros) * scales
        else:
            kind = torch.float8_e8m0fnu if self.encoding is Encoding.MXFP4 else torch.float8_e4m3fn
            weight = e2m1(codes) * self.parameters.view(kind).float()[..., None]
        weight = weight.flatten(-2)[..., : self.inputs]
        if self.output_scales is not None:
            weight = weight * self.output_scales[..., None]
        if self.input_order is None:
            return weight
        by_input = weight.new_zeros(*weight.shape[:-1], int(self.input_order.max()) + 1)
        return by_input.index_add_(-1, self.input_order, weight)

    def select(self, index: Tensor | slice | int) -> Matrix4Bit:
        """Some outputs, or one expert of a stack."""
        return replace(
            self,
            weight=self.weight[index],
            parameters=self.parameters[index],
            bias=_at(self.bias, index),
            output_scales=_at(self.output_scales, index),
        )

    def rows(self, outputs: Tensor | slice) -> Tensor:
        return self.select(outputs).dequantized()


AnyMatrix = Matrix | Matrix4Bit


def e2m1(codes: Tensor) -> Tensor:
    """The values of FP4 codes."""
    return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=codes.device)[codes.int()]


def int4_parameters(parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and the zero points."""
    return (parameters & ~0xFF).view(torch.float32), (parameters & 0xFF) / 16


def same_layout(matrices: Sequence[AnyMatrix]) -> bool:
    """Whether `merge` and `stack` take these."""

    def layout(matrix: AnyMatrix) -> object:
        if isinstance(matrix, Matrix):
            return None if matrix.scales is None else matrix.scales.shape[-1]
        order = None if matrix.input_order is None else matrix.input_order.tolist()
        return matrix.encoding, matrix.group_size, order

    first = layout(matrices[0])
    return all(layout(matrix) == first for matrix in matrices[1:])


def merge(matrices: Sequence[AnyMatrix]) -> AnyMatrix:
    """One matrix whose outputs are those of all, in turn."""
    return matrices[0] if len(matrices) == 1 else _joined(matrices, torch.cat)


def stack(matrices: Sequence[AnyMatrix]) -> AnyMatrix:
    return _joined(matrices, torch.stack)


def merged_bias(
    matrices: Sequence[AnyMatrix], join: Callable[[list[Tensor]], Tensor] = torch.cat
) -> Tensor | None:
    """For the outputs of all, in turn."""
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    if not biases:
        return None
    zeros = biases[0].new_zeros
    return join([zeros(len(each.weight)) if each.bias is None else each.bias for each in matrices])


def _joined(matrices: Sequence[AnyMatrix], join: Callable[[list[Tensor]], Tensor]) -> AnyMatrix:
    first = matrices[0]
    names = ("weight", "scales") if isinstance(first, Matrix) else ("weight", "parameters", "output_scales")
    present = [name for name in names if getattr(first, name) is not None]
    tensors = {name: join([getattr(matrix, name) for matrix in matrices]) for name in present}
    return replace(first, bias=merged_bias(matrices, join), **tensors)  # type: ignore[arg-type]


def _at(tensor: Tensor | None, index: Tensor | slice | int) -> Tensor | None:
    return None if tensor is None else tensor[index]
