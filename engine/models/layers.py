"""The parts of a decoder. Each reads its own shard of the weights, and returns what the whole would."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.operands import Experts, Fold, Matrix, Rotation, Scoring
from engine.kernels.suite import kernels_for
from engine.models.architecture import Architecture, Mixture
from engine.models.linear import Int8Linear, linear, stays_fp8
from engine.models.paged import CacheView
from engine.models.weights import Weights, merge


class Embedding:
    def __init__(self, weights: Weights, module: str, vocab_size: int, width: int) -> None:
        self._shard = weights.options.shard
        self._ids = self._shard.part(vocab_size)
        matrix = weights.matrix(module, [vocab_size, width], self._ids)
        self.table = matrix.dequantized().to(weights.options.dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            return functional.embedding(tokens, self.table)
        lines = tokens - self._ids.start
        held = lines.clamp(0, len(self._ids) - 1)
        return self._shard.sum(functional.embedding(held, self.table) * (held == lines)[:, None])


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
        self._shard, self._layer, self._head_size = options.shard, layer, size
        widths = {"q": shape.heads * size, "k": shape.kv_heads * size, "v": shape.kv_heads * size}
        parts = {name: self._shard.part(width, size) for name, width in widths.items()}
        qkv = [
            weights.matrix(f"{module}.{name}_proj", [width, input_width or shape.width], parts[name])
            for name, width in widths.items()
        ]
        out = weights.matrix(f"{module}.o_proj", [shape.width, widths["q"]], inputs=parts["q"])
        self.qkv, self.out = linear(merge(qkv), options), linear(out, options)
        normed = "qk" if f"{module}.q_norm.weight" in weights else ""
        norms = [weights.norm(f"{module}.{name}_norm", size, shape.epsilon) for name in normed]
        self._rotation = Rotation(table, *norms)
        self._scoring = Scoring(size**-0.5, shape.windows[layer])

    def __call__(self, hidden: Tensor, cache: CacheView) -> Tensor:
        return self._shard.sum(self.out(self.mix(self.qkv(hidden), cache)))

    def mix(self, qkv: Tensor, cache: CacheView) -> Tensor:
        """All that lies between the two products."""
        queries = cache.rotate_and_store(self._layer, qkv.view(len(qkv), -1, self._head_size), self._rotation)
        return cache.attend(self._layer, queries, self._scoring).flatten(1)


class Mlp:
    def __init__(self, weights: Weights, module: str, shape: Architecture) -> None:
        options = weights.options
        self._shard, self._kernels = options.shard, kernels_for(options.device)
        gate_up, down = _read_mlp(weights, module, shape.width, shape.inner_width)
        self.gate_up, self.down = linear(gate_up, options), linear(down, options)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._shard.sum(self.down(self._kernels.silu_multiply(self.gate_up(hidden))))


class ExpertMlp:
    """Every rank holds a slice of every expert, so the ranks' loads are even whatever the routing."""

    def __init__(self, weights: Weights, module: str, width: int, mixture: Mixture) -> None:
        options = weights.options
        self._shard, self._kernels = options.shard, kernels_for(options.device)
        router = weights.matrix(f"{module}.gate", [mixture.experts, width])
        self._router = linear(router, replace(options, quantization=None))
        gate_up, down = _read_experts(weights, f"{module}.experts", width, mixture)
        self._experts = Experts(gate_up, down, mixture.per_token, mixture.renormalize)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._shard.sum(self._kernels.mix_experts(hidden, self._router(hidden), self._experts))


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
            self.mlp = Mlp(weights, f"{module}.mlp", shape)

    def __call__(
        self, update: Tensor, residual: Tensor | None, cache: CacheView
    ) -> tuple[Tensor, Tensor | None]:
        hidden, residual = self._kernels.add_norm(update, residual, self.attention_norm)
        hidden, residual = self._kernels.add_norm(self.attention(hidden, cache), residual, self.mlp_norm)
        return self.mlp(hidden), residual


class FoldedLayer(Layer):
    """A dense layer of an int8 draft, whose four products take on the norms, the activation and the sums."""

    def __call__(self, update: Tensor, residual: Tensor | None, cache: CacheView) -> tuple[Tensor, None]:
        assert isinstance(self.mlp, Mlp)
        qkv, out = cast(Int8Linear, self.attention.qkv), cast(Int8Linear, self.attention.out)
        gate_up, down = cast(Int8Linear, self.mlp.gate_up), cast(Int8Linear, self.mlp.down)
        stream = update if residual is None else update + residual
        mixed = self.attention.mix(qkv(stream, Fold(self.attention_norm)), cache)
        stream = out(mixed, Fold(residual=stream))
        return down(gate_up(stream, Fold(self.mlp_norm, gated=True)), Fold(residual=stream)), None


def _inner_part(weights: Weights, inner_width: int) -> range:
    """Cut at round numbers where they exist: kernels like them, and FP8 blocks stay whole."""
    shard = weights.options.shard
    units = (unit for unit in (128, 64, 32) if inner_width % unit == 0 and inner_width >= unit * shard.size)
    return shard.part(inner_width, next(units, 1))


def _read_mlp(weights: Weights, module: str, width: int, inner_width: int) -> tuple[Matrix, Matrix]:
    part = _inner_part(weights, inner_width)
    gate_up = [weights.matrix(f"{module}.{name}_proj", [inner_width, width], part) for name in ("gate", "up")]
    return merge(gate_up), weights.matrix(f"{module}.down_proj", [width, inner_width], inputs=part)


def _read_experts(weights: Weights, module: str, width: int, mixture: Mixture) -> tuple[Matrix, Matrix]:
    count, inner = mixture.experts, mixture.inner_width
    if f"{module}.gate_up_proj" in weights and not weights.fp8:  # Stacked, as transformers holds them.
        part = _inner_part(weights, inner)
        halves = [
            weights.tensor(f"{module}.gate_up_proj", [count, 2 * inner, width], [range(count), lines])
            for lines in (part, range(inner + part.start, inner + part.stop))
        ]
        stacked = weights.tensor(
            f"{module}.down_proj", [count, width, inner], [range(count), range(width), part]
        )
        return Matrix(torch.cat(halves, 1)), Matrix(stacked)
    each = [_read_mlp(weights, f"{module}.{expert}", width, inner) for expert in range(count)]
    gate_up, down = zip(*each, strict=True)
    return _stack(weights, gate_up), _stack(weights, down)


def _stack(weights: Weights, matrices: tuple[Matrix, ...]) -> Matrix:
    if all(stays_fp8(matrix, weights.options) for matrix in matrices):
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        return Matrix(torch.stack([matrix.weight for matrix in matrices]), torch.stack(scales))
    return Matrix(torch.stack([matrix.dequantized().to(weights.options.dtype) for matrix in matrices]))
