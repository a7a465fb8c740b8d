"""The part of the sampler's first launch that applies penalties and biases. `reference/penalties.py` defines it."""

import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.reference.penalties import IN_REPLY, PenaltyMetadata

_IN_REPLY = tl.constexpr(IN_REPLY)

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
