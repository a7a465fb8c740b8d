"""A mixture of experts. Every rank holds a slice of every expert, so the ranks' loads are even whatever the routing."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.moe import route
from thinkgate.engine.kernels.types import Experts, Matrix
from thinkgate.engine.layers.linear import linear, merge, stays_fp8
from thinkgate.engine.layers.mlp import Mlp, MlpMatrices, intermediate_part, read_mlp
from thinkgate.engine.models.base import LoadOptions
from thinkgate.engine.models.config import MoeConfig
from thinkgate.engine.models.weights import Weights


class ExpertMlp:
    """Kernels that pack their matrices run one expert after another. The others take all experts in one tensor."""

    def __init__(self, weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> None:
        options = weights.options
        self._shard, self._kernels, self._moe_config = options.shard, kernels_for(options.device), moe
        router = weights.matrix(f"{module}.gate", [moe.num_experts, hidden_size])
        self._router = linear([router], replace(options, quantization=None))
        each = _read_experts(weights, f"{module}.experts", hidden_size, moe)
        self._experts: list[Mlp] | Experts
        if self._kernels.pack:
            self._experts = [Mlp(matrices, options) for matrices in each]
        else:
            gate_up, down = zip(*((merge([gate, up]), down) for gate, up, down in each), strict=True)
            stacks = _stack(gate_up, options), _stack(down, options)
            self._experts = Experts(*stacks, moe.top_k, moe.renormalize)

    def __call__(self, hidden: Tensor) -> Tensor:
        experts, moe, logits = self._experts, self._moe_config, self._router(hidden)
        if isinstance(experts, Experts):
            return self._shard.sum(self._kernels.fused_moe(hidden, logits, experts))
        runs = [expert.partial for expert in experts]
        return self._shard.sum(route(hidden, logits, runs, moe.top_k, moe.renormalize))

    def quantized(self, scheme: Quantization) -> ExpertMlp:
        """Stacked experts have no quantized GEMM, and are shared as they are."""
        result = copy.copy(self)
        if isinstance(self._experts, list):
            result._experts = [expert.quantized(scheme) for expert in self._experts]
        return result


def _read_experts(weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> Iterator[MlpMatrices]:
    count, inner = moe.num_experts, moe.intermediate_size
    if f"{module}.gate_up_proj" not in weights or weights.fp8:
        return (read_mlp(weights, f"{module}.{expert}", hidden_size, inner) for expert in range(count))
    # Stacked, as transformers holds them.
    part = intermediate_part(weights, inner)
    gates, ups = (
        weights.weight(f"{module}.gate_up_proj", [count, 2 * inner, hidden_size], [range(count), outputs])
        for outputs in (part, range(inner + part.start, inner + part.stop))
    )
    downs = weights.weight(
        f"{module}.down_proj", [count, hidden_size, inner], [range(count), range(hidden_size), part]
    )
    return (MlpMatrices(*map(Matrix, expert)) for expert in zip(gates, ups, downs, strict=True))


def _stack(matrices: Sequence[Matrix], options: LoadOptions) -> Matrix:
    if all(stays_fp8(matrix, options) for matrix in matrices):
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        return Matrix(torch.stack([matrix.weight for matrix in matrices]), torch.stack(scales))
    return Matrix(torch.stack([matrix.dequantized().to(options.dtype) for matrix in matrices]))
