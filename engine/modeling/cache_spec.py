"""How a layer says what it keeps in the paged cache, and the bytes that this takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_ALIGNMENT = 16  # Bytes, as a GPU's widest loads need.


@dataclass(frozen=True)
class CacheSpec:
    """One tensor that a layer keeps, such as its keys, a latent or a compressor's inputs."""

    shape: tuple[int, ...]
    """Of one row."""
    dtype: torch.dtype
    window: int | None = None
    """A token reads only so many positions, its own included."""
    ratio: int = 1
    """There is a row for each so many tokens. It lies in the block of the last of them."""
    by_head: bool = False
    """A row is [heads, head size], and the attention kernels address it by slot."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, block_size: int) -> int:
        return -(-block_size // self.ratio)

    def aligned_bytes(self, block_size: int) -> int:
        return _round_up(self.rows(block_size) * self.row_bytes, _ALIGNMENT)


@dataclass(frozen=True)
class WindowLayout:
    """The window group has a block table of its own: a ring, in the columns before `STATE_COLUMNS`."""

    block_size: int
    """Tokens in one of its blocks. It divides the full group's."""
    columns: int
    """A power of two."""
    reach: int
    """The most places before its own that a token reads."""
    behind: int
    """A sequence keeps so many places before the full block that it is filling."""
    ahead: int
    """It owns at most so many places after those that it has computed."""


def group_bytes(specs: Sequence[CacheSpec], block_size: int, windows: bool) -> int:
    """Of a block of the window group, or of the full group."""
    return sum(spec.aligned_bytes(block_size) for spec in specs if bool(spec.window) == windows)


def block_bytes(specs: Sequence[CacheSpec], block_size: int, window_block_size: int | None = None) -> int:
    """Of a block of the pool, which either group may take. With no window group, it holds every spec."""
    if window_block_size is None:
        return sum(spec.rows(block_size) * spec.row_bytes for spec in specs)
    larger = max(group_bytes(specs, block_size, False), group_bytes(specs, window_block_size, True))
    return _round_up(larger, math.lcm(_ALIGNMENT, *(spec.row_bytes for spec in specs if spec.by_head)))


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
