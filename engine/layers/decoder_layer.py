"""The parts of a decoder. Each reads its own shard of the weights, and returns what the whole would."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.types import AttentionParams, Matrix, RotaryEmbedding
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.layers.mlp import Mlp, read_mlp
from thinkgate.engine.layers.moe import ExpertMlp
from thinkgate.engine.models.config import Architecture
from thinkgate.engine.models.weights import Weights


class Embedding:
    def __init__(self, weights: Weights, module: str, vocab_size: int, width: int) -> None:
        options = weights.options
        self._shard, self._dtype = options.shard, options.dtype
        self._ids = self._shard.part(vocab_size)
        table = Matrix(weights.matrix(module, [vocab_size, width], self._ids).dequantized())
        self.table = linear([table], replace(options, quantization="int8" if options.quantization else None))
        """As a linear layer, which a tied LM head shares."""

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            return self.table.rows(tokens).to(self._dtype)
        lines = tokens - self._ids.start
        held = lines.clamp(0, len(self._ids) - 1)
        return self._shard.sum(self.table.rows(held).to(self._dtype) * (held == lines)[:, None])


class Attention:
    def __init__(
        self,
        weights: Weights,
        module: str,
        shape: Architecture,
        table: Tensor,
        layer: int,
        input_width: int | None = None,
    ) -> None:
        options, size = weights.options, shape.head_size
        self._shard, self.layer, self._head_size = options.shard, layer, size
        widths = {"q": shape.heads * size, "k": shape.kv_heads * size, "v": shape.kv_heads * size}
        parts = {name: self._shard.part(width, size) for name, width in widths.items()}
        qkv = [
            weights.matrix(f"{module}.{name}_proj", [width, input_width or shape.width], parts[name])
            for name, width in widths.items()
        ]
        out = weights.matrix(f"{module}.o_proj", [shape.width, widths["q"]], inputs=parts["q"])
        self.qkv, self.out = linear(qkv, options), linear([out], options)
        normed = "qk" if f"{module}.q_norm.weight" in weights else ""
        norms = [weights.norm(f"{module}.{name}_norm", size, shape.epsilon) for name in normed]
        if layer in shape.no_rope_layers:
            # One angle, zero, for every position.
            table = torch.tensor([[1.0, 0.0]], device=table.device).repeat_interleave(size // 2, 1)
        self.rotation = RotaryEmbedding(table, *norms)
        self.scoring = AttentionParams(size**-0.5, shape.windows[layer])

    def __call__(self, hidden: Tensor, cache: CacheView) -> Tensor:
        return self._shard.sum(self.out(self.mix(self.qkv(hidden), cache)))

    def mix(self, qkv: Tensor, cache: CacheView) -> Tensor:
        """All that lies between the two products."""
        queries = cache.rotate_and_store(self.layer, qkv.view(len(qkv), -1, self._head_size), self.rotation)
        return cache.attend(self.layer, queries, self.scoring).flatten(1)

    def quantized(self, scheme: Quantization) -> Attention:
        result = copy.copy(self)
        result.qkv, result.out = self.qkv.quantized(scheme), self.out.quantized(scheme)
        return result


class Layer:
    """Takes and returns the residual stream as two terms, so that each sum is fused with the next norm."""

    def __init__(self, weights: Weights, module: str, shape: Architecture, table: Tensor, layer: int) -> None:
        self._kernels = kernels_for(weights.options.device)
        self.attention_norm = weights.norm(f"{module}.input_layernorm", shape.width, shape.epsilon)
        self.attention = Attention(weights, f"{module}.self_attn", shape, table, layer)
        self.mlp_norm = weights.norm(f"{module}.post_attention_layernorm", shape.width, shape.epsilon)
        self.mlp: Mlp | ExpertMlp
        if shape.mixture and layer in shape.mixture.layers:
            self.mlp = ExpertMlp(weights, f"{module}.mlp", shape.width, shape.mixture)
        else:
            self.mlp = Mlp(
                read_mlp(weights, f"{module}.mlp", shape.width, shape.inner_width), weights.options
            )

    def __call__(
        self, update: Tensor, residual: Tensor | None, cache: CacheView
    ) -> tuple[Tensor, Tensor | None]:
        hidden, residual = self._kernels.add_norm(update, residual, self.attention_norm)
        hidden, residual = self._kernels.add_norm(self.attention(hidden, cache), residual, self.mlp_norm)
        return self.mlp(hidden), residual

    def quantized(self, scheme: Quantization) -> Layer:
        result = copy.copy(self)
        result.attention, result.mlp = self.attention.quantized(scheme), self.mlp.quantized(scheme)
        return result
