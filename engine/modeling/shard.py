"""One rank's part of a model that is spread over several processes. A whole model is shard 0 of 1."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def part(self, length: int, unit: int = 1) -> range:
        """This rank's share of `length` rows or columns, in whole units. Ranks share a unit if there are too few."""
        units = length // unit
        first = self.rank * units // self.size
        return range(first * unit, max(first + 1, (self.rank + 1) * units // self.size) * unit)

    def sum(self, partial: Tensor) -> Tensor:
        """Add up every rank's tensor, in place."""
        if self.size > 1:
            distributed.all_reduce(partial)
        return partial

    def join(self, columns: Tensor, length: int) -> Tensor:
        """Every rank's [rows, len(part(length))], side by side."""
        if self.size == 1:
            return columns
        sizes = [len(Shard(rank, self.size).part(length)) for rank in range(self.size)]
        gathered = columns.new_empty(self.size, len(columns), max(sizes))
        gathered[self.rank, :, : columns.shape[1]] = columns
        distributed.all_gather(list(gathered), gathered[self.rank].clone())
        return torch.cat([piece[:, :size] for piece, size in zip(gathered, sizes, strict=True)], 1)


WHOLE = Shard()
