"""A model's recurrent states, in slots that the block table assigns, and the view of them for one batch.

A slot's checkpoint follows its sequence's settled position, in whole chunks. It also moves on where the log would
overflow, so a pass of any length is safe, and all but the last chunk of the log can always be rolled back.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from thinkgate.engine.kernels.cpu.matrix import zero_bytes
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.types import DELTA_CHUNK, PADDING_ROW, UNLOGGED_ROW, LayerState, StateMetadata
from thinkgate.engine.modeling.base import SETTLED_COLUMN, SLOT_COLUMN, Batch, LoadOptions, SlotSize
from thinkgate.engine.modeling.config import DeltaConfig


@dataclass(frozen=True)
class StateView:
    layers: list[LayerState]
    metadata: StateMetadata


class StatePool:
    def __init__(self, delta: DeltaConfig, options: LoadOptions) -> None:
        self._options, self._depth, self._history = options, len(delta.layers), delta.conv_taps - 1
        heads = delta.value_heads // options.shard.size
        self._state_shape = heads, delta.key_size, delta.value_size
        # Every row is aligned alike, so that no number of slots makes a kernel compile again.
        self._log_width = -(-(delta.channels // options.shard.size + 2 * heads) // 16) * 16
        row_bytes = self._depth * self._log_width * options.dtype.itemsize
        self._in_c = kernels_for(options.device).pack is not None
        self._terms_width = (delta.channels - delta.key_heads * delta.key_size) // options.shard.size + heads
        row_bytes += self._in_c * self._depth * self._terms_width * torch.float32.itemsize
        state_bytes = self._depth * heads * delta.key_size * delta.value_size * torch.float32.itemsize
        self.slot_size = SlotSize(state_bytes + self._history * row_bytes, row_bytes)
        self._layers: list[LayerState] = []
        self._by_slot: list[Tensor] = []

    def allocate(self, slots: int, log_tokens: int) -> None:
        self._layers, self._by_slot = [], []  # Both pools may not fit at once.
        self._log_tokens, rows = log_tokens, log_tokens + self._history
        parts = [
            self._new(torch.float32, slots, *self._state_shape),
            self._new(self._options.dtype, slots, rows, self._log_width),
            *([self._new(torch.float32, slots, rows, self._terms_width)] if self._in_c else []),
        ]
        # The last is for padding requests.
        self._checkpoints = torch.zeros(slots + 1, dtype=torch.int32, device=self._options.device)
        self._layers = [LayerState(*layer) for layer in zip(*parts, strict=True)]
        self._by_slot = [*(part.transpose(0, 1) for part in parts), self._checkpoints]

    def copy(self, source: int, target: int) -> None:
        for tensor in self._by_slot:
            tensor[target].copy_(tensor[source])

    def view(self, batch: Batch) -> StateView:
        """Also moves the checkpoints to where this pass will leave them."""
        firsts, stops, tokens = batch.query_start_loc[:-1], batch.query_start_loc[1:], len(batch.tokens)
        starts = batch.positions.index_select(0, firsts.clamp(max=tokens - 1))
        ends = starts + stops - firsts
        slots, settled = (
            batch.block_table[:, column].index_select(0, batch.req_indices)
            for column in (SLOT_COLUMN, SETTLED_COLUMN)
        )
        slots = slots.masked_fill(starts == ends, len(self._checkpoints) - 1)
        checkpoints = self._checkpoints.index_select(0, slots) * (starts > 0)
        following = settled.minimum(ends).maximum(ends - self._log_tokens + DELTA_CHUNK - 1)
        following = (following // DELTA_CHUNK * DELTA_CHUNK).maximum(checkpoints)
        self._checkpoints.index_copy_(0, slots.long(), following)

        indices = torch.arange(tokens, dtype=torch.int32, device=stops.device)
        owners = torch.searchsorted(stops, indices, right=True).clamp(max=len(stops) - 1)
        rows = self._log_tokens + self._history
        log_rows = slots.index_select(0, owners) * rows + batch.positions % rows
        unlogged = batch.positions + self._history < following.index_select(0, owners)
        log_rows = log_rows.masked_fill(unlogged, UNLOGGED_ROW).masked_fill(
            indices >= stops[-1:], PADDING_ROW
        )
        requests = torch.stack([firsts, starts, ends, slots, checkpoints, following], 1)
        return StateView(self._layers, StateMetadata(requests, log_rows))

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Zeros, for each layer. A CPU commits them only as they are used."""
        if self._options.device.type == "cpu":
            return zero_bytes(self._depth * math.prod(shape) * dtype.itemsize).view(dtype).view(-1, *shape)
        return torch.zeros(self._depth, *shape, dtype=dtype, device=self._options.device)
