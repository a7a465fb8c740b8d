"""The slots that hold a recurrent model's states: one for each running sequence, and the rest as a prefix cache.

A recurrent state cannot be cut back as KV can, so a prefix is a hit only where a state was saved. States are saved
at the last block boundary before a conversation is likely to branch, under that block's hash. Every slot is running,
blank or saved, and a running sequence may take any that is not running.

A slot can resume at any position between its checkpoint and its last token. The checkpoint never passes the
sequence's settled position, so holding that back keeps a branch point within reach until the slot is copied.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from thinkgate.engine.execution.buffers import BufferLimits, Buffers
from thinkgate.engine.kernels.types import DELTA_CHUNK
from thinkgate.engine.kv_cache.sequence import CachedSequence

_REACH = DELTA_CHUNK + 8
"""How far a pass may run past a checkpoint that is held back: to a branch point, and over an assistant's header."""
_MIN_SHARED_TOKENS = 32
"""A branch point in mid-prompt costs a forward pass of its own, which fewer tokens would not repay."""


def log_tokens(limits: BufferLimits) -> int:
    """What a slot's log must hold."""
    return _REACH + limits.window_size


class SequenceStates:
    """What the scheduler tells and asks of recurrent states. On its own, for models that have none."""

    recurrent = False
    recurrent_draft = False
    """The draft model's states are not saved, so it reads every prompt from the start."""

    def count_resumable(self, hashes: list[bytes]) -> int | None:
        """How many of these cached blocks a sequence can skip. None if it would skip more after this step."""
        return len(hashes)

    def admit(self, sequence: CachedSequence, num_matched_blocks: int) -> None:
        """It has its request index and its cached blocks. So many were found in the KV cache."""

    def max_chunk(self, sequence: CachedSequence, budget: int) -> int:
        return budget

    def advance(self, sequence: CachedSequence) -> None:
        """Its computed length has changed."""

    def save_due(self) -> None:
        """All that was scheduled has been launched."""

    def release(self, sequence: CachedSequence) -> None:
        """It is about to give up its blocks."""


@dataclass
class _Running:
    slot: int
    branch_points: list[int]
    """The positions still to be saved, in rising order."""
    settled: int = 0
    """As the device has it."""


class StateCache(SequenceStates):
    recurrent = True

    def __init__(
        self,
        slots: int,
        buffers: Buffers,
        copy: Callable[[int, int], None],
        prefix_caching: bool,
        recurrent_draft: bool,
    ) -> None:
        """`copy` launches a copy from one of the target's slots to another."""
        self.recurrent_draft = recurrent_draft
        self._block_table, self._block_size = buffers.blocks, buffers.limits.block_size
        self._copy, self._prefix_caching = copy, prefix_caching
        self._running: dict[CachedSequence, _Running] = {}
        self._blank = list(reversed(range(slots)))
        self._saved: OrderedDict[bytes, int] = OrderedDict()
        """The least recently used first."""
        self._due: dict[bytes, int] = {}
        """Running slots that the step being scheduled takes to a branch point."""

    def count_resumable(self, hashes: list[bytes]) -> int | None:
        for count in range(len(hashes), 0, -1):
            if hashes[count - 1] in self._saved:
                return count
            if hashes[count - 1] in self._due:
                return None
        return 0

    def admit(self, sequence: CachedSequence, num_matched_blocks: int) -> None:
        source = None
        if sequence.block_hashes:
            self._saved.move_to_end(sequence.block_hashes[-1])
            source = self._saved[sequence.block_hashes[-1]]
        slot = self._take()
        if source is not None and source != slot:
            self._copy(source, slot)
        points = self._branch_points(sequence, num_matched_blocks) if self._prefix_caching else []
        self._running[sequence] = _Running(slot, points)
        self._block_table.write_state(sequence.row, slot, 0)
        self._settle(sequence, sequence.num_computed_tokens)

    def max_chunk(self, sequence: CachedSequence, budget: int) -> int:
        start = sequence.num_computed_tokens
        for point in self._running[sequence].branch_points:
            if min(start + budget, sequence.length) > _chunk_start(point) + _REACH:
                return min(budget, point - start)
        return budget

    def advance(self, sequence: CachedSequence) -> None:
        running, computed = self._running[sequence], sequence.num_computed_tokens
        # The last token may run again: its sample can be put off, and a self draft writes there.
        settled = min(computed, sequence.length - 1)
        while running.branch_points and running.branch_points[0] <= computed:
            point = running.branch_points.pop(0)
            self._due.setdefault(sequence.block_hashes[point // self._block_size - 1], running.slot)
            settled = min(settled, point)
        self._settle(sequence, settled)

    def save_due(self) -> None:
        for block_hash, source in self._due.items():
            if block_hash not in self._saved and (self._blank or self._saved):
                self._saved[block_hash] = self._take()
                self._copy(source, self._saved[block_hash])
        self._due.clear()

    def release(self, sequence: CachedSequence) -> None:
        """Its slot is saved as it is, with no copy, if it can resume after the last full block."""
        running = self._running.pop(sequence)
        # Never so while scheduling, which preempts only sequences that it has not yet scheduled.
        if running.slot in self._due.values():
            self.save_due()
        hashes = sequence.block_hashes[: sequence.num_computed_tokens // self._block_size]
        if hashes and running.settled <= len(hashes) * self._block_size and hashes[-1] not in self._saved:
            self._saved[hashes[-1]] = running.slot
        else:
            self._blank.append(running.slot)

    def _take(self) -> int:
        return self._blank.pop() if self._blank else self._saved.popitem(last=False)[1]

    def _settle(self, sequence: CachedSequence, position: int) -> None:
        running = self._running[sequence]
        if _chunk_start(position) > running.settled:
            running.settled = _chunk_start(position)
            self._block_table.write_state(sequence.row, running.slot, running.settled)

    def _branch_points(self, sequence: CachedSequence, num_matched_blocks: int) -> list[int]:
        """After the system prompt, where its KV parted from another's, and before the last assistant header."""
        request, size, start = sequence.request, self._block_size, sequence.num_computed_tokens
        openers, prompt = request.turn_start_token_ids, request.prompt_token_ids
        turns = [at for at, token in enumerate(prompt, 1) if token in openers] if openers else []
        shared = [at // size * size for at in (*turns[1:2], num_matched_blocks * size)]
        # Plain text may be continued or repeated, and an answer that failed once may fail again.
        last = turns[-1] if turns and not sequence.attempt else sequence.length
        points = [at for at in shared if at >= start + _MIN_SHARED_TOKENS] + [last]
        whole_blocks = {min(at, sequence.length - 1) // size * size for at in points}
        return sorted(at for at in whole_blocks if at > start)


def _chunk_start(position: int) -> int:
    return position - position % DELTA_CHUNK
