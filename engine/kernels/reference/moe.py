"""A mixture of experts in torch. This defines what the kernels in `experts` compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from thinkgate.engine.kernels.reference.elementwise import silu_multiply
from thinkgate.engine.kernels.reference.gemm import product
from thinkgate.engine.kernels.types import Experts, Matrix


def fused_moe(hidden: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    """Send each of [tokens, width] through the experts that rank first in [tokens, experts]."""
    runs = [partial(_run_expert, experts, expert) for expert in range(router_logits.shape[1])]
    return route(hidden, router_logits, runs, experts.per_token, experts.renormalize)


def route(
    hidden: Tensor,
    router_logits: Tensor,
    experts: Sequence[Callable[[Tensor], Tensor]],
    per_token: int,
    renormalize: bool,
) -> Tensor:
    """`fused_moe`, with a function for each expert."""
    # A stable sort gives a tie to the lower expert, as the kernel does.
    ranked = router_logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    shares, chosen = ranked.values[:, :per_token], ranked.indices[:, :per_token]
    if renormalize:
        # Unlike a sum, this adds in the same order in any batch.
        shares = shares / shares.cumsum(-1)[:, -1:]
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        output.index_add_(0, tokens, experts[expert](hidden[tokens]) * shares[tokens, ranks, None])
    return output.to(hidden.dtype)


def _run_expert(experts: Experts, expert: int, inputs: Tensor) -> Tensor:
    return _product(silu_multiply(_product(inputs, experts.gate_up, expert)), experts.down, expert)


def _product(inputs: Tensor, stack: Matrix, expert: int) -> Tensor:
    return product(
        inputs, Matrix(stack.weight[expert], None if stack.scales is None else stack.scales[expert])
    )
