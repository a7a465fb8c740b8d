"""V4's attention: over a sliding window, and in most layers over entries that each stand for several tokens too.

A compressor keeps no running state. Its inputs go into a window of the paged cache, and the token that completes an
entry pools them from there. A position that runs again replaces both, so rollback stays a length.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.latent_types import LatentKeys, PagedRows, RowSteps
from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.layers.latent_cache import LatentCache, LatentView
from thinkgate.engine.layers.linear import Linear, linear
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.block import Block, Projections, grouped_gemm
from thinkgate.engine.models.deepseek.indexer import select

WINDOW_ONLY, INDEXED = "sliding_attention", "compressed_sparse_attention"
"""Of transformers' layer types. The third attends to all of its entries."""


class Compressor:
    def __init__(
        self,
        weights: Weights,
        module: str,
        config: Any,
        kind: str,
        size: int,
        table: Tensor,
        cache: LatentCache,
    ) -> None:
        # With an indexer, an entry also pools the tokens of the entry before it.
        ratio, halves = config.compress_rates[kind], 2 if kind == INDEXED else 1
        self._module, self._shape = module, [halves * size, config.hidden_size]
        self._biases = weights.floats(f"{module}.ape", [ratio, halves * size])
        gains = weights.floats(f"{module}.norm.weight", [size])
        self._steps = RowSteps(size, config.rms_norm_eps, gains, table=table)
        self._inputs = cache.reserve(2 * halves * size, window=halves * ratio, exact=True)
        self._entries = cache.reserve(size, ratio=ratio)

    def read_projection(self, weights: Weights) -> list[AnyMatrix]:
        """The matrices that make its inputs of the hidden state."""
        return [weights.matrix(f"{self._module}.{name}", self._shape) for name in ("wkv", "wgate")]

    def __call__(self, inputs: Tensor, cache: LatentView) -> PagedRows:
        """Stores the entries that this batch completes, and returns all there are."""
        kernels, places = cache.kernels, cache.places
        recent, entries = cache.rows[self._inputs], cache.rows[self._entries]
        kernels.store_rows(inputs, RowSteps(), places, recent)
        pooled = kernels.pool_entries(recent, self._biases, self._steps.norm_size, places)
        kernels.store_rows(pooled, self._steps, places, entries)
        return entries


class GroupedOutput(Block):
    """Each group of heads has a projection of its own, and one more joins those. Ranks may share a group."""

    def __init__(self, weights: Weights, module: str, config: Any) -> None:
        options, groups, rank = weights.options, config.o_groups, config.o_lora_rank
        shard, size = options.shard, config.num_attention_heads * config.head_dim // groups
        if groups % shard.size and shard.size % groups:
            raise StartupError(
                f"--tensor-parallel-size {shard.size} does not suit the model's {groups} groups of heads; "
                f"use a divisor or a multiple of {groups}."
            )
        outputs, own = shard.part(groups * rank, rank), shard.part(groups * size)
        inputs = range(own.start % size, (own.stop - 1) % size + 1)
        first = weights.matrix(f"{module}.wo_a", [groups * rank, size], outputs, inputs)
        self._first: Linear | Tensor
        if len(outputs) == rank:
            self._first = linear([first], options)
        else:
            self._first = first.dequantized().to(options.dtype, copy=True).unflatten(0, (-1, rank)).mT
        second = weights.matrix(f"{module}.wo_b", [config.hidden_size, groups * rank], inputs=outputs)
        self._second = linear([second], options)

    def __call__(self, mixed: Tensor) -> Tensor:
        """[tokens, heads * head size] to this rank's term of [tokens, hidden size]."""
        if isinstance(self._first, Tensor):
            return self._second(
                grouped_gemm(mixed.unflatten(1, (len(self._first), -1)), self._first).flatten(1)
            )
        return self._second(self._first(mixed))


class CompressedAttention(Block):
    def __init__(
        self, weights: Weights, module: str, config: Any, table: Tensor, cache: LatentCache, kind: str
    ) -> None:
        options, hidden, epsilon = weights.options, config.hidden_size, config.rms_norm_eps
        heads, size, rank = config.num_attention_heads, config.head_dim, config.q_lora_rank
        self._shard, self._table, self._window = options.shard, table, config.sliding_window
        own = self._shard.part(heads)
        self._sinks = weights.floats(f"{module}.attn_sink", [heads])[own.start : own.stop].clone()
        self._query_norm = RowSteps(rank, epsilon, weights.floats(f"{module}.q_norm.weight", [rank]))
        self._query_steps = RowSteps(size, epsilon, table=table)
        self._key_steps = replace(self._query_steps, gains=weights.floats(f"{module}.kv_norm.weight", [size]))
        self._recent = cache.reserve(size, window=self._window)

        sizes = {} if kind == WINDOW_ONLY else {"compressor": size}
        self._budget = config.index_topk if kind == INDEXED else 0
        if self._budget:
            sizes["indexer.compressor"] = config.index_head_dim
        self._compressors = [
            Compressor(weights, f"{module}.{name}", config, kind, each, table, cache)
            for name, each in sizes.items()
        ]
        down = [
            [weights.matrix(f"{module}.wq_a", [rank, hidden])],
            [weights.matrix(f"{module}.wkv", [size, hidden])],
        ]
        down += [compressor.read_projection(weights) for compressor in self._compressors]
        up = [[weights.matrix(f"{module}.wq_b", [heads * size, rank], self._shard.part(heads * size, size))]]
        if self._budget:
            index_heads = config.index_n_heads
            down.append([weights.matrix(f"{module}.indexer.weights_proj", [index_heads, hidden])])
            up.append([weights.matrix(f"{module}.indexer.wq_b", [index_heads * config.index_head_dim, rank])])
        self._down, self._up = Projections(down, options), Projections(up, options)
        self._out = GroupedOutput(weights, module, config)

    def __call__(self, hidden: Tensor, cache: LatentView) -> Tensor:
        kernels, places, recent = cache.kernels, cache.places, cache.rows[self._recent]
        queries, new_keys, *rest = self._down(hidden)
        kernels.store_rows(new_keys, self._key_steps, places, recent)
        compressed = [
            compress(inputs, cache) for compress, inputs in zip(self._compressors, rest, strict=False)
        ]
        queries, *index_queries = self._up(
            kernels.rotate_rows(queries[:, None], self._query_norm, places)[:, 0]
        )
        selected = None
        if self._budget:
            selected = select(index_queries[0], rest[-1], compressed[1], self._table, self._budget, cache)
        keys = LatentKeys(compressed[0] if compressed else None, selected, recent, self._window)
        queries = kernels.rotate_rows(queries.unflatten(1, (len(self._sinks), -1)), self._query_steps, places)
        mixed = kernels.attend_latents(queries, None, keys, places, queries.shape[2] ** -0.5, self._sinks)
        # A value is its key, so it has been turned too.
        mixed = kernels.rotate_rows(mixed, RowSteps(table=self._table, inverse=True), places)
        return self._shard.sum(self._out(mixed.flatten(1)))
