"""Qwen3.5 and its MoE: most layers are Gated DeltaNet, with a state of fixed size, and the others have a KV cache."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.state_pool import StatePool
from thinkgate.engine.modeling.base import Batch, ImageRows, LoadOptions
from thinkgate.engine.models.llama import LlamaModel

_MROPE_SECTIONS = (11, 11, 10)


class HybridModel(LlamaModel):
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        super().__init__(checkpoint, options)
        assert self.arch.delta is not None
        self._states = StatePool(self.arch.delta, options)
        self.traits = replace(self.traits, slot_size=self._states.slot_size, takes_trees=False)
        pairs = torch.arange(self._rotary_table.shape[1] // 2)
        sections = torch.tensor(self.config.rope_parameters.get("mrope_section", _MROPE_SECTIONS))
        self._axes = torch.where(pairs < 3 * sections[pairs % 3], pairs % 3, 0).tile(2).to(options.device)
        """Which of a token's three positions each column of the rotary table follows."""

    def allocate_states(self, slots: int, log_tokens: int) -> None:
        self._states.allocate(slots, log_tokens)

    def copy_state(self, source: int, target: int) -> None:
        self._states.copy(source, target)

    def _view(self, batch: Batch) -> CacheView:
        if batch.images:
            batch = replace(batch, rope_positions=self._mix_angles(batch.true_positions, batch.images))
        return replace(super()._view(batch), states=self._states.view(batch))

    def _mix_angles(self, positions: Tensor, images: ImageRows) -> Tensor:
        """Writes the image tokens' angles to the rotary table's spare rows, and returns each token's row.

        Text has three equal positions, and so an ordinary row. This way no kernel knows about images.
        """
        table, count = self._rotary_table, len(images.indices)
        table[-count:] = table.gather(0, images.positions.index_select(1, self._axes))
        spare = torch.arange(len(table) - count, len(table), dtype=positions.dtype, device=positions.device)
        return positions.index_copy(0, images.indices, spare)
