"""The C kernels behind the signatures of their torch references. They compute in float32, whatever they are given."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from thinkgate.engine.kernels.cpu import abi
from thinkgate.engine.kernels.reference import elementwise as reference
from thinkgate.engine.kernels.types import (
    FP8_CODES,
    SWIGLU,
    Activation,
    AttentionMetadata,
    AttentionParams,
    DeltaParams,
    LayerCache,
    LayerState,
    RMSNorm,
    RotaryEmbedding,
    StateMetadata,
)


class Arguments:
    """Turns operands into C structs, and keeps the tensors that those point to for as long as it lives."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []

    def floats(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._pointer(tensor.float())

    def ints(self, tensor: Tensor) -> int:
        return self._pointer(tensor.int())

    def table(self, tensor: Tensor) -> tuple[int, int]:
        """Its address and the stride of its rows. Some columns of a larger table are not copied."""
        self._kept.append(tensor.int() if tensor.stride(1) == 1 else tensor.int().contiguous())
        return self._kept[-1].data_ptr(), self._kept[-1].stride(0)

    def words(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._pointer(tensor.long())

    def norm(self, norm: RMSNorm | None) -> abi.RMSNorm:
        return abi.RMSNorm(self.floats(norm.weight), norm.epsilon) if norm else abi.RMSNorm()

    def rope(self, rope: RotaryEmbedding) -> abi.Rope:
        norms = self.norm(rope.query_norm), self.norm(rope.key_norm)
        return abi.Rope(self.floats(rope.table), len(rope.table), rope.table.shape[1] // 2, *norms)

    def attention(self, params: AttentionParams) -> abi.AttentionParams:
        sinks = self.floats(params.sinks)
        return abi.AttentionParams(
            params.scale, params.softcap or 0, params.window or 0, not params.causal, sinks
        )

    def _pointer(self, tensor: Tensor) -> int:
        self._kept.append(tensor.contiguous())
        return self._kept[-1].data_ptr()


@dataclass(frozen=True)
class AttentionPlan:
    batch: abi.Batch
    arguments: Arguments


def plan_attention(metadata: AttentionMetadata, heads: int, kv_heads: int) -> AttentionPlan:
    arguments = Arguments()
    indices = map(arguments.ints, (metadata.positions, metadata.query_start_loc, metadata.req_indices))
    table, table_stride = arguments.table(metadata.block_table)
    sizes = (
        len(metadata.positions),
        len(metadata.req_indices),
        table_stride,
        metadata.block_size,
        metadata.block_stride,
        metadata.column_mask,
    )
    return AttentionPlan(abi.Batch(*indices, table, arguments.words(metadata.skips), *sizes), arguments)


def kv_cache(cache: LayerCache) -> abi.KvCache:
    keys, values = cache.keys, cache.values
    kind = abi.Format.FLOAT8 if keys.dtype == FP8_CODES else abi.FORMATS[keys.dtype]
    layout = *keys.stride()[:2], kind, *keys.shape[1:]
    return abi.KvCache(keys.data_ptr(), values.data_ptr(), *layout, cache.key_scale, cache.value_scale)


@dataclass(frozen=True)
class Ops:
    backend: abi.Backend

    def add_norm(self, update: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        arguments, size = Arguments(), update.shape[-1]
        normed, stream = _empty(*update.shape), _empty(*update.shape)
        terms = arguments.floats(update), arguments.floats(residual)
        tokens = update.numel() // size
        self.backend.add_norm(
            *terms, arguments.norm(norm), tokens, size, normed.data_ptr(), stream.data_ptr()
        )
        return normed.to(update.dtype), stream.to(update.dtype)

    def silu_multiply(self, gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
        if activation != SWIGLU:
            return reference.silu_multiply(gate_up, activation)
        arguments, outputs = Arguments(), _empty(len(gate_up), gate_up.shape[1] // 2)
        self.backend.silu_multiply(arguments.floats(gate_up), *outputs.shape, outputs.data_ptr())
        return outputs.to(gate_up.dtype)

    def sigmoid_multiply(self, values: Tensor, gates: Tensor) -> Tensor:
        arguments, outputs = Arguments(), _empty(*values.shape)
        inputs = arguments.floats(values), arguments.floats(gates.expand_as(values))
        self.backend.sigmoid_multiply(*inputs, *outputs.shape, outputs.data_ptr())
        return outputs.to(values.dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rope: RotaryEmbedding,
        positions: Tensor,
        slot_mapping: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        arguments, (tokens, all_heads, head_size) = Arguments(), qkv.shape
        heads = all_heads - 2 * cache.keys.shape[1]
        queries = _empty(tokens, heads, head_size)
        inputs = (
            arguments.floats(qkv),
            arguments.rope(rope),
            *map(arguments.ints, (positions, slot_mapping)),
        )
        self.backend.rotate_and_store(*inputs, tokens, heads, kv_cache(cache), queries.data_ptr())
        return queries.to(qkv.dtype)

    def attend(
        self, queries: Tensor, cache: LayerCache, plan: AttentionPlan, params: AttentionParams
    ) -> Tensor:
        arguments, outputs = Arguments(), _empty(*queries.shape)
        inputs = arguments.floats(queries), queries.shape[1], kv_cache(cache), plan.batch
        abi.check(self.backend.attend(*inputs, arguments.attention(params), outputs.data_ptr()))
        return outputs.to(queries.dtype)

    def delta_rule(
        self,
        projected: Tensor,
        gates: Tensor,
        params: DeltaParams,
        cache: LayerState,
        metadata: StateMetadata,
    ) -> Tensor:
        arguments, log, requests = Arguments(), cache.log, metadata.requests
        (taps, channels), (_, heads, key_size, value_size) = params.conv.shape, cache.states.shape
        key_heads = (channels - heads * value_size) // (2 * key_size)
        weights = map(arguments.floats, (params.conv, params.decay_rates, params.step_biases))
        layer = abi.DeltaParams(
            *weights, arguments.norm(params.norm), taps, key_heads, heads, key_size, value_size
        )
        assert cache.terms is not None
        pointers = cache.states.data_ptr(), log.data_ptr(), cache.terms.data_ptr()
        state = abi.LayerState(*pointers, abi.FORMATS[log.dtype], *log.shape[1:])
        inputs = arguments.floats(projected), arguments.floats(gates), layer, state, arguments.ints(requests)
        outputs = torch.zeros(len(projected), heads * value_size, dtype=torch.float32)
        abi.check(self.backend.delta_rule(*inputs, len(requests), outputs.data_ptr()))
        return outputs.to(projected.dtype)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)
