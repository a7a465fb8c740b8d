"""Our GEMM, for weights in any format and for experts. `reference/gemm.py` defines the result.

- The main loop only loads, unpacks and multiplies. All else is done once, after it.
- A norm is a gain for each input and a factor for each token, so it is shared between two GEMMs. The one that adds
  to the residual stream also writes the stream times the gains, and each tile's sum of squares. The next applies
  the factor to its outputs.
- A small matrix has too few tiles to draw the memory's bandwidth, so several programs may split a tile's sum. The
  last to finish adds the terms in a fixed order, so results repeat.
- No token's values enter another's sums.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.elementwise import activated
from thinkgate.engine.kernels.gpu.fp8 import to_fp8
from thinkgate.engine.kernels.gpu.gemm_tiles import GemmTile
from thinkgate.engine.kernels.gpu.ptx import prefetch, wait_for_inputs
from thinkgate.engine.kernels.gpu.unpack import FP8, Weights, as_floats, input_columns, load_stored
from thinkgate.engine.kernels.planar import GpuMatrix, PlanarMatrix
from thinkgate.engine.kernels.types import SWIGLU, Activation, RMSNorm, Stream

HEADROOM = tl.constexpr(16)
"""Before its factor, a normed value may pass the largest float16, so it is kept this much smaller."""
SQUARES_MULTIPLE = 16
"""The tokens of `Stream.squares` are padded to this, so that they are loaded in vectors."""
_SPLIT_TILES = 1 << 12
_PREFETCHED_LINES = tl.constexpr(4)
_SQUARES_AT_ONCE = tl.constexpr(64)


@dataclass(frozen=True)
class Routes:
    """Which rows each expert serves. A token has a row for each expert that it chose."""

    counts: Tensor
    """[experts]"""
    rows: Tensor
    """[experts, capacity], each filled up to its count."""


def gemm(
    tile: GemmTile,
    inputs: Tensor | Stream,
    matrix: GpuMatrix,
    output: Tensor,
    *,
    gated: bool = False,
    activation: Activation = SWIGLU,
    add_norm: tuple[Tensor, RMSNorm] | None = None,
    routes: Routes | None = None,
    dependent: bool = False,
) -> Stream | None:
    """Writes [tokens, outputs] to `output`. Given a residual and a norm, it adds that, and returns the stream.

    With routes, `output` has a row for each route, and `inputs` has one for each route or for each token. A row
    that no expert serves is left as it is.
    """
    weights, rows = Weights.of(matrix), len(output)
    width, row_size = weights.values.shape[-2:]
    if isinstance(inputs, Stream):
        values, squares, epsilon = inputs.scaled, inputs.squares, inputs.norm.epsilon
    else:
        values, squares, epsilon = inputs, None, 0.0
    if isinstance(matrix, PlanarMatrix) and matrix.input_order is not None:
        assert squares is None
        values = values.index_select(1, matrix.input_order)
    values, input_scales, (input_rows, depth) = values.contiguous(), None, values.shape
    if tile.fp8_inputs:
        values, input_scales = to_fp8(values, depth // (weights.group_size or depth), input_rows)
    step = tile.step if weights.plane_size else math.gcd(tile.step, weights.group_size)

    experts, capacity = routes.rows.shape if routes else (0, 0)
    # Each expert in use may leave one tile part empty.
    row_tiles = min(rows, experts + rows // tile.rows) if routes else triton.cdiv(rows, tile.rows)
    tiles, splits = triton.cdiv(width, tile.outputs), tile.splits
    assert splits == 1 or (row_tiles * tiles <= _SPLIT_TILES and splits <= triton.cdiv(depth, step))
    terms = output.new_empty(splits, rows, width, dtype=torch.float32) if splits > 1 else None
    residual, norm = add_norm or (None, None)
    padded_rows, stream = rows + -rows % SQUARES_MULTIPLE, None
    if norm:
        new_squares = output.new_empty(tiles, padded_rows, dtype=torch.float32)
        stream = Stream(output, norm, torch.empty_like(output), new_squares)
    counters = _counters(output.device)
    # Whether a norm is left to finish depends on the GEMM before, so it must not be compiled in.
    parts, squares = (0, counters.view(torch.float32)) if squares is None else (len(squares), squares)
    _gemm[(row_tiles, tiles, splits)](
        values, input_scales, None if routes or norm else squares, parts, epsilon,
        weights.values.view(values.dtype) if tile.fp8_inputs else weights.values,
        weights.parameters, weights.scales, matrix.bias, output,
        None if residual is None else residual.contiguous(), norm and norm.weight,
        stream and stream.scaled, stream and stream.squares, terms, counters,
        routes and routes.counts, routes and routes.rows, capacity, rows // input_rows,
        0 if weights.parameters is None or not routes else weights.parameters.stride(0),
        rows, padded_rows, width, row_size, depth,
        weights.format, weights.group_size, weights.plane_size, gated, experts, triton.next_power_of_2(experts),
        tile.rows, tile.outputs, step, tile.stages, tile.weights_left, tile.wgmma,
        depth % step != 0, dependent, weights.ptx(output.dtype),
        activation.limit, activation.alpha, activation.up_offset,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, launch_pdl=dependent,
    )  # fmt: skip
    return stream


@cache
def _counters(device: torch.device) -> Tensor:
    """How many of each tile's programs have finished. All are zero between launches, which share one stream."""
    return torch.zeros(_SPLIT_TILES, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["parts", "capacity", "rows_per_input", "row_count"])
def _gemm(
    inputs: tl.tensor, input_scales: tl.tensor, squares: tl.tensor, parts: tl.tensor, epsilon: tl.tensor,
    weight: tl.tensor, parameters: tl.tensor, scales: tl.tensor, bias: tl.tensor, output: tl.tensor,
    residual: tl.tensor, gains: tl.tensor, scaled: tl.tensor, new_squares: tl.tensor,
    terms: tl.tensor, counters: tl.tensor,
    counts: tl.tensor, routed: tl.tensor, capacity: tl.tensor, rows_per_input: tl.tensor, expert_parameters: tl.tensor,
    row_count: tl.tensor, padded_rows: tl.tensor, width: tl.tensor, row_size: tl.tensor, depth: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, PLANE: tl.constexpr, GATED: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr, LEFT: tl.constexpr,
    WGMMA: tl.constexpr, RAGGED: tl.constexpr, DEPENDENT: tl.constexpr, PTX: tl.constexpr,
    LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of rows, tiles of outputs, splits). The matrix has `width` outputs and `depth` inputs."""
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    outputs = tl.minimum(columns, width - 1)
    if GATED:  # Each gate lies beside the output that it multiplies.
        outputs = outputs // 2 + outputs % 2 * (width // 2)
    steps, split, splits = tl.cdiv(depth, STEP), tl.program_id(2), tl.num_programs(2)
    first, stop = (0, steps) if terms is None else (split * steps // splits, (split + 1) * steps // splits)
    # If the loop could be empty, ptxas would wait after each of Hopper's matrix instructions.
    tl.assume(first < stop)
    weight += outputs.to(tl.int64)[:, None] * row_size
    if DEPENDENT:
        LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
        lines = first * (STEP // 4 if PLANE else STEP) + tl.arange(0, _PREFETCHED_LINES)[None, :] * LINE
        prefetch(weight + tl.minimum(lines, row_size - 1))
        wait_for_inputs()

    if counts is None:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        used, sources = rows < row_count, tl.minimum(rows, row_count - 1)
        input_count, stacked = row_count, outputs
    else:
        expert, entry, count = _find_tile(counts, EXPERTS, PADDED_EXPERTS, ROWS)
        if entry >= count:
            return
        used = entry + tl.arange(0, ROWS) < count
        rows = tl.load(routed + expert * capacity + entry + tl.arange(0, ROWS), used, 0)
        sources = rows // rows_per_input
        input_count, stacked = row_count // rows_per_input, expert * width + outputs
        weight += expert.to(tl.int64) * width * row_size
        if parameters is not None:
            parameters += expert.to(tl.int64) * expert_parameters

    inputs += sources.to(tl.int64)[:, None] * depth
    total = tl.zeros([OUTPUTS, ROWS] if LEFT else [ROWS, OUTPUTS], tl.float32)
    for turn in tl.range(first, stop, num_stages=STAGES):
        start = turn * STEP
        stored = load_stored(weight, start, row_size, STEP, PLANE, RAGGED)
        for plane in tl.static_range(4 if PLANE else 1):
            at = input_columns(start, plane, STEP, PLANE)[None, :]
            values = tl.load(inputs + at, at < depth, 0.0) if RAGGED else tl.load(inputs + at)
            if input_scales is None:
                weights = as_floats(
                    stored, parameters, outputs, width, row_size, start, plane,
                    FORMAT, GROUP, PLANE, values.dtype, RAGGED, PTX, WGMMA,
                )  # fmt: skip
            else:
                weights = stored
            if FORMAT == FP8 and GROUP:
                group = start // GROUP
                factors = _as_column(tl.load(parameters + group * width + outputs), LEFT)
                if input_scales is not None:
                    factors *= _as_column(tl.load(input_scales + group * input_count + sources), not LEFT)
                total += _dot(weights, values, None, LEFT) * factors
            else:
                total = _dot(weights, values, total, LEFT)
    result = tl.trans(total) if LEFT else total

    if terms is not None:
        places, inside = _places(rows, used, columns, width)
        tl.store(terms + split * row_count * width + places, result, inside)
        tl.debug_barrier()
        counters += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(counters, 1, sem="acq_rel") != splits - 1:
            return
        tl.store(counters, 0)
        result = _add_terms(terms + places, splits, row_count * width, inside)
    if scales is not None:
        result *= tl.load(scales + stacked)[None, :]
        if input_scales is not None:
            result *= tl.load(input_scales + sources)[:, None]
    if squares is not None:
        result *= _norm_factors(squares, parts, rows, padded_rows, depth, epsilon)[:, None]
    if bias is not None:
        result += tl.load(bias + stacked).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, [ROWS, OUTPUTS // 2, 2]))
        result, width = activated(gate, up, LIMIT, ALPHA, UP_OFFSET), width // 2
    _store(result, output, residual, gains, scaled, new_squares, rows, used, padded_rows, width)


@triton.jit
def _store(
    result: tl.tensor, output: tl.tensor, residual: tl.tensor, gains: tl.tensor, scaled: tl.tensor, squares: tl.tensor,
    rows: tl.tensor, used: tl.tensor, padded_rows: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """A tile's [rows, outputs], onto the residual stream if there is one."""
    columns = tl.program_id(1) * result.shape[1] + tl.arange(0, result.shape[1])
    places, inside = _places(rows, used, columns, width)
    if residual is not None:
        result += tl.load(residual + places, inside, 0.0).to(tl.float32)
        # The norm is of the stream as it is stored.
        result = tl.where(inside, result.to(output.dtype.element_ty).to(tl.float32), 0.0)
        gain = tl.load(gains + columns, columns < width, 0.0).to(tl.float32) / HEADROOM
        tl.store(scaled + places, result * gain[None, :], inside)
        squares += tl.program_id(1) * padded_rows
        tl.store(squares + rows, tl.sum(result * result, 1), rows < padded_rows)
    tl.store(output + places, result, inside)


@triton.jit
def _places(rows: tl.tensor, used: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tuple:
    return rows.to(tl.int64)[:, None] * width + columns[None, :], used[:, None] & (columns < width)[None, :]


@triton.jit
def _dot(weights: tl.tensor, values: tl.tensor, total: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    """FP8 tensor cores keep a short sum, so each step's is added in float32."""
    left, right = (weights, values) if LEFT else (values, weights)
    IMPRECISE: tl.constexpr = weights.shape[1] if weights.dtype.is_fp8() and total is not None else None
    return tl.dot(left, tl.trans(right), total, input_precision="ieee", max_num_imprecise_acc=IMPRECISE)


@triton.jit
def _as_column(values: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Or else as a row."""
    return values[:, None] if COLUMN else values[None, :]


@triton.jit
def _add_terms(terms: tl.tensor, count: tl.tensor, stride: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """In their order, with as many loads on their way as the registers hold. Other multiprocessors wrote them."""
    AT_ONCE: tl.constexpr = 8 if terms.shape[0] == 16 else 4
    total = tl.zeros(terms.shape, tl.float32)
    for first in tl.range(0, count, AT_ONCE, num_stages=1):
        for term in tl.static_range(AT_ONCE):
            wanted = inside & (first + term < count)
            total += tl.load(terms + (first + term) * stride, wanted, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _norm_factors(
    squares: tl.tensor, parts: tl.tensor, rows: tl.tensor, padded_rows: tl.tensor, size: tl.tensor, epsilon: tl.tensor
) -> tl.tensor:  # fmt: skip
    """What finishes each row's norm. With no parts, the inputs are normed already."""
    total = tl.zeros([_SQUARES_AT_ONCE, rows.shape[0]], tl.float32)
    for first in tl.range(0, parts, _SQUARES_AT_ONCE, num_stages=1):
        at = first + tl.arange(0, _SQUARES_AT_ONCE)[:, None]
        total += tl.load(
            squares + at * padded_rows + rows[None, :], (at < parts) & (rows < padded_rows)[None, :], 0.0
        )
    return tl.where(parts > 0, HEADROOM * tl.rsqrt(tl.sum(total, 0) / size + epsilon), 1.0)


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
