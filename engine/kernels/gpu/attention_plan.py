"""Shares a batch's attention out among programs, on the device, once for all the layers of a forward.

A tile is a run of one request's tokens, with all the heads that share a KV head. A task is a tile and a split
of its keys. Tiles are split until there are enough tasks to fill a GPU, long contexts first. The number of tasks
has a bound that follows from shapes alone, so one CUDA graph serves any mix of decode, verify and prefill.
"""

from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.types import AttentionMetadata

TASK_FIELDS = tl.constexpr(11)
_SHORTEST_SPLIT = tl.constexpr(64)
# Merging costs time too, so a tile has more than a few splits only where each of them is long.
_FEW_SPLITS, _MAX_SPLITS, _LONG_SPLIT = tl.constexpr(16), tl.constexpr(64), tl.constexpr(512)
_SEARCHED_TOKENS = tl.constexpr(256)


@dataclass(frozen=True)
class Division:
    """A batch's tasks, for tiles of one size. Padding tokens have tasks with no keys, which write zeros."""

    tasks: Tensor
    """[tasks, TASK_FIELDS]: tokens (0 if idle), first token, its position, request index, split, splits, partial,
    the request's context and first token, and the range of other requests' tokens whose KV it reads."""
    arrivals: Tensor
    """[tasks, KV heads]: at a tile's first task, how many of its splits have ended, over all layers so far."""
    merges: Tensor
    """[tokens, 2]: splits, and the token's row in the first of its partials."""
    partials: int
    """A bound on the tasks that leave a partial result, which has a row for each token of a tile."""


@dataclass(frozen=True)
class Plan:
    """Layers may choose different kernels, so each part is made by the first layer that needs it."""

    gpu: Gpu
    metadata: AttentionMetadata
    heads: int
    kv_heads: int
    divisions: dict[tuple[int, bool], Division] = field(default_factory=dict)
    library_inputs: list[Tensor] = field(default_factory=list)

    def division(self, tile_tokens: int, slot_mapping: Tensor | None = None) -> Division:
        """Only with `slot_mapping` do tasks know which other requests write the KV that they read."""
        if (key := (tile_tokens, slot_mapping is None)) not in self.divisions:
            self.divisions[key] = self._divide(tile_tokens, slot_mapping)
        return self.divisions[key]

    def _divide(self, tile_tokens: int, slot_mapping: Tensor | None) -> Division:
        metadata, table = self.metadata, self.metadata.block_table
        tokens, requests = len(metadata.positions), len(metadata.req_indices)
        wanted = triton.cdiv(2 * self.gpu.multiprocessors, self.kv_heads)
        # A tile with x times the even share of the work has ceil(x) splits, and the xs add up to `wanted` at
        # most. That is under x + 1 tasks, and under 2x partials since only a tile with x > 1 has any.
        tiles = min(tokens, requests + 1 + tokens // tile_tokens)
        longest = metadata.window or table.shape[1] * metadata.block_size
        count = min(
            tiles + wanted, tiles * min(triton.cdiv(longest, _SHORTEST_SPLIT.value), _MAX_SPLITS.value)
        )
        tasks = torch.empty(count, TASK_FIELDS.value, dtype=torch.int32, device=table.device)
        arrivals, merges = tasks.new_empty(count, self.kv_heads), tasks.new_empty(tokens, 2)
        _plan[(max(count, tokens),)](
            metadata.positions, metadata.query_start_loc, metadata.req_indices, slot_mapping, table,
            tasks, arrivals, merges, table.stride(0), requests, count, tokens, wanted, tile_tokens,
            metadata.block_size, metadata.block_stride, metadata.column_mask, metadata.window,
            self.kv_heads, triton.next_power_of_2(self.kv_heads),
            triton.next_power_of_2(max(len(table), requests)), num_warps=1,
        )  # fmt: skip
        return Division(tasks, arrivals, merges, min(count, 2 * wanted))


@triton.jit(
    do_not_specialize=[
        *("positions", "query_start_loc", "req_indices", "slot_mapping", "block_table", "table_stride"),
        *("req_count", "task_count", "token_count", "wanted", "tile_tokens"),
    ]
)
def _plan(
    positions: tl.tensor, query_start_loc: tl.tensor, req_indices: tl.tensor, slot_mapping: tl.tensor,
    block_table: tl.tensor, tasks: tl.tensor, arrivals: tl.tensor, merges: tl.tensor, table_stride: tl.tensor,
    req_count: tl.tensor, task_count: tl.tensor, token_count: tl.tensor, wanted: tl.tensor, tile_tokens: tl.tensor,
    BLOCK_SIZE: tl.constexpr, BLOCK_STRIDE: tl.constexpr, COLUMN_MASK: tl.constexpr, WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, MAX_REQS: tl.constexpr,
) -> None:  # fmt: skip
    """Every program works out the whole division, then writes one task and one token's merge."""
    index, reqs = tl.program_id(0), tl.arange(0, MAX_REQS)
    starts = tl.load(query_start_loc + reqs, reqs < req_count, 0)
    ends = tl.load(query_start_loc + reqs + 1, reqs < req_count, 0)
    table_rows = tl.load(req_indices + reqs, reqs < req_count, 0)
    contexts = tl.load(positions + ends - 1, ends > starts, 0) + 1
    seen = contexts if WINDOW is None else tl.minimum(contexts, WINDOW)
    tiles = (ends - starts + tile_tokens - 1) // tile_tokens
    share = tl.maximum(tl.cdiv(tl.sum(tiles.to(tl.int64) * seen), wanted), _SHORTEST_SPLIT).to(tl.int32)
    most_splits = tl.minimum(tl.maximum(seen // _LONG_SPLIT, _FEW_SPLITS), _MAX_SPLITS)
    req_splits = tl.minimum(tl.cdiv(seen, share), most_splits)
    req_tasks = tiles * req_splits
    first_tasks = tl.cumsum(req_tasks, 0) - req_tasks
    req_partials = tl.where(req_splits > 1, req_tasks, 0)
    first_partials = tl.cumsum(req_partials, 0) - req_partials

    if index < task_count:
        own = (first_tasks <= index) & (index < first_tasks + req_tasks)
        within, splits = index - _pick(first_tasks, own), tl.maximum(_pick(req_splits, own), 1)
        start, end, context = _pick(starts, own), _pick(ends, own), _pick(contexts, own)
        req_index, real_tokens = _pick(table_rows, own), tl.max(ends)
        # A prompt's last tiles see the most keys, so they go first.
        tile, split = _pick(tiles, own) - 1 - within // splits, within % splits
        first = start + tile * tile_tokens
        first_writer, writers_end = token_count, 0
        if end == 0:
            first, end = real_tokens + (index - tl.sum(req_tasks)) * tile_tokens, token_count
        elif slot_mapping is not None:
            blocks = block_table + req_index.to(tl.int64) * table_stride
            for searched in range(0, real_tokens, _SEARCHED_TOKENS):
                tokens = searched + tl.arange(0, _SEARCHED_TOKENS)
                places = tl.load(positions + tokens, tokens < real_tokens, context)
                earlier = places < context - (end - start)
                written = tl.load(slot_mapping + tokens, tokens < real_tokens, 0) // BLOCK_STRIDE
                shared = tl.load(blocks + ((places // BLOCK_SIZE) & COLUMN_MASK), earlier, -1) == written
                first_writer = tl.minimum(first_writer, tl.min(tl.where(shared, tokens, token_count)))
                writers_end = tl.maximum(writers_end, tl.max(tl.where(shared, tokens + 1, 0)))
        task = tasks + index * TASK_FIELDS
        count = tl.minimum(tl.maximum(end - first, 0), tile_tokens)
        tl.store(task, count)
        tl.store(task + 1, first)
        tl.store(task + 2, context - (end - first))
        tl.store(task + 3, req_index)
        tl.store(task + 4, split)
        tl.store(task + 5, splits)
        tl.store(task + 6, _pick(first_partials, own) + tile * splits + split)
        tl.store(task + 7, context)
        tl.store(task + 8, start)
        tl.store(task + 9, first_writer)
        tl.store(task + 10, writers_end)
        kv_heads = tl.arange(0, PADDED_HEADS)
        tl.store(arrivals + index * KV_HEADS + kv_heads, 0, kv_heads < KV_HEADS)
    if index < token_count:
        own = (starts <= index) & (index < ends)
        within, splits = index - _pick(starts, own), tl.maximum(_pick(req_splits, own), 1)
        partial = _pick(first_partials, own) + within // tile_tokens * splits
        tl.store(merges + 2 * index, splits)
        tl.store(merges + 2 * index + 1, partial * tile_tokens + within % tile_tokens)


@triton.jit
def _pick(values: tl.tensor, own: tl.tensor) -> tl.tensor:
    """The value of the one request that is marked, or 0."""
    return tl.sum(tl.where(own, values, 0))
