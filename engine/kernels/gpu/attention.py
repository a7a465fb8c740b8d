"""Paged attention for decode, verify and prefill alike. `reference/attention.py` defines the result.

One launch runs the tasks of `attention_plan`, and a second merges the tiles that were split. Offsets into the
cache are 64-bit: one layer's keys can hold more than 2^31 values.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.attention_plan import MAX_SPLITS, TASK_FIELDS, Plan
from thinkgate.engine.kernels.gpu.hardware import Gpu, attention_tile
from thinkgate.engine.kernels.types import AttentionParams, LayerCache

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)
"""Stands for the best of no scores, where -inf would give NaN."""


def attend(gpu: Gpu, queries: Tensor, cache: LayerCache, plan: Plan, params: AttentionParams) -> Tensor:
    queries = queries.contiguous()
    tokens, heads, size = queries.shape
    kv_heads, table = cache.keys.shape[1], plan.metadata.block_table
    queries_per_kv, padded = heads // kv_heads, max(triton.next_power_of_2(size), 16)
    output = torch.empty_like(queries)
    partials = queries.new_empty(plan.partials * plan.tile_tokens, heads, size, dtype=torch.float32)
    masses = partials.new_empty(partials.shape[:2])
    tile = attention_tile(gpu, plan.tile_rows, padded, queries.element_size())
    _attend[(kv_heads, len(plan.tasks))](
        queries, cache.keys, cache.values, params.sinks, output, partials, masses,
        plan.tasks, plan.metadata.skips, table, table.stride(0), params.scale, params.window or 1 << 30,
        params.softcap, params.causal, plan.metadata.block_size, kv_heads, queries_per_kv, size, padded,
        tile.rows, tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    merged = math.gcd(heads, 4)
    _merge[(tokens, heads // merged)](
        partials, masses, plan.merges, output, plan.tile_tokens, heads, merged, size, padded
    )
    return output


@triton.jit(do_not_specialize=["skips", "block_table", "table_stride", "window"])
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    output: tl.tensor, partials: tl.tensor, masses: tl.tensor,
    tasks: tl.tensor, skips: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor, window: tl.tensor,
    SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One task for one KV head: a running softmax, in base 2, over tiles of keys."""
    HEADS: tl.constexpr = KV_HEADS * QUERIES_PER_KV
    kv_head, task = tl.program_id(0), tasks + tl.program_id(1) * TASK_FIELDS
    count, first_token, first_position = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    req_index, split, splits, partial = (
        tl.load(task + 3),
        tl.load(task + 4),
        tl.load(task + 5),
        tl.load(task + 6),
    )
    if count == 0:
        return
    rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token_offsets, heads = rows // QUERIES_PER_KV, kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
    used = (token_offsets < count)[:, None] & (columns < SIZE)
    offsets = ((first_token + token_offsets).to(tl.int64) * HEADS + heads)[:, None] * SIZE + columns
    query = tl.load(queries + offsets, used, 0.0)

    reach = tl.full([ROWS], 0, tl.int32) + window
    if skips is not None:
        words = tl.load(skips + first_token + token_offsets, token_offsets < count, 0)
        bits = ((words[:, None] >> tl.arange(0, 64)[None, :]) & 1).to(tl.int32)
        reach += tl.sum(tl.where(tl.cumsum(1 - bits, 1) < window, bits, 0), 1)
    oldest = tl.maximum(first_position + 1 - tl.max(reach), 0)
    context = first_position + count
    if not CAUSAL:
        context = tl.minimum(context - 1 + window, tl.load(task + 7))
    span = tl.cdiv(context - oldest, splits * KEYS) * KEYS
    start = oldest + split * span
    end = tl.minimum(start + span, context)
    blocks = block_table + req_index.to(tl.int64) * table_stride

    best, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        best = tl.maximum(best, tl.load(sinks + heads).to(tl.float32) * _LOG2_E)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for first_key in range(start, end, KEYS):
        at = first_key + tl.arange(0, KEYS)
        slot_mapping = (
            tl.load(blocks + at // BLOCK_SIZE, at < end, 0).to(tl.int64) * BLOCK_SIZE + at % BLOCK_SIZE
        )
        cached = (slot_mapping * KV_HEADS + kv_head)[:, None] * SIZE + columns
        written = (at < end)[:, None] & (columns < SIZE)
        key, value = tl.load(keys + cached, written, 0.0), tl.load(values + cached, written, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SOFTCAP is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        distances = (first_position + token_offsets)[:, None] - at[None, :]
        if CAUSAL:
            visible = (distances >= 0) & (distances < reach[:, None])
        else:
            visible = (distances > -window) & (distances < reach[:, None]) & (at < end)[None, :]
        if skips is not None:
            bit = tl.where((distances > 0) & (distances < 64), distances - 1, 63)
            visible &= ((words[:, None] >> bit) & 1) == 0
        scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # A row may see no key of this split.
    mixed *= (1 / total)[:, None]
    if splits == 1:
        tl.store(output + offsets, mixed, used)
    else:
        partial_rows = (partial * (ROWS // QUERIES_PER_KV) + token_offsets) * HEADS + heads
        tl.store(partials + partial_rows[:, None] * SIZE + columns, mixed, used)
        tl.store(masses + partial_rows, best + tl.log2(total), token_offsets < count)


@triton.jit
def _merge(
    partials: tl.tensor, masses: tl.tensor, merges: tl.tensor, output: tl.tensor,
    TILE_TOKENS: tl.constexpr, HEADS: tl.constexpr, MERGED: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A few heads of one token: the mean of its splits, by their masses. Padding has none, and gets zeros."""
    token, heads = tl.program_id(0), tl.program_id(1) * MERGED + tl.arange(0, MERGED)
    splits, first_row = tl.load(merges + 2 * token), tl.load(merges + 2 * token + 1)
    if splits == 1:
        return
    each, columns = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, PADDED)
    rows = (first_row + each * TILE_TOKENS) * HEADS + heads[None, :]
    present = (each < splits)[:, :, None] & (columns < SIZE)[None, None, :]
    parts = tl.load(partials + rows[:, :, None] * SIZE + columns[None, None, :], present, 0.0)
    mass = tl.load(masses + rows, each < splits, _LOWEST)
    weights = tl.exp2(mass - tl.max(mass, 0)[None, :])
    mean = tl.sum(parts * weights[:, :, None], 0) / tl.sum(weights, 0)[:, None]
    offsets = (token.to(tl.int64) * HEADS + heads)[:, None] * SIZE + columns[None, :]
    tl.store(output + offsets, mean, (columns < SIZE)[None, :])
