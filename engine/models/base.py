"""What the engine needs from a network, be it a target, a draft model or a draft head."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.distributed.shard import WHOLE, Shard
from thinkgate.engine.models.progress import Progress


@dataclass(frozen=True)
class Batch:
    """Runs of consecutive tokens, one run (a row) for each sequence, end to end. All indices are int32.

    A token attends to its own sequence at positions up to its own. Running a position again replaces it and
    forgets all that came after: rollback is only a length. A row may read blocks that an earlier row of the
    same batch writes.

    Both lengths may be padded. Padding rows are empty. Padding tokens lie past `query_start_loc[-1]`, at position
    0, with a slot in block 0, which no sequence owns; their outputs are never read.
    """

    tokens: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]"""
    slot_mapping: Tensor
    """[tokens]: where each token's KV goes, as block * block size + offset."""
    query_start_loc: Tensor
    """[rows + 1]: row r is tokens[query_start_loc[r] : query_start_loc[r + 1]]."""
    req_indices: Tensor
    """[rows]: each row's line of `block_table`. A sequence keeps its seat for as long as it runs."""
    block_table: Tensor
    """[seats, blocks]"""
    states: Tensor | None = None
    """[tokens, state width], for a draft head alone: the state that preceded each token."""


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype
    max_model_len: int
    implementation: Literal["auto", "thinkgate", "transformers"] = "auto"
    quantization: Quantization | None = None
    shard: Shard = WHOLE
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class ModelTraits:
    description: str
    """Which implementation this is, for the start-up line."""
    vocab_size: int
    kv_bytes_per_token: int
    paged: bool = True
    """False if state is kept by seat, outside the block table, so that prefixes cannot be shared."""
    graphable: bool = True
    """`forward` and `logits` never wait for the device, and their launches depend on shapes alone."""
    state_bytes_per_request: int = 0
    """State of a fixed size, such as a recurrent layer's."""


class Model(Protocol):
    traits: ModelTraits

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        """Make room for the KV cache, in place of any earlier one."""

    def forward(self, batch: Batch) -> Tensor:
        """[tokens, width]: what `logits` reads, with whatever a draft head reads beside it."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[samples, width] to [samples, vocab_size]. A token that a draft cannot propose gets -inf."""

    def release(self, req_index: int) -> None:
        """Drop whatever is kept for this seat outside the paged cache."""


class DraftHead(Model, Protocol):
    """A drafter that reads the target's hidden states: MTP or EAGLE-3.

    At position p it takes the state of position p and token p + 1, and predicts token p + 2. What `forward`
    returns is the state for its own next position.
    """

    def project(self, hidden: Tensor) -> Tensor:
        """[tokens, the target's width] to [tokens, state width]."""
