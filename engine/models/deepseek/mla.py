"""Multi-head latent attention, as V3 has it, and V3.2 with an indexer.

The cache holds a token's latent and its rotary key. The matrix that would make each head's key of a latent is applied
to the queries, and the one that would make its value is applied to the result, so neither is ever made.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.kernels.latent_types import LatentKeys, RowSteps
from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.layers.latent_cache import LatentCache, LatentView
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.block import Block, Projections, grouped_gemm
from thinkgate.engine.models.deepseek.indexer import select

_EPSILON = 1e-6  # The norms inside attention do not follow the config.


class LatentAttention(Block):
    def __init__(
        self, weights: Weights, module: str, config: Any, table: Tensor, cache: LatentCache, layer: int
    ) -> None:
        options, hidden = weights.options, config.hidden_size
        self._shard, self._table, self._scale = options.shard, table, _softmax_scale(config)
        self._sizes = plain, rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
        latent, heads = config.kv_lora_rank, config.num_attention_heads

        def norm(name: str, size: int, table: Tensor | None = None) -> RowSteps:
            return RowSteps(size, _EPSILON, weights.floats(f"{module}.{name}.weight", [size]), table=table)

        query_rank, outputs = config.q_lora_rank, heads * (plain + rotary)
        name, own = "q_b_proj" if query_rank else "q_proj", self._shard.part(outputs, plain + rotary)
        queries = weights.matrix(f"{module}.{name}", [outputs, query_rank or hidden], own)
        latents = weights.matrix(f"{module}.kv_a_proj_with_mqa", [latent + rotary, hidden])
        if not getattr(config, "rope_interleave", True):
            queries = _reordered(queries, _in_pairs(plain + rotary, plain, rotary))
            latents = _reordered(latents, _in_pairs(latent + rotary, latent, rotary))
        self._latent_steps = norm("kv_a_layernorm", latent, table)
        self._latents = cache.reserve(latent + rotary, layer=layer)

        down, up = [[queries], [latents]], []
        if query_rank:
            down[0], up = [weights.matrix(f"{module}.q_a_proj", [query_rank, hidden])], [[queries]]
        self._query_norm = norm("q_a_layernorm", query_rank) if query_rank else None
        self._budget = config.index_topk if config.model_type == "deepseek_v32" else 0
        if self._budget:
            index_queries, *from_hidden = self._read_indexer(weights, f"{module}.indexer", config, cache)
            down, up = [*down, *from_hidden], [*up, index_queries]
        self._down, self._up = Projections(down, options), Projections(up, options)
        self._to_latent, self._to_values = _read_expansion(weights, f"{module}.kv_b_proj", config)
        values = heads * config.v_head_dim
        own = self._shard.part(values, config.v_head_dim)
        self._out = linear([weights.matrix(f"{module}.o_proj", [hidden, values], inputs=own)], options)

    def __call__(self, hidden: Tensor, cache: LatentView) -> Tensor:
        kernels, places, rows, selected = cache.kernels, cache.places, cache.rows[self._latents], None
        queries, latents, *for_indexer = self._down(hidden)
        kernels.store_rows(latents, self._latent_steps, places, rows)
        if self._query_norm:
            queries, *index_queries = self._up(
                kernels.rotate_rows(queries[:, None], self._query_norm, places)[:, 0]
            )
        if self._budget:
            (new_keys, head_weights), keys = for_indexer, cache.rows[self._index_keys]
            kernels.store_rows(new_keys, self._index_steps, places, keys)
            selected = select(index_queries[0], head_weights, keys, self._table, self._budget, cache)
        plain, rotary = queries.unflatten(1, (len(self._to_latent), -1)).split(self._sizes, 2)
        rotary = kernels.rotate_rows(rotary, RowSteps(table=self._table), places)
        absorbed = grouped_gemm(plain, self._to_latent)
        mixed = kernels.attend_latents(
            absorbed, rotary, LatentKeys(rows, selected), places, self._scale, None
        )
        return self._shard.sum(self._out(grouped_gemm(mixed, self._to_values).flatten(1)))

    def _read_indexer(
        self, weights: Weights, module: str, config: Any, cache: LatentCache
    ) -> list[list[AnyMatrix]]:
        """Returns the projections of its queries, its keys and its heads' weights."""
        heads, size, hidden = config.index_n_heads, config.index_head_dim, config.hidden_size
        order = _in_pairs(size, 0, config.qk_rope_head_dim)
        gains, biases = (weights.floats(f"{module}.k_norm.{name}", [size]) for name in ("weight", "bias"))
        columns = order.to(gains.device)
        self._index_steps = RowSteps(size, _EPSILON, gains[columns], biases[columns], self._table)
        self._index_keys = cache.reserve(size)
        return [
            [_reordered(weights.matrix(f"{module}.wq_b", [heads * size, config.q_lora_rank]), order)],
            [_reordered(weights.matrix(f"{module}.wk", [size, hidden]), order)],
            [weights.matrix(f"{module}.weights_proj", [heads, hidden])],
        ]


def _read_expansion(weights: Weights, module: str, config: Any) -> tuple[Tensor, Tensor]:
    """This rank's [heads, key size, latent size] and [heads, latent size, value size], in the model's dtype."""
    sizes, options = [config.qk_nope_head_dim, config.v_head_dim], weights.options
    outputs = config.num_attention_heads * sum(sizes)
    matrix = weights.matrix(module, [outputs, config.kv_lora_rank], options.shard.part(outputs, sum(sizes)))
    keys, values = (
        matrix.dequantized().to(options.dtype, copy=True).unflatten(0, (-1, sum(sizes))).split(sizes, 1)
    )
    return keys, values.mT


def _in_pairs(size: int, first: int, count: int) -> Tensor:
    """An order of `size` values for our RoPE, where the model turns `count` from `first` on as two halves."""
    before, turning, after = torch.arange(size).split([first, count, size - first - count])
    return torch.cat([before, after, turning.view(2, -1).T.flatten()])


def _reordered(matrix: AnyMatrix, order: Tensor) -> AnyMatrix:
    """With each head's outputs in this order."""
    outputs = torch.arange(len(matrix.weight)).view(-1, len(order))[:, order]
    return matrix.select(outputs.flatten().to(matrix.weight.device))


def _softmax_scale(config: Any) -> float:
    """A scaled RoPE may also sharpen every score."""
    rope, sharpening = config.rope_parameters, 1.0
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
