"""Loads tiles of weights in any format, as floats. `dequantized` of each kind of matrix defines the result.

A GEMM for a few tokens is bound by the instructions that unpack its weights, so 16-bit floats are made in inline
PTX, two to an instruction, with no conversion instructions. Plain Triton gives the same bits, for float32 and for
the interpreter. `python -m benchmarks.gemm_instructions` counts the instructions.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu import ptx
from thinkgate.engine.kernels.gpu.unpack_ptx import unpacking_ptx
from thinkgate.engine.kernels.matrix_spec import Format, format_of
from thinkgate.engine.kernels.planar import GpuMatrix, PlanarMatrix

FLOATS, INT8, FP8, INT4, FP4 = (tl.constexpr(int(each)) for each in Format)
_UNPACKED_OUTPUTS, _UNPACKED_INPUTS = 16, 256


class Weights(NamedTuple):
    """A matrix as kernels take it."""

    values: Tensor
    """[..., outputs, row]. FP8 is given as int8."""
    parameters: Tensor | None
    """[..., groups, outputs], where scales differ along a row."""
    scales: Tensor | None
    """[..., outputs]"""
    format: int
    group_size: int
    plane_size: int

    @classmethod
    def of(cls, matrix: GpuMatrix) -> Weights:
        kind = int(format_of(matrix))
        if isinstance(matrix, PlanarMatrix):
            tensors = matrix.weight, matrix.parameters, matrix.output_scales
            return cls(*tensors, kind, matrix.group_size, matrix.plane_size)
        if matrix.scales is None:
            return cls(matrix.weight.contiguous(), None, None, kind, 0, 0)
        values, scales = matrix.weight.contiguous().view(torch.int8), matrix.scales.mT.contiguous()
        groups = scales.shape[-2]
        if groups == 1:
            return cls(values, None, scales, kind, 0, 0)
        return cls(values, scales, None, kind, values.shape[-1] // groups, 0)

    def ptx(self, dtype: torch.dtype) -> str:
        """The argument PTX of `as_floats`."""
        return unpacking_ptx(Format(self.format), dtype) if ptx.HAS_PTX else ""


def unpacked(matrix: GpuMatrix, inputs: int, outputs: range, dtype: torch.dtype) -> Tensor:
    """Some outputs' weights, as [outputs, inputs] in `dtype`."""
    weights = Weights.of(matrix)
    result = weights.values.new_empty(len(outputs), inputs, dtype=dtype)
    _unpack[(triton.cdiv(len(outputs), _UNPACKED_OUTPUTS), triton.cdiv(inputs, _UNPACKED_INPUTS))](
        weights.values, weights.parameters, weights.scales, result,
        outputs.start, outputs.stop, *weights.values.shape, inputs,
        weights.format, weights.group_size, weights.plane_size, _UNPACKED_OUTPUTS, _UNPACKED_INPUTS, weights.ptx(dtype),
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["first", "stop"])
def _unpack(
    weight: tl.tensor, parameters: tl.tensor, scales: tl.tensor, result: tl.tensor,
    first: tl.tensor, stop: tl.tensor, width: tl.tensor, row_size: tl.tensor, depth: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, PLANE: tl.constexpr,
    OUTPUTS: tl.constexpr, STEP: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = result.dtype.element_ty
    outputs, start = first + tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * STEP
    sources = tl.minimum(outputs, stop - 1)
    stored = load_stored(
        weight + sources.to(tl.int64)[:, None] * row_size, start, row_size, STEP, PLANE, True
    )
    for plane in tl.static_range(4 if PLANE else 1):
        columns = input_columns(start, plane, STEP, PLANE)[None, :]
        values = as_floats(
            stored, parameters, sources, width, row_size, start, plane, FORMAT, GROUP, PLANE, DTYPE, True, PTX
        ).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + sources)[:, None]
        elif not PLANE:
            values *= tl.load(parameters + columns // GROUP * width + sources[:, None], columns < depth, 0.0)
        rows = (outputs - first).to(tl.int64)[:, None]
        tl.store(result + rows * depth + columns, values, (outputs < stop)[:, None] & (columns < depth))


@triton.jit
def load_stored(
    rows: tl.tensor, start: tl.tensor, row_size: tl.tensor,
    STEP: tl.constexpr, PLANE: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What holds the weights of STEP inputs from `start` on. `rows` is [outputs, 1], and points to each one's first."""
    PACKED: tl.constexpr = 4 if PLANE else 1
    places = tl.multiple_of(start // PACKED, STEP // PACKED) + tl.arange(0, STEP // PACKED)[None, :]
    return tl.load(rows + places, places < row_size, 0.0) if RAGGED else tl.load(rows + places)


@triton.jit
def input_columns(
    start: tl.tensor, INDEX: tl.constexpr, STEP: tl.constexpr, PLANE: tl.constexpr
) -> tl.tensor:
    """The inputs that meet one plane of `load_stored`. Weights of 8 or 16 bits are all in one plane."""
    if not PLANE:
        columns = start + tl.arange(0, STEP)
    elif STEP <= 4 * PLANE:
        first = start if STEP == 4 * PLANE else start // (4 * PLANE) * (4 * PLANE) + start % (4 * PLANE) // 4
        columns = tl.multiple_of(first, STEP // 4) + INDEX * PLANE + tl.arange(0, STEP // 4)
    else:
        words = tl.arange(0, STEP // 4)
        columns = start + words // PLANE * (4 * PLANE) + INDEX * PLANE + words % PLANE
        columns = tl.max_contiguous(tl.multiple_of(columns, PLANE), PLANE)
    return columns


@triton.jit
def as_floats(
    stored: tl.tensor, parameters: tl.tensor, outputs: tl.tensor, width: tl.tensor, row_size: tl.tensor,
    start: tl.tensor, INDEX: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, PLANE: tl.constexpr,
    DTYPE: tl.constexpr, RAGGED: tl.constexpr, PTX: tl.constexpr, PAIRS: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """One plane of `load_stored`. The scales of outputs, and those of FP8's groups, are left to the caller.

    PAIRS says that a thread gets neighbouring bytes two at a time, not four. It changes only the speed.
    """
    if FORMAT == FLOATS:
        values = stored
    elif PLANE:
        WORDS: tl.constexpr = stored.shape[1]
        found = _parameters(
            parameters, outputs, width, row_size, start // 4, INDEX, WORDS, FORMAT, GROUP, PLANE, RAGGED
        )
        if FORMAT == INT4:
            values = _from_int4(stored, found, INDEX, DTYPE, PTX)
        else:
            values = _from_fp4(stored, found, INDEX, DTYPE, PTX)
    elif PTX != "":
        values = (
            _run(PTX, 1, "=r,h", [stored], DTYPE, 2) if PAIRS else _run(PTX, 0, "=r,=r,r", [stored], DTYPE, 4)
        )
    elif FORMAT == INT8:
        values = stored.to(DTYPE)
    else:
        bits = stored.to(tl.uint8, bitcast=True).to(tl.uint16)
        values = (_half((bits & 127) << 7 | (bits & 128) << 8) * 2**8).to(DTYPE)
    return values


@triton.jit
def _parameters(
    parameters: tl.tensor, outputs: tl.tensor, width: tl.tensor, row_size: tl.tensor, first_word: tl.tensor,
    INDEX: tl.constexpr, WORDS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, PLANE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, runs]: the pair or the byte of each run of words that has one group in this plane."""
    RUN: tl.constexpr = min(GROUP, PLANE)
    SHARING: tl.constexpr = GROUP // RUN  # The planes that one group spans.
    runs = first_word // RUN + tl.arange(0, max(WORDS // RUN, 1))[None, :]
    groups = runs * (4 // SHARING) + INDEX // SHARING
    places = groups if FORMAT == INT4 else runs // SHARING
    pointers = parameters + places * width + outputs[:, None]
    found = tl.load(pointers, runs * RUN < row_size, 0) if RAGGED else tl.load(pointers)
    if FORMAT == FP4:
        found = found >> 8 * (groups % 4 if SHARING > 1 else INDEX) & 255
    return found


@triton.jit
def _for_each_word(by_run: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    OUTPUTS: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    if RUNS > 1:
        by_run = tl.broadcast_to(by_run[:, :, None], [OUTPUTS, RUNS, WORDS // RUNS]).reshape(OUTPUTS, WORDS)
    return by_run


@triton.jit
def _from_int4(
    words: tl.tensor, pairs: tl.tensor, INDEX: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    HALF: tl.constexpr = tl.int16 if BITS == 16 else tl.int32
    pairs = _for_each_word(pairs, words.shape[1])
    scales, offsets = pairs.to(HALF), (pairs >> BITS).to(HALF)
    if PTX != "":
        values = _run(PTX, INDEX, "=r,r,r,r", [words, scales, offsets], DTYPE, 2)
    else:
        values = ((words >> 4 * INDEX & 15) - 8).to(tl.float32) * scales.to(DTYPE, bitcast=True).to(
            tl.float32
        )
        values = (values + offsets.to(DTYPE, bitcast=True).to(tl.float32)).to(DTYPE)
    return values


@triton.jit
def _from_fp4(
    words: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    scales = _for_each_word(scales, words.shape[1])
    if PTX != "":
        # A code put into a bfloat16 is 2 ** 112 times smaller than in a float16, and this scale that much larger.
        scales = (scales << 4 | 0x7000 if tl.bfloat16 == DTYPE else scales << 7).to(tl.int16)
        values = _run(PTX, INDEX, "=r,r,r", [words, scales], DTYPE, 2)
    else:
        codes = words >> 4 * INDEX
        values = (_half((codes & 7) << 9 | (codes & 8) << 12) * _half(scales << 7)).to(DTYPE)
    return values


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    """The float16 with these bits, in float32. Its subnormals line up with those of the narrower floats."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _run(
    PTX: tl.constexpr, INDEX: tl.constexpr, REGISTERS: tl.constexpr, operands: tl.tuple,
    DTYPE: tl.constexpr, PACK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return tl.inline_asm_elementwise(
        _line(PTX, INDEX), REGISTERS, operands, tl.bfloat16 if DTYPE.is_bf16() else tl.float16, True, PACK
    )


@triton.constexpr_function
def _line(text: str, index: int) -> str:
    return text.splitlines()[index]
