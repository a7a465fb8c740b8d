"""A mixture of experts in torch. This defines what `gpu/moe.py` computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from thinkgate.engine.kernels.planar import GemmMatrix
from thinkgate.engine.kernels.reference.elementwise import silu_multiply
from thinkgate.engine.kernels.reference.gemm import gemm
from thinkgate.engine.kernels.types import Experts


def fused_moe(hidden: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    """Send each of [tokens, hidden size] through the experts that rank first in [tokens, experts]."""
    runs = [partial(_run_expert, experts, expert) for expert in range(router_logits.shape[1])]
    return route(hidden, router_logits, runs, experts.top_k, experts.renormalize)


def route(
    hidden: Tensor,
    router_logits: Tensor,
    experts: Sequence[Callable[[Tensor], Tensor]],
    top_k: int,
    renormalize: bool,
) -> Tensor:
    """`fused_moe`, with a function for each expert."""
    # A stable sort gives a tie to the lower expert, as the kernel does.
    ranked = router_logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    shares, chosen = ranked.values[:, :top_k], ranked.indices[:, :top_k]
    if renormalize:
        # Unlike a sum, this adds in the same order in any batch.
        shares = shares / shares.cumsum(-1)[:, -1:]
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


def _run_expert(experts: Experts, expert: int, inputs: Tensor) -> Tensor:
    return _expert_gemm(experts.down, expert, silu_multiply(_expert_gemm(experts.gate_up, expert, inputs)))


def _expert_gemm(stacked: GemmMatrix, expert: int, inputs: Tensor) -> Tensor:
    return gemm(inputs, stacked.select(expert))
