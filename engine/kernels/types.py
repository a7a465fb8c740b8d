"""The records that kernels and their references take."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from thinkgate.engine.kernels.planar import GemmMatrix

DELTA_CHUNK = 16
"""A recurrent state is kept only at multiples of this many tokens."""
UNLOGGED_ROW, PADDING_ROW = -1, -2
FP8_CODES = torch.uint8
"""An FP8 cache holds E4M3 numbers as plain bytes, which every GPU and every operation of torch can move."""
FP8_MAX = 448.0
MAX_SKIPS = 63
"""The bits of a word of `Batch.skips` that are in use."""


@dataclass(frozen=True)
class RMSNorm:
    """An RMS norm over the last dimension."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Stream:
    """The residual stream, on its way through a norm into a GEMM."""

    values: Tensor
    """[tokens, hidden size]"""
    norm: RMSNorm
    scaled: Tensor
    """The values, normed. Where there are `squares`, each token's factor is still to be applied."""
    squares: Tensor | None = None
    """[parts, tokens or more] in float32, which add up to each token's sum of squares."""


class Launch(StrEnum):
    """How a dense layer's GEMMs are launched. The result is the same."""

    IN_TURN = "fused"
    """Each takes on the steps around it, unless a library is faster."""
    DEPENDENT = "overlapped"
    """The same, with programmatic dependent launch: each of our kernels starts while the one before it runs."""
    CUBLAS = "cuBLAS"
    """All go to cuBLAS, whichever kernel is fastest for one alone."""


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV: each tensor is [slots, KV heads, head size]. Only the C kernels take any strides but the last."""

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    """What an FP8 key is multiplied by when it is read."""
    value_scale: float = 1.0


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a batch's tokens lie in the paged cache. The tensors are those of `Batch`."""

    positions: Tensor
    query_start_loc: Tensor
    req_indices: Tensor
    block_table: Tensor
    block_size: int
    skips: Tensor | None = None
    block_gap: int = 0
    """The slots between one block's last and the next block's first, which belong to other layers."""
    column_mask: int = -1
    """A place's column of the table is `(place // block_size) & column_mask`, so a window's table can be a ring."""
    window: int | None = None
    """The largest window of the layers that use this table, if all have one. It guides the division of work."""

    @property
    def block_stride(self) -> int:
        return self.block_size + self.block_gap


@dataclass(frozen=True)
class AttentionParams:
    """How a layer scores the keys that a query can see."""

    scale: float
    window: int | None = None
    """A query sees this many keys, its own included. Those that it skips do not count."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: the score of one more key, whose value is zero."""
    causal: bool = True
    """False lets a query see its request's later tokens too, as far ahead as the window reaches back."""


@dataclass(frozen=True)
class RotaryEmbedding:
    """What happens to queries and keys before they meet: a norm for each head, if any, and then RoPE."""

    table: Tensor
    """[positions, rotary size] in float32: cosines, then sines. Later positions take the last row.

    Only so many of a head's first dimensions turn.
    """
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None


@dataclass(frozen=True)
class Activation:
    """Of a gated MLP: gate * sigmoid(alpha * gate) * (up + up_offset)."""

    limit: float | None = None
    """Before that, the gate is clamped to at most this, and `up` to this on both sides."""
    alpha: float = 1.0
    up_offset: float = 0.0


SWIGLU = Activation()


class Scoring(StrEnum):
    """How a router's logits become the experts' scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    SQRT_SOFTPLUS = "sqrtsoftplus"


@dataclass(frozen=True)
class Routing:
    """A token takes the experts with the highest scores, and those scores are their shares. Ties go to the lower."""

    top_k: int
    renormalize: bool
    """Make the chosen experts' shares add up to one."""
    scoring: Scoring = Scoring.SOFTMAX
    scale: float = 1.0
    """A last factor of every share."""
    groups: int = 1
    top_groups: int = 1
    """The choice is among so many equal runs of experts: those whose two best scores have the highest sum."""
    bias: Tensor | None = None
    """[experts] in float32, added to the scores for the choice alone."""
    table: Tensor | None = None
    """[vocabulary, top k] in int32: each token's experts, in place of a choice."""


@dataclass(frozen=True)
class Experts:
    gate_up: GemmMatrix
    """[experts, 2 * intermediate size, hidden size]"""
    down: GemmMatrix
    """[experts, hidden size, intermediate size]"""
    routing: Routing
    activation: Activation = SWIGLU


@dataclass(frozen=True)
class DeltaParams:
    """What a Gated DeltaNet layer has between its projections, in float32."""

    conv: Tensor
    """[taps, channels], the oldest tap first. The channels are the queries, the keys and the values."""
    decay_rates: Tensor
    """[value heads]. A token's decay is exp(-rate * softplus(step + bias))."""
    step_biases: Tensor
    norm: RMSNorm
    """Of each head's output."""


@dataclass(frozen=True)
class LayerState:
    """One recurrent layer's slots."""

    states: Tensor
    """[slots, value heads, key size, value size] in float32: each at its slot's checkpoint."""
    log: Tensor
    """[slots, rows, channels + 2 * value heads or more]: a ring of the latest tokens' inputs, by position."""
    terms: Tensor | None = None
    """[slots, rows, keys + values + value heads] in float32, where the C kernels keep what they made of those."""


@dataclass(frozen=True)
class StateMetadata:
    """Where a batch's tokens lie in the slots. All is int32."""

    requests: Tensor
    """[requests, 6]: first token, start, end, slot, checkpoint, and the checkpoint after this pass."""
    log_rows: Tensor
    """[tokens]: slot * rows + each one's row of the log, or UNLOGGED_ROW, or PADDING_ROW."""
