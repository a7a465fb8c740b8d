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
from thinkgate.engine.models.config import Mixture
from thinkgate.engine.models.weights import Weights


class ExpertMlp:
    """Kernels that pack their matrices run one expert after another. The others take all experts as one stack."""

    def __init__(self, weights: Weights, module: str, width: int, mixture: Mixture) -> None:
        options = weights.options
        self._shard, self._kernels, self._mixture = options.shard, kernels_for(options.device), mixture
        router = weights.matrix(f"{module}.gate", [mixture.experts, width])
        self._router = linear([router], replace(options, quantization=None))
        each = _read_experts(weights, f"{module}.experts", width, mixture)
        self._experts: list[Mlp] | Experts
        if self._kernels.pack:
            self._experts = [Mlp(matrices, options) for matrices in each]
        else:
            gate_up, down = zip(*((merge([gate, up]), down) for gate, up, down in each), strict=True)
            stacks = _stack(gate_up, options), _stack(down, options)
            self._experts = Experts(*stacks, mixture.per_token, mixture.renormalize)

    def __call__(self, hidden: Tensor) -> Tensor:
        experts, mixture, logits = self._experts, self._mixture, self._router(hidden)
        if isinstance(experts, Experts):
            return self._shard.sum(self._kernels.fused_moe(hidden, logits, experts))
        runs = [expert.partial for expert in experts]
        return self._shard.sum(route(hidden, logits, runs, mixture.per_token, mixture.renormalize))

    def quantized(self, scheme: Quantization) -> ExpertMlp:
        """A stack has no quantized GEMM, and is shared as it is."""
        result = copy.copy(self)
        if isinstance(self._experts, list):
            result._experts = [expert.quantized(scheme) for expert in self._experts]
        return result


def _read_experts(weights: Weights, module: str, width: int, mixture: Mixture) -> Iterator[MlpMatrices]:
    count, inner = mixture.experts, mixture.inner_width
    if f"{module}.gate_up_proj" not in weights or weights.fp8:
        return (read_mlp(weights, f"{module}.{expert}", width, inner) for expert in range(count))
    # Stacked, as transformers holds them.
    part = intermediate_part(weights, inner)
    factory, ups = (
        weights.weight(f"{module}.gate_up_proj", [count, 2 * inner, width], [range(count), outputs])
        for outputs in (part, range(inner + part.start, inner + part.stop))
    )
    downs = weights.weight(f"{module}.down_proj", [count, width, inner], [range(count), range(width), part])
    return (MlpMatrices(*map(Matrix, expert)) for expert in zip(factory, ups, downs, strict=True))


def _stack(matrices: Sequence[Matrix], options: LoadOptions) -> Matrix:
    if all(stays_fp8(matrix, options) for matrix in matrices):
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        return Matrix(torch.stack([matrix.weight for matrix in matrices]), torch.stack(scales))
    return Matrix(torch.stack([matrix.dequantized().to(options.dtype) for matrix in matrices]))
