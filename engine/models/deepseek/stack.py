"""A run of these models' layers, with its final norm and its cache: a whole decoder, or the middle of an MTP head.

A connection stands before each block. It adds the last block's output to the residual stream, and gives the next
its input. V3's is a sum and a norm. V4 has several streams, and hyper-connections that mix them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.latent_types import HyperConnection
from thinkgate.engine.kernels.types import RMSNorm
from thinkgate.engine.layers.latent_cache import LatentCache
from thinkgate.engine.layers.mlp import Mlp, read_mlp
from thinkgate.engine.modeling.base import Batch, ModelTraits
from thinkgate.engine.modeling.config import rotary_table
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.block import Block
from thinkgate.engine.models.deepseek.compressed import WINDOW_ONLY, CompressedAttention
from thinkgate.engine.models.deepseek.experts import ExpertBlock, v3_experts, v4_experts
from thinkgate.engine.models.deepseek.mla import LatentAttention

Connection = RMSNorm | HyperConnection


@dataclass
class Layer(Block):
    before_attention: Connection
    attention: LatentAttention | CompressedAttention
    before_mlp: Connection
    mlp: Mlp | ExpertBlock


class Stack(Block):
    def __init__(self, weights: Weights, config: Any, modules: Iterable[tuple[int, str]], norm: str) -> None:
        """`modules` has each layer's number and name. An MTP head's layer has the number after the model's last."""
        options, is_v4 = weights.options, config.model_type == "deepseek_v4"
        self._kernels, self._progress = kernels_for(options.device), options.progress
        self._streams, self._hidden_size = config.hc_mult if is_v4 else 0, config.hidden_size
        self.cache, tables = (
            LatentCache(options),
            functools.cache(functools.partial(rotary_table, config, options)),
        )
        read_layer = _v4_layer if is_v4 else _v3_layer
        self._layers = [
            read_layer(weights, module, config, number, tables, self.cache) for number, module in modules
        ]
        self._last: Connection = weights.norm(norm, config.hidden_size, config.rms_norm_eps)
        if is_v4:
            name = f"{norm.removesuffix('norm')}hc_head"
            self._last = _hyper_connection(weights, name, config, self._last, [config.hc_mult])
        memory = self.cache.memory
        self.traits = ModelTraits(
            f"thinkgate's {config.model_type} layer",
            config.vocab_size,
            memory.bytes_per_token,
            takes_trees=not is_v4,  # An entry pools neighbouring places, which in a tree need not be one text.
            cache_specs=memory.specs,
        )

    def __call__(self, batch: Batch, inputs: Tensor, aux_layers: Sequence[int] = ()) -> Tensor:
        """As `Model.forward`. `inputs` is [tokens, hidden size], or has V4's streams side by side."""
        view, streams, update, gates, kept = self.cache.view(batch), inputs, None, None, {}
        if self._streams:
            streams = inputs.unflatten(1, (-1, self._hidden_size)).expand(-1, self._streams, -1)
        for index, layer in enumerate(self._layers):
            hidden, streams, gates = self._connect(streams, update, gates, layer.before_attention)
            if index in aux_layers:
                kept[index] = streams
            hidden, streams, gates = self._connect(
                streams, layer.attention(hidden, view), gates, layer.before_mlp
            )
            update = layer.mlp(hidden) if isinstance(layer.mlp, Mlp) else layer.mlp(hidden, batch.tokens)
            self._progress.advance()
        hidden, kept[len(self._layers)], _ = self._connect(streams, update, gates, self._last)
        return (
            torch.cat([hidden, *(kept[index].flatten(1) for index in aux_layers)], 1)
            if aux_layers
            else hidden
        )

    def _connect(
        self, streams: Tensor, update: Tensor | None, gates: Tensor | None, connection: Connection
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if isinstance(connection, HyperConnection):
            return self._kernels.mix_streams(streams, update, gates, connection)
        return *self._kernels.add_norm(streams, update, connection), None


def _v3_layer(
    weights: Weights, module: str, config: Any, number: int, tables: Callable[..., Tensor], cache: LatentCache
) -> Layer:
    first, second = (
        weights.norm(f"{module}.{name}_layernorm", config.hidden_size, config.rms_norm_eps)
        for name in ("input", "post_attention")
    )
    attention = LatentAttention(weights, f"{module}.self_attn", config, tables(), cache, number)
    if weights.has_matrix(f"{module}.mlp.gate"):
        return Layer(first, attention, second, v3_experts(weights, f"{module}.mlp", config))
    matrices = read_mlp(weights, f"{module}.mlp", config.hidden_size, config.intermediate_size)
    return Layer(first, attention, second, Mlp(matrices, weights.options))


def _v4_layer(
    weights: Weights, module: str, config: Any, number: int, tables: Callable[..., Tensor], cache: LatentCache
) -> Layer:
    def connection(block: str) -> HyperConnection:
        norm, count = (
            weights.norm(f"{module}.{block}_norm", config.hidden_size, config.rms_norm_eps),
            config.hc_mult,
        )
        return _hyper_connection(weights, f"{module}.hc_{block}", config, norm, [count, count, count * count])

    kind, by_table = (
        [*config.layer_types, WINDOW_ONLY][number],
        [*config.mlp_layer_types, ""][number] == "hash_moe",
    )
    table = tables("main" if kind == WINDOW_ONLY else "compress")
    attention = CompressedAttention(weights, f"{module}.attn", config, table, cache, kind)
    return Layer(
        connection("attn"),
        attention,
        connection("ffn"),
        v4_experts(weights, f"{module}.ffn", config, by_table),
    )


def _hyper_connection(
    weights: Weights, name: str, config: Any, norm: RMSNorm, sizes: list[int]
) -> HyperConnection:
    """`sizes` counts the mixes of each kind, which share a scale."""
    scales = weights.floats(f"{name}_scale", [len(sizes)])
    return HyperConnection(
        weight=weights.floats(f"{name}_fn", [sum(sizes), config.hc_mult * config.hidden_size]),
        biases=weights.floats(f"{name}_base", [sum(sizes)]),
        scales=torch.cat([scale.expand(size) for scale, size in zip(scales, sizes, strict=True)]),
        iterations=config.hc_sinkhorn_iters,
        floor=config.hc_eps,
        norm=norm,
    )
