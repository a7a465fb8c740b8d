"""The blocks of a model with a window group. Each full block has a set of window blocks, for the same tokens.

A sequence owns the sets from a little behind its window to a little ahead of what it has computed. A set that it
leaves stays in the prefix cache until the pool needs it. A sequence can resume, after a hit or a rewind, only where
it has every set within the window's reach.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.kv_cache.block_pool import BlockPool
from thinkgate.engine.kv_cache.kv_blocks import KvBlocks
from thinkgate.engine.kv_cache.sequence import CachedSequence

_KEPT_ONE_IN = 8
"""Of the windows inside a thought, where hardly a request resumes, the others are the first to be evicted."""


@dataclass
class _Held:
    first: int
    """The index of the full block that the first set belongs to."""
    sets: deque[list[int]] = field(default_factory=deque)

    @property
    def end(self) -> int:
        return self.first + len(self.sets)


class WindowedBlocks(KvBlocks):
    def __init__(self, pool: BlockPool, buffers: Buffers, prefix_caching: bool) -> None:
        super().__init__(pool, buffers, prefix_caching)
        windows = buffers.limits.windows
        assert windows is not None
        self.held: dict[int, _Held] = {}
        """By row."""
        self._gates, self._ahead = buffers.gates, windows.ahead
        self._reach, self._behind = self._count(windows.reach), self._count(windows.behind)
        self._suffixes = [part.to_bytes(2) for part in range(self._size // windows.block_size)]
        """A window block's name is its full block's hash and one of these."""

    def count_resumable(self, hashes: list[bytes]) -> int:
        count = index = len(hashes)
        while index > max(count - self._reach, 0):
            index -= 1
            if not self._cached_set(hashes[index]):
                count = index
        return count

    def can_rewind(self, sequence: CachedSequence, length: int) -> bool:
        return self.held[sequence.row].first <= max((length - 1) // self._size - self._reach, 0)

    def fits(self, cached: list[int], hashes: list[bytes], length: int) -> bool:
        new_sets = self._end(len(cached) * self._size, length) - len(cached)
        missing = self._count(length) - len(cached) + new_sets * len(self._suffixes)
        hits = cached + [block for blocks in self._last_sets(hashes) for block in blocks]
        return missing + self.pool.count_evictable(hits) <= self.pool.num_free

    def assign(self, sequence: CachedSequence, cached: list[int], hashes: list[bytes], length: int) -> None:
        sets = self._last_sets(hashes)
        self.held[sequence.row] = _Held(len(hashes) - len(sets))
        for blocks in sets:
            self.pool.touch(blocks)
            self._add_set(sequence.row, blocks)
        super().assign(sequence, cached, hashes, length)

    def grow(self, sequence: CachedSequence, length: int) -> bool:
        """Also frees what has left the window, so the sequence's next tokens must not be scheduled yet."""
        self._slide(sequence)
        row, held = sequence.row, self.held[sequence.row]
        new_sets = max(self._end(sequence.num_computed_tokens, length) - held.end, 0)
        missing = max(self._count(length) - len(sequence.block_ids), 0) + new_sets * len(self._suffixes)
        if fits := missing <= self.pool.num_free:
            super().grow(sequence, length)
            for _ in range(new_sets):
                self._add_set(row, self.pool.allocate(len(self._suffixes)))
        self._table.capacities[row] = held.end * self._size
        return fits

    def shrink(self, sequence: CachedSequence, length: int) -> int:
        held, places = self.held[sequence.row], super().shrink(sequence, length)
        while held.sets and held.end * self._size > places:
            self.pool.free_blocks(held.sets.pop())
        self._table.capacities[sequence.row] = min(places, held.end * self._size)
        return places

    def _offer(self, sequence: CachedSequence, index: int, block_hash: bytes) -> None:
        super()._offer(sequence, index, block_hash)
        held = self.held[sequence.row]
        for block_id, suffix in zip(held.sets[index - held.first], self._suffixes, strict=True):
            self.pool.cache_block(block_id, block_hash + suffix)

    def _slide(self, sequence: CachedSequence) -> None:
        self.cache_full(sequence)
        # The last token may run again: its sample can be put off, and a self draft writes there.
        settled = min(sequence.num_computed_tokens, sequence.length - 1)
        held, prompt_blocks = self.held[sequence.row], self._count(len(sequence.request.prompt_token_ids))
        while held.first < settled // self._size - self._behind:
            in_thought = held.first >= prompt_blocks and not self._gates.is_answering[sequence.row]
            is_spare = in_thought and held.first // max(self._reach, 1) % _KEPT_ONE_IN > 0
            self.pool.free_blocks(held.sets.popleft(), evict_first=is_spare)
            held.first += 1

    def _add_set(self, row: int, block_ids: list[int]) -> None:
        held = self.held[row]
        self._block_table.write_ring(row, held.end * len(block_ids), block_ids)
        held.sets.append(block_ids)

    def _end(self, computed: int, length: int) -> int:
        """The sets before this one cover all that a step can write."""
        return self._count(min(length, computed + self._ahead))

    def _last_sets(self, hashes: list[bytes]) -> list[list[int]]:
        """Those that a sequence reads when it resumes after these blocks."""
        return [self._cached_set(each) for each in hashes[max(len(hashes) - self._reach, 0) :]]

    def _cached_set(self, block_hash: bytes) -> list[int]:
        """Empty unless all of its blocks are cached."""
        found = [self.pool.get_cached(block_hash + suffix) for suffix in self._suffixes]
        return list(filter(None, found)) if all(found) else []
