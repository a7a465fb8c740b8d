"""The tables that the target, the drafter and the sampler share, on the host and on the device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.modeling.base import STATE_COLUMNS
from thinkgate.engine.modeling.cache_spec import WindowLayout
from thinkgate.engine.state.batch import Ints
from thinkgate.engine.state.gates import BatchGate
from thinkgate.engine.state.masks import MaskTable
from thinkgate.engine.state.requests import RequestTable
from thinkgate.engine.state.windows import Windows

MAX_TREE_NODES = 63
"""A token names the nodes that it must not see in one signed 64-bit word."""
NODES_PER_LEVEL = 16
"""A growing tree keeps so many candidates at each depth."""


@dataclass(frozen=True)
class BufferLimits:
    max_num_seqs: int
    max_model_len: int
    block_size: int
    prefill_tokens: int
    max_drafts: int
    """The most drafts in one chain."""
    batch_drafts: int
    """The most drafts in all the windows of a step."""
    tree_rows: int = 0
    """The most trees in a step. With 0, the engine builds only chains."""
    tree_depth: int = 0
    windows: WindowLayout | None = None
    """Of the target's window group, if it has one."""

    @property
    def window_size(self) -> int:
        """The most tokens that one sequence commits in a step."""
        return self.max_drafts + 1

    @property
    def max_nodes(self) -> int:
        """The most drafts in one window."""
        return max(self.max_drafts, MAX_TREE_NODES if self.tree_rows else 0)

    @property
    def table_columns(self) -> int:
        ring = self.windows.columns if self.windows else 0
        return -(-self.max_model_len // self.block_size) + ring + len(STATE_COLUMNS)

    @property
    def batch_tokens(self) -> int:
        return self.prefill_tokens + self.max_num_seqs + self.batch_drafts


class BlockTable:
    """As `Batch.block_table`. The host writes its copy, and `flush` uploads the changed rows."""

    def __init__(self, limits: BufferLimits, platform: Platform) -> None:
        self._platform, self._block_size = platform, limits.block_size
        self.host = np.zeros((limits.max_num_seqs, limits.table_columns), np.int32)
        self._ring = self.host[:, -(-limits.max_model_len // limits.block_size) : -len(STATE_COLUMNS)]
        self._windows = limits.windows
        self.device = torch.zeros(self.host.shape, dtype=torch.int32, device=platform.device)
        self._changed: set[int] = set()

    def write(self, row: int, start: int, block_ids: list[int]) -> None:
        self.host[row, start : start + len(block_ids)] = block_ids
        self._changed.add(row)

    def write_ring(self, row: int, start: int, block_ids: list[int]) -> None:
        """For the window group."""
        self._ring[row].put(range(start, start + len(block_ids)), block_ids, mode="wrap")
        self._changed.add(row)

    def write_state(self, row: int, slot: int, settled: int) -> None:
        self.host[row, STATE_COLUMNS] = slot, settled
        self._changed.add(row)

    def slots(self, rows: Ints, places: Ints) -> Ints:
        """Returns where in the KV cache each place of a row lies."""
        blocks = places // self._block_size
        return (self.host.take(rows * self.host.shape[1] + blocks) - blocks) * self._block_size + places

    def slots_by_group(self, rows: Ints, places: Ints) -> Ints:
        """With a window group, its slots follow the full group's in an axis before the last."""
        if not self._windows:
            return self.slots(rows, places)
        columns, offsets = np.divmod(places, self._windows.block_size)
        in_ring = self._ring[rows, columns % self._windows.columns] * self._windows.block_size + offsets
        return np.stack([self.slots(rows, places), in_ring], -2)

    def flush(self) -> None:
        if self._changed:
            rows, platform = list(self._changed), self._platform
            self.device.index_copy_(
                0, to_device(rows, np.int64, platform), to_device(self.host[rows], np.int32, platform)
            )
            self._changed.clear()


class DraftTable:
    """Tokens that the device has and the host may lack, so that a forward can be launched on them at once.

    Entry 0 is never written. After it come a spare entry for padding, a chain for each row, and the nodes of trees.
    Only a tree's entries have anything but zeros beside their tokens.
    """

    PADDING = 1

    def __init__(self, limits: BufferLimits, device: torch.device) -> None:
        self._chain_size = limits.window_size
        self.first_tree_entry = 2 + (limits.max_num_seqs + 1) * limits.window_size
        self.num_levels = max(limits.tree_depth + 1, (MAX_TREE_NODES + 1) // NODES_PER_LEVEL)
        tree_entries = self.num_levels * NODES_PER_LEVEL + MAX_TREE_NODES + 1
        size = self.first_tree_entry + limits.tree_rows * tree_entries
        self.tokens = torch.zeros(size, dtype=torch.int32, device=device)
        self.skips = torch.zeros(size, dtype=torch.int64, device=device)
        """The earlier places that a node does not attend to, as `Batch.skips` has them."""
        self.num_skipped = torch.zeros(size, dtype=torch.int32, device=device)
        self.parent_ranks = torch.zeros(size, dtype=torch.int32, device=device)
        """In a growing tree, which node of the level before is the parent."""

    def chain_entries(self, rows: Ints, draft_indices: Ints | int) -> Ints:
        return rows * self._chain_size + (draft_indices + 2)


class Buffers:
    def __init__(self, limits: BufferLimits, vocab_size: int, platform: Platform) -> None:
        self.limits = limits
        self.requests = RequestTable(limits.max_num_seqs, limits.max_model_len + 2 * limits.max_nodes + 2)
        self.windows = Windows(self.requests, limits.max_nodes)
        self.blocks = BlockTable(limits, platform)
        self.drafts = DraftTable(limits, platform.device)
        # Each row has one spare mask, since a row can be given away while its last mask is in flight.
        shape = (2 * limits.max_num_seqs + limits.batch_drafts, -(-vocab_size // 32))
        self._pinned_masks = platform.pinned(shape, torch.int32)
        self.masks = MaskTable(self._pinned_masks.numpy())
        self.device_masks = torch.empty(shape, dtype=torch.int32, device=platform.device)
        self.gates = BatchGate(self.requests, self.windows, self.masks, vocab_size)

    def flush_masks(self) -> None:
        if (unsent := self.masks.take_unsent()).start < unsent.stop:
            self.device_masks[unsent].copy_(self._pinned_masks[unsent], non_blocking=True)
