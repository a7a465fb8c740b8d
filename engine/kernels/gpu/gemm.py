"""The GEMMs that cuBLAS lacks: with FP8 scales by block, and with an expert chosen for each row.

For FP8 weights the inputs are rounded to FP8 too, with a scale for each token and each group of the weights'
inputs. `reference/gemm.py` defines that result.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.four_bit import load_4bit
from thinkgate.engine.kernels.gpu.hardware import grouped_4bit_tile, grouped_tile
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix4Bit
from thinkgate.engine.kernels.reference.gemm import FP8_LARGEST

_FP8_LARGEST = tl.constexpr(FP8_LARGEST)


@dataclass(frozen=True)
class Routes:
    """Which rows each expert serves. A token has a row for each expert that it chose."""

    counts: Tensor
    """[experts]"""
    rows: Tensor
    """[experts, capacity], each filled up to its count."""
    output: Tensor
    """[rows, outputs]. A row that no expert serves is left as it is."""


def gemm(inputs: Tensor, matrix: AnyMatrix, routes: Routes | None = None) -> Tensor:
    """[tokens, inputs] to [tokens, outputs]. With routes, [tokens or rows, inputs] to their output."""
    out_features = matrix.weight.shape[-2]
    experts, capacity = routes.rows.shape if routes else (1, len(inputs))
    output = routes.output if routes else inputs.new_empty(len(inputs), out_features)
    inputs, rows = inputs.contiguous(), len(output)
    scales = input_scales = output_scales = None
    groups, encoding = 1, 0
    if isinstance(matrix, Matrix4Bit):
        inputs = inputs if matrix.input_order is None else inputs.index_select(1, matrix.input_order)
        scales, output_scales, encoding = matrix.parameters, matrix.output_scales, int(matrix.encoding)
        tile, group_size = grouped_4bit_tile(rows / experts, inputs.element_size()), matrix.group_size
        step = max(tile.depth, group_size)
    else:
        if matrix.scales is not None:
            scales, groups = matrix.scales, matrix.scales.shape[-1]
            inputs, input_scales = _to_fp8(inputs, groups)
        tile, group_size = grouped_tile(rows / experts, inputs.element_size()), inputs.shape[1] // groups
        step = tile.depth if groups == 1 else math.gcd(tile.depth, group_size)
    # Each expert in use may leave one tile part empty.
    tiles = min(rows, experts + rows // tile.rows) if routes else triton.cdiv(rows, tile.rows)
    _gemm[(tiles, triton.cdiv(out_features, tile.columns))](
        inputs, input_scales, matrix.weight, scales, output_scales, matrix.bias, output,
        routes and routes.counts, routes and routes.rows, capacity, rows // len(inputs), out_features,
        inputs.shape[1], group_size, encoding, experts, triton.next_power_of_2(experts),
        tile.rows, tile.columns, step, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["capacity", "rows_per_input"])
def _gemm(
    inputs: tl.tensor, input_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, output_scales: tl.tensor,
    bias: tl.tensor, output: tl.tensor, counts: tl.tensor, routed: tl.tensor,
    capacity: tl.tensor, rows_per_input: tl.tensor, out_features: tl.tensor,
    IN_FEATURES: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    TILE: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Weights are the left operand: Hopper's matrix instruction wants 64 rows there, and tokens may be few."""
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_rows = tl.minimum(outputs, out_features - 1).to(tl.int64)
    if counts is None:
        rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
        used = rows < capacity
    else:
        expert, first, count = _find_tile(counts, EXPERTS, PADDED_EXPERTS, TILE)
        if first >= count:
            return
        used = first + tl.arange(0, TILE) < count
        rows = tl.load(routed + expert * capacity + first + tl.arange(0, TILE), used, 0)
        weight_rows += expert.to(tl.int64) * out_features
    sources = tl.where(used, rows // rows_per_input, 0).to(tl.int64)

    total = tl.zeros([OUTPUTS, TILE], tl.float32)
    for start in range(0, IN_FEATURES, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = columns < IN_FEATURES
        if ENCODING:
            left = load_4bit(weight, scales, weight_rows, start, IN_FEATURES, STEP, GROUP, ENCODING)
        else:
            left = tl.load(weight + weight_rows[:, None] * IN_FEATURES + columns, inside, 0.0)
        right = tl.trans(tl.load(inputs + sources[:, None] * IN_FEATURES + columns, inside, 0.0))
        if input_scales is None:
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        else:
            # Adding each step in float32 also makes up for the short accumulator of FP8 tensor cores.
            group = start // GROUP
            left_scales = tl.load(scales + weight_rows * (IN_FEATURES // GROUP) + group)
            right_scales = tl.load(input_scales + sources * (IN_FEATURES // GROUP) + group)
            total += tl.dot(left, right) * left_scales[:, None] * right_scales[None, :]
    if output_scales is not None:
        total *= tl.load(output_scales + weight_rows)[:, None]
    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)[:, None]
    offsets = rows.to(tl.int64)[None, :] * out_features + outputs[:, None]
    tl.store(output + offsets, total, used[None, :] & (outputs < out_features)[:, None])


@triton.jit
def _find_tile(
    counts: tl.tensor, EXPERTS: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """This program's expert, its first entry in that expert's list, and the list's length."""
    experts = tl.arange(0, PADDED)
    lengths = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(lengths, TILE)
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    first = (tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))) * TILE
    return expert, first, tl.sum(tl.where(experts == expert, lengths, 0))


def _to_fp8(inputs: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    rounded = torch.empty_like(inputs, dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty(len(inputs), groups, dtype=torch.float32)
    run = inputs.shape[1] // groups
    padded = triton.next_power_of_2(run)
    runs = max(2048 // padded, 1)
    _round_to_fp8[(triton.cdiv(scales.numel(), runs),)](
        inputs, rounded, scales, scales.numel(), run, padded, runs, num_warps=4 if padded <= 4096 else 16
    )
    return rounded, scales


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(
    inputs: tl.tensor, rounded: tl.tensor, scales: tl.tensor, count: tl.tensor,
    RUN: tl.constexpr, PADDED: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    runs, columns = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS), tl.arange(0, PADDED)[None, :]
    offsets, inside = runs[:, None] * RUN + columns, (runs < count)[:, None] & (columns < RUN)
    values = tl.load(inputs + offsets, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / _FP8_LARGEST
    tl.store(rounded + offsets, (values / scale[:, None]).to(tl.float8e4nv), inside)
    tl.store(scales + runs, scale, runs < count)
