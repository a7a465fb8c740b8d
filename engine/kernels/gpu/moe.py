"""A mixture of experts whose launches depend on shapes alone. `reference/moe.py` defines the result.

Tokens join their experts' lists in whatever order they arrive. Each result has a row of its own and the
rows are added in a fixed order, so that order never shows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.elementwise import silu_multiply
from thinkgate.engine.kernels.gpu.gemm import Routes, gemm
from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.kernels.types import Experts

_COLUMNS = 512
_LISTED_ROWS = 128


def fused_moe(hidden: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    (tokens, count), hidden_size, top_k = router_logits.shape, hidden.shape[1], experts.top_k
    counts = hidden.new_zeros(count, dtype=torch.int32)
    lists = counts.new_empty(count, tokens)
    shares = hidden.new_empty(tokens, top_k, dtype=torch.float32)
    _route[(tokens,)](
        router_logits.contiguous(), counts, lists, shares, tokens,
        count, triton.next_power_of_2(count), top_k, experts.renormalize,
        num_warps=1,
    )  # fmt: skip

    def project(inputs: Tensor, stacked: AnyMatrix) -> Tensor:
        return gemm(
            inputs, stacked, Routes(counts, lists, inputs.new_empty(tokens * top_k, stacked.weight.shape[1]))
        )

    results = project(silu_multiply(project(hidden, experts.gate_up)), experts.down)
    output = hidden.new_empty(tokens, hidden_size)
    _combine[(tokens, triton.cdiv(hidden_size, _COLUMNS))](
        results, shares, output, hidden_size, top_k, _COLUMNS
    )
    return output


def expert_gemm(inputs: Tensor, stacked: AnyMatrix, expert_ids: Tensor) -> Tensor:
    (count, outputs), rows = stacked.weight.shape[:2], expert_ids.numel()
    counts = inputs.new_zeros(count, dtype=torch.int32)
    # A router may give one token the same expert twice, so each list has room for all the rows.
    routes = Routes(counts, counts.new_empty(count, rows), inputs.new_zeros(rows, outputs))
    _list_rows[(triton.cdiv(rows, _LISTED_ROWS),)](
        expert_ids.contiguous(), counts, routes.rows, rows, count, _LISTED_ROWS
    )
    return gemm(inputs, stacked, routes)


@triton.jit(do_not_specialize=["row_count"])
def _list_rows(
    expert_ids: tl.tensor, counts: tl.tensor, lists: tl.tensor, row_count: tl.tensor,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    experts = tl.load(expert_ids + rows, rows < row_count, -1)
    served = (experts >= 0) & (experts < EXPERTS)
    entries = tl.atomic_add(counts + experts, 1, served, sem="relaxed")
    tl.store(lists + experts * row_count + entries, rows, served)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, counts: tl.tensor, rows: tl.tensor, shares: tl.tensor, tokens: tl.tensor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    # Even a token full of NaN must choose distinct experts that exist.
    open_weights = tl.where(experts < EXPERTS, tl.where(weights >= 0, weights, 0.0), -1.0)
    ranks = tl.full([PADDED], -1, tl.int32)
    for rank in range(TOP_K):
        winner = experts == tl.argmax(open_weights, 0)
        ranks, open_weights = tl.where(winner, rank, ranks), tl.where(winner, -1.0, open_weights)
    chosen, row = ranks >= 0, token * TOP_K + ranks
    total = tl.sum(tl.where(chosen, weights, 0.0) if RENORMALIZE else weights)
    tl.store(shares + row, weights / total, chosen)
    entries = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(rows + experts * tokens + entries, row, chosen)


@triton.jit
def _combine(
    results: tl.tensor, shares: tl.tensor, output: tl.tensor, hidden_size: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token * TOP_K + rank
        result = tl.load(results + row * hidden_size + columns, columns < hidden_size, 0.0)
        total += result.to(tl.float32) * tl.load(shares + row)
    tl.store(output + token * hidden_size + columns, total, columns < hidden_size)
