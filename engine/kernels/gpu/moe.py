"""A mixture of experts whose launches depend on shapes alone. `reference/moe.py` defines the result.

Tokens join their experts' lists in whatever order they arrive. Each result has a row of its own and the
rows are added in a fixed order, so that order never shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.elementwise import ordered_bits
from thinkgate.engine.kernels.gpu.gemm import Routes, gemm
from thinkgate.engine.kernels.gpu.gemm_tiles import GemmTile, expert_tiles
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.matrix_spec import MatrixSpec
from thinkgate.engine.kernels.planar import GemmMatrix, GpuMatrix
from thinkgate.engine.kernels.reference import moe as reference
from thinkgate.engine.kernels.reference.elementwise import silu_multiply
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case, Operation
from thinkgate.engine.kernels.types import SWIGLU, Activation, Experts

_COLUMNS = 512
_LISTED_ROWS = 128
_TAKEN = tl.constexpr(-(2**31))


class Operands(NamedTuple):
    inputs: Tensor
    stacked: GpuMatrix
    expert_ids: Tensor


@dataclass(frozen=True)
class ExpertGemm(Operation[GemmTile, Operands]):
    """cuBLAS is no candidate here: the host would have to wait for the routes."""

    name = "experts"
    bands = (16, 64, 256, 2048)

    spec: MatrixSpec
    top_k: int
    gated: bool
    activation: Activation = SWIGLU

    def __str__(self) -> str:
        return f"{self.spec}, top {self.top_k}{', gate' * self.gated}"

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return self.spec.tolerance

    def candidates(self, gpu: Gpu, band: int) -> Sequence[GemmTile]:
        return expert_tiles(gpu, self.spec, band * self.top_k)

    def operands(self, case: Case, device: torch.device) -> Operands:
        ids = torch.randint(self.spec.experts, (case.tokens, self.top_k), device=device)
        inputs = self.spec.random_inputs(case.tokens if self.gated else ids.numel(), device)
        return Operands(inputs, self.spec.random(device), ids)

    def run(self, candidate: GemmTile, operands: Operands) -> Sequence[Tensor]:
        inputs, stacked, ids = operands
        output = inputs.new_empty(ids.numel(), self.spec.outputs // (2 if self.gated else 1))
        routes = _routes(ids, self.spec.experts)
        gemm(candidate, inputs, stacked, output, gated=self.gated, activation=self.activation, routes=routes)
        return [output]

    def reference(self, operands: Operands) -> Sequence[Tensor]:
        output = reference.expert_gemm(*operands)
        return [silu_multiply(output, self.activation) if self.gated else output]

    def bytes_read(self, case: Case) -> int:
        experts = self.spec.experts
        in_use: float = experts * (1 - (1 - 1 / experts) ** (case.tokens * self.top_k))
        return int(in_use * self.spec.weight_bytes)


def fused_moe(
    choices: Choices, hidden: Tensor, router_logits: Tensor, experts: Experts, token_ids: Tensor | None = None
) -> Tensor:
    (tokens, count), hidden_size, routing = router_logits.shape, hidden.shape[1], experts.routing
    top_k, counts = routing.top_k, hidden.new_zeros(count, dtype=torch.int32)
    # A table may give one token the same expert twice.
    lists = counts.new_empty(count, tokens * (1 if routing.table is None else top_k))
    shares = hidden.new_empty(tokens, top_k, dtype=torch.float32)
    _route[(tokens,)](
        router_logits.contiguous(), routing.bias, routing.table, None if routing.table is None else token_ids,
        counts, lists, shares, lists.shape[1], routing.scale,
        count, triton.next_power_of_2(count), top_k, triton.next_power_of_2(top_k), routing.renormalize,
        routing.scoring.value, routing.groups, routing.top_groups,
        num_warps=1,
    )  # fmt: skip

    routes, rows = Routes(counts, lists), tokens * top_k
    active = hidden.new_empty(rows, experts.gate_up.weight.shape[1] // 2)
    _project(choices, hidden, experts.gate_up, routes, active, top_k, experts.activation)
    results = hidden.new_empty(rows, hidden_size)
    _project(choices, active, experts.down, routes, results, top_k)
    output = hidden.new_empty(tokens, hidden_size)
    _combine[(tokens, triton.cdiv(hidden_size, _COLUMNS))](
        results, shares, output, hidden_size, top_k, _COLUMNS
    )
    return output


def expert_gemm(choices: Choices, inputs: Tensor, stacked: GemmMatrix, expert_ids: Tensor) -> Tensor:
    count, outputs = stacked.weight.shape[:2]
    output = inputs.new_zeros(expert_ids.numel(), outputs)
    _project(choices, inputs, stacked, _routes(expert_ids, count), output, expert_ids.shape[-1])
    return output


def _project(
    choices: Choices,
    inputs: Tensor,
    stacked: GemmMatrix,
    routes: Routes,
    output: Tensor,
    top_k: int,
    activation: Activation | None = None,
) -> None:
    matrix, gated, activation = cast(GpuMatrix, stacked), activation is not None, activation or SWIGLU
    operation = ExpertGemm(MatrixSpec.of(matrix, inputs.dtype), top_k, gated, activation)
    tile = choices.of(operation, len(output) // top_k)
    gemm(tile, inputs, matrix, output, gated=gated, activation=activation, routes=routes)


def _routes(expert_ids: Tensor, experts: int) -> Routes:
    counts, rows = expert_ids.new_zeros(experts, dtype=torch.int32), expert_ids.numel()
    # A router may give one token the same expert twice, so each list has room for all the rows.
    lists = counts.new_empty(experts, rows)
    _list_rows[(triton.cdiv(rows, _LISTED_ROWS),)](
        expert_ids.contiguous(), counts, lists, rows, experts, _LISTED_ROWS
    )
    return Routes(counts, lists)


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


@triton.jit(do_not_specialize=["token_ids", "capacity"])
def _route(
    logits: tl.tensor, bias: tl.tensor, table: tl.tensor, token_ids: tl.tensor,
    counts: tl.tensor, rows: tl.tensor, shares: tl.tensor, capacity: tl.tensor, scale: tl.tensor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, SCORING: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    token, experts, ranks = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, PADDED_K)
    exists, used = experts < EXPERTS, ranks < TOP_K
    scores = tl.load(logits + token * EXPERTS + experts, exists, float("-inf")).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        # Where 1 + x would round x away, log(1 + x) is its series.
        small = tl.exp(-tl.abs(scores))
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(scores, 0.0) + tail)
    if table is None:
        merits = scores if bias is None else scores + tl.load(bias + experts, exists, 0.0)
        if TOP_GROUPS < GROUPS:
            exists &= _in_best_groups(merits, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
        # Even a token full of NaN must choose distinct experts that exist, so the merits are ranked by their bits.
        keys, chosen = tl.where(exists, tl.maximum(ordered_bits(merits), _TAKEN + 1), _TAKEN), ranks
        for rank in range(TOP_K):
            winner = tl.argmax(keys, 0)
            chosen, keys = tl.where(ranks == rank, winner, chosen), tl.where(experts == winner, _TAKEN, keys)
    else:
        chosen = tl.load(table + tl.load(token_ids + token) * TOP_K + ranks, used, 0)
    weights = tl.where(used, tl.gather(scores, chosen, 0), 0.0)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(shares + token * TOP_K + ranks, weights * scale, used)
    entries = tl.atomic_add(counts + chosen, 1, used, sem="relaxed")
    tl.store(rows + chosen * capacity + entries, token * TOP_K + ranks, used)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    """Whether each expert's group is among the TOP whose two best merits have the highest sum."""
    experts = tl.arange(0, merits.shape[0])
    groups, keys = experts // SIZE, tl.full(merits.shape, _TAKEN, tl.int32)
    for group in range(GROUPS):
        own = tl.where(groups == group, merits, float("-inf"))
        best, at = tl.max(own), tl.argmax(ordered_bits(own), 0)
        second = tl.max(tl.where(experts == at, float("-inf"), own))
        keys = tl.where(groups == group, tl.maximum(ordered_bits(best + second), _TAKEN + 1), keys)
    for _ in range(TOP):
        keys = tl.where(groups == tl.argmax(keys, 0) // SIZE, _TAKEN, keys)
    return keys == _TAKEN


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
