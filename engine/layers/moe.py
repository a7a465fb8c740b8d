"""A mixture of experts. Every rank holds a slice of every expert, so the ranks' loads are even whatever the routing."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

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


class ExpertMlp:
    """Kernels that pack their matrices run one expert after another. The others take all experts in one tensor."""

    def __init__(self, weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> None:
        options = weights.options
        self._shard, self._kernels, self._moe_config = options.shard, kernels_for(options.device), moe
        router = weights.matrix(f"{module}.gate", [moe.num_experts, hidden_size])
        self._router = linear([router], replace(options, quantization=None))
        self._shared = (
            SharedExpert(weights, module, hidden_size, moe.shared_size) if moe.shared_size else None
        )
        each = _read_experts(weights, f"{module}.experts", hidden_size, moe)
        self._experts: list[Mlp] | Experts
        if self._kernels.pack:
            self._experts = [Mlp(matrices, options) for matrices in each]
        else:
            gate_up, down = zip(*(([gate, up], [down]) for gate, up, down in each), strict=True)
            stacks = stack_experts(gate_up, options, module), stack_experts(down, options, module)
            self._experts = Experts(*stacks, moe.top_k, moe.renormalize)

    def __call__(self, hidden: Tensor) -> Tensor:
        experts, moe, logits = self._experts, self._moe_config, self._router(hidden)
        if isinstance(experts, Experts):
            routed = self._kernels.fused_moe(hidden, logits, experts)
        else:
            routed = route(hidden, logits, [expert.partial for expert in experts], moe.top_k, moe.renormalize)
        return self._shard.sum(routed + self._shared.partial(hidden) if self._shared else routed)

    def quantized(self, scheme: Quantization) -> ExpertMlp:
        """Stacked experts are shared as they are stored."""
        result = copy.copy(self)
        result._shared = self._shared and self._shared.quantized(scheme)
        if isinstance(self._experts, list):
            result._experts = [expert.quantized(scheme) for expert in self._experts]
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
