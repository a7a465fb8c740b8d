"""A Gated DeltaNet layer, which stands in attention's place. Tensor-parallel ranks split it by key head."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.types import DeltaParams, RMSNorm
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.modeling.config import Architecture
from thinkgate.engine.modeling.weights import Weights


class GatedDeltaNet:
    def __init__(self, weights: Weights, module: str, arch: Architecture, layer: int) -> None:
        options, delta, hidden = weights.options, arch.delta, arch.hidden_size
        assert delta is not None
        self._shard, self._kernels = options.shard, kernels_for(options.device)
        self._layer = delta.layers.index(layer)
        keys, values = delta.key_heads * delta.key_size, delta.value_heads * delta.value_size
        own_keys, own_values, own_heads = map(self._shard.part, (keys, values, delta.value_heads))
        channels = [own_keys, _moved(own_keys, keys), _moved(own_values, 2 * keys)]

        parts = [weights.matrix(f"{module}.in_proj_qkv", [delta.channels, hidden], each) for each in channels]
        parts.append(weights.matrix(f"{module}.in_proj_z", [values, hidden], own_values))
        self._project = linear(parts, options)
        # These few outputs set every decay. Quantized checkpoints leave them as they are, and so do we.
        shape = [delta.value_heads, hidden]
        parts = [weights.matrix(f"{module}.in_proj_{name}", shape, own_heads) for name in "ba"]
        self._gates = linear(parts, replace(options, quantization=None))
        self._out = linear(
            [weights.matrix(f"{module}.out_proj", [hidden, values], inputs=own_values)], options
        )

        conv = weights.floats(f"{module}.conv1d.weight", [delta.channels, 1, delta.conv_taps])
        log_rates, biases = (
            weights.floats(f"{module}.{name}", [delta.value_heads])[own_heads.start : own_heads.stop].clone()
            for name in ("A_log", "dt_bias")
        )
        self._params = DeltaParams(
            torch.cat([conv[each.start : each.stop, 0] for each in channels]).T.contiguous(),
            log_rates.exp(),
            biases,
            RMSNorm(weights.floats(f"{module}.norm.weight", [delta.value_size]), arch.epsilon),
        )

    def __call__(self, hidden: Tensor, cache: CacheView) -> Tensor:
        assert cache.states is not None
        state = cache.states.layers[self._layer], cache.states.metadata
        mixed = self._kernels.delta_rule(self._project(hidden), self._gates(hidden), self._params, *state)
        return self._shard.sum(self._out(mixed))

    def quantized(self, scheme: Quantization) -> GatedDeltaNet:
        result = copy.copy(self)
        result._project, result._out = self._project.quantized(scheme), self._out.quantized(scheme)
        return result


def _moved(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
