"""Qwen3.5 and its MoE: most layers are Gated DeltaNet, with a state of fixed size, and the others have a KV cache."""

from __future__ import annotations

from dataclasses import replace

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.state_pool import StatePool
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.models.llama import LlamaModel


class HybridModel(LlamaModel):
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        super().__init__(checkpoint, options)
        assert self.arch.delta is not None
        self._states = StatePool(self.arch.delta, options)
        self.traits = replace(self.traits, slot_size=self._states.slot_size, takes_trees=False)

    def allocate_states(self, slots: int, log_tokens: int) -> None:
        self._states.allocate(slots, log_tokens)

    def copy_state(self, source: int, target: int) -> None:
        self._states.copy(source, target)

    def _view(self, batch: Batch) -> CacheView:
        return replace(super()._view(batch), states=self._states.view(batch))
