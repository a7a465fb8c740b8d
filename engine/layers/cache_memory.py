"""The memory of a model's paged cache, and where a batch's tokens lie in it.

With one group, each spec's blocks lie side by side. With a window group, a block of the pool holds either all the
full specs or all the windowed ones, so the two groups are two views of the same bytes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.modeling.base import STATE_COLUMNS, Batch
from thinkgate.engine.modeling.cache_spec import CacheSpec, WindowLayout, block_bytes


@dataclass(frozen=True)
class BlockMap:
    """One group's blocks. Place p of a row is in block `block_table[row, (p // block_size) & column_mask]`."""

    block_table: Tensor
    """[max_num_seqs, columns], with any stride between its rows."""
    block_size: int
    column_mask: int
    slot_mapping: Tensor
    """[tokens]: where the batch's own tokens go, as block * block size + offset. Padding goes to block 0."""

    @cached_property
    def blocks(self) -> Tensor:
        return self.slot_mapping // self.block_size

    @cached_property
    def offsets(self) -> Tensor:
        return self.slot_mapping % self.block_size


@dataclass(frozen=True)
class MemoryView:
    """The block tables as one forward sees them. Each part is computed on the device, when it is first wanted."""

    batch: Batch
    specs: Sequence[CacheSpec]
    block_size: int
    windows: WindowLayout | None

    def table(self, index: int) -> BlockMap:
        """That of the spec with this index."""
        return self._window if self.windows and self.specs[index].window else self._full

    @cached_property
    def rows(self) -> Tensor:
        """[tokens]: each one's row of the block table."""
        return self._rows_and_padding[0]

    @cached_property
    def lengths(self) -> Tensor:
        """[tokens]: each one's place plus one, or 0 for padding."""
        return (self.batch.positions + 1).masked_fill_(self._rows_and_padding[1], 0)

    @cached_property
    def _rows_and_padding(self) -> tuple[Tensor, Tensor]:
        batch, stops = self.batch, self.batch.query_start_loc[1:]
        tokens = torch.arange(len(batch.tokens), dtype=torch.int32, device=stops.device)
        owners = torch.searchsorted(stops, tokens, right=True)
        is_padding = owners == len(stops)
        rows = batch.req_indices.index_select(0, owners.clamp(max=len(stops) - 1))
        return rows.masked_fill(is_padding, 0), is_padding

    @cached_property
    def _full(self) -> BlockMap:
        return BlockMap(self.batch.block_table, self.block_size, -1, self.batch.slot_mapping)

    @cached_property
    def _window(self) -> BlockMap:
        assert self.windows is not None
        size, columns, places = self.windows.block_size, self.windows.columns, self.batch.positions
        ring = self.batch.block_table[:, -columns - len(STATE_COLUMNS) : -len(STATE_COLUMNS)]
        rows, is_padding = self._rows_and_padding
        blocks = ring[rows, (places // size) & (columns - 1)].masked_fill(is_padding, 0)
        return BlockMap(ring, size, columns - 1, blocks * size + places % size)


class CacheMemory:
    def __init__(self, specs: Sequence[CacheSpec], device: torch.device) -> None:
        self.specs = tuple(specs)
        self.bytes_per_token = math.ceil(sum(spec.row_bytes / spec.ratio for spec in specs))
        """Where nothing is freed."""
        self.pages: list[Tensor] = []
        """For each spec, [blocks, rows in a block, *shape], with any stride between its blocks."""
        self._device = device
        # The C kernels read one head at a time, which is fastest where its slots lie side by side.
        self._heads_first = kernels_for(device).pack is not None
        self._stacks: list[tuple[CacheSpec, Tensor]] = []
        """The pages of specs that are alike, as one tensor."""
        self._block_size = 0
        self._windows: WindowLayout | None = None

    def allocate(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self.pages, self._stacks = [], []  # Both caches may not fit at once.
        self._block_size, self._windows = block_size, windows
        alike = defaultdict(list)
        for index, spec in enumerate(self.specs):
            alike[spec if windows else replace(spec, window=None)].append(index)
        counts = {spec: len(indices) for spec, indices in alike.items()}
        stacks = self._shared(counts, blocks, windows) if windows else self._separate(counts, blocks)
        self._stacks = list(zip(alike, stacks, strict=True))
        pages = {
            index: stack[at]
            for spec, stack in self._stacks
            for at, index in enumerate(alike[spec])
        }  # fmt: skip
        self.pages = [pages[index] for index in range(len(self.specs))]

    def view(self, batch: Batch) -> MemoryView:
        return MemoryView(batch, self.specs, self._block_size, self._windows)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        """As `Model.move_kv`. Compressed rows are left alone."""
        sources, destinations = torch.atleast_2d(sources, destinations)
        for spec, stack in self._stacks:
            group, size = int(bool(spec.window)), stack.shape[2]
            source, destination = sources[group], destinations[group]
            if spec.ratio > 1:
                continue
            if self._windows:
                stack[:, destination // size, destination % size] = stack[:, source // size, source % size]
            else:
                slots = stack.flatten(1, 2)
                slots[:, destination] = slots[:, source]

    def _separate(self, counts: dict[CacheSpec, int], blocks: int) -> list[Tensor]:
        stacks = []
        for spec, count in counts.items():
            shape = (count, blocks, spec.rows(self._block_size), *spec.shape)
            order = (0, 3, 1, 2, 4) if spec.by_head and self._heads_first else range(len(shape))
            stacks.append(torch.empty_permuted(shape, tuple(order), dtype=spec.dtype, device=self._device))
        return stacks

    def _shared(self, counts: dict[CacheSpec, int], blocks: int, windows: WindowLayout) -> list[Tensor]:
        stride = block_bytes(self.specs, self._block_size, windows.block_size)
        memory = torch.empty(blocks * stride, dtype=torch.uint8, device=self._device)
        stacks, used = [], {False: 0, True: 0}
        for spec, count in counts.items():
            size = windows.block_size if spec.window else self._block_size
            rows, spacing, itemsize = spec.rows(size), spec.aligned_bytes(size), spec.dtype.itemsize
            inner = [math.prod(spec.shape[at:]) for at in range(len(spec.shape) + 1)]
            if spec.by_head and self._heads_first:
                inner = [spec.shape[1], rows * spec.shape[1], 1]
            shape, strides = (
                (count, blocks, rows, *spec.shape),
                (spacing // itemsize, stride // itemsize, *inner),
            )
            stacks.append(
                memory.view(spec.dtype).as_strided(shape, strides, used[bool(spec.window)] // itemsize)
            )
            used[bool(spec.window)] += count * spacing
        return stacks
