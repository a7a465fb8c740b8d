"""A mixture of experts in torch. This defines what the kernels in `experts` compute."""

from __future__ import annotations

import torch
from torch import Tensor

from engine.kernels.layers_twin import silu_multiply
from engine.kernels.operands import Experts, Matrix
from engine.kernels.products_twin import product


def mix_experts(hidden: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    """Send each of [tokens, width] through the experts that rank first in [tokens, experts]."""
    # A stable sort gives a tie to the lower expert, as the kernel does.
    ranked = router_logits.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    shares, chosen = ranked.values[:, : experts.per_token], ranked.indices[:, : experts.per_token]
    if experts.renormalize:
        shares = shares / shares.sum(-1, keepdim=True)
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        inner = silu_multiply(_product(hidden[tokens], experts.gate_up, expert))
        output.index_add_(0, tokens, _product(inner, experts.down, expert) * shares[tokens, ranks, None])
    return output.to(hidden.dtype)


def _product(inputs: Tensor, stack: Matrix, expert: int) -> Tensor:
    return product(
        inputs, Matrix(stack.weight[expert], None if stack.scales is None else stack.scales[expert])
    )
