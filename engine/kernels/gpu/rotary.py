"""The head norms, RoPE and the store into the KV cache: as a launch of their own, and as parts of attention's."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.fp8_cache import store
from thinkgate.engine.kernels.types import LayerCache, RotaryEmbedding


def rotary_arguments(rope: RotaryEmbedding) -> tuple[Any, ...]:
    """The table, its last position, the gains of queries and of keys, their epsilon, and the pairs that turn."""
    gains = [norm and norm.weight for norm in (rope.query_norm, rope.key_norm)]
    epsilon = rope.key_norm.epsilon if rope.key_norm else 0.0
    return rope.table, len(rope.table) - 1, *gains, epsilon, rope.table.shape[1] // 2


def rotate_and_store(
    qkv: Tensor, rope: RotaryEmbedding, positions: Tensor, slot_mapping: Tensor, cache: LayerCache
) -> Tensor:
    tokens, all_heads, size = qkv.shape
    kv_heads = cache.keys.shape[1]
    queries_per_kv = all_heads // kv_heads - 2
    queries = qkv.new_empty(tokens, kv_heads * queries_per_kv, size)
    _rotate_and_store[(tokens, kv_heads)](
        qkv.contiguous(), queries, cache.keys, cache.values, 1 / cache.key_scale, 1 / cache.value_scale,
        positions, slot_mapping, *rotary_arguments(rope),
        kv_heads, queries_per_kv, triton.next_power_of_2(queries_per_kv + 1), size, triton.next_power_of_2(size),
        num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["positions", "slot_mapping", "last_position"])
def _rotate_and_store(
    qkv: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    inverse_key_scale: tl.tensor, inverse_value_scale: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, table: tl.tensor, last_position: tl.tensor,
    query_gains: tl.tensor, key_gains: tl.tensor, epsilon: tl.tensor, PAIRS: tl.constexpr,
    KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, ROWS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One token and KV head. The first rows are the queries that share it, and the next is its key."""
    HEADS: tl.constexpr = KV_HEADS * QUERIES_PER_KV
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    is_query, used = rows < QUERIES_PER_KV, (rows <= QUERIES_PER_KV) & (columns < SIZE)
    heads = tl.where(is_query, kv_head * QUERIES_PER_KV + rows, HEADS + kv_head)
    source = qkv + token * ((HEADS + 2 * KV_HEADS) * SIZE)
    value = tl.load(source + (heads + KV_HEADS) * SIZE + columns, used & ~is_query)
    position = tl.minimum(tl.load(positions + token), last_position)
    stored = (tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + kv_head) * SIZE + columns + 0 * rows
    gains = None if key_gains is None else tl.where(is_query, query_gains, key_gains)
    turned = rotated(source + heads * SIZE, used, table, position, gains, epsilon, PAIRS, SIZE, PADDED)
    tl.store(queries + (token * HEADS + heads) * SIZE + columns, turned, used & is_query)
    store(keys + stored, turned, used & ~is_query, inverse_key_scale)
    store(values + stored, value, used & ~is_query, inverse_value_scale)


@triton.jit
def rotated(
    heads: tl.tensor, used: tl.tensor, table: tl.tensor, positions: tl.tensor, gains: tl.tensor, epsilon: tl.tensor,
    PAIRS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a column of pointers to heads, then norm and turn each, to [rows, PADDED] in float32."""
    # The largest power of two in PAIRS: so many columns have their partners side by side.
    RUN: tl.constexpr = min(PAIRS & -PAIRS, PADDED)
    dimensions = tl.arange(0, PADDED)
    columns, low = dimensions[None, :], dimensions < PAIRS
    partners = tl.where(low, dimensions + PAIRS, dimensions - PAIRS)
    partners = tl.max_contiguous(tl.multiple_of(partners, RUN), RUN)[None, :]
    pairs = tl.max_contiguous(tl.multiple_of(dimensions % PAIRS, RUN), RUN)[None, :]
    # Every load has the whole tile's shape, so that all share one layout and no barrier comes between them.
    turns = used & (columns < 2 * PAIRS)
    own = tl.load(heads + columns, used, 0.0).to(tl.float32)
    other = tl.load(heads + partners, turns, 0.0).to(tl.float32)
    angles = table + positions.to(tl.int64) * (2 * PAIRS) + pairs
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + PAIRS, turns, 0.0)
    sin = tl.where(low[None, :], -sin, sin)
    if gains is not None:
        cos *= tl.load(gains + columns, used, 0.0).to(tl.float32)
        sin *= tl.load(gains + partners, turns, 0.0).to(tl.float32)
    turned = own * cos + other * sin
    if gains is not None:
        turned *= tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
    return turned
