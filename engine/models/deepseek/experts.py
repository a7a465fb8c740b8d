"""These models' mixture of experts: a router with a bias or a table, and an expert that every token takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.types import Activation, Routing, Scoring
from thinkgate.engine.layers.mlp import Mlp, read_mlp
from thinkgate.engine.layers.moe import RoutedExperts
from thinkgate.engine.modeling.config import MoeConfig
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.deepseek.block import Block


class ExpertBlock(Block):
    def __init__(self, weights: Weights, module: str, hidden_size: int, moe: MoeConfig) -> None:
        self._shard, self._shared = weights.options.shard, None
        router = weights.matrix(f"{module}.gate", [moe.num_experts, hidden_size])
        # Among hundreds of experts, the best scores lie closer together than 16 bits can tell.
        self._router = router.dequantized().to(torch.float32, copy=True)
        self._experts = RoutedExperts(weights, f"{module}.experts", hidden_size, moe)
        if moe.shared_size:
            matrices = read_mlp(weights, f"{module}.shared_experts", hidden_size, moe.shared_size)
            self._shared = Mlp(matrices, weights.options, moe.activation)

    def __call__(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        routed = self._experts.partial(hidden, functional.linear(hidden.float(), self._router), token_ids)
        return self._shard.sum(routed + self._shared.partial(hidden) if self._shared else routed)


def v3_experts(weights: Weights, module: str, config: Any) -> ExpertBlock:
    count, size = config.n_routed_experts, config.moe_intermediate_size
    routing = Routing(
        top_k=config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scoring=Scoring.SIGMOID,
        scale=float(config.routed_scaling_factor),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        bias=weights.floats(f"{module}.gate.e_score_correction_bias", [count]),
    )
    moe = MoeConfig(count, size, routing, frozenset(), size * config.n_shared_experts)
    return ExpertBlock(weights, module, config.hidden_size, moe)


def v4_experts(weights: Weights, module: str, config: Any, by_table: bool) -> ExpertBlock:
    count, size = config.n_routed_experts, config.moe_intermediate_size
    routing = Routing(
        config.num_experts_per_tok, True, Scoring(config.scoring_func), float(config.routed_scaling_factor)
    )
    if by_table:
        routing = replace(routing, table=_read_table(weights, f"{module}.gate.tid2eid", config))
    else:
        routing = replace(routing, bias=weights.floats(f"{module}.gate.bias", [count]))
    moe = MoeConfig(count, size, routing, frozenset(), size, Activation(float(config.swiglu_limit)))
    return ExpertBlock(weights, module, config.hidden_size, moe)


def _read_table(weights: Weights, name: str, config: Any) -> Tensor:
    """The kernel trusts it, so it is checked here."""
    table, count = (
        weights.files.read(name, [config.vocab_size, config.num_experts_per_tok]),
        config.n_routed_experts,
    )
    if table.min() < 0 or table.max() >= count:
        raise StartupError(f"The model {weights.files.model!r} has {count} experts, and {name} names others.")
    return table.to(weights.options.device, torch.int32, copy=True)
