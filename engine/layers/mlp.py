"""A gated MLP, split over tensor-parallel ranks by its intermediate size."""

from __future__ import annotations

import copy
from typing import NamedTuple

from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.kernels.types import SWIGLU, Activation
from thinkgate.engine.layers.linear import GemmLinear, linear
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.weights import Weights

_NAMED, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class MlpMatrices(NamedTuple):
    gate: AnyMatrix
    up: AnyMatrix
    down: AnyMatrix


class Mlp:
    def __init__(self, matrices: MlpMatrices, options: LoadOptions, activation: Activation = SWIGLU) -> None:
        self._activation = activation
        self._shard, self._kernels = options.shard, kernels_for(options.device)
        self.gate_up, self.down = linear(matrices[:2], options), linear([matrices.down], options)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._shard.sum(self.partial(hidden))

    def partial(self, hidden: Tensor) -> Tensor:
        """This rank's term of the result."""
        if isinstance(self.gate_up, GemmLinear) and self._activation == SWIGLU:
            return self.down(self.gate_up(hidden, gated=True))
        return self.down(self._kernels.silu_multiply(self.gate_up(hidden), self._activation))

    def quantized(self, scheme: Quantization) -> Mlp:
        result = copy.copy(self)
        result.gate_up, result.down = self.gate_up.quantized(scheme), self.down.quantized(scheme)
        return result


def read_mlp(weights: Weights, module: str, hidden_size: int, intermediate_size: int) -> MlpMatrices:
    part, shape = intermediate_part(weights, intermediate_size), [intermediate_size, hidden_size]
    numbered = any(weights.has_matrix(f"{module}.{name}") for name in _NUMBERED)
    gate, up, down = (f"{module}.{name}" for name in (_NUMBERED if numbered else _NAMED))
    return MlpMatrices(
        weights.matrix(gate, shape, part),
        weights.matrix(up, shape, part),
        weights.matrix(down, shape[::-1], inputs=part),
    )


def intermediate_part(weights: Weights, size: int) -> range:
    """Cut at round numbers where they exist: kernels like them, and FP8 blocks stay whole."""
    shard = weights.options.shard
    units = (unit for unit in (128, 64, 32) if size % unit == 0 and size >= unit * shard.size)
    return shard.part(size, next(units, 1))
