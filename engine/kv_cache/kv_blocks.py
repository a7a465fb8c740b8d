"""Which KV blocks each running sequence owns, and which of them the prefix cache knows. The scheduler drives it."""

from __future__ import annotations

import sys

import numpy as np

from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.kv_cache.block_pool import BlockPool, hash_block, hash_salt
from thinkgate.engine.kv_cache.sequence import CachedSequence
from thinkgate.engine.state.batch import Ints, RowBatch


class KvBlocks:
    """On its own, for a cache with only the full group."""

    def __init__(self, pool: BlockPool, buffers: Buffers, prefix_caching: bool) -> None:
        self.pool = pool
        self.next_full = np.full(buffers.limits.max_num_seqs, sys.maxsize)
        """The computed length at which each row has another block for the prefix cache."""
        self._table, self._block_table, self._size = (
            buffers.requests,
            buffers.blocks,
            buffers.limits.block_size,
        )
        self._prefix_caching = prefix_caching

    def find_prefix(self, sequence: CachedSequence) -> tuple[list[int], list[bytes]]:
        """Returns the cached blocks with which the sequence begins, and their hashes."""
        block_ids: list[int] = []
        hashes: list[bytes] = []
        # The last token must run, for its logits, and so must all of a prompt whose log-probabilities are wanted.
        reads_cache = self._prefix_caching and sequence.prompt_logprobs is None
        while reads_cache and (len(hashes) + 1) * self._size < sequence.length:
            block_hash = self._next_hash(sequence, hashes)
            if (block_id := self.pool.get_cached(block_hash)) is None:
                break
            block_ids.append(block_id)
            hashes.append(block_hash)
        return block_ids, hashes

    def count_resumable(self, hashes: list[bytes]) -> int:
        """How many of these cached blocks a sequence can skip."""
        return len(hashes)

    def can_rewind(self, sequence: CachedSequence, length: int) -> bool:
        """Whether it still owns all that it needs to go on from its first `length` tokens."""
        return True

    def fits(self, cached: list[int], hashes: list[bytes], length: int) -> bool:
        missing = self._count(length) - len(cached)
        return missing + self.pool.count_evictable(cached) <= self.pool.num_free

    def assign(self, sequence: CachedSequence, cached: list[int], hashes: list[bytes], length: int) -> None:
        self.pool.touch(cached)
        sequence.block_hashes = hashes
        self._append(sequence, cached)
        self._table.computed[sequence.row] = len(cached) * self._size
        self.grow(sequence, length)

    def grow(self, sequence: CachedSequence, length: int) -> bool:
        """Gives the sequence blocks for `length` places. Returns False if too few are free."""
        missing = self._count(length) - len(sequence.block_ids)
        if missing > self.pool.num_free:
            return False
        if missing > 0:
            self._append(sequence, self.pool.allocate(missing))
        return True

    def shrink(self, sequence: CachedSequence, length: int) -> int:
        """Keeps only the blocks that the first `length` tokens fill, and returns how many places those have."""
        kept = length // self._size
        self.pool.free_blocks(sequence.block_ids[kept:])
        del sequence.block_ids[kept:], sequence.block_hashes[kept:]
        self._table.capacities[sequence.row], self.next_full[sequence.row] = kept * self._size, 0
        return kept * self._size

    def cache_full(self, sequence: CachedSequence) -> None:
        hashes, computed = sequence.block_hashes, sequence.num_computed_tokens
        while self._prefix_caching and (len(hashes) + 1) * self._size <= computed:
            block_hash = self._next_hash(sequence, hashes)
            self._offer(sequence, len(hashes), block_hash)
            hashes.append(block_hash)
        self.next_full[sequence.row] = (len(hashes) + 1) * self._size if self._prefix_caching else sys.maxsize

    def advance_draft(self, rows: Ints, lengths: Ints) -> None:
        """The draft model has the KV of so many committed tokens of each row."""
        first = self._table.draft_computed[rows] // self._size
        self._table.draft_computed[rows] = lengths
        filled = RowBatch.of(rows, first, np.maximum(lengths // self._size - first, 0))
        if filled.counts.any():
            self.pool.mark_drafted(self._block_table.host[filled.flat])

    def _count(self, places: int) -> int:
        return -(-places // self._size)

    def _offer(self, sequence: CachedSequence, index: int, block_hash: bytes) -> None:
        self.pool.cache_block(sequence.block_ids[index], block_hash)

    def _next_hash(self, sequence: CachedSequence, hashes: list[bytes]) -> bytes:
        start = len(hashes) * self._size
        parent = hashes[-1] if hashes else hash_salt(sequence.request.cache_salt)
        # All images of one size have the same tokens, so the block in which one starts is named by its content too.
        for image in sequence.request.images:
            if start <= image.start < start + self._size:
                parent += image.digest + image.start.to_bytes(4)
        return hash_block(parent, sequence.tokens[start : start + self._size])

    def _append(self, sequence: CachedSequence, block_ids: list[int]) -> None:
        self._block_table.write(sequence.row, len(sequence.block_ids), block_ids)
        sequence.block_ids += block_ids
        self._table.capacities[sequence.row] = len(sequence.block_ids) * self._size
