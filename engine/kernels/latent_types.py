"""The records that the kernels of DeepSeek's models take: latent attention and hyper-connections."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from thinkgate.engine.kernels.types import RMSNorm


@dataclass(frozen=True)
class TokenPlaces:
    """Where a batch's tokens stand. All but `lengths` and `table_rows` are those of `Batch`."""

    lengths: Tensor
    """[tokens]: each one's place plus one, or 0 for padding."""
    table_rows: Tensor
    """[tokens]: each one's request index."""
    rope_positions: Tensor
    query_start_loc: Tensor
    req_indices: Tensor
    skips: Tensor | None = None
    plans: dict[object, Any] = field(default_factory=dict)
    """What a kernel works out once for all the layers of a forward."""

    def part(self, tokens: slice) -> TokenPlaces:
        """For the indexer's kernels, which read only what each token has for itself."""
        skips = None if self.skips is None else self.skips[tokens]
        return replace(self, lengths=self.lengths[tokens], table_rows=self.table_rows[tokens], skips=skips)


@dataclass(frozen=True)
class PagedRows:
    """A paged tensor with one row, an entry, for each `ratio` tokens. An entry lies in its last token's block."""

    pages: Tensor
    """[blocks, rows in a block, width], with any stride between blocks."""
    block_table: Tensor
    block_size: int
    """In tokens."""
    column_mask: int = -1
    """The table of a sliding window is a ring: a block's column is its number and this."""
    ratio: int = 1
    scale: float = 1.0
    """What an FP8 row is multiplied by when it is read."""

    @property
    def capacity(self) -> int:
        """The most entries that a sequence can have, if the table is no ring."""
        return self.block_table.shape[1] * self.block_size // self.ratio


@dataclass(frozen=True)
class RowSteps:
    """A norm of a row's first values, and then RoPE on its last, in which neighbours are pairs."""

    norm_size: int = 0
    epsilon: float = 0.0
    gains: Tensor | None = None
    biases: Tensor | None = None
    """With these it is a layer norm, and otherwise an RMS norm."""
    table: Tensor | None = None
    """As in `RotaryEmbedding`."""
    inverse: bool = False
    """Whether it turns backwards."""


@dataclass(frozen=True)
class LatentKeys:
    """What a token attends to. All heads share each key, and the start of a key is also its value."""

    entries: PagedRows | None
    """A token sees those that it or an earlier token has completed."""
    selected: Tensor | None = None
    """[tokens, budget] from `select_entries`: a token sees only these of them."""
    recent: PagedRows | None = None
    window: int = 0
    """A token also sees the last so many rows of `recent`, its own included."""


@dataclass(frozen=True)
class HyperConnection:
    """How a block reads its input from several residual streams, and writes its output to them. In float32.

    The mixes are a gate for reading each stream, one for writing each, and a matrix that blends the streams.
    The connection before the LM head has only the first.
    """

    weight: Tensor
    """[mixes, streams * hidden size]"""
    biases: Tensor
    """[mixes]"""
    scales: Tensor
    """[mixes]"""
    iterations: int
    """Of Sinkhorn's algorithm, which makes the matrix's rows and columns add up to one."""
    floor: float
    """Added to gates and to divisors."""
    norm: RMSNorm
    """Of the block's input. Its epsilon also serves the norm before `weight`."""
