"""The matrix products that cuBLAS lacks: with FP8 scales by block, and with an expert chosen for each line.

For FP8 weights the inputs are rounded to FP8 too, with a scale for each token and each group of the weights'
inputs. `products_twin` defines that result.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.cards import grouped_tile
from thinkgate.engine.kernels.reference.gemm import FP8_LARGEST
from thinkgate.engine.kernels.types import Matrix

_FP8_LARGEST = tl.constexpr(FP8_LARGEST)


@dataclass(frozen=True)
class Routes:
    """Which lines each expert serves. A line is token * experts for each token + the choice's rank."""

    counts: Tensor
    """[experts]"""
    lines: Tensor
    """[experts, tokens], each filled up to its count."""
    per_token: int


def product(inputs: Tensor, matrix: Matrix, routes: Routes | None = None) -> Tensor:
    """[tokens, inputs] to [tokens, outputs]. With routes, [tokens or lines, inputs] to [lines, outputs]."""
    height, width = matrix.weight.shape[-2:]
    experts, tokens = routes.lines.shape if routes else (1, len(inputs))
    lines = tokens * routes.per_token if routes else tokens
    output = inputs.new_empty(lines, height)
    inputs, input_scales, groups = inputs.contiguous(), None, 1
    if matrix.scales is not None:
        groups = matrix.scales.shape[-1]
        inputs, input_scales = _to_fp8(inputs, groups)
    tile = grouped_tile(lines / experts, inputs.element_size())
    # Each expert in use may leave one tile part empty.
    tiles = min(lines, experts + lines // tile.rows) if routes else triton.cdiv(lines, tile.rows)
    _product[(tiles, triton.cdiv(height, tile.columns))](
        inputs, input_scales, matrix.weight, matrix.scales, matrix.bias, output,
        routes and routes.counts, routes and routes.lines, tokens, lines // len(inputs), height,
        width, groups, experts, triton.next_power_of_2(experts),
        tile.rows, tile.columns, tile.depth if groups == 1 else math.gcd(tile.depth, width // groups),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens", "lines_per_input"])
def _product(
    inputs: tl.tensor, input_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    output: tl.tensor, counts: tl.tensor, routed: tl.tensor,
    tokens: tl.tensor, lines_per_input: tl.tensor, height: tl.tensor,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    TILE: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Weights are the left operand: Hopper's matrix instruction wants 64 rows there, and tokens may be few."""
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_lines = tl.minimum(outputs, height - 1).to(tl.int64)
    if counts is None:
        lines = tl.program_id(0) * TILE + tl.arange(0, TILE)
        used = lines < tokens
    else:
        expert, first, count = _find_tile(counts, EXPERTS, PADDED_EXPERTS, TILE)
        if first >= count:
            return
        used = first + tl.arange(0, TILE) < count
        lines = tl.load(routed + expert * tokens + first + tl.arange(0, TILE), used, 0)
        weight_lines += expert.to(tl.int64) * height
    sources = tl.where(used, lines // lines_per_input, 0).to(tl.int64)

    total = tl.zeros([OUTPUTS, TILE], tl.float32)
    for start in range(0, WIDTH, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        left = tl.load(weight + weight_lines[:, None] * WIDTH + columns, columns < WIDTH, 0.0)
        right = tl.trans(tl.load(inputs + sources[:, None] * WIDTH + columns, columns < WIDTH, 0.0))
        if scales is None:
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            # Adding each step in float32 also makes up for the short accumulator of FP8 tensor cores.
            group = start // (WIDTH // GROUPS)
            left_scales = tl.load(scales + weight_lines * GROUPS + group)
            right_scales = tl.load(input_scales + sources * GROUPS + group)
            total += tl.dot(left, right) * left_scales[:, None] * right_scales[None, :]
    if bias is not None:
        total += tl.load(bias + weight_lines).to(tl.float32)[:, None]
    places = lines.to(tl.int64)[None, :] * height + outputs[:, None]
    tl.store(output + places, total, used[None, :] & (outputs < height)[:, None])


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
    places, inside = runs[:, None] * RUN + columns, (runs < count)[:, None] & (columns < RUN)
    values = tl.load(inputs + places, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / _FP8_LARGEST
    tl.store(rounded + places, (values / scale[:, None]).to(tl.float8e4nv), inside)
    tl.store(scales + runs, scale, runs < count)
