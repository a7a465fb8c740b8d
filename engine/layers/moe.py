"""A mixture of experts. Every rank holds a slice of every expert, so the ranks' loads are even whatever the routing."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix, merge, same_layout, stack
from thinkgate.engine.kernels.planar import GemmMatrix
from thinkgate.engine.kernels.reference.moe import route
from thinkgate.engine.kernels.types import Experts
from thinkgate.engine.layers.linear import linear, stays_packed, widened
from thinkgate.engine.layers.mlp import Mlp, MlpMatrices, intermediate_part, read_mlp
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.config import MoeConfig
from thinkgate.engine.modeling.weights import Weights

logger = logging.getLogger(__name__)


class SharedExpert:
    def __init__(self, weights: Weights, module: str, hidden_size: int, intermediate_size: int) -> None:
        options = weights.options
        self._kernels = kernels_for(options.device)
        self._mlp = Mlp(read_mlp(weights, f"{module}.shared_expert", hidden_size, intermediate_size), options)
        gate = weights.matrix(f"{module}.shared_expert_gate", [1, hidden_size])
        self._gate = linear([gate], replace(options, quantization=None))

    def partial(self, hidden: Tensor) -> Tensor:
        """This rank's term of the result."""
        return self._kernels.sigmoid_multiply(self._mlp.partial(hidden), self._gate(hidden))

    def quantized(self, scheme: Quantization) -> SharedExpert:
        result = copy.copy(self)
        result._mlp = self._mlp.quantized(scheme)
        return result


class RoutedExperts:
    """Kernels that pack their matrices run one expert after another. The others take all experts in one tensor."""

    def __init__(self, weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> None:
        options = weights.options
        self._kernels, self._routing = kernels_for(options.device), moe.routing
        each = (_read_interleaved if moe.interleaved else _read_experts)(weights, module, hidden_size, moe)
        self._experts: list[Mlp] | Experts
        if self._kernels.pack:
            self._experts = [Mlp(matrices, options, moe.activation) for matrices in each]
        else:
            gate_up, down = zip(*(([gate, up], [down]) for gate, up, down in each), strict=True)
            stacks = stack_experts(gate_up, options, module), stack_experts(down, options, module)
            self._experts = Experts(*stacks, moe.routing, moe.activation)

    def partial(self, hidden: Tensor, router_logits: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """This rank's term of the result."""
        if isinstance(self._experts, Experts):
            return self._kernels.fused_moe(hidden, router_logits, self._experts, token_ids)
        runs = [expert.partial for expert in self._experts]
        return route(hidden, router_logits, runs, self._routing, token_ids)

    def quantized(self, scheme: Quantization) -> RoutedExperts:
        """Stacked experts are shared as they are stored."""
        result = copy.copy(self)
        if isinstance(self._experts, list):
            result._experts = [expert.quantized(scheme) for expert in self._experts]
        return result


class ExpertMlp:
    def __init__(self, weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> None:
        self._shard = weights.options.shard
        router = weights.matrix(f"{module}.{moe.router}", [moe.num_experts, hidden_size])
        self._router = linear([router], replace(weights.options, quantization=None))
        self._shared = (
            SharedExpert(weights, module, hidden_size, moe.shared_size) if moe.shared_size else None
        )
        self._experts = RoutedExperts(weights, f"{module}.experts", hidden_size, moe)

    def __call__(self, hidden: Tensor) -> Tensor:
        routed = self._experts.partial(hidden, self._router(hidden))
        return self._shard.sum(routed + self._shared.partial(hidden) if self._shared else routed)

    def quantized(self, scheme: Quantization) -> ExpertMlp:
        result = copy.copy(self)
        result._shared = self._shared and self._shared.quantized(scheme)
        result._experts = self._experts.quantized(scheme)
        return result


def stack_experts(experts: Sequence[Sequence[AnyMatrix]], options: LoadOptions, module: str) -> GemmMatrix:
    """Each expert's parts, merged, in one stack. They stay quantized if one GEMM can read them all."""
    parts = [part for expert in experts for part in expert]
    uniform, first = same_layout(parts), parts[0]
    if not uniform:
        logger.warning(
            "The matrices in %s differ in their format or their order of inputs, so they take the memory of %s.",
            module,
            options.dtype,
        )
    if uniform and stays_packed(first, options):
        return kernels_for(options.device).arrange(
            stack([merge(expert) for expert in experts]), options.dtype
        )
    return stack([merge([widened(part, options) for part in expert]) for expert in experts])


def _read_experts(weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> Iterator[MlpMatrices]:
    inner = moe.intermediate_size
    part = intermediate_part(weights, inner)
    for expert in range(moe.num_experts):
        if f"{module}.gate_up_proj" not in weights:
            yield read_mlp(weights, f"{module}.{expert}", hidden_size, inner)
            continue
        # Stacked, as transformers holds them.
        gate, up = (
            weights.matrix(f"{module}.gate_up_proj", [2 * inner, hidden_size], outputs, expert=expert)
            for outputs in (part, range(inner + part.start, inner + part.stop))
        )
        yield MlpMatrices(
            gate, up, weights.matrix(f"{module}.down_proj", [hidden_size, inner], None, part, expert)
        )


def _read_interleaved(
    weights: Weights, module: str, hidden_size: int, moe: MoeConfig
) -> Iterator[MlpMatrices]:
    inner = moe.intermediate_size
    part = intermediate_part(weights, inner)
    pairs = range(2 * part.start, 2 * part.stop)
    for expert in range(moe.num_experts):
        read = partial(weights.matrix, expert=expert, transposed=True)
        gate_up = read(f"{module}.gate_up_proj", [2 * inner, hidden_size], outputs=pairs)
        yield MlpMatrices(
            gate=gate_up.select(slice(0, None, 2)),
            up=gate_up.select(slice(1, None, 2)),
            down=read(f"{module}.down_proj", [hidden_size, inner], inputs=part),
        )
