"""A mixture of experts whose launches depend on shapes alone. `experts_twin` defines the result.

Tokens join their experts' lists in whatever order they arrive. Each result has a line of its own and the
lines are added in a fixed order, so that order never shows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.elementwise import silu_multiply
from thinkgate.engine.kernels.gpu.gemm import Routes, product
from thinkgate.engine.kernels.types import Experts

_COLUMNS = 512


def fused_moe(hidden: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    (tokens, count), width, per_token = router_logits.shape, hidden.shape[1], experts.per_token
    counts = hidden.new_zeros(count, dtype=torch.int32)
    routes = Routes(counts, counts.new_empty(count, tokens), per_token)
    shares = hidden.new_empty(tokens, per_token, dtype=torch.float32)
    _route[(tokens,)](
        router_logits.contiguous(), counts, routes.lines, shares, tokens,
        count, triton.next_power_of_2(count), per_token, experts.renormalize,
        num_warps=1,
    )  # fmt: skip
    results = product(silu_multiply(product(hidden, experts.gate_up, routes)), experts.down, routes)
    output = hidden.new_empty(tokens, width)
    _combine[(tokens, triton.cdiv(width, _COLUMNS))](results, shares, output, width, per_token, _COLUMNS)
    return output


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, counts: tl.tensor, lines: tl.tensor, shares: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, PER_TOKEN: tl.constexpr, RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    # Even a token full of NaN must choose distinct experts that exist.
    open_weights = tl.where(experts < EXPERTS, tl.where(weights >= 0, weights, 0.0), -1.0)
    ranks = tl.full([PADDED], -1, tl.int32)
    for rank in range(PER_TOKEN):
        winner = experts == tl.argmax(open_weights, 0)
        ranks, open_weights = tl.where(winner, rank, ranks), tl.where(winner, -1.0, open_weights)
    chosen, line = ranks >= 0, token * PER_TOKEN + ranks
    total = tl.sum(tl.where(chosen, weights, 0.0) if RENORMALIZE else weights)
    tl.store(shares + line, weights / total, chosen)
    entries = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(lines + experts * tokens + entries, line, chosen)


@triton.jit
def _combine(
    results: tl.tensor, shares: tl.tensor, output: tl.tensor, width: tl.tensor,
    PER_TOKEN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(PER_TOKEN):
        line = token * PER_TOKEN + rank
        result = tl.load(results + line * width + columns, columns < width, 0.0)
        total += result.to(tl.float32) * tl.load(shares + line)
    tl.store(output + token * width + columns, total, columns < width)
