"""A mixture of experts in torch. This defines what `gpu/moe.py` computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.planar import GemmMatrix
from thinkgate.engine.kernels.reference.elementwise import silu_multiply
from thinkgate.engine.kernels.reference.gemm import gemm
from thinkgate.engine.kernels.types import Experts, Routing, Scoring

_SCORINGS: dict[Scoring, Callable[[Tensor], Tensor]] = {
    Scoring.SOFTMAX: lambda logits: logits.softmax(-1),
    Scoring.SIGMOID: torch.sigmoid,
    Scoring.SQRT_SOFTPLUS: lambda logits: functional.softplus(logits).sqrt(),
}


def fused_moe(
    hidden: Tensor, router_logits: Tensor, experts: Experts, token_ids: Tensor | None = None
) -> Tensor:
    """Send each of [tokens, hidden size] through the experts that its routing picks by [tokens, experts].

    Only a routing table needs `token_ids`.
    """
    runs = [partial(_run_expert, experts, expert) for expert in range(router_logits.shape[1])]
    return route(hidden, router_logits, runs, experts.routing, token_ids)


def route(
    hidden: Tensor,
    router_logits: Tensor,
    experts: Sequence[Callable[[Tensor], Tensor]],
    routing: Routing,
    token_ids: Tensor | None = None,
) -> Tensor:
    """`fused_moe`, with a function for each expert."""
    scores = _SCORINGS[routing.scoring](router_logits.float())
    chosen = _choose(scores, routing) if routing.table is None else routing.table[token_ids].long()
    shares = scores.gather(1, chosen)
    if routing.renormalize:
        # Unlike a sum, this adds in the same order in any batch.
        shares = shares / (shares.cumsum(-1)[:, -1:] + 1e-20)
    shares = shares * routing.scale
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        output.index_add_(0, tokens, experts[expert](hidden[tokens]) * shares[tokens, ranks, None])
    return output.to(hidden.dtype)


def expert_gemm(inputs: Tensor, stacked: GemmMatrix, expert_ids: Tensor) -> Tensor:
    """For a router of the model's own: [tokens * top k, outputs], a row for each of [tokens, top k] ids.

    `inputs` has a row for each token, or one for each id. An id outside the stack, as another rank's is, gets zeros.
    """
    runs = [partial(_expert_gemm, stacked, expert) for expert in range(len(stacked.weight))]
    return by_expert(inputs, runs, stacked.weight.shape[1], expert_ids)


def by_expert(
    inputs: Tensor, experts: Sequence[Callable[[Tensor], Tensor]], outputs: int, expert_ids: Tensor
) -> Tensor:
    """`expert_gemm`, with a function for each expert."""
    ids = expert_ids.flatten()
    output = inputs.new_zeros(len(ids), outputs)
    for expert in ids.unique().tolist():
        if 0 <= expert < len(experts):
            (rows,) = torch.where(ids == expert)
            output[rows] = experts[expert](inputs[rows // (len(ids) // len(inputs))])
    return output


def _choose(scores: Tensor, routing: Routing) -> Tensor:
    """[tokens, top k]. A stable sort gives a tie to the lower expert, as the kernel does."""
    scores = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = scores.unflatten(1, (routing.groups, -1))
        ranked = grouped.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
        closed = ranked[:, routing.top_groups :, None].expand(-1, -1, grouped.shape[2])
        scores = grouped.scatter(1, closed, -torch.inf).flatten(1)
    return scores.argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]


def _run_expert(experts: Experts, expert: int, inputs: Tensor) -> Tensor:
    active = silu_multiply(_expert_gemm(experts.gate_up, expert, inputs), experts.activation)
    return _expert_gemm(experts.down, expert, active)


def _expert_gemm(stacked: GemmMatrix, expert: int, inputs: Tensor) -> Tensor:
    return gemm(inputs, stacked.select(expert))
