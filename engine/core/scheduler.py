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
from thinkgate.engine.core.sequence import NO_SEAT, Sequence
from thinkgate.engine.execution.buffers import Tables
from thinkgate.engine.protocol import Stats


class Planned(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        tables: Tables,
        seats: int,
        on_vacate: Callable[[int], None],
        prefix_caching: bool,
    ) -> None:
        self.pool = pool
        self.running: list[Sequence] = []
        """Oldest first."""
        self.waiting: deque[Sequence] = deque()
        self._table = tables.blocks
        self._shape = tables.shape
        self._on_vacate = on_vacate
        self._prefix_caching = prefix_caching
        self._seats = list(reversed(range(seats)))
        self._lookahead = self._shape.window if self._shape.max_drafts else 0

    def plan(self, stats: Stats, max_tokens: int) -> list[Planned]:
        """Every decoding sequence runs. Prompts share what is left of the token budget, up to `max_tokens`."""
        planned: list[Planned] = []
        budget = max(min(max_tokens, self._shape.prefill_tokens - len(self.running)), 1)
        preemptions = stats.preemptions
        # Preemption shortens the list from its end, so it never takes a sequence that is already planned.
        for sequence in self.running:
            tokens = self._next_tokens(sequence, budget + 1)
            if tokens and self._make_room(sequence, sequence.computed + len(tokens), stats):
                planned.append(self._launch(sequence, tokens))
                budget -= max(len(tokens) - len(sequence.window.fed) - 1, 0)
        while budget > 0 and self.waiting and stats.preemptions == preemptions and self._admit(stats):
            sequence = self.running[-1]
            if tokens := self._next_tokens(sequence, budget):
                planned.append(self._launch(sequence, tokens))
                budget -= len(tokens)
        return planned

    def remove(self, sequence: Sequence) -> None:
        if sequence.seat == NO_SEAT:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._vacate(sequence)

    def truncate(self, sequence: Sequence) -> None:
        """Its tokens were cut back. The block at the cut may be shared by now, so it is computed afresh."""
        kept = len(sequence.tokens) // self._shape.block_size
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:], sequence.block_hashes[kept:]
        sequence.computed = min(sequence.computed, kept * self._shape.block_size, len(sequence.tokens) - 1)
        sequence.draft_computed = min(sequence.draft_computed, sequence.computed)

    def advance_draft(self, sequence: Sequence, computed: int) -> None:
        """The draft model has the KV of this many committed tokens."""
        size = self._shape.block_size
        self.pool.drafted.update(sequence.blocks[sequence.draft_computed // size : computed // size])
        sequence.draft_computed = computed

    def _next_tokens(self, sequence: Sequence, budget: int) -> list[int]:
        start, end = sequence.computed, len(sequence.tokens)
        if sequence.checking:
            return []
        if start + budget < end:
            return sequence.tokens[start : start + budget]
        if sequence.window.fed or sequence.gate.ready:
            return sequence.tokens[start:] + sequence.window.fed
        # Its grammar is still compiling: run all but the token that would have to be sampled from.
        return sequence.tokens[start:-1]

    def _launch(self, sequence: Sequence, tokens: list[int]) -> Planned:
        start, size, hashes = sequence.computed, self._shape.block_size, sequence.block_hashes
        sequence.computed = min(start + len(tokens), len(sequence.tokens))
        while self._prefix_caching and (len(hashes) + 1) * size <= sequence.computed:
            name = self._next_hash(sequence, hashes)
            self.pool.publish(sequence.blocks[len(hashes)], name)
            hashes.append(name)
        return Planned(sequence, start, tokens)

    def _next_hash(self, sequence: Sequence, hashes: list[bytes]) -> bytes:
        start = len(hashes) * self._shape.block_size
        parent = hashes[-1] if hashes else hash_salt(sequence.request.cache_salt)
        return hash_block(parent, sequence.tokens[start : start + self._shape.block_size])

    def _blocks_for(self, sequence: Sequence, length: int) -> int:
        return -(-min(length + self._lookahead, sequence.limit) // self._shape.block_size)

    def _make_room(self, sequence: Sequence, length: int, stats: Stats) -> bool:
        """Preempt the youngest until `sequence` fits. False if that was itself."""
        missing = self._blocks_for(sequence, length) - len(sequence.blocks)
        if missing <= 0:
            return True
        while self.pool.free < missing:
            youngest = self.running.pop()
            self._vacate(youngest)
            self.waiting.appendleft(youngest)
            stats.preemptions += 1
            if youngest is sequence:
                return False
        self._grow(sequence, self.pool.allocate(missing))
        return True

    def _admit(self, stats: Stats) -> bool:
        """Seat the first in line if all of its tokens fit, so that it is not preempted in mid-prompt."""
        if not self._seats:
            return False
        sequence, size = self.waiting[0], self._shape.block_size
        cached, hashes = self._cached_prefix(sequence)
        missing = self._blocks_for(sequence, len(sequence.tokens)) - len(cached)
        if missing + self.pool.count_idle(cached) > self.pool.free:
            return False
        self.running.append(self.waiting.popleft())
        self.pool.share(cached)
        sequence.seat, sequence.block_hashes, sequence.computed = (
            self._seats.pop(),
            hashes,
            len(cached) * size,
        )
        drafted = next((n for n, block in enumerate(cached) if block not in self.pool.drafted), len(cached))
        sequence.draft_computed = drafted * size
        self._grow(sequence, cached + self.pool.allocate(missing))
        if sequence.arrived is not None:
            stats.queue_seconds.append(time.monotonic() - sequence.arrived)
            stats.prefix_cache_queries += len(sequence.tokens)
            stats.prefix_cache_hits += sequence.computed
            sequence.arrived, sequence.cached_tokens = None, sequence.computed
        return True

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], list[bytes]]:
        blocks: list[int] = []
        hashes: list[bytes] = []
        # The last token must run, for its logits.
        while self._prefix_caching and (len(blocks) + 1) * self._shape.block_size < len(sequence.tokens):
            name = self._next_hash(sequence, hashes)
            if (block := self.pool.find(name)) is None:
                break
            blocks.append(block)
            hashes.append(name)
        return blocks, hashes

    def _grow(self, sequence: Sequence, blocks: list[int]) -> None:
        self._table.write(sequence.seat, len(sequence.blocks), blocks)
        sequence.blocks += blocks

    def _vacate(self, sequence: Sequence) -> None:
        """Drop its drafts and its KV. Its tokens and its gate stay."""
        self.pool.release(sequence.blocks)
        self._on_vacate(sequence.seat)
        self._seats.append(sequence.seat)
        sequence.drop_window()
        sequence.seat, sequence.blocks, sequence.block_hashes = NO_SEAT, [], []
        sequence.computed = sequence.draft_computed = 0
