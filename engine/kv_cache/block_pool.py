"""The KV cache's blocks, counted by reference, with a prefix cache over the full ones.

Block 0 belongs to no sequence: padding tokens write there. Every other block is in use, or blank, or evictable.
An evictable block keeps its content and its hash until it is the least recently used and is needed again.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray


def hash_block(parent: bytes, token_ids: NDArray[np.int32]) -> bytes:
    """Names a block by every token up to its end. Cryptographic, so that no prompt can reach another's KV."""
    return hashlib.blake2b(parent + token_ids.tobytes(), digest_size=16).digest()


def hash_salt(salt: str) -> bytes:
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest()


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self._ref_counts = [0] * num_blocks
        # Untouched blocks are taken in order and recycled ones first, so a CPU commits only what it needs.
        self._blank = list(range(num_blocks - 1, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._drafted = np.zeros(num_blocks, np.bool_)

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        return [self._take() for _ in range(count)]

    def touch(self, block_ids: list[int]) -> None:
        """Add a reference to each of these cached blocks."""
        for block_id in block_ids:
            self._ref_counts[block_id] += 1
            self._evictable.pop(block_id, None)

    def free_blocks(self, block_ids: list[int], evict_first: bool = False) -> None:
        # The end of a sequence is the least likely to be shared, so it is evicted first.
        for block_id in reversed(block_ids):
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id]:
                continue
            if block_id in self._hashes:
                self._evictable[block_id] = None
                if evict_first:
                    self._evictable.move_to_end(block_id, last=False)
            else:
                self._blank.append(block_id)

    def cache_block(self, block_id: int, block_hash: bytes) -> None:
        """Of two blocks with the same content, the first stays in the cache if it is in use.

        Otherwise the new one takes its place. A prompt that had to be computed again, for want of a window or a
        state, would else be lost with its old blocks.
        """
        if (first := self._by_hash.get(block_hash)) is not None:
            if first not in self._evictable:
                return
            del self._evictable[first], self._hashes[first]
            self._blank.append(first)
        self._by_hash[block_hash], self._hashes[block_id] = block_id, block_hash

    def get_cached(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def count_evictable(self, block_ids: list[int]) -> int:
        return sum(block_id in self._evictable for block_id in block_ids)

    def mark_drafted(self, block_ids: NDArray[np.int32]) -> None:
        """These full blocks hold the draft model's KV too."""
        self._drafted[block_ids] = True

    def count_drafted(self, block_ids: list[int]) -> int:
        """Returns how many of these blocks, from the first on, hold the draft model's KV."""
        return int(self._drafted[block_ids].cumprod().sum())

    def _take(self) -> int:
        if self._blank:
            block_id = self._blank.pop()
        else:
            block_id, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block_id)]
        self._ref_counts[block_id] = 1
        self._drafted[block_id] = False
        return block_id
