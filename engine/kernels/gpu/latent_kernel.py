"""Latent attention for decode, verify and prefill alike. `reference/latents.py` defines the result.

A program runs one task of `attention_plan` for a run of heads. The splits of a tile take its chunks of keys in turn.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.attention_kernel import merge_splits, padded_size
from thinkgate.engine.kernels.gpu.attention_plan import TASK_FIELDS, Division, Plan
from thinkgate.engine.kernels.gpu.fp8_cache import widened
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.gpu.indexer import skipped
from thinkgate.engine.kernels.gpu.latent_rows import as_operand, as_read, row_offsets
from thinkgate.engine.kernels.latent_types import LatentKeys, TokenPlaces
from thinkgate.engine.kernels.types import AttentionMetadata

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)
"""Stands for the best of no scores, where -inf would give NaN."""


@dataclass(frozen=True)
class LatentTile:
    """One program's share of attention, and how it is launched. A row is one head of one token."""

    rows: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"Triton {self.rows}x{self.keys}, {self.warps} warps, {self.stages} stages"


def launch(
    gpu: Gpu, tile: LatentTile, queries: Tensor, rotary_queries: Tensor | None, keys: LatentKeys,
    places: TokenPlaces, scale: float, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    (tokens, heads, size), selected = queries.shape, keys.selected
    tile_heads = min(triton.next_power_of_2(heads), tile.rows)
    # Tokens that have chosen their own entries cannot share a tile.
    tile_tokens, head_runs = (
        tile.rows // tile_heads if selected is None else 1,
        triton.cdiv(heads, tile_heads),
    )
    division = _division(gpu, keys, places, tile_tokens, head_runs)
    output = queries.new_empty(tokens, heads, size)
    partials = queries.new_empty(division.partials * tile_tokens, heads, size, dtype=torch.float32)
    masses = partials.new_empty(partials.shape[:2])
    (entries, factor), (recent, recent_factor) = as_read(keys.entries, gpu), as_read(keys.recent, gpu)
    rest = queries if rotary_queries is None else rotary_queries
    rest_size = 0 if rotary_queries is None else rest.shape[2]
    _attend_latents[(head_runs, len(division.tasks))](
        queries.contiguous(), rest, rest.stride(0), sinks, output, partials, masses, division.tasks,
        places.lengths, places.skips, selected, scale, max(factor, recent_factor), *entries, *recent[:-1],
        keys.window, 0 if selected is None else selected.shape[1], rest.stride(1),
        heads, tile_heads, tile_tokens, size, padded_size(size), rest_size, padded_size(rest_size),
        tile.rows, tile.keys, num_warps=tile.warps, num_stages=tile.stages, maxnreg=255,
    )  # fmt: skip
    merge_splits(partials, masses, division, output, tile_tokens)
    return output


def _division(gpu: Gpu, keys: LatentKeys, places: TokenPlaces, tile_tokens: int, head_runs: int) -> Division:
    """The plan shares the work out by positions, so it is given the number of keys that each token reads."""
    rows = keys.entries or keys.recent
    assert rows is not None
    limit = keys.window if not keys.entries else None if keys.selected is None else keys.selected.shape[1]
    if (kind := (rows.ratio, limit, head_runs)) not in places.plans:
        indices = places.lengths // rows.ratio, places.query_start_loc, places.req_indices, rows.block_table
        metadata = AttentionMetadata(*indices, rows.block_size, window=limit)
        places.plans[kind] = Plan(gpu, metadata, head_runs, head_runs)
    plan: Plan = places.plans[kind]
    return plan.division(tile_tokens)


@triton.jit(do_not_specialize=["lengths", "skips", "table", "table_stride", "ring", "ring_stride"])
def _attend_latents(
    queries: tl.tensor, rests: tl.tensor, rest_stride: tl.tensor, sinks: tl.tensor,
    output: tl.tensor, partials: tl.tensor, masses: tl.tensor, tasks: tl.tensor,
    lengths: tl.tensor, skips: tl.tensor, selected: tl.tensor, scale: tl.tensor, factor: tl.tensor,
    pages: tl.tensor, table: tl.tensor, table_stride: tl.tensor,
    stride: tl.tensor, BLOCK_SIZE: tl.constexpr, COLUMN_MASK: tl.constexpr, RATIO: tl.constexpr,
    recent: tl.tensor, ring: tl.tensor, ring_stride: tl.tensor,
    recent_stride: tl.tensor, RECENT_BLOCK_SIZE: tl.constexpr, RING_MASK: tl.constexpr,
    WINDOW: tl.constexpr, BUDGET: tl.constexpr, REST_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_TOKENS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr, PADDED_REST: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A running softmax in base 2, over the window and then over the entries. Keys lie along the first axis."""
    task = tasks + tl.program_id(1) * TASK_FIELDS
    count, first_token, table_row = (
        tl.load(task),
        tl.load(task + 1).to(tl.int64),
        tl.load(task + 3).to(tl.int64),
    )
    split, splits, partial = tl.load(task + 4), tl.load(task + 5), tl.load(task + 6)
    if count == 0:
        return
    rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED)[:, None]
    token_offsets, heads = rows // TILE_HEADS, tl.program_id(0) * TILE_HEADS + rows % TILE_HEADS
    tokens, present = first_token + token_offsets, (token_offsets < count) & (heads < HEADS)
    own_rows, used = token_offsets * HEADS + heads, present[None, :] & (columns < SIZE)
    offsets = own_rows[None, :] * SIZE + columns
    query, rest = tl.load(queries + first_token * (HEADS * SIZE) + offsets, used, 0.0), None
    query = as_operand(query, recent if pages is None else pages)
    if REST:
        rest_columns = tl.arange(0, PADDED_REST)[:, None]
        rest_rows = rests + tokens * rest_stride + heads * REST_HEAD_STRIDE
        rest = tl.load(rest_rows[None, :] + rest_columns, present[None, :] & (rest_columns < REST), 0.0)
        rest = rest.to(query.dtype)
    own_lengths = tl.load(lengths + tokens, present, 0)[None, :]
    shortest, longest = tl.load(lengths + first_token), tl.load(lengths + first_token + count - 1)

    best, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        best = tl.maximum(best, tl.load(sinks + heads, present, 0.0) * _LOG2_E)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed, gain = tl.zeros([PADDED, ROWS], tl.float32), scale * factor * _LOG2_E
    if recent is not None:
        for first in range(tl.maximum(shortest - WINDOW, 0) + split * KEYS, longest, splits * KEYS):
            at = first + tl.arange(0, KEYS)
            starts = row_offsets(
                ring + table_row * ring_stride, at, at < longest,
                recent_stride, RECENT_BLOCK_SIZE, RING_MASK, 1, SIZE + REST,
            )  # fmt: skip
            visible = (at[:, None] < own_lengths) & (at[:, None] >= own_lengths - WINDOW)
            best, total, mixed = _add_keys(
                query, rest, recent + starts, at < longest, visible, gain, best, total, mixed, SIZE, REST
            )
    if pages is not None:
        end = longest // RATIO if selected is None else tl.minimum(longest // RATIO, BUDGET)
        for first in range(split * KEYS, end, splits * KEYS):
            at = first + tl.arange(0, KEYS)
            exists = at < end
            if selected is not None:
                at = tl.load(selected + first_token * BUDGET + at, exists, 0)
            starts = row_offsets(
                table + table_row * table_stride,
                at,
                exists,
                stride,
                BLOCK_SIZE,
                COLUMN_MASK,
                RATIO,
                SIZE + REST,
            )
            visible = exists[:, None] & (at[:, None] < own_lengths // RATIO)
            if skips is not None:
                visible &= ~skipped(tl.load(skips + tokens, present, 0)[None, :], own_lengths, at[:, None])
            best, total, mixed = _add_keys(
                query, rest, pages + starts, exists, visible, gain, best, total, mixed, SIZE, REST
            )

    total = tl.maximum(total, 1e-30)  # A row may see no key of this split.
    mixed *= (factor / total)[None, :]
    if splits == 1:
        tl.store(output + first_token * (HEADS * SIZE) + offsets, mixed, used)
    else:
        tl.store(partials + partial * (TILE_TOKENS * HEADS * SIZE) + offsets, mixed, used)
        tl.store(masses + partial * (TILE_TOKENS * HEADS) + own_rows, best + tl.log2(total), present)


@triton.jit
def _add_keys(
    query: tl.tensor, rest: tl.tensor, starts: tl.tensor, exists: tl.tensor, visible: tl.tensor, gain: tl.tensor,
    best: tl.tensor, total: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr, REST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One chunk's step of the running softmax. `starts` points to its keys, and `visible` is [keys, rows]."""
    columns = tl.arange(0, query.shape[0])[None, :]
    values = widened(tl.load(starts[:, None] + columns, exists[:, None] & (columns < SIZE), 0.0), query.dtype)
    scores = tl.dot(values, query, input_precision="ieee")
    if REST:
        rest_columns = tl.arange(0, rest.shape[0])[None, :]
        ends = tl.load(starts[:, None] + SIZE + rest_columns, exists[:, None] & (rest_columns < REST), 0.0)
        scores = tl.dot(widened(ends, query.dtype), rest, scores, input_precision="ieee")
    scores = tl.where(visible, scores * gain, float("-inf"))
    new_best = tl.maximum(best, tl.max(scores, 0))
    weights, decay = tl.exp2(scores - new_best[None, :]), tl.exp2(best - new_best)
    mixed = tl.dot(tl.trans(values), weights.to(query.dtype), mixed * decay[None, :], input_precision="ieee")
    return new_best, total * decay + tl.sum(weights, 0), mixed
