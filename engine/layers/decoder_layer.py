"""The parts of a native model. Each reads its own shard of the weights, and returns what the whole would."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix
from thinkgate.engine.kernels.types import AttentionParams, RMSNorm, RotaryEmbedding
from thinkgate.engine.layers.gated_delta_net import GatedDeltaNet
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.layers.mlp import Mlp, read_mlp
from thinkgate.engine.layers.moe import ExpertMlp
from thinkgate.engine.modeling.config import Architecture
from thinkgate.engine.modeling.weights import Weights


def read_norm(weights: Weights, module: str, arch: Architecture, size: int | None = None) -> RMSNorm:
    return weights.norm(module, size or arch.hidden_size, arch.epsilon, arch.zero_centred_norms)


class Embedding:
    def __init__(self, weights: Weights, module: str, vocab_size: int, hidden_size: int) -> None:
        options = weights.options
        self._shard, self._dtype = options.shard, options.dtype
        self.module, self.shape = module, [vocab_size, hidden_size]
        self._ids = self._shard.part(vocab_size)
        table = Matrix(weights.matrix(module, self.shape, self._ids).dequantized())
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
        self._shard, self._head_size, self.gated = options.shard, size, arch.gated_attention
        self.layer = arch.attention_layers.index(layer)
        """Of the KV cache."""
        sizes = {"q": arch.heads * size, "k": arch.kv_heads * size, "v": arch.kv_heads * size}
        parts = {name: self._shard.part(outputs, size) for name, outputs in sizes.items()}

        def projection(name: str, times: int = 1) -> AnyMatrix:
            shape, part = [times * sizes[name], input_size or arch.hidden_size], parts[name]
            return weights.matrix(
                f"{module}.{name}_proj", shape, range(times * part.start, times * part.stop)
            )

        queries, *gates = _unzipped(projection("q", 2), size) if self.gated else [projection("q")]
        qkv, self._query_size = [queries, projection("k"), projection("v"), *gates], len(parts["q"])
        out = weights.matrix(f"{module}.o_proj", [arch.hidden_size, sizes["q"]], inputs=parts["q"])
        self.qkv, self.out = linear(qkv, options), linear([out], options)
        normed = "qk" if f"{module}.q_norm.weight" in weights else ""
        norms = [read_norm(weights, f"{module}.{name}_norm", arch, size) for name in normed]
        if layer in arch.no_rope_layers:
            # One angle, zero, for every position.
            table = torch.tensor([[1.0, 0.0]], device=table.device).repeat_interleave(size // 2, 1)
        self.rope = RotaryEmbedding(table, *norms)
        sinks, heads = None, self._shard.part(arch.heads)
        if arch.attention_sinks:
            sinks = weights.floats(f"{module}.sinks", [arch.heads])[heads.start : heads.stop].clone()
        self.params = AttentionParams(size**-0.5, arch.windows[layer], sinks=sinks)

    def __call__(self, hidden: Tensor, cache: CacheView) -> Tensor:
        return self._shard.sum(self.out(self.mix(self.qkv(hidden), cache)))

    def mix(self, qkv: Tensor, cache: CacheView, dependent: bool = False) -> Tensor:
        """All that lies between the QKV and the output projection."""
        if self.gated:
            qkv, gates = qkv[:, : -self._query_size], qkv[:, -self._query_size :]
        heads = qkv.view(len(qkv), -1, self._head_size)
        mixed = cache.rotate_and_attend(self.layer, heads, self.rope, self.params, dependent).flatten(1)
        return cache.kernels.sigmoid_multiply(mixed, gates) if self.gated else mixed

    def quantized(self, scheme: Quantization) -> Attention:
        result = copy.copy(self)
        result.qkv, result.out = self.qkv.quantized(scheme), self.out.quantized(scheme)
        return result


class DecoderLayer:
    """Takes and returns the residual stream as two terms, so that each sum is fused with the next norm."""

    def __init__(self, weights: Weights, module: str, arch: Architecture, table: Tensor, layer: int) -> None:
        self._kernels = kernels_for(weights.options.device)
        self.attention_norm = read_norm(weights, f"{module}.input_layernorm", arch)
        self.attention: Attention | GatedDeltaNet
        if layer in arch.attention_layers:
            self.attention = Attention(weights, f"{module}.self_attn", arch, table, layer)
        else:
            self.attention = GatedDeltaNet(weights, f"{module}.linear_attn", arch, layer)
        self.mlp_norm = read_norm(weights, f"{module}.post_attention_layernorm", arch)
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


def _unzipped(matrix: AnyMatrix, head_size: int) -> list[AnyMatrix]:
    """The queries and the gates of a projection that has both for each head in turn."""
    outputs = torch.arange(len(matrix.weight), device=matrix.weight.device).view(-1, 2, head_size)
    return [matrix.select(half.flatten()) for half in outputs.unbind(1)]
