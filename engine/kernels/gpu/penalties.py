"""Penalties and logit biases in one launch. `reference/penalties.py` defines the result.

Every row passes through it, so the sampler sees float32 alone, and a graph's launches never depend on options.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.reference.penalties import IN_REPLY, PenaltyMetadata

_TILE = 2048
_IN_REPLY = tl.constexpr(IN_REPLY)


def apply_penalties(logits: Tensor, rows: PenaltyMetadata) -> Tensor:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    count, vocab_size = len(logits), rows.counts.shape[1]
    result = logits.new_empty(count, vocab_size, dtype=torch.float32)
    _apply_penalties[(count, triton.cdiv(vocab_size, _TILE))](
        logits, logits.stride(0), logits.shape[1], result, vocab_size, rows.counts, rows.biases, rows.raw,
        rows.table_indices, rows.raw_indices, rows.repetition, rows.presence, rows.frequency,
        rows.drafts, rows.drafts.stride(0), len(rows.drafts), _TILE,
    )  # fmt: skip
    return result


@triton.jit(
    do_not_specialize=[
        *("table_indices", "raw_indices", "repetitions", "presences", "frequencies"),
        *("drafts", "draft_stride", "max_drafts"),
    ]
)
def _apply_penalties(
    logits: tl.tensor, stride: tl.tensor, size: tl.tensor, result: tl.tensor, vocab_size: tl.tensor,
    counts: tl.tensor, biases: tl.tensor, raw: tl.tensor, table_indices: tl.tensor, raw_indices: tl.tensor,
    repetitions: tl.tensor, presences: tl.tensor, frequencies: tl.tensor,
    drafts: tl.tensor, draft_stride: tl.tensor, max_drafts: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = ids < vocab_size
    values = tl.load(logits + row * stride + ids, ids < size, float("-inf")).to(tl.float32)
    raw_index, index = tl.load(raw_indices + row).to(tl.int64), tl.load(table_indices + row).to(tl.int64)
    if raw_index >= 0:
        tl.store(raw + raw_index * vocab_size + ids, values, inside)
    if index >= 0:
        tables = counts + index * vocab_size, biases + index * vocab_size
        weights = tl.load(repetitions + row), tl.load(presences + row), tl.load(frequencies + row)
        values = penalize(values, ids, inside, tables, weights, (drafts + row, draft_stride, max_drafts))
    tl.store(result + row * vocab_size + ids, values, inside)


PENALTY_ARGUMENTS = [
    "raw_indices",
    "repetitions",
    "presences",
    "frequencies",
    "drafts",
    "draft_stride",
    "max_drafts",
]
"""The arguments that change with the batch's size, and that a kernel must therefore not be specialized on."""


def penalty_arguments(rows: PenaltyMetadata | None) -> dict[str, Tensor | int | None]:
    """Returns the keyword arguments of the sampler's first launch."""
    if rows is None:
        return dict.fromkeys(["counts", "biases", "raw", "table_width", *PENALTY_ARGUMENTS])
    return {
        "counts": rows.counts,
        "biases": rows.biases,
        "raw": rows.raw,
        "table_width": rows.counts.shape[1],
        "raw_indices": rows.raw_indices,
        "repetitions": rows.repetition,
        "presences": rows.presence,
        "frequencies": rows.frequency,
        "drafts": rows.drafts,
        "draft_stride": rows.drafts.stride(0),
        "max_drafts": len(rows.drafts),
    }


@triton.jit
def penalize(
    values: tl.tensor,
    ids: tl.tensor,
    inside: tl.tensor,
    tables: tl.tuple,
    weights: tl.tuple,
    earlier: tl.tuple,
) -> tl.tensor:
    """`tables` points to the request's counts and biases, and `earlier` to the row's first earlier draft."""
    counts, biases = tables
    repetition, presence, frequency = weights
    drafts, draft_stride, max_drafts = earlier
    seen = tl.load(counts + ids, inside, 0).to(tl.int32)
    for draft in range(max_drafts):
        seen += tl.where(ids == tl.load(drafts + draft * draft_stride), _IN_REPLY, 0)
    in_reply = seen // _IN_REPLY
    values = tl.where(seen > 0, tl.where(values > 0, values / repetition, values * repetition), values)
    values -= frequency * in_reply
    values -= tl.where(in_reply > 0, presence, 0.0)
    return values + tl.load(biases + ids, inside, 0.0)
