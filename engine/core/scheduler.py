"""Decides which tokens run in each step: first come, first served, with chunked prefill and preemption.

It alone writes a sequence's status, blocks and lengths, and those lengths are exact. A running sequence owns blocks
for this window and for the chain of the next. A block is offered to the prefix cache only when all of its tokens are
committed and their KV is computed, or is computed by the batch now being scheduled.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

import numpy as np

from thinkgate.engine.core.sequence import NO_ROW, Sequence, SequenceStatus
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.kv_cache.kv_blocks import KvBlocks
from thinkgate.engine.kv_cache.state_cache import SequenceStates
from thinkgate.engine.protocol import Stats
from thinkgate.engine.state.batch import NO_ROWS, Ints, RowBatch
from thinkgate.engine.vision.feed import ImageFeed


class Scheduler:
    def __init__(
        self,
        blocks: KvBlocks,
        states: SequenceStates,
        buffers: Buffers,
        penalties: Penalties,
        images: ImageFeed,
        max_num_seqs: int,
        on_free: Callable[[int], None],
    ) -> None:
        """`on_free` hears of each row that is given up."""
        self.blocks, self.pool, self.states, self.images = blocks, blocks.pool, states, images
        self.running: dict[int, Sequence] = {}
        """The sequences that hold a row, by that row, oldest first."""
        self.waiting: deque[Sequence] = deque()
        self.deferred: set[Sequence] = set()
        """The sequences that wait for their grammar before they queue."""
        self._compiling: set[Sequence] = set()
        self._max_compiling = max_num_seqs // 4
        self._table, self._windows, self._gates = buffers.requests, buffers.windows, buffers.gates
        self._limits, self._penalties, self._on_free = buffers.limits, penalties, on_free
        self._lookahead = buffers.limits.window_size if buffers.limits.max_drafts else 0
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._rows: Ints | None = NO_ROWS
        """The rows that are running, oldest first, unless they have just changed."""

    def add(self, sequence: Sequence, *, compiling: bool = False) -> None:
        """A prompt may run while its grammar compiles, but such sequences never take all rows."""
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

    def schedule(self, stats: Stats, max_tokens: int) -> RowBatch:
        """Every decoding sequence runs. Prompts share what is left of the token budget, up to `max_tokens`."""
        self.states.save_due()
        table, rows, preemptions = self._table, self._running_rows(), stats.preemptions
        budget = max(min(max_tokens, self._limits.prefill_tokens - len(self.running)), 1)
        starts, lengths, sizes = table.computed[rows], table.lengths[rows], self._windows.sizes[rows]
        ends = lengths + sizes
        wanted = lengths + np.minimum(sizes, self._limits.window_size) + self._lookahead
        wanted = np.minimum(wanted, table.max_lengths[rows])
        # Most rows decode into blocks that they own, and need no more than the arrays above.
        unusual = (
            (lengths - starts > 1) | (self._gates.is_guided[rows] & (sizes == 0)) | self.states.recurrent
        )
        for index in (unusual | (wanted > table.capacities[rows])).nonzero()[0].tolist():
            # Preemption takes the youngest, so it never takes a sequence that is already scheduled.
            sequence = self.running.get(rows.item(index))
            if sequence and self._make_room(sequence, wanted.item(index), stats) and unusual[index]:
                ends[index] = self._run_chunk(sequence, budget + 1)
                budget -= max(sequence.num_computed_tokens - starts.item(index) - 1, 0)
        alive = table.is_running[rows]
        self._mark_computed(rows[alive & ~unusual])
        if self.images.reading and budget > 0:
            budget -= self.images.encode(budget, bool(self.waiting))
        admitted = []
        while (
            budget > 0
            and self.waiting
            and stats.preemptions == preemptions
            and (sequence := self._admit(stats))
        ):
            start = sequence.num_computed_tokens
            admitted.append((sequence.row, start, self._run_chunk(sequence, budget)))
            budget -= admitted[-1][2] - start
        if admitted or not (alive := alive & (ends > starts)).all():
            columns = np.hstack(
                [np.array([rows, starts, ends])[:, alive], np.array(admitted, np.intp).reshape(-1, 3).T]
            )
            rows, starts, ends = columns[:, columns[2] > columns[1]]
        return RowBatch.of(rows, starts, ends - starts)

    def expect_samples(self, rows: Ints, entries: Ints) -> None:
        """Schedules these rows next on tokens that the device is still sampling, before they are committed."""
        self._table.computed[rows] = self._table.lengths[rows]
        self._windows.add_pending(rows, entries[:, None], 1)

    def reserve(self, rows: Ints, places: int) -> None:
        """Gives each row so many places after its tokens, where that is possible without preempting."""
        wanted = self._table.lengths[rows] + places
        short = (wanted > self._table.capacities[rows]) & (wanted <= self._limits.max_model_len)
        for row, length in zip(rows[short].tolist(), wanted[short].tolist(), strict=True):
            self.blocks.grow(self.running[row], length)

    def advance(self, rows: Ints, counts: Ints, accepted: Ints, drafted: Ints) -> None:
        """Commits tokens that already lie after the rows' own.

        Accepted drafts have their KV, and the token after them does not. Rollback is no more than this.
        """
        table = self._table
        table.lengths[rows] = lengths = table.lengths[rows] + counts
        table.computed[rows] = lengths - 1
        table.draft_totals[rows, 0] += drafted
        table.draft_totals[rows, 1] += accepted
        for row in rows.tolist() if self.states.recurrent else ():
            self.states.save_due()
            self.states.advance(self.running[row])

    def pause_for_validation(self, sequence: Sequence) -> None:
        if sequence.is_running:
            sequence.status, self._table.is_running[sequence.row], self._rows = (
                SequenceStatus.VALIDATING,
                False,
                None,
            )

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Goes on from the sequence's first `length` tokens, where its gate has gone back to, with its new settings."""
        row, computed = sequence.row, sequence.num_computed_tokens
        if row != NO_ROW and self.states.recurrent:
            self._table.computed[row] = 0  # Its state has passed the cut, so it resumes from a saved one.
            self._free(sequence)
        elif row != NO_ROW and not self.blocks.can_rewind(sequence, length):
            self._free(sequence)  # Its window has passed the cut, so it resumes from the prefix cache.
        if sequence.row == NO_ROW:
            sequence.leave_row(length)
            self._requeue(sequence)
            return
        # The block at the cut may be shared by now, so it is computed afresh.
        self._end_epoch(row)
        sequence.leave_row(length)
        self._begin_epoch(sequence, row)
        self._table.computed[row] = computed = min(self.blocks.shrink(sequence, length), computed, length - 1)
        self._table.draft_computed[row] = min(self._table.draft_computed[row], computed)

    def finish(self, sequence: Sequence) -> None:
        self._compiling.discard(sequence)
        self.deferred.discard(sequence)
        if sequence.status in (SequenceStatus.WAITING, SequenceStatus.PREEMPTED):
            self.waiting.remove(sequence)
        elif sequence.row != NO_ROW:
            self._free(sequence)
        sequence.status = SequenceStatus.FINISHED

    def _running_rows(self) -> Ints:
        if self._rows is None:
            rows = np.fromiter(self.running, np.intp)
            self._rows = rows[self._table.is_running[rows]]
        return self._rows

    def _run_chunk(self, sequence: Sequence, budget: int) -> int:
        """Schedules the sequence's next tokens, and returns the place after the last."""
        row, start, length = sequence.row, sequence.num_computed_tokens, sequence.length
        if sequence.request.images:
            budget = self.images.max_chunk(row, sequence.request, start, budget)
        end = start + self.states.max_chunk(sequence, budget)
        if end >= length:
            size = self._windows.sizes.item(row)
            # While its grammar compiles, all runs but the token that would have to be sampled from.
            end = length + size if size or sequence.gate.ready else max(length - 1, start)
        self._table.computed[row] = min(end, length)
        self.blocks.cache_full(sequence)
        self.states.advance(sequence)
        return end

    def _mark_computed(self, rows: Ints) -> None:
        self._table.computed[rows] = lengths = self._table.lengths[rows]
        for row in rows[lengths >= self.blocks.next_full[rows]].tolist():
            self.blocks.cache_full(self.running[row])

    def _make_room(self, sequence: Sequence, length: int, stats: Stats) -> bool:
        """Preempts the youngest until the sequence has `length` places. Returns False if it was that one itself."""
        while not self.blocks.grow(sequence, length):
            stats.preemptions += 1
            youngest = next(reversed(self.running.values()))
            self._free(youngest)
            if youngest.is_running:
                self._requeue(youngest)
            else:
                youngest.status = SequenceStatus.VALIDATING_PREEMPTED
            if youngest is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.PREEMPTED
        self.waiting.appendleft(sequence)

    def _admit(self, stats: Stats) -> Sequence | None:
        """Takes the first that waits, if all of its tokens fit, so that it is not preempted in mid-prompt."""
        if not self._free_rows:
            return None
        sequence = self.waiting[0]
        if sequence.request.images and self.images.is_encoding(sequence.request.images):
            return None
        matched, hashes = self.blocks.find_prefix(sequence)
        if (count := self._count_resumable(hashes)) is None:
            return None
        cached, wanted = matched[:count], min(sequence.length + self._lookahead, sequence.max_length)
        if not self.blocks.fits(cached, hashes[:count], wanted):
            return None
        is_new, row = self.waiting.popleft().status is SequenceStatus.WAITING, self._free_rows.pop()
        self.running[row] = sequence
        self._begin_epoch(sequence, row)
        self.blocks.assign(sequence, cached, hashes[:count], wanted)
        drafted = 0 if self.states.recurrent_draft else self.pool.count_drafted(cached)
        self._table.draft_computed[row] = drafted * self._limits.block_size
        self.states.admit(sequence, len(matched))
        if is_new:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            stats.queue_seconds.append(time.monotonic() - sequence.arrival_time)
            stats.prefix_cache_queries += sequence.length
            stats.prefix_cache_hits += sequence.num_cached_tokens
        return sequence

    def _count_resumable(self, hashes: list[bytes]) -> int | None:
        """A prefix is a hit where every group can resume. None if a longer one will be, after this step."""
        while True:
            count = self.states.count_resumable(hashes[: self.blocks.count_resumable(hashes)])
            if count is None or count == len(hashes):
                return count
            hashes = hashes[:count]

    def _free(self, sequence: Sequence) -> None:
        """Drops its drafts and its KV. Its tokens and its gate stay."""
        row = sequence.row
        self.blocks.cache_full(sequence)
        self.states.release(sequence)
        self.blocks.shrink(sequence, 0)
        self._end_epoch(row)
        self.images.release(row)
        self._on_free(row)
        sequence.leave_row()
        del self.running[row]
        self._free_rows.append(row)

    def _begin_epoch(self, sequence: Sequence, row: int) -> None:
        sequence.take_row(self._table, row)
        sequence.status, self._table.is_running[row], self._rows = SequenceStatus.RUNNING, True, None
        self._gates.admit(row, sequence.gate)
        if sequence.adjusts_logits:
            self._penalties.admit(row, sequence.request, sequence.banned)

    def _end_epoch(self, row: int) -> None:
        self._gates.release(row)
        self._table.epochs[row] += 1
        self._table.is_running[row], self._rows = False, None
