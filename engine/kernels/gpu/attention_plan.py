"""Shares a batch's attention out among programs, on the device, once for all the layers of a forward.

A tile is a run of one request's tokens, with all the heads that share a KV head. A task is a tile and a split
of its keys. Tiles are split until there are enough tasks to fill a GPU, long contexts first. The number of tasks
has a bound that follows from shapes alone, so one CUDA graph serves any mix of decode, verify and prefill.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.hardware import Gpu, attention_rows
from thinkgate.engine.kernels.types import AttentionMetadata

MAX_SPLITS = tl.constexpr(16)
TASK_FIELDS = tl.constexpr(8)
_SHORTEST_SPLIT = tl.constexpr(64)


@dataclass(frozen=True)
class Plan:
    metadata: AttentionMetadata
    tile_rows: int
    tile_tokens: int
    tasks: Tensor
    """[tasks, TASK_FIELDS]: tokens (0 if idle), first token, its position, request index, split, splits, partial,
    and the request's context."""
    merges: Tensor
    """[tokens, 2]: splits (0 for padding), and the token's row in the first of its partials."""
    partials: int
    """A bound on the tasks that leave a partial result, which has a row for each token of a tile."""


def plan_attention(gpu: Gpu, metadata: AttentionMetadata, heads: int, kv_heads: int) -> Plan:
    tokens, queries_per_kv = len(metadata.positions), heads // kv_heads
    tile_rows = max(attention_rows(gpu, tokens), triton.next_power_of_2(queries_per_kv))
    tile_tokens = tile_rows // queries_per_kv
    wanted = triton.cdiv(2 * gpu.multiprocessors, kv_heads)
    # A tile with x times the even share of the work has ceil(x) splits, and the xs add up to `wanted` at
    # most. That is under x + 1 tasks, and under 2x partials since only a tile with x > 1 has any.
    tiles = min(tokens, len(metadata.req_indices) + tokens // tile_tokens)
    count = min(tiles + wanted, tiles * MAX_SPLITS.value)
    tasks = torch.empty(count, TASK_FIELDS.value, dtype=torch.int32, device=metadata.positions.device)
    merges = tasks.new_empty(tokens, 2)
    _plan[(max(count, tokens),)](
        metadata.positions, metadata.query_start_loc, metadata.req_indices, tasks, merges,
        len(metadata.req_indices), count, tokens, wanted,
        tile_tokens, triton.next_power_of_2(max(len(metadata.block_table), len(metadata.req_indices))),
        num_warps=1,
    )  # fmt: skip
    return Plan(metadata, tile_rows, tile_tokens, tasks, merges, min(count, 2 * wanted))


@triton.jit(
    do_not_specialize=[
        "positions",
        "query_start_loc",
        "req_indices",
        "req_count",
        "task_count",
        "token_count",
        "wanted",
    ]
)
def _plan(
    positions: tl.tensor, query_start_loc: tl.tensor, req_indices: tl.tensor, tasks: tl.tensor, merges: tl.tensor,
    req_count: tl.tensor, task_count: tl.tensor, token_count: tl.tensor, wanted: tl.tensor,
    TILE_TOKENS: tl.constexpr, MAX_REQS: tl.constexpr,
) -> None:  # fmt: skip
    """Every program works out the whole division, then writes one task and one token's merge."""
    index, reqs = tl.program_id(0), tl.arange(0, MAX_REQS)
    starts = tl.load(query_start_loc + reqs, reqs < req_count, 0)
    ends = tl.load(query_start_loc + reqs + 1, reqs < req_count, 0)
    table_rows = tl.load(req_indices + reqs, reqs < req_count, 0)
    contexts = tl.load(positions + ends - 1, ends > starts, 0) + 1
    tiles = tl.cdiv(ends - starts, TILE_TOKENS)
    share = tl.maximum(tl.cdiv(tl.sum(tiles.to(tl.int64) * contexts), wanted), _SHORTEST_SPLIT).to(tl.int32)
    req_splits = tl.minimum(tl.cdiv(contexts, share), MAX_SPLITS)
    req_tasks = tiles * req_splits
    first_tasks = tl.cumsum(req_tasks, 0) - req_tasks
    req_partials = tl.where(req_splits > 1, req_tasks, 0)
    first_partials = tl.cumsum(req_partials, 0) - req_partials

    if index < task_count:
        own = (first_tasks <= index) & (index < first_tasks + req_tasks)
        within, splits = index - _pick(first_tasks, own), tl.maximum(_pick(req_splits, own), 1)
        first = _pick(starts, own) + within // splits * TILE_TOKENS
        remaining = tl.maximum(_pick(ends, own) - first, 0)
        task = tasks + index * TASK_FIELDS
        tl.store(task, tl.minimum(remaining, TILE_TOKENS))
        tl.store(task + 1, first)
        tl.store(task + 2, _pick(contexts, own) - remaining)
        tl.store(task + 3, _pick(table_rows, own))
        tl.store(task + 4, within % splits)
        tl.store(task + 5, splits)
        tl.store(task + 6, _pick(first_partials, own) + within)
        tl.store(task + 7, _pick(contexts, own))
    if index < token_count:
        own = (starts <= index) & (index < ends)
        within, splits = index - _pick(starts, own), _pick(req_splits, own)
        partial = _pick(first_partials, own) + within // TILE_TOKENS * splits
        tl.store(merges + 2 * index, splits)
        tl.store(merges + 2 * index + 1, partial * TILE_TOKENS + within % TILE_TOKENS)


@triton.jit
def _pick(values: tl.tensor, own: tl.tensor) -> tl.tensor:
    """The value of the one request that is marked, or 0."""
    return tl.sum(tl.where(own, values, 0))
