"""The parts of a native model. Each reads its own shard of the weights, and returns what the whole would."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import Matrix
from thinkgate.engine.kernels.types import AttentionParams, RotaryEmbedding
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.layers.mlp import Mlp, read_mlp
from thinkgate.engine.layers.moe import ExpertMlp
from thinkgate.engine.models.config import Architecture
from thinkgate.engine.models.weights import Weights


class Embedding:
    def __init__(self, weights: Weights, module: str, vocab_size: int, hidden_size: int) -> None:
        options = weights.options
        self._shard, self._dtype = options.shard, options.dtype
        self._ids = self._shard.part(vocab_size)
        table = Matrix(weights.matrix(module, [vocab_size, hidden_size], self._ids).dequantized())
        self.table = linear([table], replace(options, quantization="int8" if options.quantization else None))
        """As a linear layer, which a tied LM head shares."""

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            return self.table.rows(tokens).to(self._dtype)
        local = tokens - self._ids.start
        held = local.clamp(0, len(self._ids) - 1)
        return self._shard.sum(self.table.rows(held).to(self._dtype) * (held == local)[:, None])


class Attention:
    def __init__(
        self,
        weights: Weights,
        module: str,
        arch: Architecture,
        table: Tensor,
        layer: int,
        input_size: int | None = None,
    ) -> None:
        options, size = weights.options, arch.head_size
        self._shard, self.layer, self._head_size = options.shard, layer, size
        sizes = {"q": arch.heads * size, "k": arch.kv_heads * size, "v": arch.kv_heads * size}
        parts = {name: self._shard.part(outputs, size) for name, outputs in sizes.items()}
        qkv = [
            weights.matrix(f"{module}.{name}_proj", [outputs, input_size or arch.hidden_size], parts[name])
            for name, outputs in sizes.items()
        ]
        out = weights.matrix(f"{module}.o_proj", [arch.hidden_size, sizes["q"]], inputs=parts["q"])
        self.qkv, self.out = linear(qkv, options), linear([out], options)
        normed = "qk" if f"{module}.q_norm.weight" in weights else ""
        norms = [weights.norm(f"{module}.{name}_norm", size, arch.epsilon) for name in normed]
        if layer in arch.no_rope_layers:
            # One angle, zero, for every position.
            table = torch.tensor([[1.0, 0.0]], device=table.device).repeat_interleave(size // 2, 1)
        self.rope = RotaryEmbedding(table, *norms)
        self.params = AttentionParams(size**-0.5, arch.windows[layer])

    def __call__(self, hidden: Tensor, cache: CacheView) -> Tensor:
        return self._shard.sum(self.out(self.mix(self.qkv(hidden), cache)))

    def mix(self, qkv: Tensor, cache: CacheView) -> Tensor:
        """All that lies between the QKV and the output projection."""
        queries = cache.rotate_and_store(self.layer, qkv.view(len(qkv), -1, self._head_size), self.rope)
        return cache.attend(self.layer, queries, self.params).flatten(1)

    def quantized(self, scheme: Quantization) -> Attention:
        result = copy.copy(self)
        result.qkv, result.out = self.qkv.quantized(scheme), self.out.quantized(scheme)
        return result


class DecoderLayer:
    """Takes and returns the residual stream as two terms, so that each sum is fused with the next norm."""

    def __init__(self, weights: Weights, module: str, arch: Architecture, table: Tensor, layer: int) -> None:
        self._kernels = kernels_for(weights.options.device)
        self.attention_norm = weights.norm(f"{module}.input_layernorm", arch.hidden_size, arch.epsilon)
        self.attention = Attention(weights, f"{module}.self_attn", arch, table, layer)
        self.mlp_norm = weights.norm(f"{module}.post_attention_layernorm", arch.hidden_size, arch.epsilon)
        self.mlp: Mlp | ExpertMlp
        if arch.moe and layer in arch.moe.layers:
            self.mlp = ExpertMlp(weights, f"{module}.mlp", arch.hidden_size, arch.moe)
        else:
            self.mlp = Mlp(
                read_mlp(weights, f"{module}.mlp", arch.hidden_size, arch.intermediate_size), weights.options
            )

    def __call__(
        self, update: Tensor, residual: Tensor | None, cache: CacheView
    ) -> tuple[Tensor, Tensor | None]:
        hidden, residual = self._kernels.add_norm(update, residual, self.attention_norm)
        hidden, residual = self._kernels.add_norm(self.attention(hidden, cache), residual, self.mlp_norm)
        return self.mlp(hidden), residual

    def quantized(self, scheme: Quantization) -> DecoderLayer:
        result = copy.copy(self)
        result.attention, result.mlp = self.attention.quantized(scheme), self.mlp.quantized(scheme)
        return result
