"""The layout of 4-bit weights on a GPU, in which one instruction unpacks two weights and none moves between threads.

A row is cut into blocks, and a block into four planes of consecutive inputs. The i-th 16-bit word of a block holds
the i-th code of each plane. Two neighbouring words fill a register, so one shift and one mask give two neighbouring
weights, which is what a matrix instruction takes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.matrices import AnyMatrix, Encoding, Matrix, e2m1, int4_parameters

PLANES = 4
PAIR_DTYPES = {2: torch.int32, 4: torch.int64}
"""What holds two floats of so many bytes."""
_BLOCK_SIZES = (256, 128, 64)
_SLICE_WEIGHTS = 1 << 26  # Bounds the temporaries.


@dataclass(frozen=True)
class PlanarMatrix:
    """A matrix or a stack. Its groups are in the order in which a GEMM meets them: see `_by_word`."""

    weight: Tensor
    """[..., outputs, blocks * block size / 4] in int16."""
    parameters: Tensor
    """For integer codes, [..., groups, outputs] pairs in `dtype`: a weight is (code - 8) * first + second.

    For FP4 codes, [..., groups / 4, outputs] in int32. Each byte is the top of a positive float16, without its
    sign, and a weight is the code's value * that * 2 ** -14 * its output's scale. That holds the scales of MXFP4
    and of NVFP4 exactly, and takes one multiplication in either 16-bit dtype.
    """
    output_scales: Tensor | None
    """[..., outputs] in float32, for FP4 codes alone."""
    inputs: int
    group_size: int
    dtype: torch.dtype
    """The weights are unpacked to this."""
    bias: Tensor | None = None
    input_order: Tensor | None = None
    """As in `Matrix4Bit`."""

    @property
    def is_fp4(self) -> bool:
        return self.output_scales is not None

    @property
    def plane_size(self) -> int:
        return _plane_size(PLANES * self.weight.shape[-1])

    def dequantized(self) -> Tensor:
        """In float32, by input."""
        words = self.weight.unflatten(-1, (-1, self.plane_size))
        codes = torch.stack([words >> 4 * plane & 15 for plane in range(PLANES)], -2).flatten(-3)
        codes = codes.unflatten(-1, (-1, self.group_size))
        kind = torch.uint8 if self.is_fp4 else self.dtype
        stored = self.parameters.mT.contiguous().flatten().view(kind)
        stored = stored.view(*self.weight.shape[:-1], -1, 1 if self.is_fp4 else 2)
        by_group = stored[..., _by_word(codes.shape[-2], self.group_size, stored.device).argsort(), :]
        if self.output_scales is None:
            weight = (codes - 8) * by_group[..., :1].float() + by_group[..., 1:].float()
        else:
            scales = (by_group.to(torch.int16) << 7).view(torch.float16).float()
            weight = e2m1(codes) * (scales * 2**-14 * self.output_scales[..., None, None])
        weight = weight.flatten(-2)[..., : self.inputs]
        if self.input_order is None:
            return weight
        by_input = weight.new_zeros(*weight.shape[:-1], int(self.input_order.max()) + 1)
        return by_input.index_add_(-1, self.input_order, weight)

    def select(self, index: slice | int) -> PlanarMatrix:
        """Some outputs, or one expert of a stack."""
        return replace(
            self,
            weight=self.weight[index],
            parameters=self.parameters[index] if self.weight.ndim == 3 else self.parameters[:, index],
            output_scales=None if self.output_scales is None else self.output_scales[index],
            bias=None if self.bias is None else self.bias[index],
        )

    def rows(self, outputs: slice) -> Tensor:
        return self.select(outputs).dequantized()


GpuMatrix = Matrix | PlanarMatrix
GemmMatrix = AnyMatrix | PlanarMatrix
"""The references take any of these, and the Triton kernels what `arranged` returns."""


def arranged(matrix: AnyMatrix, dtype: torch.dtype) -> GpuMatrix:
    """As the Triton kernels read it. Neighbouring outputs' scales lie side by side."""
    if isinstance(matrix, Matrix):
        return matrix if matrix.scales is None else replace(matrix, scales=matrix.scales.mT.contiguous().mT)
    group_size = matrix.group_size // (2 if matrix.encoding is Encoding.NVFP4 else 1)
    stored = 2 * matrix.weight.shape[-1]
    padded = stored + -stored % _BLOCK_SIZES[-1]
    rows, step = matrix.weight.flatten(0, -2), max(_SLICE_WEIGHTS // padded, 1)
    words = rows.new_empty(len(rows), padded // PLANES, dtype=torch.int16)
    order = _by_word(padded // group_size, group_size, rows.device)
    parameters, output_scales = [], []
    all_parameters = functional.pad(matrix.parameters.flatten(0, -2), (0, (padded - stored) // group_size))
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        words[part] = _words(rows[part], matrix.group_size, padded)
        if matrix.encoding is Encoding.INT4:
            parameters.append(_pairs(all_parameters[part, order], dtype))
        else:
            scales, powers = _fp4_scales(all_parameters[part, order], matrix.encoding)
            parameters.append(scales)
            output_scales.append(powers)
    outputs = matrix.weight.shape[:-1]
    factors = torch.cat(output_scales).view(outputs) if output_scales else None
    return PlanarMatrix(
        words.view(*outputs, -1),
        torch.cat(parameters).view(*outputs, -1).mT.contiguous(),
        factors if factors is None or matrix.output_scales is None else factors * matrix.output_scales,
        matrix.inputs,
        group_size,
        dtype,
        matrix.bias,
        matrix.input_order,
    )


def _plane_size(padded_inputs: int) -> int:
    """Wide planes load best, and narrow ones spare padding: gpt-oss has 2,880 inputs."""
    return next(size for size in _BLOCK_SIZES if padded_inputs % size == 0) // PLANES


def _by_word(groups: int, group_size: int, device: torch.device) -> Tensor:
    """The groups' numbers, ordered by their first words, and then by plane."""
    in_plane = max(_plane_size(groups * group_size) // group_size, 1)
    return torch.arange(groups, device=device).view(-1, PLANES if in_plane > 1 else 1, in_plane).mT.flatten()


def _words(pairs: Tensor, group_size: int, padded: int) -> Tensor:
    """From rows of `Matrix4Bit.weight`."""
    pairs = pairs.unflatten(1, (-1, group_size // 2))
    codes = torch.cat([pairs & 15, pairs >> 4], 2).flatten(1)
    codes = functional.pad(codes, (0, padded - codes.shape[1]))
    first, second, third, fourth = codes.unflatten(1, (-1, PLANES, _plane_size(padded))).unbind(2)
    return torch.stack([first | second << 4, third | fourth << 4], -1).flatten(1).view(torch.int16)


def _pairs(parameters: Tensor, dtype: torch.dtype) -> Tensor:
    """Codes are centred, so that the offset is small, and so is the error of rounding it."""
    scales, zeros = int4_parameters(parameters)
    scales = scales.to(dtype)
    pairs = torch.stack([scales, ((8 - zeros) * scales).to(dtype)], -1)
    return pairs.flatten(1).view(PAIR_DTYPES[dtype.itemsize])


def _fp4_scales(parameters: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """Each row's scales as bytes, four to a word, and the power of two that they are relative to.

    A scale under 2 ** -29 of its row's largest is raised to that, which no float32 sum can show.
    """
    kind = torch.float8_e8m0fnu if encoding is Encoding.MXFP4 else torch.float8_e4m3fn
    scales = parameters.view(kind).float()
    powers = (scales.amax(1).view(torch.int32) & 0x7F800000).view(torch.float32).clamp_min(2**-126)
    halves = (scales / powers[:, None] * 2**15).clamp_min(2**-14).half()
    tops = (halves.view(torch.int16) >> 7).to(torch.uint8)
    return functional.pad(tops, (0, -tops.shape[1] % 4)).view(torch.int32), powers / 2
