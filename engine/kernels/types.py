"""The records that kernels and their references take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

INT4_GROUP_SIZE = 64


@dataclass(frozen=True)
class RMSNorm:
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

    def rows(self, outputs: Tensor | slice) -> Tensor:
        """Those outputs' weights, dequantized."""
        return Matrix(
            self.weight[outputs], None if self.scales is None else self.scales[outputs]
        ).dequantized()


def merged_bias(matrices: Sequence[Matrix]) -> Tensor | None:
    """For the outputs of all, in turn."""
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    if not biases:
        return None
    zeros = biases[0].new_zeros
    return torch.cat([zeros(len(each.weight)) if each.bias is None else each.bias for each in matrices])


@dataclass(frozen=True)
class Int4Matrix:
    """4-bit weights, each (level - zero point) * scale. A group of inputs shares both: 4.5 bits a weight."""

    weight: Tensor
    """[outputs, groups * group size / 2] in uint8: a group's first half in the low nibbles, its second in the high."""
    parameters: Tensor
    """[outputs, groups] in int32: a float32 scale, whose lowest byte is the zero point in sixteenths."""
    inputs: int
    """The last group is padded past these."""
    bias: Tensor | None = None

    def dequantized(self) -> Tensor:
        nibbles = self.weight.unflatten(1, (self.parameters.shape[1], -1))
        scales, zeros = int4_parameters(self.parameters[..., None])
        return ((torch.cat([nibbles & 15, nibbles >> 4], -1) - zeros) * scales).flatten(1)[:, : self.inputs]

    def rows(self, outputs: Tensor | slice) -> Tensor:
        return Int4Matrix(self.weight[outputs], self.parameters[outputs], self.inputs).dequantized()


def int4_parameters(parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and the zero points."""
    return (parameters & ~0xFF).view(torch.float32), (parameters & 0xFF) / 16


@dataclass(frozen=True)
class Fusion:
    """The steps that are fused into a GEMM, in their order."""

    norm: RMSNorm | None = None
    """Of the inputs."""
    gated: bool = False
    """Return SiLU of the first half of the outputs, times the second half."""
    residual: Tensor | None = None
    """To add."""


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV: each tensor is [slots, KV heads, head size]. Only the C kernels take any strides but the last."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a batch's tokens lie in the paged cache. The tensors are those of `Batch`."""

    positions: Tensor
    query_start_loc: Tensor
    req_indices: Tensor
    block_table: Tensor
    block_size: int


@dataclass(frozen=True)
class AttentionParams:
    """How a layer scores the keys that a query can see."""

    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: the score of one more key, whose value is zero."""


@dataclass(frozen=True)
class RotaryEmbedding:
    """What happens to queries and keys before they meet: a norm for each head, if any, and then RoPE."""

    table: Tensor
    """[positions, head size] in float32: cosines, then sines. Later positions take the last row."""
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None


@dataclass(frozen=True)
class Experts:
    gate_up: Matrix
    """[experts, 2 * intermediate size, hidden size]"""
    down: Matrix
    """[experts, hidden size, intermediate size]"""
    top_k: int
    renormalize: bool
    """Make the chosen experts' shares add up to one."""
