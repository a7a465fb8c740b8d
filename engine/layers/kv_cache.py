"""A model's paged keys and values, and attention over them for one batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from thinkgate.engine.kernels.dispatch import Kernels, kernels_for
from thinkgate.engine.kernels.reference.cache import store
from thinkgate.engine.kernels.types import AttentionMetadata, AttentionParams, LayerCache, RotaryEmbedding
from thinkgate.engine.layers.cache_memory import CacheMemory, MemoryView
from thinkgate.engine.layers.state_pool import StateView
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.modeling.cache_spec import CacheSpec, WindowLayout


class CachedLayer(NamedTuple):
    number: int
    """In the model, which is how a checkpoint names its scales."""
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None


class LayerPlan(NamedTuple):
    """What the layers of one shape and one group share in a forward."""

    slot_mapping: Tensor
    plan: Any


@dataclass(frozen=True)
class CacheView:
    """The cache as one forward sees it. A layer stores the whole batch's KV before it attends."""

    batch: Batch
    layers: list[LayerCache]
    plans: list[LayerPlan]
    """For each layer."""
    kernels: Kernels
    states: StateView | None = None

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Each is [tokens, KV heads, head size]."""
        store(self.layers[layer], self.plans[layer].slot_mapping, keys, values)

    def rotate_and_store(self, layer: int, qkv: Tensor, rope: RotaryEmbedding) -> Tensor:
        """Store the keys and values of [tokens, heads + 2 * KV heads, head size], and return its queries."""
        stores = rope, self.batch.true_positions, self.plans[layer].slot_mapping
        return self.kernels.rotate_and_store(qkv, *stores, self.layers[layer])

    def attend(self, layer: int, queries: Tensor, params: AttentionParams) -> Tensor:
        """[tokens, heads, head size] to the same shape."""
        return self.kernels.attend(queries, self.layers[layer], self.plans[layer].plan, params)

    def rotate_and_attend(
        self, layer: int, qkv: Tensor, rope: RotaryEmbedding, params: AttentionParams, dependent: bool = False
    ) -> Tensor:
        """Both of those, which on a GPU can be one launch, and a dependent one."""
        if fused := self.kernels.rotate_and_attend:
            slots, plan = self.plans[layer]
            return fused(
                qkv, rope, self.batch.true_positions, slots, self.layers[layer], plan, params, dependent
            )
        return self.attend(layer, self.rotate_and_store(layer, qkv, rope), params)


class PagedCache:
    def __init__(self, layers: Sequence[CachedLayer], options: LoadOptions) -> None:
        """Layer i keeps specs 2i and 2i + 1: its keys and its values."""
        specs = [
            CacheSpec((layer.kv_heads, layer.head_size), options.kv_dtype, layer.window, by_head=True)
            for layer in layers
            for _ in "kv"
        ]
        self._memory = CacheMemory(specs, options.device)
        self.specs, self.bytes_per_token = self._memory.specs, self._memory.bytes_per_token
        self._shapes = layers
        self._scales = [options.kv_scales.get(layer.number, (1.0, 1.0)) for layer in layers]
        self._kernels = kernels_for(options.device)
        self._layers: list[LayerCache] = []
        self._leaders: list[int] = []
        """For each layer, the first that has the same plan."""

    @classmethod
    def uniform(
        cls, depth: int, heads: int, kv_heads: int, head_size: int, options: LoadOptions
    ) -> PagedCache:
        return cls([CachedLayer(number, heads, kv_heads, head_size) for number in range(depth)], options)

    def allocate(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self._layers = []  # Both caches may not fit at once.
        self._memory.allocate(blocks, block_size, windows)
        slots = [_by_slot(pages) for pages in self._memory.pages]
        self._layers = [
            LayerCache(keys, values, *scales)
            for keys, values, scales in zip(slots[::2], slots[1::2], self._scales, strict=True)
        ]
        kinds = [layer._replace(number=0, window=bool(windows and layer.window)) for layer in self._shapes]
        self._leaders = [kinds.index(kind) for kind in kinds]

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        self._memory.move(sources, destinations)

    def view(self, batch: Batch) -> CacheView:
        tables = self._memory.view(batch)
        plans = {leader: self._plan(tables, leader) for leader in set(self._leaders)}
        return CacheView(batch, self._layers, [plans[leader] for leader in self._leaders], self._kernels)

    def _plan(self, tables: MemoryView, layer: int) -> LayerPlan:
        batch, table, shape = tables.batch, tables.table(2 * layer), self._shapes[layer]
        stride = _block_stride(self._memory.pages[2 * layer])
        metadata = AttentionMetadata(
            positions=batch.positions,
            query_start_loc=batch.query_start_loc,
            req_indices=batch.req_indices,
            block_table=table.block_table,
            block_size=table.block_size,
            skips=batch.skips,
            block_gap=stride - table.block_size,
            column_mask=table.column_mask,
            window=tables.windows.reach + 1 if tables.windows and shape.window else None,
        )
        slots = table.blocks * stride + table.offsets if metadata.block_gap else table.slot_mapping
        return LayerPlan(slots, self._kernels.plan_attention(metadata, shape.heads, shape.kv_heads))


def _block_stride(pages: Tensor) -> int:
    """In slots."""
    return pages.stride(0) // pages.stride(1)


def _by_slot(pages: Tensor) -> Tensor:
    """[blocks, block size, KV heads, head size] as [slots, KV heads, head size], with the gaps between blocks."""
    slots = (len(pages) - 1) * _block_stride(pages) + pages.shape[1]
    return pages.as_strided((slots, *pages.shape[2:]), pages.stride()[1:])
