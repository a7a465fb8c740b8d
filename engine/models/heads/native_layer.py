"""The middle of an MTP module: one decoder layer of the target's family, and the norm after it.

It is a native layer where the family has one, and otherwise a transformers model of depth one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.layers.decoder_layer import DecoderLayer, read_norm
from thinkgate.engine.layers.kv_cache import PagedCache
from thinkgate.engine.modeling.base import Batch, ModelTraits
from thinkgate.engine.modeling.config import Architecture, rotary_table
from thinkgate.engine.modeling.weights import Weights

Normalize = Callable[[Tensor], Tensor]


class MtpLayer(Protocol):
    traits: ModelTraits

    def read_norm(self, module: str) -> Normalize:
        """Another norm of the family's kind, over [tokens, hidden]."""

    def allocate_cache(self, blocks: int, block_size: int) -> None: ...

    def run(self, batch: Batch, inputs: Tensor) -> Tensor: ...

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None: ...

    def release(self, req_index: int) -> None: ...


class NativeMtpLayer:
    def __init__(self, weights: Weights, layer: str, norm: str, config: Any) -> None:
        options, arch = weights.options, Architecture.from_config(config)
        routed = arch.moe if weights.has_matrix(f"{layer}.mlp.gate") else None
        self._arch = arch = replace(
            arch, windows=arch.windows[-1:], moe=routed and replace(routed, layers=frozenset([0])), delta=None
        )
        self._weights, self._kernels = weights, kernels_for(options.device)
        self._layer = DecoderLayer(weights, layer, arch, rotary_table(config, options), 0)
        self._norm = read_norm(weights, norm, arch)
        self._cache = PagedCache.uniform(1, arch.heads, arch.kv_heads, arch.head_size, options)
        description = f"thinkgate's {config.model_type} layer"
        self.traits = ModelTraits(description, arch.vocab_size, self._cache.bytes_per_token, takes_trees=True)

    def read_norm(self, module: str) -> Normalize:
        norm = read_norm(self._weights, module, self._arch)
        return lambda hidden: self._kernels.add_norm(hidden.contiguous(), None, norm)[0]

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._cache.allocate(blocks, block_size)

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        update, residual = self._layer(inputs, None, self._cache.view(batch))
        return self._kernels.add_norm(update, residual, self._norm)[0]

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._cache.move(sources, destinations)

    def release(self, req_index: int) -> None:
        """All state is in the paged cache."""
