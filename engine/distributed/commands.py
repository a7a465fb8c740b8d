"""What rank 0 tells its followers.

An order goes over a socket and holds only shapes. The tensors follow by broadcast, on the device, so rank 0
never waits for its GPU in order to send them, and a CUDA graph can hold the broadcast with the rest.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, distributed

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.models.base import Batch, LoadOptions


@dataclass(frozen=True)
class Join:
    """The first order. It is answered twice: before the rendezvous, and once the shard is loaded."""

    checkpoint: Checkpoint
    options: LoadOptions
    port: int
    threads: int


@dataclass(frozen=True)
class Configure:
    """A call that takes no tensor."""

    method: Literal["allocate_cache", "release", "tap"]
    arguments: tuple[Any, ...]
    answered: bool = False


@dataclass(frozen=True)
class Apply:
    """A call that takes one tensor."""

    method: Literal["embed", "logits"]
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Forward:
    tokens: int
    rows: int
    table_shape: tuple[int, ...]


@dataclass(frozen=True)
class Capture:
    """Rank 0 is recording this call in a CUDA graph: record it too. Graphs are numbered from 0."""

    call: Apply | Forward


@dataclass(frozen=True)
class CudaGraphRunner:
    graphs: range


def send_batch(batch: Batch) -> None:
    """One broadcast, with only those lines of the block table that the rows use."""
    lines = batch.block_table.index_select(0, batch.req_indices).flatten()
    fields = (
        batch.tokens,
        batch.positions,
        batch.slot_mapping,
        batch.query_start_loc,
        batch.req_indices,
        lines,
    )
    distributed.broadcast(torch.cat(fields), 0)


def receive_batch(order: Forward, block_table: Tensor) -> Batch:
    """Brings the rows' lines of this rank's `block_table` up to date."""
    lengths = [order.tokens] * 3 + [order.rows + 1, order.rows, order.rows * block_table.shape[1]]
    packed = block_table.new_empty(sum(lengths))
    distributed.broadcast(packed, 0)
    tokens, positions, slot_mapping, query_start_loc, req_indices, lines = packed.split(lengths)
    # Padding rows repeat a seat, with the same line.
    block_table[req_indices] = lines.view(order.rows, -1)
    return Batch(tokens, positions, slot_mapping, query_start_loc, req_indices, block_table)
