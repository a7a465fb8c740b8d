"""Runs a body one row at a time, with a transformers cache for each seat.

A row may start anywhere up to its seat's length, and gets what an unbroken run would have given. Keys and
values are cropped. Any other state goes back to a snapshot, and the inputs since then run again in front of
the row, in the same pass. With no snapshot old enough, they run again from the start.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.models.base import Batch
from thinkgate.engine.models.hf.backbone import Body
from thinkgate.engine.models.hf.caches import Snapshot, crop, new_cache

SNAPSHOTS = 2
"""The newest may lie inside a run of drafts that is then rejected."""
_SNAPSHOT_INTERVAL = 16
_PASS_TOKENS = 512
"""Some families hold a pass's whole attention matrix."""


class Rollback(Enum):
    CROP = "a cache for each sequence, rolled back by cropping"
    SNAPSHOT = "a cache for each sequence, rolled back by snapshots"
    RECOMPUTE = "no cache: each step reads the whole sequence"


@dataclass(frozen=True)
class SeatRules:
    rollback: Rollback
    standard_cache: bool = True
    """False leaves it to the model to make its cache."""
    continues_in_runs: bool = True
    """False if a cache that is not empty can take only one token a pass."""


@dataclass
class Seat:
    cache: Any = None
    length: int = 0
    """Of the cache."""
    inputs: Tensor | None = None
    """All so far, unless cropping makes them needless."""
    snapshots: list[Snapshot] = field(default_factory=list)


class SeatStack:
    def __init__(self, body: Body, rules: SeatRules) -> None:
        self._body = body
        self._rules = rules
        self._seats: dict[int, Seat] = {}

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._seats.clear()

    def release(self, req_index: int) -> None:
        self._seats.pop(req_index, None)

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        bounds, positions = batch.query_start_loc.tolist(), batch.positions.tolist()
        rows = []
        for number, begin, end in zip(batch.req_indices.tolist(), bounds, bounds[1:], strict=False):
            if begin < end:
                if positions[begin] == 0 or number not in self._seats:
                    self._seats[number] = Seat()
                rows.append(self.run_row(self._seats[number], positions[begin], inputs[begin:end]))
        # A batch of nothing but padding still needs the right width.
        hidden = torch.cat(rows) if rows else self.run_row(Seat(), 0, inputs[:1])
        return torch.nn.functional.pad(hidden, (0, 0, 0, len(inputs) - len(hidden)))

    def run_row(self, req_index: Seat, start: int, inputs: Tensor) -> Tensor:
        known = req_index.length if req_index.inputs is None else len(req_index.inputs)
        if start > known:
            raise ValueError(f"A row starts at position {start}, but its seat holds only {known} tokens.")
        if self._rules.rollback is Rollback.CROP:
            crop(req_index.cache, start)
            req_index.length = start
            return self._extend(req_index, inputs)
        req_index.inputs = (
            inputs.clone() if req_index.inputs is None else torch.cat([req_index.inputs[:start], inputs])
        )
        if self._rules.rollback is Rollback.RECOMPUTE:
            positions = torch.arange(len(req_index.inputs), device=inputs.device)
            return self._body(req_index.inputs, positions, use_cache=False)[0][start:]
        if start < req_index.length:
            self._rewind(req_index, start)
        if start - (req_index.snapshots[-1].length if req_index.snapshots else 0) >= _SNAPSHOT_INTERVAL:
            while req_index.length < start:
                self._extend(
                    req_index,
                    req_index.inputs[req_index.length : min(start, req_index.length + _PASS_TOKENS)],
                )
            req_index.snapshots = [*req_index.snapshots[1 - SNAPSHOTS :], Snapshot(req_index.cache, start)]
        return self._extend(req_index, req_index.inputs[req_index.length :])[-len(inputs) :]

    def _rewind(self, req_index: Seat, start: int) -> None:
        req_index.snapshots = [snapshot for snapshot in req_index.snapshots if snapshot.length <= start]
        if req_index.snapshots:
            req_index.cache, req_index.length = (
                req_index.snapshots[-1].restore(req_index.cache),
                req_index.snapshots[-1].length,
            )
        else:
            req_index.cache, req_index.length = None, 0

    def _extend(self, req_index: Seat, inputs: Tensor) -> Tensor:
        if req_index.cache is None and self._rules.standard_cache:
            req_index.cache = new_cache(self._body.module.config)
        parts = []
        while len(inputs):
            count = min(
                len(inputs), _PASS_TOKENS if self._rules.continues_in_runs or not req_index.length else 1
            )
            positions = torch.arange(req_index.length, req_index.length + count, device=inputs.device)
            arguments = {str(self._body.cache_keyword): req_index.cache}
            hidden, req_index.cache = self._body(inputs[:count], positions, use_cache=True, **arguments)
            parts.append(hidden)
            req_index.length += count
            inputs = inputs[count:]
        return torch.cat(parts)
