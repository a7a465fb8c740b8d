"""The KV cache's blocks, counted by reference, with a prefix cache over the full ones.

Block 0 belongs to no sequence: padding tokens write there. A free block keeps its content, and its place in
the prefix cache, until it is the least recently used and is needed again.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict


def hash_block(parent: bytes, tokens: list[int]) -> bytes:
    """Names a block by every token up to its end. Cryptographic, so that no prompt can reach another's KV."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


def hash_salt(salt: str) -> bytes:
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest()


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.capacity = blocks - 1
        self._references = [0] * blocks
        # Untouched blocks are taken in order and recycled ones first, so a CPU commits only what it needs.
        self._blank = list(range(blocks - 1, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self.drafted: set[int] = set()
        """Full blocks for which the draft model's KV is there too."""

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        return [self._take() for _ in range(count)]

    def find(self, name: bytes) -> int | None:
        return self._by_hash.get(name)

    def count_idle(self, blocks: list[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._idle.pop(block, None)

    def publish(self, block: int, name: bytes) -> None:
        if self._by_hash.setdefault(name, block) == block:
            self._hashes[block] = name

    def release(self, blocks: list[int]) -> None:
        # The end of a sequence is the least likely to be shared, so it is evicted first.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._references[block] = 1
        self.drafted.discard(block)
        return block
