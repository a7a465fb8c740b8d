"""The small steps of a decoder layer, one launch each. `reference/elementwise.py` defines the results.

As in all our kernels, only a model's own sizes are compiled in: no size of a batch causes a compilation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.types import LayerCache, RMSNorm, RotaryEmbedding

_ACTIVATION_TILE = 1024


def add_norm(update: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
    update = update.contiguous()
    residual = None if residual is None else residual.contiguous()
    size = update.shape[-1]
    padded = triton.next_power_of_2(size)
    normed, stream = torch.empty_like(update), update if residual is None else torch.empty_like(update)
    _add_norm[(update.numel() // size,)](
        update, residual, norm.weight, normed, stream, norm.epsilon, size, padded,
        num_warps=min(max(padded // 512, 1), 16),
    )  # fmt: skip
    return normed, stream


@triton.jit
def _add_norm(
    update: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, stream: tl.tensor,
    epsilon: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    inside = columns < SIZE
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    values = tl.load(update + offsets, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, inside, 0.0)
        tl.store(stream + offsets, values, inside)
    wide = values.to(tl.float32)
    tl.store(normed + offsets, wide * tl.rsqrt(tl.sum(wide * wide) / SIZE + epsilon) * gains, inside)


def rotate_and_store(
    qkv: Tensor, rope: RotaryEmbedding, positions: Tensor, slot_mapping: Tensor, cache: LayerCache
) -> Tensor:
    tokens, all_heads, size = qkv.shape
    kv_heads = cache.keys.shape[1]
    queries_per_kv = all_heads // kv_heads - 2
    queries = qkv.new_empty(tokens, kv_heads * queries_per_kv, size)
    query_norm, key_norm = rope.query_norm, rope.key_norm
    _rotate_and_store[(tokens, kv_heads)](
        qkv.contiguous(), queries, cache.keys, cache.values, positions, slot_mapping,
        rope.table, len(rope.table) - 1,
        query_norm and query_norm.weight, key_norm and key_norm.weight, key_norm.epsilon if key_norm else 0.0,
        kv_heads, queries_per_kv, triton.next_power_of_2(queries_per_kv + 1), size, triton.next_power_of_2(size // 2),
        rope.table.shape[1] // 2, num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["positions", "slot_mapping", "last_position"])
def _rotate_and_store(
    qkv: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, table: tl.tensor, last_position: tl.tensor,
    query_gains: tl.tensor, key_gains: tl.tensor, epsilon: tl.tensor,
    KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, ROWS: tl.constexpr,
    SIZE: tl.constexpr, PADDED_HALF: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """One token and KV head. The first rows are the queries that share it, and the next is its key."""
    HALF: tl.constexpr = SIZE // 2
    HEADS: tl.constexpr = KV_HEADS * QUERIES_PER_KV
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    in_half = columns < HALF
    is_query, is_key = (rows < QUERIES_PER_KV) & in_half, (rows == QUERIES_PER_KV) & in_half
    heads = tl.where(rows < QUERIES_PER_KV, kv_head * QUERIES_PER_KV + rows, HEADS + kv_head)

    # The first PAIRS of these pairs of dimensions turn. The others are only carried along.
    lows, highs = columns, columns + HALF
    if PAIRS < HALF:
        lows, highs = (
            tl.where(columns < PAIRS, lows, lows + PAIRS),
            tl.where(columns < PAIRS, lows + PAIRS, highs),
        )

    source = qkv + token * ((HEADS + 2 * KV_HEADS) * SIZE)
    low = tl.load(source + heads * SIZE + lows, is_query | is_key, 0.0).to(tl.float32)
    high = tl.load(source + heads * SIZE + highs, is_query | is_key, 0.0).to(tl.float32)
    value = source + (HEADS + KV_HEADS + kv_head) * SIZE + columns
    low_value, high_value = tl.load(value, in_half), tl.load(value + HALF, in_half)
    angles = (
        table + tl.minimum(tl.load(positions + token), last_position).to(tl.int64) * (2 * PAIRS) + columns
    )
    cos, sin = tl.load(angles, columns < PAIRS, 1.0), tl.load(angles + PAIRS, columns < PAIRS, 0.0)
    stored = (tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + kv_head) * SIZE

    if key_gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + epsilon)[:, None]
        low *= scale * _gains(query_gains, key_gains, lows, in_half, is_query)
        high *= scale * _gains(query_gains, key_gains, highs, in_half, is_query)
    low, high = low * cos - high * sin, high * cos + low * sin

    query = queries + (token * HEADS + heads) * SIZE
    key = keys + stored + tl.zeros((ROWS, 1), tl.int32)
    tl.store(query + lows, low, is_query)
    tl.store(query + highs, high, is_query)
    tl.store(key + lows, low, is_key)
    tl.store(key + highs, high, is_key)
    tl.store(values + stored + columns, low_value, in_half)
    tl.store(values + stored + columns + HALF, high_value, in_half)


@triton.jit
def _gains(
    for_queries: tl.tensor, for_keys: tl.tensor, columns: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    query, key = tl.load(for_queries + columns, inside, 0.0), tl.load(for_keys + columns, inside, 0.0)
    return tl.where(is_query, query, key).to(tl.float32)


def silu_multiply(gate_up: Tensor) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, size)
    grid = (tokens, triton.cdiv(size, _ACTIVATION_TILE))
    _silu_multiply[grid](gate_up.contiguous(), output, size, _ACTIVATION_TILE)
    return output


@triton.jit
def _silu_multiply(gate_up: tl.tensor, output: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * size
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < size
    gate = tl.load(gate_up + 2 * start + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + size + columns, inside, 0.0).to(tl.float32)
    tl.store(output + start + columns, gate * tl.sigmoid(gate) * up, inside)


def sigmoid_multiply(values: Tensor, gates: Tensor) -> Tensor:
    (tokens, size), output = values.shape, values.new_empty(values.shape)
    _sigmoid_multiply[(tokens, triton.cdiv(size, _ACTIVATION_TILE))](
        values.contiguous(), gates, output, size, gates.stride(0), gates.stride(1) * (gates.shape[1] > 1),
        _ACTIVATION_TILE,
    )  # fmt: skip
    return output


@triton.jit
def _sigmoid_multiply(
    values: tl.tensor, gates: tl.tensor, output: tl.tensor, size: tl.tensor,
    token_stride: tl.tensor, GATE_STRIDE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < size
    gate = tl.load(gates + token * token_stride + columns * GATE_STRIDE, inside, 0.0).to(tl.float32)
    value = tl.load(values + token * size + columns, inside, 0.0).to(tl.float32)
    tl.store(output + token * size + columns, value * tl.sigmoid(gate), inside)
