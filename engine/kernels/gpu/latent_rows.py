"""Norms, rotates, pools and stores the rows of a latent cache. `reference/latents.py` defines the results."""

import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu import fp8_cache
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.latent_types import PagedRows, RowSteps, TokenPlaces

_TILE_VALUES = 2048
_NO_ROWS = None, None, 0, 0, 0, 0, 0


def paged_arguments(rows: PagedRows | None, pages: Tensor | None = None) -> tuple[object, ...]:
    """The pages, or a view of them, the table and its stride, and then the rest of what `row_offsets` takes."""
    if rows is None:
        return _NO_ROWS
    table, pages = rows.block_table, rows.pages if pages is None else pages
    return pages, table, table.stride(0), pages.stride(0), rows.block_size, rows.column_mask, rows.ratio


def as_read(rows: PagedRows | None, gpu: Gpu) -> tuple[tuple[object, ...], float]:
    """`paged_arguments` for a kernel that calls `widened`, and what its results must be multiplied by."""
    if rows is None:
        return _NO_ROWS, 0.0
    pages, factor = fp8_cache.readable(rows.pages, gpu)
    return paged_arguments(rows, pages), factor * rows.scale


@triton.jit
def row_offsets(
    blocks: tl.tensor, entries: tl.tensor, wanted: tl.tensor,
    stride: tl.tensor, BLOCK_SIZE: tl.constexpr, COLUMN_MASK: tl.constexpr, RATIO: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where these entries start in the pages, given their request's row of the block table."""
    last = ((entries + 1) * RATIO - 1).to(tl.uint32)  # Unsigned division is a shift.
    block = tl.load(blocks + ((last // BLOCK_SIZE).to(tl.int32) & COLUMN_MASK), wanted, 0)
    return block.to(tl.int64) * stride + (last % BLOCK_SIZE // RATIO).to(tl.int32) * WIDTH


@triton.jit
def as_operand(queries: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """Against an FP8 cache, bfloat16 becomes float16. Triton 3.6 cannot widen FP8 to bfloat16 before Hopper."""
    if pages.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


def rotate_rows(values: Tensor, steps: RowSteps, places: TokenPlaces) -> Tensor:
    output = values.new_empty(values.shape)
    _launch(values, steps, places, (output, *_NO_ROWS[1:]), 1.0)
    return output


def store_rows(values: Tensor, steps: RowSteps, places: TokenPlaces, target: PagedRows) -> None:
    _launch(values[:, None], steps, places, paged_arguments(target), target.scale)


def _launch(
    values: Tensor, steps: RowSteps, places: TokenPlaces, target: tuple[object, ...], scale: float
) -> None:
    (tokens, heads, size), table = values.shape, steps.table
    padded = triton.next_power_of_2(size)
    at_once = min(max(_TILE_VALUES // padded, 1), triton.next_power_of_2(heads))
    _rotate_rows[(tokens, triton.cdiv(heads, at_once))](
        values, values.stride(0), places.lengths, places.table_rows, places.rope_positions,
        steps.gains, steps.biases, steps.epsilon, table, 0 if table is None else len(table) - 1, 1 / scale, *target,
        values.stride(1) * (heads > 1), heads, at_once, size, padded,
        steps.norm_size, 0 if table is None else table.shape[1] // 2, steps.inverse,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["lengths", "table_rows", "positions", "last_position", "block_table", "table_stride"]
)
def _rotate_rows(
    values: tl.tensor, token_stride: tl.tensor, lengths: tl.tensor, table_rows: tl.tensor, positions: tl.tensor,
    gains: tl.tensor, biases: tl.tensor, epsilon: tl.tensor, table: tl.tensor, last_position: tl.tensor,
    inverse_scale: tl.tensor, output: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    stride: tl.tensor, BLOCK_SIZE: tl.constexpr, COLUMN_MASK: tl.constexpr, RATIO: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, AT_ONCE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    NORM_SIZE: tl.constexpr, PAIRS: tl.constexpr, INVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one token. With a block table, `output` is the pages of a cache."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    inside, position = (heads < HEADS) & (columns < SIZE), tl.load(positions + token)
    if block_table is None:
        output += token * (HEADS * SIZE)
    else:
        length = tl.load(lengths + token)
        if (length == 0) | (length % RATIO != 0):
            return
        blocks = block_table + tl.load(table_rows + token).to(tl.int64) * table_stride
        output += row_offsets(blocks, length // RATIO - 1, True, stride, BLOCK_SIZE, COLUMN_MASK, RATIO, SIZE)
        position += 1 - RATIO
    rows = tl.load(values + token * token_stride + heads * HEAD_STRIDE + columns, inside, 0.0).to(tl.float32)
    if NORM_SIZE:
        normed = columns < NORM_SIZE
        part = tl.where(normed, rows, 0.0)
        if biases is not None:
            part = tl.where(normed, part - tl.sum(part, 1)[:, None] / NORM_SIZE, 0.0)
        part *= tl.rsqrt(tl.sum(part * part, 1) / NORM_SIZE + epsilon)[:, None]
        if gains is not None:
            part *= tl.load(gains + columns, normed, 0.0)
        if biases is not None:
            part += tl.load(biases + columns, normed, 0.0)
        rows = tl.where(normed, part, rows)
    if PAIRS:
        pairs = tl.arange(0, PADDED // 2)[None, :] - (SIZE // 2 - PAIRS)
        turning = (pairs >= 0) & (pairs < PAIRS)
        table += tl.minimum(tl.maximum(position, 0), last_position) * (2 * PAIRS)
        cos, sin = tl.load(table + pairs, turning, 1.0), tl.load(table + PAIRS + pairs, turning, 0.0)
        sin = -sin if INVERSE else sin
        even, odd = tl.split(tl.reshape(rows, [AT_ONCE, PADDED // 2, 2]))
        rows = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), [AT_ONCE, PADDED])
    fp8_cache.store(output + heads * SIZE + columns, rows, inside, inverse_scale)


def pool_entries(inputs: PagedRows, biases: Tensor, size: int, places: TokenPlaces) -> Tensor:
    tokens, ratio, halves = len(places.lengths), len(biases), biases.shape[1] // size
    output, span = inputs.pages.new_empty(tokens, size), triton.next_power_of_2(halves * ratio)
    columns = min(max(_TILE_VALUES // span, 16), triton.next_power_of_2(size))
    _pool[(tokens, triton.cdiv(size, columns))](
        places.lengths, places.table_rows, biases, output, *paged_arguments(inputs)[:-1],
        ratio, halves, span, size, columns,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["lengths", "table_rows", "block_table", "table_stride"])
def _pool(
    lengths: tl.tensor, table_rows: tl.tensor, biases: tl.tensor, output: tl.tensor,
    pages: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    stride: tl.tensor, BLOCK_SIZE: tl.constexpr, COLUMN_MASK: tl.constexpr,
    RATIO: tl.constexpr, HALVES: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of one token's entry."""
    WIDTH: tl.constexpr = HALVES * SIZE
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    length, pooled = tl.load(lengths + token), tl.zeros([COLUMNS], tl.float32)
    if (length > 0) & (length % RATIO == 0):
        span = tl.arange(0, SPAN)
        positions, blocks = (
            length - HALVES * RATIO + span,
            tl.load(table_rows + token).to(tl.int64) * table_stride,
        )
        exists = (positions >= 0) & (positions < length)
        rows = row_offsets(
            block_table + blocks, positions, exists, stride, BLOCK_SIZE, COLUMN_MASK, 1, 2 * WIDTH
        )
        own, inside = (
            (span // RATIO * SIZE)[:, None] + columns[None, :],
            exists[:, None] & (columns < SIZE)[None, :],
        )
        values = tl.load(pages + rows[:, None] + own, inside, 0.0).to(tl.float32)
        gates = tl.load(pages + rows[:, None] + WIDTH + own, inside, 0.0).to(tl.float32)
        gates += tl.load(biases + (span % RATIO * WIDTH)[:, None] + own, inside, -1e30)
        shares = tl.exp(gates - tl.max(gates, 0)[None, :])
        pooled = tl.sum(values * shares, 0) / tl.sum(shares, 0)
    tl.store(output + token * SIZE + columns, pooled, columns < SIZE)
