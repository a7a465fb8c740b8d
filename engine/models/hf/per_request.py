"""Runs a backbone with a transformers cache for each request.

A request may resume anywhere up to the length that it has seen, and gets what an unbroken run would have given.
Keys and values are cropped. Any other state goes back to a snapshot, and the inputs since then run again in
front of the new ones, in the same pass. With no snapshot old enough, they run again from the start.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.modeling.base import Batch
from thinkgate.engine.models.hf.backbone import Backbone
from thinkgate.engine.models.hf.caches import Snapshot, crop, new_cache
from thinkgate.engine.models.hf.joint_pass import Chunk, JointPass

SNAPSHOTS = 2
"""The newest may lie inside a run of drafts that is then rejected."""
_SNAPSHOT_INTERVAL = 16
_PASS_TOKENS = 512
"""Some families hold a pass's whole attention matrix."""
_PASS_AREA = _PASS_TOKENS * 32768
"""New tokens times cached ones. Past this a pass takes fewer tokens, so that the matrix stops growing."""


class Rollback(Enum):
    CROP = "a cache for each sequence, rolled back by cropping"
    SNAPSHOT = "a cache for each sequence, rolled back by snapshots"
    RECOMPUTE = "no cache: each step reads the whole sequence"


@dataclass(frozen=True)
class CacheRules:
    rollback: Rollback
    standard_cache: bool = True
    """False leaves it to the model to make its cache."""
    continues_in_runs: bool = True
    """False if a cache that is not empty can take only one token a pass."""
    joint: bool = False
    """Whether requests share a pass, as `joint_pass` describes."""


@dataclass
class RequestState:
    cache: Any = None
    length: int = 0
    """Of the cache."""
    inputs: Tensor | None = None
    """All so far, unless cropping makes them needless."""
    snapshots: list[Snapshot] = field(default_factory=list)


class PerRequestExecutor:
    def __init__(self, backbone: Backbone, rules: CacheRules) -> None:
        self._backbone = backbone
        self._rules = rules
        self._joint = JointPass(backbone) if rules.joint else None
        self._states: dict[int, RequestState] = {}

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._states.clear()

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        raise NotImplementedError("A cache that is kept by request has no slots, and takes no trees.")

    def release(self, req_index: int) -> None:
        self._states.pop(req_index, None)

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        bounds, positions = batch.query_start_loc.tolist(), batch.positions.tolist()
        requests = []
        for req_index, begin, end in zip(batch.req_indices.tolist(), bounds, bounds[1:], strict=False):
            if begin < end:
                if positions[begin] == 0 or req_index not in self._states:
                    self._states[req_index] = RequestState()
                requests.append((self._states[req_index], positions[begin], inputs[begin:end]))
        # A batch of nothing but padding still needs the right shape.
        hidden = torch.cat(self.run_requests(requests or [(RequestState(), 0, inputs[:1])]))
        return torch.nn.functional.pad(hidden, (0, 0, 0, len(inputs) - len(hidden)))

    def run_requests(self, requests: Sequence[tuple[RequestState, int, Tensor]]) -> list[Tensor]:
        """Each is a state, the position at which to resume it, and the inputs from there on."""
        pending = [(state, self._resume(state, start, inputs)) for state, start, inputs in requests]
        if self._rules.rollback is Rollback.RECOMPUTE:
            outputs = [
                self._backbone(each, torch.arange(len(each), device=each.device), use_cache=False)[0]
                for _, each in pending
            ]
        else:
            outputs = self._extend(pending)
        return [hidden[-len(inputs) :] for hidden, (*_, inputs) in zip(outputs, requests, strict=True)]

    def _resume(self, state: RequestState, start: int, inputs: Tensor) -> Tensor:
        """Bring the cache to `start` or before it. Returns the inputs that must run from there."""
        known = state.length if state.inputs is None else len(state.inputs)
        if start > known:
            raise ValueError(
                f"A request resumes at position {start}, but its cache holds only {known} tokens."
            )
        if self._rules.rollback is Rollback.CROP:
            crop(state.cache, start)
            state.length = start
            return inputs
        state.inputs = inputs.clone() if state.inputs is None else torch.cat([state.inputs[:start], inputs])
        if self._rules.rollback is Rollback.RECOMPUTE:
            return state.inputs
        if start < state.length:
            self._rewind(state, start)
        if start - (state.snapshots[-1].length if state.snapshots else 0) >= _SNAPSHOT_INTERVAL:
            while state.length < start:
                self._extend([(state, state.inputs[state.length : min(start, state.length + _PASS_TOKENS)])])
            state.snapshots = [*state.snapshots[1 - SNAPSHOTS :], Snapshot(state.cache, start)]
        return state.inputs[state.length :]

    def _rewind(self, state: RequestState, start: int) -> None:
        state.snapshots = [snapshot for snapshot in state.snapshots if snapshot.length <= start]
        if state.snapshots:
            state.cache, state.length = (
                state.snapshots[-1].restore(state.cache),
                state.snapshots[-1].length,
            )
        else:
            state.cache, state.length = None, 0

    def _extend(self, pending: Sequence[tuple[RequestState, Tensor]]) -> list[Tensor]:
        """Run each state's inputs, in as many passes as the longest needs."""
        states, rests = [state for state, _ in pending], [inputs for _, inputs in pending]
        parts: list[list[Tensor]] = [[] for _ in pending]
        while active := [index for index, rest in enumerate(rests) if len(rest)]:
            chunks = [self._next_chunk(states[index], rests[index]) for index in active]
            if self._joint and len(chunks) > 1:
                outputs = [
                    (hidden, chunk.cache) for hidden, chunk in zip(self._joint(chunks), chunks, strict=True)
                ]
            else:
                outputs = [self._run_alone(chunk) for chunk in chunks]
            for index, (hidden, cache) in zip(active, outputs, strict=True):
                states[index].cache, rests[index] = cache, rests[index][len(hidden) :]
                states[index].length += len(hidden)
                parts[index].append(hidden)
        return [torch.cat(each) for each in parts]

    def _next_chunk(self, state: RequestState, inputs: Tensor) -> Chunk:
        fresh = state.cache is None and self._rules.standard_cache
        limit = min(_PASS_TOKENS, max(_PASS_AREA // max(state.length, 1), 1))
        inputs = inputs[: limit if self._rules.continues_in_runs or not state.length else 1]
        cache = new_cache(self._backbone.module.config) if fresh else state.cache
        return Chunk(inputs, state.length, cache)

    def _run_alone(self, chunk: Chunk) -> tuple[Tensor, Any]:
        arguments = {str(self._backbone.cache_keyword): chunk.cache}
        return self._backbone(chunk.inputs, chunk.positions, use_cache=True, **arguments)
