"""Latent attention on a GPU: its candidates, and the batches on which the tuner checks and times them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.gpu.latent_kernel import LatentTile, launch
from thinkgate.engine.kernels.latent_types import LatentKeys, PagedRows, TokenPlaces
from thinkgate.engine.kernels.reference import latents as reference
from thinkgate.engine.kernels.reference.cache import encoded
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case, Operation

_SHORT_CONTEXT, _LONG_CONTEXT = 600, 16_000
_DECODE_TOKENS = 256
_CASE_PLACES = 1 << 18
_TABLE_ROWS = 256


class Operands(NamedTuple):
    queries: Tensor
    rotary_queries: Tensor | None
    keys: LatentKeys
    places: TokenPlaces
    scale: float
    sinks: Tensor | None


class Paging(NamedTuple):
    """The shape of a `PagedRows`."""

    dtype: torch.dtype
    block_size: int
    column_mask: int
    ratio: int

    @classmethod
    def of(cls, rows: PagedRows) -> Paging:
        return cls(rows.pages.dtype, rows.block_size, rows.column_mask, rows.ratio)

    def random(self, case: Case, width: int, first: int, device: torch.device) -> PagedRows:
        """For each request's places from `first` on."""
        used = torch.arange(first // self.block_size, triton.cdiv(case.context, self.block_size))
        blocks = case.requests * len(used)
        columns = self.column_mask + 1 or int(used[-1]) + 1
        table = torch.zeros(max(case.requests, _TABLE_ROWS), columns, dtype=torch.int32)
        owned = torch.randperm(blocks, dtype=torch.int32)
        table[: case.requests, used & self.column_mask] = owned.view(case.requests, -1)
        shape = blocks, triton.cdiv(self.block_size, self.ratio), width
        pages = encoded(torch.randn(shape, device=device), self.dtype, 1.0)
        return PagedRows(pages, table.to(device), self.block_size, self.column_mask, self.ratio)


def attend_latents(choices: Choices, *arguments: Any) -> Tensor:
    operands = Operands._make(arguments)
    operation = LatentAttention.of(choices.gpu, operands)
    return operation.run(choices.of(operation, len(operands.queries)), operands)[0]


@dataclass(frozen=True)
class LatentAttention(Operation[LatentTile, Operands]):
    name = "latent attention"
    bands = (16, _DECODE_TOKENS, 2048)

    gpu: Gpu
    heads: int
    size: int
    rotary_size: int
    """What a key has beyond its value."""
    dtype: torch.dtype
    entries: Paging | None
    budget: int
    """Of the indexer, or 0."""
    recent: Paging | None
    window: int
    sinks: bool
    trees: bool

    @classmethod
    def of(cls, gpu: Gpu, operands: Operands) -> LatentAttention:
        queries, rotary_queries, keys, places, _, sinks = operands
        return cls(
            gpu=gpu,
            heads=queries.shape[1],
            size=queries.shape[2],
            rotary_size=0 if rotary_queries is None else rotary_queries.shape[2],
            dtype=queries.dtype,
            entries=Paging.of(keys.entries) if keys.entries else None,
            budget=0 if keys.selected is None else keys.selected.shape[1],
            recent=Paging.of(keys.recent) if keys.recent else None,
            window=keys.window,
            sinks=sinks is not None,
            trees=places.skips is not None,
        )

    def __str__(self) -> str:
        ratio = self.entries.ratio if self.entries else 1
        notes = {f"window {self.window}": self.window, f"ratio {ratio}": ratio > 1}
        notes |= {f"top {self.budget}": self.budget, "trees": self.trees}
        shape = f"{self.heads} heads of {self.size + self.rotary_size}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])

    def candidates(self, gpu: Gpu, band: int) -> Sequence[LatentTile]:
        """Registers hold a sum for each row and value, and larger tiles than these would spill."""
        if self.dtype.itemsize == 4:
            return [LatentTile(16, 16, 8, 1)]
        # Looking up blocks takes half of the stages, so five keep two chunks on their way.
        few = [LatentTile(16, 32, 8, 5 if gpu.shared_bytes > 100 << 10 else 3), LatentTile(16, 16, 4, 5)]
        if gpu.capability != 90 or (self.budget and self.heads <= 16):
            return few
        # Rows share the keys that they load: a token's heads, and without an indexer a prompt's tokens too.
        tall = LatentTile(64, 16, 8, 3)
        return (
            [tall, *few] if self.heads > 32 or (band > _DECODE_TOKENS and not self.budget) else [*few, tall]
        )

    def cases(self, band: int, longest_context: int) -> Sequence[Case]:
        requests = band // 4 if band <= _DECODE_TOKENS else 1
        longest = min(longest_context, _CASE_PLACES // requests)
        contexts = {max(min(each, longest), band // requests) for each in (_SHORT_CONTEXT, _LONG_CONTEXT)}
        return [Case(band, requests, context) for context in sorted(contexts)]

    def operands(self, case: Case, device: torch.device) -> Operands:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        length, width = case.tokens // case.requests, self.size + self.rotary_size
        first, requests = case.context - length, torch.arange(case.requests + 1, dtype=torch.int32)
        lengths = torch.arange(first + 1, case.context + 1, dtype=torch.int32).repeat(case.requests)
        # Every fourth token is a second child, whose sibling is just before it.
        skips = (torch.arange(length) % 4 == 3).long().repeat(case.requests)
        places = TokenPlaces(
            lengths=lengths.to(device),
            table_rows=requests[:-1].repeat_interleave(length).to(device),
            rope_positions=(lengths - 1).to(device),
            query_start_loc=(requests * length).to(device),
            req_indices=requests[:-1].to(device),
            skips=skips.to(device) if self.trees else None,
        )
        entries = self.entries.random(case, width, 0, device) if self.entries else None
        recent = self.recent.random(case, width, max(first - self.window, 0), device) if self.recent else None
        selected = None
        if entries and self.budget:
            scores = torch.rand(len(lengths), max(case.context // entries.ratio, 1), device=device)
            selected = reference.select_entries(scores, places, entries.ratio, self.budget)
        return Operands(
            normal(len(lengths), self.heads, self.size),
            normal(len(lengths), self.heads, self.rotary_size) if self.rotary_size else None,
            LatentKeys(entries, selected, recent, self.window),
            places,
            width**-0.5,
            normal(self.heads).float() if self.sinks else None,
        )

    def run(self, candidate: LatentTile, operands: Operands) -> Sequence[Tensor]:
        return [launch(self.gpu, candidate, *operands)]

    def reference(self, operands: Operands) -> Sequence[Tensor]:
        return [reference.attend_latents(*operands)]

    def bytes_read(self, case: Case) -> int:
        rows = case.context // self.entries.ratio if self.entries else 0
        rows = min(rows, self.budget * case.tokens // case.requests or rows) + min(self.window, case.context)
        paging = self.entries or self.recent
        assert paging is not None
        return case.requests * rows * (self.size + self.rotary_size) * paging.dtype.itemsize
