"""A paged cache of rows that all heads share: latents, compressed entries and an indexer's keys."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from thinkgate.engine.kernels.dispatch import Kernels, kernels_for
from thinkgate.engine.kernels.latent_types import PagedRows, TokenPlaces
from thinkgate.engine.layers.cache_memory import CacheMemory
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.modeling.cache_spec import CacheSpec, WindowLayout


@dataclass(frozen=True)
class LatentView:
    """The cache as one forward sees it. A layer stores the whole batch's rows before it reads any."""

    rows: list[PagedRows]
    """By the numbers that `LatentCache.reserve` gave."""
    places: TokenPlaces
    kernels: Kernels


class LatentCache:
    def __init__(self, options: LoadOptions) -> None:
        self._options, self._kernels = options, kernels_for(options.device)
        self._specs: list[CacheSpec] = []
        self._scales: list[float] = []

    def reserve(
        self,
        width: int,
        *,
        window: int | None = None,
        ratio: int = 1,
        layer: int | None = None,
        exact: bool = False,
    ) -> int:
        """For a layer that is being built. In FP8, its rows take the scale of the keys of `layer`, unless `exact`."""
        options = self._options
        self._specs.append(CacheSpec((width,), options.dtype if exact else options.kv_dtype, window, ratio))
        self._scales.append(1.0 if layer is None else options.kv_scales.get(layer, (1.0, 1.0))[0])
        return len(self._specs) - 1

    @cached_property
    def memory(self) -> CacheMemory:
        """For when every layer has been built."""
        return CacheMemory(self._specs, self._options.device)

    def allocate(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self.memory.allocate(blocks, block_size, windows)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        self.memory.move(sources, destinations)

    def view(self, batch: Batch) -> LatentView:
        tables, rows = self.memory.view(batch), []
        for index, (spec, pages) in enumerate(zip(self._specs, self.memory.pages, strict=True)):
            table = tables.table(index)
            paging = table.block_table, table.block_size, table.column_mask
            rows.append(PagedRows(pages, *paging, spec.ratio, self._scales[index]))
        places = TokenPlaces(
            lengths=tables.lengths,
            table_rows=tables.rows,
            rope_positions=batch.true_positions,
            query_start_loc=batch.query_start_loc,
            req_indices=batch.req_indices,
            skips=batch.skips,
        )
        return LatentView(rows, places, self._kernels)
