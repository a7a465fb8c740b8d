"""Paged attention for decode, verify and prefill alike. `reference/attention.py` defines the result.

A program runs one task of `attention_plan` for one KV head. Offsets into the cache are 64-bit: one layer's keys
can hold more than 2^31 values.
"""

import math
from dataclasses import dataclass
from enum import Enum

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.attention_plan import TASK_FIELDS, Division, Plan
from thinkgate.engine.kernels.gpu.fp8_cache import as_read, store, widened
from thinkgate.engine.kernels.gpu.ptx import wait_for_inputs
from thinkgate.engine.kernels.gpu.rotary import rotary_arguments, rotated
from thinkgate.engine.kernels.types import AttentionParams, LayerCache, RotaryEmbedding

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)
"""Stands for the best of no scores, where -inf would give NaN."""
_STORED_TOKENS = tl.constexpr(16)


class Form(Enum):
    UNFUSED = "unfused"
    """RoPE and the store, attention, and the merge of split contexts are three launches."""
    FUSED = "fused"
    """They are one."""
    PROMPT = "prompt"
    """RoPE and the store come first. Keys that every row of a tile can see have a loop with no masks."""


@dataclass(frozen=True)
class Tile:
    """One program's share of attention, and how it is launched."""

    rows: int
    keys: int
    warps: int
    stages: int
    form: Form = Form.UNFUSED

    def __str__(self) -> str:
        return f"{self.form.value} {self.rows}x{self.keys}, {self.stages} stages"


@dataclass(frozen=True)
class Rotation:
    """What is needed to make queries, keys and values of a QKV projection, and to store the last two."""

    rope: RotaryEmbedding
    positions: Tensor
    slot_mapping: Tensor


def padded_size(head_size: int) -> int:
    return max(triton.next_power_of_2(head_size), 16)


def launch(
    tile: Tile, inputs: Tensor, cache: LayerCache, plan: Plan, params: AttentionParams,
    rotation: Rotation | None = None, dependent: bool = False,
) -> Tensor:  # fmt: skip
    """`inputs` are the queries, or with a rotation the whole QKV projection."""
    tokens, _, size = inputs.shape
    heads, kv_heads, metadata = plan.heads, plan.kv_heads, plan.metadata
    queries_per_kv, padded, table = heads // kv_heads, padded_size(size), metadata.block_table
    tile_tokens, merges_apart = tile.rows // queries_per_kv, tile.form is Form.UNFUSED
    division = plan.division(tile_tokens, rotation.slot_mapping if rotation else None)
    output = inputs.new_empty(tokens, heads, size)
    partials = inputs.new_empty(division.partials * tile_tokens, heads, size, dtype=torch.float32)
    masses = partials.new_empty(partials.shape[:2])
    rotary = (
        [rotation.positions, rotation.slot_mapping, *rotary_arguments(rotation.rope)]
        if rotation
        else [None] * 8
    )
    keys, values, factor = as_read(cache, plan.gpu)
    scales = params.scale * cache.key_scale * factor, cache.value_scale * factor
    _attend[(kv_heads, len(division.tasks))](
        inputs.contiguous(), keys, values, params.sinks, output, partials, masses,
        division.tasks, None if merges_apart else division.arrivals, metadata.skips, table, table.stride(0),
        *scales, 1 / cache.key_scale, 1 / cache.value_scale, *rotary,
        params.window, params.softcap, params.causal, metadata.block_size, metadata.block_stride, metadata.column_mask,
        kv_heads, queries_per_kv, size, padded, tile.rows, tile.keys, tile.form is Form.PROMPT, dependent,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=dependent,
        # Left to itself, ptxas spills a few bytes of eight warps to stay within 128 registers.
        maxnreg=255 if tile.warps == 8 else None,
    )  # fmt: skip
    if merges_apart:
        merge_splits(partials, masses, division, output, tile_tokens)
    return output


def merge_splits(
    partials: Tensor, masses: Tensor, division: Division, output: Tensor, tile_tokens: int
) -> None:
    """Writes the output of the tokens whose keys were split."""
    tokens, heads, size = output.shape
    padded = padded_size(size)
    merged = math.gcd(heads, 4 if padded <= 128 else 2 if padded <= 256 else 1)
    _merge[(tokens, heads // merged)](
        partials, masses, division.merges, output, tile_tokens, heads, merged, size, padded
    )


@triton.jit(
    do_not_specialize=["skips", "block_table", "table_stride", "positions", "slot_mapping", "last_position"]
)
def _attend(
    inputs: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    output: tl.tensor, partials: tl.tensor, masses: tl.tensor, tasks: tl.tensor, arrivals: tl.tensor,
    skips: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor,
    scale: tl.tensor, value_scale: tl.tensor, inverse_key_scale: tl.tensor, inverse_value_scale: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, table: tl.tensor, last_position: tl.tensor,
    query_gains: tl.tensor, key_gains: tl.tensor, epsilon: tl.tensor, PAIRS: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, COLUMN_MASK: tl.constexpr,
    KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, UNMASKED: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A running softmax, in base 2, over chunks of KEYS keys that start at multiples of KEYS."""
    HEADS: tl.constexpr = KV_HEADS * QUERIES_PER_KV
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    SPLIT_ROWS: tl.constexpr = ROWS // QUERIES_PER_KV * HEADS
    AHEAD: tl.constexpr = max(8192 // (ROWS * max(PADDED, 128)), 1)
    # FP8 widens to float16 in the fewest instructions.
    IS_FP8: tl.constexpr = keys.dtype.element_ty.primitive_bitwidth == 8
    OPERANDS: tl.constexpr = (
        tl.float16 if IS_FP8 and inputs.dtype.element_ty == tl.bfloat16 else inputs.dtype.element_ty
    )
    if DEPENDENT:
        wait_for_inputs()
    kv_head, task = tl.program_id(0), tasks + tl.program_id(1) * TASK_FIELDS
    count, first_token, first_position = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    req_index, split, splits = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    partial, request_context, request_start = tl.load(task + 6), tl.load(task + 7), tl.load(task + 8)
    first_writer, writers_end = tl.load(task + 9), tl.load(task + 10)
    if count == 0:
        return
    rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    token_offsets, heads = rows // QUERIES_PER_KV, kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
    tokens, present = first_token + token_offsets, token_offsets < count
    used = present[:, None] & (columns < SIZE)
    offsets, tile_start = (
        (token_offsets * HEADS + heads)[:, None] * SIZE + columns,
        first_token.to(tl.int64) * SIZE,
    )

    # The keys from `oldest` up to `context` are seen by some row, and none before `fork` is skipped by any.
    oldest, context, fork = 0, first_position + count, first_position + 1
    if skips is not None:
        words = tl.load(skips + tokens, present, 0)
        fork -= tl.where(tl.max(words) > 0, 64, 0)
    if WINDOW is not None:
        reach = tl.full([ROWS], WINDOW, tl.int32)
        if skips is not None:
            bits = ((words[:, None] >> tl.arange(0, 64)[None, :]) & 1).to(tl.int32)
            reach += tl.sum(tl.where(tl.cumsum(1 - bits, 1) < WINDOW, bits, 0), 1)
        oldest = tl.maximum(first_position + 1 - tl.max(reach), 0)
    if not CAUSAL:
        context = request_context if WINDOW is None else tl.minimum(context - 1 + WINDOW, request_context)
    last_chunk = tl.cdiv(context, KEYS)
    span = tl.cdiv(last_chunk - oldest // KEYS, splits)
    first_chunk = oldest // KEYS + split * span
    end_chunk = tl.minimum(first_chunk + span, last_chunk)

    if table is None:
        query = tl.load(inputs + tile_start * HEADS + offsets, used, 0.0).to(OPERANDS)
    else:
        sources = inputs + tile_start * ALL_HEADS + (token_offsets * ALL_HEADS + heads)[:, None] * SIZE
        turns = tl.minimum(tl.load(positions + tokens, present, 0), last_position)[:, None]
        query = rotated(sources, used, table, turns, query_gains, epsilon, PAIRS, SIZE, PADDED)
        query = query.to(OPERANDS)
        # No program can wait for another's stores, so each stores all the new KV that it is about to read.
        # Those that store the same slot write the same bits.
        first_new = tl.maximum(first_chunk * KEYS + first_token - first_position, request_start)
        new_end = tl.minimum(end_chunk * KEYS, context) + first_token - first_position
        _store(
            inputs + (HEADS + kv_head) * SIZE, keys + kv_head * SIZE, values + kv_head * SIZE,
            inverse_key_scale, inverse_value_scale,
            tl.minimum(first_new, first_writer), tl.maximum(new_end, writers_end),
            positions, slot_mapping, table, last_position, key_gains, epsilon, PAIRS, HEADS, KV_HEADS, SIZE, PADDED,
        )  # fmt: skip
        tl.debug_barrier()

    # The chunks from `first_clear` on, `clear` of them, need no mask.
    first_clear, clear = first_chunk, 0
    if UNMASKED:
        if WINDOW is not None:
            first_clear = tl.maximum(first_chunk, tl.cdiv(first_position + count - WINDOW, KEYS))
        clear = tl.maximum(tl.minimum(end_chunk, fork // KEYS) - first_clear, 0)
    blocks = block_table + req_index.to(tl.int64) * table_stride
    keys, values = keys + kv_head * SIZE, values + kv_head * SIZE
    best, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        best = tl.maximum(best, tl.load(sinks + heads).to(tl.float32) * _LOG2_E)
        total += tl.where(split == 0, 1.0, 0.0)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    factor = scale * _LOG2_E if SOFTCAP is None else SOFTCAP * _LOG2_E
    for masked in tl.static_range(0 if UNMASKED else 1, 2):
        for turn in range(
            first_chunk if masked else first_clear, end_chunk - clear if masked else first_clear + clear
        ):
            chunk = turn + tl.where(turn >= first_clear, clear, 0) if masked else turn
            at = chunk * KEYS + tl.arange(0, KEYS)
            written = (at >= oldest) & (at < context) if masked else tl.full([KEYS], True, tl.int1)
            places = at.to(tl.uint32)  # Unsigned division is a shift.
            column = places // BLOCK_SIZE
            if COLUMN_MASK >= 0:
                column &= COLUMN_MASK
            slots = tl.load(blocks + column, written, 0).to(tl.uint32) * BLOCK_STRIDE + places % BLOCK_SIZE
            cached = slots.to(tl.int64)[:, None] * (KV_HEADS * SIZE) + columns
            readable = written[:, None] if SIZE == PADDED else written[:, None] & (columns < SIZE)
            key = widened(tl.load(keys + cached, readable, 0.0), OPERANDS)
            value = widened(tl.load(values + cached, readable, 0.0), OPERANDS)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if SOFTCAP is not None:
                scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
            if masked:
                distances = (first_position + token_offsets)[:, None] - at[None, :]
                visible = distances >= 0 if CAUSAL else (at < context)[None, :]
                if WINDOW is not None:
                    visible &= distances < reach[:, None]
                    if not CAUSAL:
                        visible &= distances > -WINDOW
                scores = tl.where(visible, scores, float("-inf"))
                if skips is not None:  # noqa: SIM102
                    if (fork <= first_position) & ((chunk + 1) * KEYS > fork):
                        bit = tl.minimum((distances - 1).to(tl.uint32), 63)
                        scores = tl.where((words[:, None] >> bit) & 1 == 0, scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1) * factor)
            weights, decay = tl.exp2(scores * factor - new_best[:, None]), tl.exp2(best - new_best)
            best, total = new_best, total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # A row may see no key of this split.
    mixed *= (value_scale / total)[:, None]
    outputs = output + tile_start * HEADS + offsets
    if splits == 1:
        tl.store(outputs, mixed, used)
    else:
        partial_rows = partial * SPLIT_ROWS + token_offsets * HEADS + heads
        tl.store(partials + partial * (SPLIT_ROWS * SIZE) + offsets, mixed, used)
        tl.store(masses + partial_rows, best + tl.log2(total), present)
        if arrivals is not None:
            # The split that ends last merges them all. One thread counts, once every thread has stored.
            tl.debug_barrier()
            counter = arrivals + (tl.program_id(1) - split) * KV_HEADS + kv_head
            if tl.atomic_add(counter, 1, sem="acq_rel") % splits == splits - 1:
                first_rows = partial_rows - split * SPLIT_ROWS
                mean = _merged(partials, masses, first_rows, present, splits, SPLIT_ROWS, AHEAD, SIZE, PADDED)
                tl.store(outputs, mean, used)


@triton.jit
def _store(
    new_keys: tl.tensor, keys: tl.tensor, values: tl.tensor,
    inverse_key_scale: tl.tensor, inverse_value_scale: tl.tensor, first: tl.tensor, end: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, table: tl.tensor, last_position: tl.tensor,
    gains: tl.tensor, epsilon: tl.tensor, PAIRS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Store one KV head of the tokens from `first` up to `end`."""
    columns = tl.arange(0, PADDED)[None, :]
    for start in tl.range(first, end, _STORED_TOKENS, num_stages=1):
        tokens = start + tl.arange(0, _STORED_TOKENS)[:, None]
        used = (tokens < end) & (columns < SIZE)
        sources = new_keys + tokens.to(tl.int64) * ((HEADS + 2 * KV_HEADS) * SIZE)
        turns = tl.minimum(tl.load(positions + tokens, tokens < end, 0), last_position)
        stored = tl.load(slot_mapping + tokens, tokens < end, 0).to(tl.int64) * (KV_HEADS * SIZE) + columns
        value = tl.load(sources + KV_HEADS * SIZE + columns, used)
        key = rotated(sources, used, table, turns, gains, epsilon, PAIRS, SIZE, PADDED)
        store(keys + stored, key, used, inverse_key_scale)
        store(values + stored, value, used, inverse_value_scale)


@triton.jit
def _merged(
    partials: tl.tensor, masses: tl.tensor, first_rows: tl.tensor, present: tl.tensor, splits: tl.tensor,
    STRIDE: tl.constexpr, AHEAD: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mean of each row's splits, by their masses, in a fixed order. AHEAD of them are loaded at once.

    The loads go past the L1 cache, which may hold a line from before another program wrote it.
    """
    columns = tl.arange(0, PADDED)[None, None, :]
    best, total = tl.full(first_rows.shape, _LOWEST, tl.float32), tl.zeros(first_rows.shape, tl.float32)
    mixed = tl.zeros([first_rows.shape[0], PADDED], tl.float32)
    for first in tl.range(0, splits, AHEAD, num_stages=1):
        each = first + tl.arange(0, AHEAD)[:, None]
        rows, exists = first_rows[None, :] + each * STRIDE, present[None, :] & (each < splits)
        used = exists[:, :, None] & (columns < SIZE)
        parts = tl.load(partials + rows[:, :, None] * SIZE + columns, used, 0.0, cache_modifier=".cg")
        mass = tl.load(masses + rows, exists, _LOWEST, cache_modifier=".cg")
        new_best = tl.maximum(best, tl.max(mass, 0))
        weights, decay = tl.exp2(mass - new_best[None, :]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, 0)
        mixed = mixed * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
    return mixed / total[:, None]


@triton.jit
def _merge(
    partials: tl.tensor, masses: tl.tensor, merges: tl.tensor, output: tl.tensor,
    TILE_TOKENS: tl.constexpr, HEADS: tl.constexpr, MERGED: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A few heads of one token."""
    token, heads = tl.program_id(0), tl.program_id(1) * MERGED + tl.arange(0, MERGED)
    splits, first_row = tl.load(merges + 2 * token), tl.load(merges + 2 * token + 1)
    if splits > 1:
        rows, present = first_row * HEADS + heads, tl.full([MERGED], True, tl.int1)
        mean = _merged(partials, masses, rows, present, splits, TILE_TOKENS * HEADS, 16, SIZE, PADDED)
        columns = tl.arange(0, PADDED)[None, :]
        tl.store(
            output + (token.to(tl.int64) * HEADS + heads)[:, None] * SIZE + columns, mean, columns < SIZE
        )
