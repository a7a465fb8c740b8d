"""Attention on a GPU: its candidates, and the batches on which the tuner checks and times them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from thinkgate.engine.kernels.gpu.attention_kernel import Form, Rotation, Tile, launch, padded_size
from thinkgate.engine.kernels.gpu.attention_library import FlashAttention
from thinkgate.engine.kernels.gpu.attention_plan import Plan
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.gpu.rotary import rotate_and_store
from thinkgate.engine.kernels.reference import attention as reference
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case, Operation
from thinkgate.engine.kernels.types import (
    FP8_CODES,
    AttentionMetadata,
    AttentionParams,
    LayerCache,
    RMSNorm,
    RotaryEmbedding,
)

Candidate = Tile | FlashAttention

_DECODE_TOKENS = 256
"""A batch this small is taken for decoding or verifying."""
_SHORT_CONTEXT, _LONG_PROMPT, _LONG_CONTEXT = 600, 16_000, 32_000
_CASE_BYTES = 1 << 29


@dataclass(frozen=True)
class Operands:
    inputs: Tensor
    """The queries, or with a rotation the whole QKV projection."""
    cache: LayerCache
    plan: Plan
    params: AttentionParams
    rotation: Rotation | None = None
    dependent: bool = False


def attend(
    choices: Choices, queries: Tensor, cache: LayerCache, plan: Plan, params: AttentionParams
) -> Tensor:
    return _run_chosen(choices, Operands(queries, cache, plan, params))


def rotate_and_attend(
    choices: Choices, qkv: Tensor, rope: RotaryEmbedding, positions: Tensor, slot_mapping: Tensor,
    cache: LayerCache, plan: Plan, params: AttentionParams, dependent: bool = False,
) -> Tensor:  # fmt: skip
    rotation = Rotation(rope, positions, slot_mapping)
    return _run_chosen(choices, Operands(qkv, cache, plan, params, rotation, dependent))


def _run_chosen(choices: Choices, operands: Operands) -> Tensor:
    operation = PagedAttention.of(operands)
    return operation.run(choices.of(operation, len(operands.inputs)), operands)[0]


@dataclass(frozen=True)
class PagedAttention(Operation[Candidate, Operands]):
    """All that lies between a layer's QKV projection and its output projection."""

    name = "attention"
    bands = (16, 64, _DECODE_TOKENS, 1024, 2048)
    in_place = True
    tolerance = 0.06  # A new key that lies between two FP8 numbers may be rounded to either.

    gpu: Gpu
    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    block_size: int
    trees: bool = False
    window: int | None = None
    softcap: float | None = None
    causal: bool = True
    sinks: torch.dtype | None = None
    rotary_size: int = 0
    """0 where the caller has stored the keys and values itself."""
    norms: torch.dtype | None = None
    fp8_cache: bool = False
    grouped: bool = False
    """The cache has a window group, so its blocks have gaps between them and a window's table is a ring."""

    @classmethod
    def of(cls, operands: Operands) -> "PagedAttention":
        inputs, plan, params = operands.inputs, operands.plan, operands.params
        rope = operands.rotation.rope if operands.rotation else None
        return cls(
            plan.gpu, plan.heads, plan.kv_heads, inputs.shape[2], inputs.dtype, plan.metadata.block_size,
            plan.metadata.skips is not None, params.window, params.softcap, params.causal,
            None if params.sinks is None else params.sinks.dtype,
            rope.table.shape[1] if rope else 0, rope.key_norm.weight.dtype if rope and rope.key_norm else None,
            operands.cache.keys.dtype == FP8_CODES, plan.metadata.block_gap > 0,
        )  # fmt: skip

    def __str__(self) -> str:
        notes = {"trees": self.trees, f"window {self.window}": self.window, "both ways": not self.causal}
        notes["FP8 cache"] = self.fp8_cache
        shape = f"{self.heads} heads on {self.kv_heads} of {self.size}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])

    def candidates(self, gpu: Gpu, band: int) -> Sequence[Candidate]:
        """The defaults for sm_90 are the tiles that were fastest on an H100."""
        few, many = self._tile(16), self._tile(64)
        # With many requests, more programs on each multiprocessor hide the memory's latency better than stages do.
        shallow = replace(few, stages=min(few.stages, 3))
        if band <= _DECODE_TOKENS:
            default = shallow if gpu.has_wide_mma and band > self.bands[0] else few
            fused = [replace(tile, form=Form.FUSED) for tile in (default, few, self._tile(32))]
            return list(dict.fromkeys([default, *fused, many]))
        prompts = [replace(many, form=Form.PROMPT)]
        if self._head_bytes <= 256:
            tall = replace(prompts[0], rows=max(many.rows, 128), warps=8)
            prompts.insert(0 if gpu.has_wide_mma and band == self.bands[-1] else 1, tall)
            if gpu.has_wide_mma and not self.trees:  # A tree's mask leaves it no registers.
                prompts.append(replace(tall, keys=128))
        fits = self.dtype.itemsize == 2 and not (self.trees or self.sinks or self.fp8_cache or self.grouped)
        library = [FlashAttention()] if fits and FlashAttention.usable(gpu, self.block_size) else []
        return list(dict.fromkeys([prompts[0], *library, many, *prompts[1:]]))

    def cases(self, band: int, longest_context: int) -> Sequence[Case]:
        width = 16 if self.trees else 4
        if band == self.bands[0]:
            cases = [
                Case(band, band // 4, _SHORT_CONTEXT),
                Case(1, 1, _SHORT_CONTEXT),
                Case(width, 1, _LONG_CONTEXT),
            ]
        elif band < self.bands[-1]:
            cases = [
                Case(band, band // 4, _SHORT_CONTEXT),
                Case(band, 1, _SHORT_CONTEXT),
                Case(band, band // width, _LONG_CONTEXT),
            ]
        else:
            cases = [Case(band, 1, band), Case(band, 1, _LONG_PROMPT)]

        def fitted(case: Case) -> Case:
            context = min(case.context, longest_context, _CASE_BYTES // (case.requests * self._token_bytes))
            return replace(case, context=max(context, case.tokens // case.requests))

        return list(dict.fromkeys(map(fitted, cases)))

    def operands(self, case: Case, device: torch.device) -> Operands:
        """Slots that nobody has written hold NaN, so a candidate that reads one, or fails to store, is found out."""

        def normal(*shape: int, dtype: torch.dtype = self.dtype) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        length, blocks = case.tokens // case.requests, triton.cdiv(case.context, self.block_size)
        owned = 1 + torch.randperm(case.requests * blocks, dtype=torch.int32).view(case.requests, blocks)
        places = torch.arange(blocks * self.block_size, dtype=torch.int32)
        slots = owned.repeat_interleave(self.block_size, 1) * self.block_size + places % self.block_size
        new = slice(case.context - length, case.context)
        memory = normal(2, self.block_size + slots.numel(), self.kv_heads, self.size)
        unwritten = slots[:, new.start if self.rotary_size else new.stop :]
        memory.index_fill_(1, unwritten.flatten().long().to(device), torch.nan)
        if self.fp8_cache:
            memory = memory.to(torch.float8_e4m3fn).view(FP8_CODES)
        # Every fourth token is a second child, whose sibling is just before it.
        skips = (torch.arange(length) % 4 == 3).long().repeat(case.requests) * (length <= 64)
        requests = torch.arange(case.requests + 1, dtype=torch.int32)
        # The plan's kernel is compiled for each number of rows in the table.
        table = torch.cat([owned, owned.new_zeros(max(256 - case.requests, 0), blocks)])
        indices = places[new].repeat(case.requests), requests * length, requests[:-1], table
        positions, starts, req_indices, table = (each.to(device) for each in indices)
        metadata = AttentionMetadata(
            positions, starts, req_indices, table, self.block_size, skips.to(device) if self.trees else None,
            window=self.window if self.grouped else None,
        )  # fmt: skip
        sinks = normal(self.heads, dtype=self.sinks) if self.sinks else None
        params = AttentionParams(self.size**-0.5, self.window, self.softcap, sinks, self.causal)
        rotation, heads = None, self.heads
        if self.rotary_size:
            angles = 3 * normal(1024, self.rotary_size // 2, dtype=torch.float32)
            norms = (
                [RMSNorm(1 + normal(self.size, dtype=self.norms) / 4, 1e-6) for _ in "qk"]
                if self.norms
                else []
            )
            rope = RotaryEmbedding(torch.cat([angles.cos(), angles.sin()], 1), *norms)
            rotation = Rotation(rope, positions, slots[:, new].flatten().to(device))
            heads += 2 * self.kv_heads
        plan = Plan(self.gpu, metadata, self.heads, self.kv_heads)
        return Operands(
            normal(len(positions), heads, self.size), LayerCache(memory[0], memory[1]), plan, params, rotation
        )

    def run(self, candidate: Candidate, operands: Operands) -> Sequence[Tensor]:
        inputs, rotation = operands.inputs, operands.rotation
        common = operands.cache, operands.plan, operands.params
        if isinstance(candidate, Tile) and candidate.form is Form.FUSED:
            return [launch(candidate, inputs, *common, rotation, operands.dependent)]
        if rotation:
            inputs = rotate_and_store(
                inputs, rotation.rope, rotation.positions, rotation.slot_mapping, operands.cache
            )
        if isinstance(candidate, Tile):
            return [launch(candidate, inputs, *common)]
        return [candidate.attend(inputs, *common)]

    def reference(self, operands: Operands) -> Sequence[Tensor]:
        plan = reference.plan_attention(operands.plan.metadata, self.heads, self.kv_heads)
        common = operands.cache, plan, operands.params
        if rotation := operands.rotation:
            stores = rotation.rope, rotation.positions, rotation.slot_mapping
            return [reference.rotate_and_attend(operands.inputs, *stores, *common)]
        return [reference.attend(operands.inputs, *common)]

    def bytes_read(self, case: Case) -> int:
        seen = (self.window or case.context) + case.tokens // case.requests - 1
        return case.requests * min(seen, case.context) * self._token_bytes

    @property
    def _head_bytes(self) -> int:
        return padded_size(self.size) * self.dtype.itemsize

    @property
    def _token_bytes(self) -> int:
        return 2 * self.kv_heads * self.size * (1 if self.fp8_cache else self.dtype.itemsize)

    def _tile(self, rows: int) -> Tile:
        rows = max(rows, triton.next_power_of_2(self.heads // self.kv_heads))
        # Looking up blocks takes half of the stages, so five keep two chunks on their way while one is used.
        stages = 5 if self._head_bytes <= 256 else 3 if self._head_bytes <= 512 else 1
        chunk_bytes = 16384 if self.gpu.has_wide_mma or rows <= 16 else 8192
        # A tree's mask takes registers.
        most_keys = 32 if self.trees and rows >= 64 and not self.gpu.has_wide_mma else 64
        return Tile(
            rows,
            min(max(chunk_bytes // self._head_bytes, 16), most_keys),
            4 if self.size <= 128 or rows * self.size <= 4096 else 8,
            stages,
        )
