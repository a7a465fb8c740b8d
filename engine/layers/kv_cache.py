"""A model's paged KV cache, and attention over it for one batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.kernels.dispatch import Kernels, kernels_for
from thinkgate.engine.kernels.reference.cache import store
from thinkgate.engine.kernels.types import AttentionMetadata, AttentionParams, LayerCache, RotaryEmbedding
from thinkgate.engine.layers.state_pool import StateView
from thinkgate.engine.modeling.base import Batch, LoadOptions


@dataclass(frozen=True)
class CacheView:
    """The cache as one forward sees it. A layer stores the whole batch's KV before it attends."""

    batch: Batch
    layers: list[LayerCache]
    plan: Any
    kernels: Kernels
    states: StateView | None = None

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Each is [tokens, KV heads, head size]."""
        store(self.layers[layer], self.batch.slot_mapping, keys, values)

    def rotate_and_store(self, layer: int, qkv: Tensor, rope: RotaryEmbedding) -> Tensor:
        """Store the keys and values of [tokens, heads + 2 * KV heads, head size], and return its queries."""
        batch = self.batch
        return self.kernels.rotate_and_store(
            qkv, rope, batch.true_positions, batch.slot_mapping, self.layers[layer]
        )

    def attend(self, layer: int, queries: Tensor, params: AttentionParams) -> Tensor:
        """[tokens, heads, head size] to the same shape."""
        return self.kernels.attend(queries, self.layers[layer], self.plan, params)

    def rotate_and_attend(
        self, layer: int, qkv: Tensor, rope: RotaryEmbedding, params: AttentionParams, dependent: bool = False
    ) -> Tensor:
        """Both of those, which on a GPU can be one launch, and a dependent one."""
        if fused := self.kernels.rotate_and_attend:
            stores = rope, self.batch.true_positions, self.batch.slot_mapping
            return fused(qkv, *stores, self.layers[layer], self.plan, params, dependent)
        return self.attend(layer, self.rotate_and_store(layer, qkv, rope), params)


class PagedCache:
    def __init__(
        self, layers: int | Sequence[int], heads: int, kv_heads: int, head_size: int, options: LoadOptions
    ) -> None:
        """`layers` is their count, or each one's number in the model."""
        numbers = range(layers) if isinstance(layers, int) else layers
        self._scales = [options.kv_scales.get(number, (1.0, 1.0)) for number in numbers]
        self.bytes_per_token = 2 * len(numbers) * kv_heads * head_size * options.kv_dtype.itemsize
        self._heads, self._kv_heads, self._head_size = heads, kv_heads, head_size
        self._options = options
        self._kernels = kernels_for(options.device)
        self._layers: list[LayerCache] = []
        self._memory = torch.empty(0)
        self._block_size = 0

    def allocate(self, blocks: int, block_size: int) -> None:
        self._layers, self._memory = [], torch.empty(0)  # Both caches may not fit at once.
        shape = (len(self._scales), 2, blocks * block_size, self._kv_heads, self._head_size)
        # The C kernels read one head at a time, which is fastest where its slots lie side by side.
        order = (0, 1, 3, 2, 4) if self._kernels.pack else (0, 1, 2, 3, 4)
        memory = torch.empty_permuted(shape, order, dtype=self._options.kv_dtype, device=self._options.device)
        self._layers = [
            LayerCache(keys, values, *scales)
            for (keys, values), scales in zip(memory, self._scales, strict=True)
        ]
        self._memory, self._block_size = memory, block_size

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy these slots in every layer, with all reads before any write."""
        self._memory[:, :, destinations] = self._memory[:, :, sources]

    def view(self, batch: Batch) -> CacheView:
        indices = batch.positions, batch.query_start_loc, batch.req_indices, batch.block_table
        metadata = AttentionMetadata(*indices, self._block_size, batch.skips)
        plan = self._kernels.plan_attention(metadata, self._heads, self._kv_heads)
        return CacheView(batch, self._layers, plan, self._kernels)
