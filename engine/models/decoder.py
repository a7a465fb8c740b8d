"""Our own decoder: Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE, over a paged cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from engine.checkpoint import Checkpoint
from engine.kernels.operands import Matrix
from engine.kernels.suite import kernels_for
from engine.models.architecture import Architecture, rotary_table
from engine.models.interface import Batch, LoadOptions, ModelTraits
from engine.models.layers import Embedding, FoldedLayer, Layer
from engine.models.linear import linear
from engine.models.paged import PagedCache
from engine.models.weights import Weights


class Decoder:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.config = checkpoint.config
        self.shape = shape = Architecture.from_config(self.config)
        self._shard = shard = options.shard
        self._kernels = kernels_for(options.device)
        self._taps: tuple[int, ...] = ()

        weights, table = Weights(checkpoint, options), rotary_table(self.config, options)
        # A checkpoint saved from the bare model, without its head, has no prefix.
        root = "" if "embed_tokens.weight" in weights else "model."
        depth = len(shape.windows)
        progress = tqdm(range(depth), f"Loading {checkpoint.name}", unit="layer", disable=shard.rank > 0)
        kind = FoldedLayer if options.quantization and not shape.mixture else Layer
        self._layers = [kind(weights, f"{root}layers.{layer}", shape, table, layer) for layer in progress]
        self._norm = weights.norm(f"{root}norm", shape.width, shape.epsilon)
        self.embed = Embedding(weights, f"{root}embed_tokens", shape.vocab_size, shape.width)
        self._head = linear(self._read_head(weights), options)

        heads, kv_heads = len(shard.part(shape.heads)), len(shard.part(shape.kv_heads))
        self._cache = PagedCache(depth, heads, kv_heads, shape.head_size, options)
        self.traits = ModelTraits(self._describe(weights), shape.vocab_size, self._cache.bytes_per_token)

    def tap(self, layers: Sequence[int]) -> None:
        """Have `forward` return, after the final state, the residual stream that enters each of these.

        The final norm counts as one more layer.
        """
        self._taps = tuple(layers)

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._cache.allocate(blocks, block_size)

    def forward(self, batch: Batch) -> Tensor:
        cache = self._cache.view(batch)
        update, residual = self.embed(batch.tokens), None
        streams = {}
        for index, layer in enumerate(self._layers):
            if index in self._taps:
                streams[index] = update if residual is None else update + residual
            update, residual = layer(update, residual, cache)
        hidden, streams[len(self._layers)] = self._kernels.add_norm(update, residual, self._norm)
        return torch.cat([hidden, *(streams[index] for index in self._taps)], 1) if self._taps else hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._shard.join(self._head(hidden[:, : self.shape.width]), self.shape.vocab_size)

    def release(self, seat: int) -> None:
        """All state is in the paged cache."""

    def _describe(self, weights: Weights) -> str:
        words = f"thinkgate's {self.config.model_type} decoder, {self._kernels.name} kernels"
        if weights.options.quantization:
            return f"{words}, {weights.options.quantization} weights"
        if weights.fp8:
            return f"{words}, FP8 {'products' if self._kernels.fp8_product else 'weights widened on load'}"
        return words

    def _read_head(self, weights: Weights) -> Matrix:
        """As in transformers, a head that is stored wins over a config that calls it tied."""
        shape, shared = self.shape, Matrix(self.embed.table)
        if shape.tied and "lm_head.weight" not in weights:
            return shared
        head = weights.matrix("lm_head", [shape.vocab_size, shape.width], self._shard.part(shape.vocab_size))
        return shared if shape.tied and head.scales is None and head.weight.equal(shared.weight) else head
