"""Decides which tokens run in each step: first come, first served, with chunked prefill and preemption.

It alone writes a sequence's status, blocks and computed lengths, and those lengths are exact. A running sequence
owns blocks for this window and for the drafts of the next. A block is offered to the prefix cache only when all
of its tokens are committed and their KV is computed, or is computed by the batch now being scheduled.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from thinkgate.engine.core.block_pool import BlockPool, hash_block, hash_salt
from thinkgate.engine.core.sequence import NO_INDEX, Sequence, SequenceStatus
from thinkgate.engine.core.state_cache import SequenceStates
from thinkgate.engine.execution.buffers import NONE_PENDING, DeviceBuffers
from thinkgate.engine.protocol import Stats


class ScheduledRequest(NamedTuple):
    sequence: Sequence
    start: int
    """The position of its first token."""
    token_ids: list[int]
    pending: range
    """After those come its window's samples at these draft indices, which only the device has."""


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        states: SequenceStates,
        buffers: DeviceBuffers,
        max_num_seqs: int,
        on_free: Callable[[int], None],
        prefix_caching: bool,
    ) -> None:
        """`on_free` hears of each request index that is given up."""
        self.pool, self.states = pool, states
        self.running: list[Sequence] = []
        """Those that hold a request index, oldest first."""
        self.waiting: deque[Sequence] = deque()
        self.deferred: set[Sequence] = set()
        """Those that wait for their grammar before they queue."""
        self._compiling: set[Sequence] = set()
        self._max_compiling = max_num_seqs // 4
        self._block_table = buffers.blocks
        self._block_size = buffers.limits.block_size
        self._max_prefill_tokens = buffers.limits.prefill_tokens
        self._lookahead = buffers.limits.window_size if buffers.limits.max_drafts else 0
        self._on_free = on_free
        self._prefix_caching = prefix_caching
        self._free_indices = list(reversed(range(max_num_seqs)))

    def add(self, sequence: Sequence, *, compiling: bool = False) -> None:
        """A prompt may run while its grammar compiles, but such sequences never take all request indices."""
        if not compiling:
            self.waiting.append(sequence)
        elif len(self._compiling) < self._max_compiling:
            self._compiling.add(sequence)
            self.waiting.append(sequence)
        else:
            self.deferred.add(sequence)
            sequence.status = SequenceStatus.WAITING_FOR_GRAMMAR

    def grammar_ready(self, sequence: Sequence) -> None:
        self._compiling.discard(sequence)
        if sequence.status is SequenceStatus.WAITING_FOR_GRAMMAR:
            self.deferred.remove(sequence)
            self.waiting.append(sequence)
            sequence.status = SequenceStatus.WAITING

    def schedule(self, stats: Stats, max_tokens: int) -> list[ScheduledRequest]:
        """Every decoding sequence runs. Prompts share what is left of the token budget, up to `max_tokens`."""
        self.states.save_due()
        scheduled: list[ScheduledRequest] = []
        budget = max(min(max_tokens, self._max_prefill_tokens - len(self.running)), 1)
        preemptions = stats.preemptions
        # Preemption shortens the list from its end, so it never takes a sequence that is already scheduled.
        for sequence in self.running:
            request = self._next_chunk(sequence, budget + 1)
            if request and self._make_room(request, stats):
                scheduled.append(self._mark_computed(request))
                budget -= max(sequence.num_computed_tokens - request.start - 1, 0)
        while budget > 0 and self.waiting and stats.preemptions == preemptions and self._admit(stats):
            if request := self._next_chunk(self.running[-1], budget):
                scheduled.append(self._mark_computed(request))
                budget -= len(request.token_ids)
        return scheduled

    def expect_sample(self, sequence: Sequence) -> None:
        """Schedule it next on the token that the device is sampling, before that is committed."""
        sequence.num_computed_tokens = len(sequence.tokens)
        sequence.window.add_pending()

    def still_runs(self, sequence: Sequence, start: int) -> bool:
        """False if it ended, or was cut back, after it had been scheduled from `start`."""
        return sequence.is_running and start <= sequence.num_computed_tokens

    def update_after_commit(self, sequence: Sequence) -> None:
        """Accepted drafts have their KV, and the token after them does not. Rollback is no more than this."""
        sequence.num_computed_tokens = len(sequence.tokens) - 1
        self.states.save_due()
        self.states.advance(sequence)

    def advance_draft(self, sequence: Sequence, num_tokens: int) -> None:
        """The draft model has the KV of this many committed tokens."""
        first, end = sequence.num_draft_computed_tokens // self._block_size, num_tokens // self._block_size
        self.pool.mark_drafted(sequence.block_ids[first:end])
        sequence.num_draft_computed_tokens = num_tokens

    def pause_for_validation(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.VALIDATING

    def resume_truncated(self, sequence: Sequence) -> None:
        """Its answer was dropped. The block at the cut may be shared by now, so it is computed afresh."""
        if sequence.status is SequenceStatus.VALIDATING and self.states.recurrent:
            sequence.num_computed_tokens = 0  # Its state has passed the cut, so it resumes from a saved one.
            self.running.remove(sequence)
            self._free(sequence)
        if sequence.req_index == NO_INDEX:
            self._requeue(sequence)
            return
        kept = len(sequence.tokens) // self._block_size
        self.pool.free_blocks(sequence.block_ids[kept:])
        del sequence.block_ids[kept:], sequence.block_hashes[kept:]
        sequence.num_computed_tokens = min(kept * self._block_size, len(sequence.tokens) - 1)
        sequence.num_draft_computed_tokens = min(
            sequence.num_draft_computed_tokens, sequence.num_computed_tokens
        )
        sequence.status = SequenceStatus.RUNNING

    def finish(self, sequence: Sequence) -> None:
        self._compiling.discard(sequence)
        self.deferred.discard(sequence)
        if sequence.status in (SequenceStatus.WAITING, SequenceStatus.PREEMPTED):
            self.waiting.remove(sequence)
        elif sequence.status in (SequenceStatus.RUNNING, SequenceStatus.VALIDATING):
            self.running.remove(sequence)
            self._free(sequence)
        sequence.status = SequenceStatus.FINISHED

    def _next_chunk(self, sequence: Sequence, budget: int) -> ScheduledRequest | None:
        start, tokens, window = sequence.num_computed_tokens, sequence.tokens, sequence.window
        if not sequence.is_running:
            return None
        budget = self.states.max_chunk(sequence, budget)
        if start + budget < len(tokens):
            return ScheduledRequest(sequence, start, tokens[start : start + budget], NONE_PENDING)
        if window.size or sequence.gate.ready:
            return ScheduledRequest(sequence, start, tokens[start:] + window.input_ids, window.pending)
        # Its grammar is still compiling: run all but the token that would have to be sampled from.
        return ScheduledRequest(sequence, start, tokens[start:-1], NONE_PENDING) if tokens[start:-1] else None

    def _mark_computed(self, request: ScheduledRequest) -> ScheduledRequest:
        sequence = request.sequence
        sequence.num_computed_tokens = min(request.start + len(request.token_ids), len(sequence.tokens))
        self._cache_full_blocks(sequence)
        self.states.advance(sequence)
        return request

    def _cache_full_blocks(self, sequence: Sequence) -> None:
        hashes = sequence.block_hashes
        while self._prefix_caching and (len(hashes) + 1) * self._block_size <= sequence.num_computed_tokens:
            block_hash = self._next_hash(sequence, hashes)
            self.pool.cache_block(sequence.block_ids[len(hashes)], block_hash)
            hashes.append(block_hash)

    def _next_hash(self, sequence: Sequence, hashes: list[bytes]) -> bytes:
        start = len(hashes) * self._block_size
        parent = hashes[-1] if hashes else hash_salt(sequence.request.cache_salt)
        return hash_block(parent, sequence.tokens[start : start + self._block_size])

    def _blocks_for(self, sequence: Sequence, length: int) -> int:
        return -(-min(length + self._lookahead, sequence.max_length) // self._block_size)

    def _make_room(self, request: ScheduledRequest, stats: Stats) -> bool:
        """Preempt the youngest until the request fits. False if that was its own sequence."""
        sequence, start, token_ids, pending = request
        missing = self._blocks_for(sequence, start + len(token_ids) + len(pending)) - len(sequence.block_ids)
        if missing <= 0:
            return True
        while self.pool.num_free < missing:
            stats.preemptions += 1
            if self._preempt_youngest() is sequence:
                return False
        self._append_blocks(sequence, self.pool.allocate(missing))
        return True

    def _preempt_youngest(self) -> Sequence:
        sequence = self.running.pop()
        self._free(sequence)
        if sequence.is_running:
            self._requeue(sequence)
        else:
            sequence.status = SequenceStatus.VALIDATING_PREEMPTED
        return sequence

    def _requeue(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.PREEMPTED
        self.waiting.appendleft(sequence)

    def _admit(self, stats: Stats) -> bool:
        """Take the first that waits, if all of its tokens fit, so that it is not preempted in mid-prompt."""
        if not self._free_indices:
            return False
        sequence = self.waiting[0]
        matched, hashes = self._cached_prefix(sequence)
        if (count := self.states.count_resumable(hashes)) is None:
            return False
        cached, hashes = matched[:count], hashes[:count]
        missing = self._blocks_for(sequence, len(sequence.tokens)) - len(cached)
        if missing + self.pool.count_evictable(cached) > self.pool.num_free:
            return False
        self.running.append(self.waiting.popleft())
        self.pool.touch(cached)
        sequence.req_index, sequence.block_hashes = self._free_indices.pop(), hashes
        sequence.num_computed_tokens = len(cached) * self._block_size
        drafted = 0 if self.states.recurrent_draft else self.pool.count_drafted(cached)
        sequence.num_draft_computed_tokens = drafted * self._block_size
        self._append_blocks(sequence, cached + self.pool.allocate(missing))
        self.states.admit(sequence, len(matched))
        if sequence.status is SequenceStatus.WAITING:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            stats.queue_seconds.append(time.monotonic() - sequence.arrival_time)
            stats.prefix_cache_queries += len(sequence.tokens)
            stats.prefix_cache_hits += sequence.num_cached_tokens
        sequence.status = SequenceStatus.RUNNING
        return True

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], list[bytes]]:
        block_ids: list[int] = []
        hashes: list[bytes] = []
        # The last token must run, for its logits, and so must all of a prompt whose log-probabilities are wanted.
        reads_cache = self._prefix_caching and sequence.prompt_logprobs is None
        while reads_cache and (len(hashes) + 1) * self._block_size < len(sequence.tokens):
            block_hash = self._next_hash(sequence, hashes)
            if (block_id := self.pool.get_cached(block_hash)) is None:
                break
            block_ids.append(block_id)
            hashes.append(block_hash)
        return block_ids, hashes

    def _append_blocks(self, sequence: Sequence, block_ids: list[int]) -> None:
        self._block_table.write(sequence.req_index, len(sequence.block_ids), block_ids)
        sequence.block_ids += block_ids

    def _free(self, sequence: Sequence) -> None:
        """Drop its drafts and its KV. Its tokens and its gate stay."""
        self._cache_full_blocks(sequence)
        self.states.release(sequence)
        self.pool.free_blocks(sequence.block_ids)
        self._on_free(sequence.req_index)
        self._free_indices.append(sequence.req_index)
        sequence.discard_window()
        sequence.req_index, sequence.block_ids, sequence.block_hashes = NO_INDEX, [], []
        sequence.num_computed_tokens = sequence.num_draft_computed_tokens = 0
