"""The records that kernels and their twins take."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the last dimension."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Matrix:
    """A linear map, or a stack of them with one for each expert."""

    weight: Tensor
    """[..., outputs, inputs]"""
    scales: Tensor | None = None
    """[..., outputs, groups] in float32, for 8-bit weights: each is for an equal run of inputs."""
    bias: Tensor | None = None

    def dequantized(self) -> Tensor:
        if self.scales is None:
            return self.weight
        groups = self.weight.float().unflatten(-1, (self.scales.shape[-1], -1))
        return (groups * self.scales[..., None]).flatten(-2)


@dataclass(frozen=True)
class Fold:
    """The steps that a product takes on, in their order."""

    norm: Norm | None = None
    """Of the inputs."""
    gated: bool = False
    """Return SiLU of the first half of the outputs, times the second half."""
    residual: Tensor | None = None
    """To add."""


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV: each tensor is [slots, KV heads, head size], and contiguous."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Rows:
    """Where a batch's tokens lie in the paged cache. The tensors are those of `Batch`."""

    positions: Tensor
    row_starts: Tensor
    seats: Tensor
    block_table: Tensor
    block_size: int


@dataclass(frozen=True)
class Scoring:
    """How a layer weighs the keys that a query can see."""

    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: the score of one more key, whose value is zero."""


@dataclass(frozen=True)
class Rotation:
    """What happens to queries and keys before they meet: a norm for each head, if any, and then RoPE."""

    table: Tensor
    """[positions, head size] in float32: cosines, then sines. Later positions take the last line."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Experts:
    gate_up: Matrix
    """[experts, 2 * inner width, width]"""
    down: Matrix
    """[experts, width, inner width]"""
    per_token: int
    renormalize: bool
    """Make the chosen experts' shares add up to one."""
