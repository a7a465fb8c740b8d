"""The commands that the driver sends to its workers.

A command goes over a socket and holds only shapes. The tensors follow by broadcast, on the device, so rank 0
never waits for its GPU in command to send them, and a CUDA graph can hold the broadcast with the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, distributed

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.kernels.tuning.choices import Key
from thinkgate.engine.modeling.base import Batch, ImageRows, LoadOptions


@dataclass(frozen=True)
class Join:
    """The first command. It is answered twice: before the rendezvous, and once the shard is loaded."""

    checkpoint: Checkpoint
    options: LoadOptions
    port: int
    threads: int


@dataclass(frozen=True)
class Configure:
    """A call that takes no tensor."""

    method: Literal[
        "allocate_cache", "allocate_states", "copy_state", "release", "set_aux_hidden_state_layers"
    ]
    arguments: tuple[Any, ...]
    answered: bool = False


@dataclass(frozen=True)
class Apply:
    """A call that takes one tensor, or for `move_kv` the two rows of one."""

    method: Literal["embed", "logits", "move_kv"]
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Forward:
    tokens: int
    num_reqs: int
    table_shape: tuple[int, ...]
    has_trees: bool
    has_rope_positions: bool
    image_embeddings: tuple[torch.Size, torch.dtype] | None

    @classmethod
    def of(cls, batch: Batch) -> Forward:
        images = batch.images
        return cls(
            tokens=len(batch.tokens),
            num_reqs=len(batch.req_indices),
            table_shape=tuple(batch.block_table.shape),
            has_trees=batch.skips is not None,
            has_rope_positions=batch.rope_positions is not None,
            image_embeddings=(images.embeddings.shape, images.embeddings.dtype) if images else None,
        )


@dataclass(frozen=True)
class Capture:
    """Rank 0 is recording this call in a CUDA graph: record it too. Graphs are numbered from 0."""

    call: Apply | Forward


@dataclass(frozen=True)
class ReplayGraphs:
    graphs: range


@dataclass(frozen=True)
class SkipKernels:
    """While rank 0 tunes, its calls only show which kernels they need, and the workers launch none."""

    skipping: bool


@dataclass(frozen=True)
class CheckKernels:
    """Starts the self-check, or ends it. The end is answered, with the first kernel that failed."""

    checking: bool


@dataclass(frozen=True)
class Choose:
    """Rank 0's choices of kernels, so that every rank rounds alike and none is slower."""

    chosen: dict[Key, Any]


def send_batch(batch: Batch) -> None:
    """One broadcast, with only the block table's rows of the requests in the batch. Images take two more."""
    rows = batch.block_table.index_select(0, batch.req_indices).flatten()
    fields = (
        # The 64-bit words go first, where they are aligned.
        None if batch.skips is None else batch.skips.view(torch.int32),
        batch.rope_positions,
        batch.tokens,
        batch.positions,
        batch.slot_mapping,
        batch.query_start_loc,
        batch.req_indices,
        rows,
    )
    distributed.broadcast(torch.cat([each for each in fields if each is not None]), 0)
    if images := batch.images:
        distributed.broadcast(torch.column_stack([images.indices, images.positions]), 0)
        distributed.broadcast(images.embeddings, 0)


def receive_batch(command: Forward, block_table: Tensor) -> Batch:
    """Brings those requests' rows of this rank's `block_table` up to date."""
    lengths = [2 * command.tokens * command.has_trees, command.tokens * command.has_rope_positions]
    lengths += [command.tokens] * 3 + [
        command.num_reqs + 1,
        command.num_reqs,
        command.num_reqs * block_table.shape[1],
    ]
    packed = block_table.new_empty(sum(lengths))
    distributed.broadcast(packed, 0)
    skips, rope_positions, tokens, positions, slots, bounds, req_indices, rows = packed.split(lengths)
    # Padding repeats a request index, with the same row.
    block_table[req_indices] = rows.view(command.num_reqs, -1)
    return replace(
        Batch(tokens, positions, slots, bounds, req_indices, block_table),
        skips=skips.view(torch.int64) if command.has_trees else None,
        rope_positions=rope_positions if command.has_rope_positions else None,
        images=_receive_images(*command.image_embeddings, packed.device)
        if command.image_embeddings
        else None,
    )


def _receive_images(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> ImageRows:
    """Only rank 0 has the vision tower."""
    places = torch.empty(shape[0], 4, dtype=torch.int64, device=device)
    embeddings = torch.empty(shape, dtype=dtype, device=device)
    distributed.broadcast(places, 0)
    distributed.broadcast(embeddings, 0)
    return ImageRows(places[:, 0], embeddings, places[:, 1:])
