"""The native models: Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE, SmolLM3 and gpt-oss, over a paged KV cache."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.layers import fused_cpu, fused_gpu
from thinkgate.engine.layers.decoder_layer import DecoderLayer, Embedding, read_norm
from thinkgate.engine.layers.fused_cpu import Stage
from thinkgate.engine.layers.kv_cache import CachedLayer, CacheView, PagedCache
from thinkgate.engine.modeling.base import Batch, LoadOptions, ModelTraits
from thinkgate.engine.modeling.cache_spec import WindowLayout
from thinkgate.engine.modeling.config import Architecture, rotary_table, text_config
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.native import describe, find_root, read_head


class LlamaModel:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.config = text_config(checkpoint.config)
        self.arch = arch = Architecture.from_config(checkpoint.config)
        self._shard = shard = options.shard
        self._kernels = kernels_for(options.device)
        self._progress = options.progress

        weights, table = Weights(checkpoint, options), rotary_table(self.config, options)
        self._rotary_table = table
        root = find_root(weights)
        depth = len(arch.windows)
        progress = tqdm(range(depth), f"Loading {checkpoint.name}", unit="layer", disable=shard.rank > 0)
        self._layers = [
            DecoderLayer(weights, f"{root}layers.{layer}", arch, table, layer) for layer in progress
        ]
        self._norm = read_norm(weights, f"{root}norm", arch)
        self.embed = Embedding(weights, f"{root}embed_tokens", arch.vocab_size, arch.hidden_size)
        self._head = read_head(weights, "lm_head", self.embed, arch.tied)
        self.set_aux_hidden_state_layers(())

        heads, kv_heads = len(shard.part(arch.heads)), len(shard.part(arch.kv_heads))
        cached = [
            CachedLayer(n, heads, kv_heads, arch.head_size, arch.windows[n]) for n in arch.attention_layers
        ]
        self._cache = PagedCache(cached, options)
        self.traits = ModelTraits(
            describe(self.config, weights, bool(arch.moe)),
            arch.vocab_size,
            self._cache.bytes_per_token,
            takes_trees=True,
            cache_specs=self._cache.specs,
        )

    def set_aux_hidden_state_layers(self, layers: Sequence[int]) -> None:
        """Have `forward` return, after the final state, the residual stream that enters each of these.

        The final norm counts as one more layer.
        """
        self._aux_layers = tuple(layers)
        whole, fuse = self._shard.size == 1, fused_gpu.fuse if self._kernels.choices else fused_cpu.fuse
        self._stages: dict[int, Stage] = (
            fuse(self._layers, layers) if whole else dict(enumerate(self._layers))
        )

    def quantized(self, scheme: Quantization) -> LlamaModel:
        """A copy with rounded matrices, which reads and writes this model's KV cache."""
        result = copy.copy(self)
        result._layers = [layer.quantized(scheme) for layer in tqdm(self._layers, "Quantizing", unit="layer")]
        result._head = self._head.quantized(scheme)
        result.set_aux_hidden_state_layers(())
        return result

    def allocate_cache(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self._cache.allocate(blocks, block_size, windows)

    def forward(self, batch: Batch) -> Tensor:
        cache = self._view(batch)
        update, residual = self.embed(batch.tokens), None
        if batch.images:
            update.index_copy_(0, batch.images.indices, batch.images.embeddings)
        streams = {}
        for index, stage in self._stages.items():
            if index in self._aux_layers:
                streams[index] = update if residual is None else update + residual
            update, residual = stage(update, residual, cache)
            self._progress.advance()
        hidden, streams[len(self._layers)] = self._kernels.add_norm(update, residual, self._norm)
        return (
            torch.cat([hidden, *(streams[index] for index in self._aux_layers)], 1)
            if self._aux_layers
            else hidden
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._shard.join(self._head(hidden[:, : self.arch.hidden_size]), self.arch.vocab_size)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._cache.move(sources, destinations)

    def release(self, req_index: int) -> None:
        """Nothing is kept by request index."""

    def _view(self, batch: Batch) -> CacheView:
        return self._cache.view(batch)
