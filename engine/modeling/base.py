"""What the engine needs from a model, be it a target, a draft model or a draft head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.types import FP8_CODES
from thinkgate.engine.modeling.cache_spec import CacheSpec, WindowLayout
from thinkgate.engine.modeling.progress import Progress
from thinkgate.engine.modeling.shard import WHOLE, Shard

STATE_COLUMNS = SLOT_COLUMN, SETTLED_COLUMN = -2, -1
"""Of the block table, for a recurrent model: a request's slot, and a position before which nothing will run again."""


@dataclass(frozen=True)
class ImageRows:
    indices: Tensor
    """[image tokens] in int64: where they are in a batch."""
    embeddings: Tensor
    """[image tokens, hidden size]: what they are fed, in place of their ids' embeddings."""
    positions: Tensor
    """[image tokens, 3] in int64: time, row and column, for a model with 3-D positions."""


@dataclass(frozen=True)
class Batch:
    """The scheduled tokens of each request, end to end. All indices are int32.

    A token attends to its own sequence at positions up to its own. Running a position again replaces it and
    forgets all that came after: rollback is only a length. A request may read blocks that an earlier request of
    the same batch writes.

    Both lengths may be padded. Padding requests are empty. Padding tokens lie past `query_start_loc[-1]`, at
    position 0, with a slot in block 0, which no sequence owns; their outputs are never read.
    """

    tokens: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]: each token's place in its request's blocks. A request's tokens take consecutive places."""
    slot_mapping: Tensor
    """[tokens]: where each token's KV goes, as block * block size + offset."""
    query_start_loc: Tensor
    """[requests + 1]: request r has tokens[query_start_loc[r] : query_start_loc[r + 1]]."""
    req_indices: Tensor
    """[requests]: each one's row of `block_table`. A sequence keeps its index for as long as it runs."""
    block_table: Tensor
    """[max_num_seqs, blocks + STATE_COLUMNS]. The ring of a window group lies between the two."""
    states: Tensor | None = None
    """[tokens, state size], for a draft head alone: the state that preceded each token."""
    skips: Tensor | None = None
    """[tokens] in int64, for trees of drafts: bit j, from 0 to 62, hides the key j + 1 places before a token's own.

    A hidden key has been stored, by this forward or an earlier one. A chain has zeros, or None.
    """
    rope_positions: Tensor | None = None
    """[tokens], given along with `skips`: each token's place, less the number of keys that it skips.

    A model with 3-D positions is given them without `skips`: text after an image has positions before its places.
    """
    images: ImageRows | None = None

    @property
    def true_positions(self) -> Tensor:
        """Where each token stands in the text that it continues."""
        return self.positions if self.rope_positions is None else self.rope_positions


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device
    dtype: torch.dtype
    max_model_len: int
    implementation: Literal["auto", "thinkgate", "transformers"] = "auto"
    quantization: Quantization | None = None
    shard: Shard = WHOLE
    progress: Progress = field(default_factory=Progress)
    spare_positions: int = 0
    """Rows at the end of the rotary table, for the angles of image tokens."""
    fp8_kv_cache: bool = False
    kv_scales: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """By layer, the scales of an FP8 cache's keys and values, where they are not 1."""

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8_CODES if self.fp8_kv_cache else self.dtype


@dataclass(frozen=True)
class SlotSize:
    state_bytes: int
    bytes_per_logged_token: int


@dataclass(frozen=True)
class ModelTraits:
    description: str
    """Which implementation this is, for the start-up line."""
    vocab_size: int
    kv_bytes_per_token: int
    paged: bool = True
    """False if state is kept by request index, outside the block table, so that prefixes cannot be shared."""
    graphable: bool = True
    """`forward` and `logits` never wait for the device, and their launches depend on shapes alone."""
    state_bytes_per_request: int = 0
    """State of a fixed size that is kept by request index."""
    slot_size: SlotSize | None = None
    """For a `RecurrentModel`."""
    takes_trees: bool = False
    """`forward` obeys `Batch.skips`, and `move_kv` may be called."""
    cache_specs: tuple[CacheSpec, ...] = ()
    """What its layers keep. A target that names a window here is a `WindowedModel`."""


class Model(Protocol):
    traits: ModelTraits

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        """Make room for the KV cache, in place of any earlier one."""

    def forward(self, batch: Batch) -> Tensor:
        """[tokens, hidden size or more]: what `logits` reads, with whatever a draft head reads beside it."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Rows of what `forward` returned, to [samples, vocab_size]. A token that a draft cannot propose gets -inf."""

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy the KV of these slots in every layer, with all reads before any write. Padding moves 0 to 0.

        Each is [slots], or with a window group [2, slots]: those of the full group, and those of the window group.
        """

    def release(self, req_index: int) -> None:
        """Drop whatever is kept for this request outside the paged cache."""


class WindowedModel(Model, Protocol):
    def allocate_cache(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        """Without `windows`, the windowed layers keep every token, in the same blocks as the others."""


class RecurrentModel(Model, Protocol):
    """A paged model with recurrent layers too. It rolls back as far as its log reaches, or to position 0."""

    def allocate_states(self, slots: int, log_tokens: int) -> None:
        """Make room for the states, in place of any earlier ones."""

    def copy_state(self, source: int, target: int) -> None:
        """From one slot to another, with its log."""


class DraftHead(Model, Protocol):
    """A drafter that reads the target's hidden states: MTP or EAGLE-3.

    At position p it takes the state of position p and token p + 1, and predicts token p + 2. What `forward`
    returns is the state for its own next position.
    """

    def project(self, hidden: Tensor) -> Tensor:
        """What the target's `forward` returned, to [tokens, state size]."""
