"""Decides which tokens run in each step: first come, first served, with chunked prefill and preemption.

Lengths are exact. A running sequence owns blocks for this window and for the drafts of the next. A block is
offered to the prefix cache only when all of its tokens are committed and their KV is computed, or is
computed by the batch now being planned.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from thinkgate.engine.core.block_pool import BlockPool, hash_block, hash_salt
from thinkgate.engine.core.sequence import NO_INDEX, Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.protocol import Stats


class ScheduledRequest(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        buffers: DeviceBuffers,
        max_num_seqs: int,
        on_free: Callable[[int], None],
        prefix_caching: bool,
    ) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        """Oldest first."""
        self.waiting: deque[Sequence] = deque()
        self._table = buffers.blocks
        self._limits = buffers.limits
        self._on_free = on_free
        self._prefix_caching = prefix_caching
        self._free_indices = list(reversed(range(max_num_seqs)))
        self._lookahead = self._limits.window if self._limits.max_drafts else 0

    def schedule(self, stats: Stats, max_tokens: int) -> list[ScheduledRequest]:
        """Every decoding sequence runs. Prompts share what is left of the token budget, up to `max_tokens`."""
        scheduled: list[ScheduledRequest] = []
        budget = max(min(max_tokens, self._limits.prefill_tokens - len(self.running)), 1)
        preemptions = stats.preemptions
        # Preemption shortens the list from its end, so it never takes a sequence that is already planned.
        for sequence in self.running:
            tokens = self._next_tokens(sequence, budget + 1)
            if tokens and self._make_room(sequence, sequence.num_computed_tokens + len(tokens), stats):
                scheduled.append(self._launch(sequence, tokens))
                budget -= max(len(tokens) - len(sequence.window.fed) - 1, 0)
        while budget > 0 and self.waiting and stats.preemptions == preemptions and self._admit(stats):
            sequence = self.running[-1]
            if tokens := self._next_tokens(sequence, budget):
                scheduled.append(self._launch(sequence, tokens))
                budget -= len(tokens)
        return scheduled

    def remove(self, sequence: Sequence) -> None:
        if sequence.req_index == NO_INDEX:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._free(sequence)

    def truncate(self, sequence: Sequence) -> None:
        """Its tokens were cut back. The block at the cut may be shared by now, so it is computed afresh."""
        kept = len(sequence.tokens) // self._limits.block_size
        self.pool.release(sequence.block_ids[kept:])
        del sequence.block_ids[kept:], sequence.block_hashes[kept:]
        sequence.num_computed_tokens = min(
            sequence.num_computed_tokens, kept * self._limits.block_size, len(sequence.tokens) - 1
        )
        sequence.num_draft_computed_tokens = min(
            sequence.num_draft_computed_tokens, sequence.num_computed_tokens
        )

    def advance_draft(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """The draft model has the KV of this many committed tokens."""
        size = self._limits.block_size
        self.pool.drafted.update(
            sequence.block_ids[sequence.num_draft_computed_tokens // size : num_computed_tokens // size]
        )
        sequence.num_draft_computed_tokens = num_computed_tokens

    def _next_tokens(self, sequence: Sequence, budget: int) -> list[int]:
        start, end = sequence.num_computed_tokens, len(sequence.tokens)
        if sequence.checking:
            return []
        if start + budget < end:
            return sequence.tokens[start : start + budget]
        if sequence.window.fed or sequence.gate.ready:
            return sequence.tokens[start:] + sequence.window.fed
        # Its grammar is still compiling: run all but the token that would have to be sampled from.
        return sequence.tokens[start:-1]

    def _launch(self, sequence: Sequence, tokens: list[int]) -> ScheduledRequest:
        start, size, hashes = sequence.num_computed_tokens, self._limits.block_size, sequence.block_hashes
        sequence.num_computed_tokens = min(start + len(tokens), len(sequence.tokens))
        while self._prefix_caching and (len(hashes) + 1) * size <= sequence.num_computed_tokens:
            name = self._next_hash(sequence, hashes)
            self.pool.publish(sequence.block_ids[len(hashes)], name)
            hashes.append(name)
        return ScheduledRequest(sequence, start, tokens)

    def _next_hash(self, sequence: Sequence, hashes: list[bytes]) -> bytes:
        start = len(hashes) * self._limits.block_size
        parent = hashes[-1] if hashes else hash_salt(sequence.request.cache_salt)
        return hash_block(parent, sequence.tokens[start : start + self._limits.block_size])

    def _blocks_for(self, sequence: Sequence, length: int) -> int:
        return -(-min(length + self._lookahead, sequence.limit) // self._limits.block_size)

    def _make_room(self, sequence: Sequence, length: int, stats: Stats) -> bool:
        """Preempt the youngest until `sequence` fits. False if that was itself."""
        missing = self._blocks_for(sequence, length) - len(sequence.block_ids)
        if missing <= 0:
            return True
        while self.pool.free < missing:
            youngest = self.running.pop()
            self._free(youngest)
            self.waiting.appendleft(youngest)
            stats.preemptions += 1
            if youngest is sequence:
                return False
        self._grow(sequence, self.pool.allocate(missing))
        return True

    def _admit(self, stats: Stats) -> bool:
        """Seat the first in line if all of its tokens fit, so that it is not preempted in mid-prompt."""
        if not self._free_indices:
            return False
        sequence, size = self.waiting[0], self._limits.block_size
        cached, hashes = self._cached_prefix(sequence)
        missing = self._blocks_for(sequence, len(sequence.tokens)) - len(cached)
        if missing + self.pool.count_idle(cached) > self.pool.free:
            return False
        self.running.append(self.waiting.popleft())
        self.pool.share(cached)
        sequence.req_index, sequence.block_hashes, sequence.num_computed_tokens = (
            self._free_indices.pop(),
            hashes,
            len(cached) * size,
        )
        drafted = next((n for n, block in enumerate(cached) if block not in self.pool.drafted), len(cached))
        sequence.num_draft_computed_tokens = drafted * size
        self._grow(sequence, cached + self.pool.allocate(missing))
        if sequence.arrived is not None:
            stats.queue_seconds.append(time.monotonic() - sequence.arrived)
            stats.prefix_cache_queries += len(sequence.tokens)
            stats.prefix_cache_hits += sequence.num_computed_tokens
            sequence.arrived, sequence.cached_tokens = None, sequence.num_computed_tokens
        return True

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], list[bytes]]:
        blocks: list[int] = []
        hashes: list[bytes] = []
        # The last token must run, for its logits.
        while self._prefix_caching and (len(blocks) + 1) * self._limits.block_size < len(sequence.tokens):
            name = self._next_hash(sequence, hashes)
            if (block := self.pool.find(name)) is None:
                break
            blocks.append(block)
            hashes.append(name)
        return blocks, hashes

    def _grow(self, sequence: Sequence, blocks: list[int]) -> None:
        self._table.write(sequence.req_index, len(sequence.block_ids), blocks)
        sequence.block_ids += blocks

    def _free(self, sequence: Sequence) -> None:
        """Drop its drafts and its KV. Its tokens and its gate stay."""
        self.pool.release(sequence.block_ids)
        self._on_free(sequence.req_index)
        self._free_indices.append(sequence.req_index)
        sequence.drop_window()
        sequence.req_index, sequence.block_ids, sequence.block_hashes = NO_INDEX, [], []
        sequence.num_computed_tokens = sequence.num_draft_computed_tokens = 0
